"""An agent that is one Python file, with no recipe."""

import re
import shutil
import subprocess

import pytest

from lorimer.config.loading import load_config
from lorimer.core.errors import HarnessError, InputError
from lorimer.harness.harness_set import resolve_harnesses
from lorimer.harness.names import load_recipes
from lorimer.harness.recipes.recipe_file import list_recipe_files
from lorimer.harness.settings import HarnessConfig
from lorimer.pipeline.startup.resuming import fingerprint_recipes
from support.harnesses import NOTE_TASK, run_episode
from support.models import scripted_gateway

# This installs what the example of `lorimer init --agent` does, so the tests share one installation.
HEADER = """\
# /// script
# dependencies = ["openai==3.76.1"]
# ///
"""
ASK = """
import sys
from openai import OpenAI
messages = [{"role": "user", "content": sys.stdin.read()}]
reply = OpenAI().chat.completions.create(model="any", messages=messages).choices[0].message
"""


def write_agent(folder, text, name="agent.py"):
    (folder / name).write_text(text)
    return folder / name


def read_agent(path):
    return load_recipes([str(path)])[path.name]


def test_an_agent_gets_its_prompt_the_gateway_and_its_own_modules(tmp_path):
    header = HEADER.replace("# ///\n", '# [tool.lorimer]\n# copy."notes.py" = "notes.py"\n# ///\n')
    write_agent(tmp_path, "def save(text): open('out.txt', 'w').write(text + '\\n')", "notes.py")
    agent = write_agent(tmp_path, f"{header}{ASK}import notes\nnotes.save(reply.content)", "my agent.py")
    gateway = scripted_gateway(["plum"])

    episode = run_episode(tmp_path, agent, gateway)

    assert (episode.harness, episode.reward, episode.ending) == ("my agent.py", 1, "finished")
    assert NOTE_TASK["instruction.md"].strip() in gateway.engine.text(0)
    assert episode.evidence.harness_output == ""
    assert sorted(list_recipe_files(str(agent), "stock")) == ["my agent.py", "notes.py"]


def test_a_crash_before_the_model_is_called_is_an_error_with_the_traceback(tmp_path):
    agent = write_agent(tmp_path, f"{HEADER}import no_such_package\n")
    with pytest.raises(HarnessError, match=r'agent.py", line 4(?s:.*)No module named .no_such_package'):
        run_episode(tmp_path, agent, scripted_gateway([]))


def test_a_crash_after_a_reply_is_scored_and_shows_its_traceback_without_secrets(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("LICENCE", "fig-and-pear-and-quince")
    header = HEADER.replace("# ///\n", '# [tool.lorimer]\n# secrets = ["LICENCE"]\n# ///\n')
    agent = write_agent(tmp_path, f"{header}{ASK}import os\nint(os.environ['LICENCE'])")

    episode = run_episode(tmp_path, agent, scripted_gateway(["plum"]))

    assert (episode.reward, episode.ending) == (0, "harness exited with 1")
    for text in (episode.evidence.harness_output, capsys.readouterr().out):
        assert 'agent.py", line 12' in text
        assert "ValueError: invalid literal for int() with base 10: '[LICENCE]'" in text


def test_bytecode_stays_valid_in_a_copy_that_loses_the_times_of_change(tmp_path):
    programs = read_agent(write_agent(tmp_path, HEADER)).install_programs()
    (package,) = programs.glob("lib/python3.12/site-packages/idna")
    shutil.copytree(package, tmp_path / "idna", copy_function=shutil.copyfile)

    command = [programs / "bin/python", "-E", "-B", "-v", "-c", "import idna"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr

    assert f"code object from '{tmp_path}/idna/__pycache__/core." in log


def test_an_edit_changes_the_agent_but_not_what_is_installed(tmp_path):
    (tmp_path / "lorimer.toml").write_text('model = "m"\nharness.train = ["agent.py"]')
    agent = write_agent(tmp_path, f"{HEADER}print(1)")
    config = load_config(tmp_path / "lorimer.toml").config
    before = read_agent(agent)
    fingerprints = fingerprint_recipes(config)

    after = read_agent(write_agent(tmp_path, f"{HEADER}print(2)"))

    assert after.files["agent.py"].endswith("print(2)")
    assert after.install.digest == before.install.digest
    assert fingerprint_recipes(config) != fingerprints


@pytest.mark.parametrize(
    ("text", "conda", "pip"),
    [
        ("print(1)", ["python=3.12"], []),
        (HEADER.replace("\n", "\r\n"), ["python=3.12"], ["openai==3.76.1"]),
        ('# /// script\n# requires-python = ">=3.10"\n#\n# ///', ["python=3.12"], []),
        ('# /// script\n# requires-python = ">=3.13"\n# ///', ["python>=3.13"], []),
        (
            '# /// script\n# dependencies = ["a"]\n# [tool.lorimer]\n# install.conda = ["jq"]\n# ///',
            ["python=3.12", "jq"],
            ["a"],
        ),
    ],
)
def test_the_metadata_says_what_is_installed(tmp_path, text, conda, pip):
    install = read_agent(write_agent(tmp_path, text)).install
    assert (install.conda, install.pip) == (conda, pip)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ('# dependencies = ["openai"]\nimport openai', "block is not closed"),
        ('# dependencies = "openai"', "write them as a list"),
        ('# dependancies = ["openai"]', "did you mean dependencies?"),
        ("# dependencies = [openai]", "line 3"),
        ('# requires-python = "3.12"', "requires-python: write it like"),
        ('# [tool.lorimer]\n# secret = ["A"]', "did you mean secrets?"),
        ('# [tool.lorimer]\n# extends = "codex"', "only a .toml recipe"),
    ],
)
def test_a_mistake_in_the_metadata_is_named(tmp_path, block, message):
    agent = write_agent(tmp_path, f'"""An agent."""\n# /// script\n{block}\n# ///\n')
    with pytest.raises(InputError, match=re.escape(message)):
        read_agent(agent)


def test_white_box_harnesses_are_not_held_out_beside_only_your_own_agents(tmp_path):
    agent = str(write_agent(tmp_path, HEADER))
    alone = resolve_harnesses(HarnessConfig(train=[agent]), seed=0)
    mixed = resolve_harnesses(HarnessConfig(train=[agent, "codex"]), seed=0)
    assert (alone.held_out, alone.has_white_boxes) == ([], False)
    assert (len(mixed.held_out), mixed.has_white_boxes) == (18, True)
