import codecs
import json
import re
from pathlib import Path

import pytest

from lorimer.config.loading import load_config
from lorimer.core.errors import InputError, LorimerError
from lorimer.harness.names import load_recipes, normalize_harness_name
from lorimer.harness.placeholders import fill_placeholders
from lorimer.harness.recipes import install
from lorimer.harness.recipes.install import Install
from lorimer.harness.recipes.recipe_file import BUILT_IN

EXAMPLES = Path(__file__).parents[2] / "examples"
RECIPE = '''
command = """
run it
"""
[env]
A = "1"
B = 2
[profiles.small]
memory_mb = 9
env.B = "${TASK_FILE}"
'''


def read(folder, text, profile=""):
    (folder / "my harness.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_recipes([f"{folder}/my harness.toml{profile}"])[f"my harness.toml{profile}"]


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        (" Codex ", "codex"),
        ("codex:stock", "codex"),
        ("claude-code:compact",) * 2,
        ("s0t1o2c0w1", "S0T1O2C0W1"),
    ],
)
def test_each_harness_has_one_name(typed, name):
    assert normalize_harness_name(typed) == name


@pytest.mark.parametrize("harness", BUILT_IN)
def test_built_in_recipes_are_pinned_and_have_two_profiles(harness):
    stock, compact = load_recipes([harness, f"{harness}:compact"]).values()
    assert stock != compact and stock.install == compact.install
    (package,) = [*stock.install.npm, *stock.install.pip]
    assert re.fullmatch(r".+(@|==)\d+\.\d+\.\d+", package)


def test_a_profile_merges_tables_and_replaces_the_rest(tmp_path):
    small = read(tmp_path, RECIPE, ":small")
    assert (small.command, small.memory_mb, small.env) == ("run it\n", 9, {"A": "1", "B": "${TASK_FILE}"})


@pytest.mark.parametrize(
    "saved", [codecs.BOM_UTF8 + RECIPE.replace("\n", "\r\n").encode(), RECIPE.encode("utf-16")]
)
def test_a_recipe_saved_on_windows_reads_the_same(tmp_path, saved):
    assert read(tmp_path, saved) == read(tmp_path, RECIPE)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('comand = "x"', "comand: unknown key; did you mean command"),
        ("", "command: this key is required"),
        ('command = " "', "is not a command"),
        ('command = "x"\nformat = 2', "format"),
        ('command = "x"\nenv.A = "${GATEWAY}"', "unknown variable GATEWAY"),
        ('command = "x"\nfiles."../x" = ""', "inside the harness's home"),
        ('command = "x"\nfiles."a" = ""\nfiles."a/b" = ""', "both a file and a folder"),
        ('command = "x"\ninstall.npm = ["--registry=x"]', "is not a package"),
        ('command = "x"\ninstall.apt = []', "install.apt: unknown key"),
        ('command = "x"\ntext_replies.command = "ls"', "it must hold .*COMMAND"),
        ('command = "x"\nprofiles = 1', "write each as a section"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(tmp_path, text, words):
    with pytest.raises(InputError, match=words):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("harness", "words"),
    [
        ("claude_code", "did you mean claude-code"),
        ("codex:tiny", "no profile 'tiny'"),
        ("gone.toml", "No such file"),
    ],
)
def test_a_wrong_harness_is_refused_before_anything_is_written(
    lorimer, tiny_config, tmp_path, harness, words
):
    result = lorimer("run", tiny_config, "--out", tmp_path / "run", "--set", f"harness.train={harness}")
    assert (result.code, words in result.err, (tmp_path / "run").exists()) == (2, True, False)


def test_two_different_recipes_cannot_share_a_name(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "x.toml").write_text(f'command = "{folder}"')
    with pytest.raises(InputError, match="rename one"):
        load_recipes([f"{tmp_path}/a/x.toml", f"{tmp_path}/b/x.toml"])


def test_a_command_is_escaped_for_a_reply_in_json():
    command = 'echo "${COMMAND}" \\\n> é'
    reply = load_recipes(["terminus-2"])["terminus-2"].text_replies.write_command(command)
    assert json.loads(reply)["commands"][0]["keystrokes"] == f"{command}\n"


def test_a_scripts_own_variables_are_left_alone():
    assert fill_placeholders("${A} ${B} $A", {"A": "${B}"}) == "${B} ${B} $A"


@pytest.mark.parametrize("harness", ["claude-code", "codex"])
def test_the_example_configs_name_their_harness(harness):
    assert load_config(EXAMPLES / f"{harness}.toml").config.harness.train == [f"{harness}:compact"]


def test_an_install_happens_once_and_a_failed_one_starts_afresh(tmp_path, monkeypatch):
    monkeypatch.setenv("LORIMER_CACHE", str(tmp_path))
    leftovers = []

    def fails_first(packages, prefix):
        leftovers.append(prefix.exists())
        prefix.mkdir()
        if len(leftovers) == 1:
            raise LorimerError("the network is down")

    monkeypatch.setattr(install, "_install_packages", fails_first)
    with pytest.raises(LorimerError):
        install.ensure_installed(Install(npm=["a@1"]))
    assert install.ensure_installed(Install(npm=["a@1"])) == install.ensure_installed(Install(npm=["a@1"]))
    assert leftovers == [False, False]
    assert install.ensure_installed(Install(npm=["a@2"])) != install.ensure_installed(Install(npm=["a@1"]))


def test_a_version_that_does_not_exist_fails_with_npms_own_words(tmp_path, monkeypatch):
    monkeypatch.setenv("LORIMER_CACHE", str(tmp_path))
    with pytest.raises(LorimerError, match=r"(?s)npm could not install.*0\.0\.0-none"):
        install.ensure_installed(Install(conda=["nodejs=24.16"], npm=["@openai/codex@0.0.0-none"]))
