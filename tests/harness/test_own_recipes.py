"""Recipes with secrets, settings files, wheels and MCP servers, and `lorimer harness check`."""

import re
import zipfile
from collections import Counter

import pytest

from lorimer.cluster.images import name_harness_image
from lorimer.core.errors import InputError
from lorimer.harness.names import load_recipes
from lorimer.harness.recipes.recipe_file import BUILT_IN
from lorimer.rollout.schedule import HarnessSchedule
from support.harnesses import LOOP_RECIPE

MCP_SERVER = """
import json, os, sys
tool = {"name": "find_" + os.environ["WORD"], "description": "finds", "inputSchema": {"type": "object"}}
for asked in map(json.loads, sys.stdin):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
    hello["serverInfo"] = {"name": "a", "version": "1"}
    result = {"initialize": hello, "tools/list": {"tools": [tool]}}.get(asked.get("method"), {})
    if "id" in asked:
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result}), flush=True)
"""
WITH_TICKETS = """
extends = "{}"
secrets = ["TICKET_WORD"]
copy."tickets.py" = "servers/tickets.py"
[mcp_servers.tickets]
command = "python3"
args = ["${{HARNESS_HOME}}/tickets.py"]
env.WORD = "${{TICKET_WORD}}"
"""


@pytest.fixture
def check(lorimer, tiny_model, tmp_path):
    def call(text, *words):
        (tmp_path / "mine.toml").write_text(text)
        return lorimer(
            "harness", "check", tmp_path / "mine.toml", "--model", tmp_path / "model", "--json", *words
        )

    (tmp_path / "model").mkdir()
    for file in tiny_model.iterdir():
        text = file.read_bytes()
        (tmp_path / "model" / file.name).write_bytes(
            text.replace(b'"max_position_embeddings": ', b'"max_position_embeddings": 99')
        )
    return call


def test_a_good_recipe_is_described(check):
    result = check('version = "3.1"\n' + LOOP_RECIPE)
    found = result.json()
    assert result.code == 0 and 50 < found.pop("prompt_tokens") < 400
    assert found == {
        **{"harness": "mine.toml", "version": "3.1", "profile": "stock", "ok": True, "dialects": ["chat"]},
        **{"tools": ["sh"], "calls": 3, "branches": 1, "solved": True, "problems": [], "advice": []},
    }


@pytest.mark.parametrize(
    ("old", "new", "words", "kind", "text"),
    [
        ("python3 ", "pyhton3 ", (), "problems", "pyhton3: command not found"),
        ('shell_tool = "sh"', 'shell_tool = "run"', (), "problems", "the harness offers sh"),
        ("subprocess.getoutput(line)", '"needs approval"', (), "problems", "The tool said: needs approval"),
        ("exit()", "exit(3)", (), "problems", "exited with 3"),
        ("python3 ", "true || npx x; python3 ", (), "problems", "an episode downloads nothing"),
        (
            "",
            "",
            ("--set=episode.context_tokens=40", "--set=episode.reply_tokens=8"),
            "problems",
            "does not fit in 40",
        ),
        (
            "while True:",
            'while messages[0].update(content=f"It is {len(messages)} pm.") or 1:',
            (),
            "advice",
            'from "It is 1 pm." to "It is 3 pm."',
        ),
    ],
)
def test_it_says_what_to_fix(check, old, new, words, kind, text):
    result = check(LOOP_RECIPE.replace(old, new), *words)
    found = result.json()
    assert any(text in one for one in found[kind]), found
    assert result.code == (kind == "problems") and (kind == "problems" or found["branches"] == 3)


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ('"name": "sh"', '"name": "find_ticket"', "none of its tools runs a command"),
        ('"name": "sh"', '"name": "execute_sql"', "none of its tools runs a command"),
        ('[{"type": "function", "function": tool}]', "[]", "it offered the model no tools"),
    ],
)
def test_an_agent_without_a_shell_tool_passes(check, old, new, advice):
    recipe = LOOP_RECIPE.replace('shell_tool = "sh"', "").replace("subprocess.getoutput(line)", '"no rows"')
    result = check(recipe.replace(old, new))
    found = result.json()
    assert (result.code, found["problems"], found["calls"]) == (0, [], 1)
    assert advice in found["advice"][0]
    assert found["prompt_tokens"] > 0


@pytest.mark.parametrize(("harness", "dialect"), [("claude-code", "messages"), ("codex", "responses")])
def test_a_built_in_harness_takes_your_mcp_server_and_its_secret(
    lorimer, check, tmp_path, monkeypatch, harness, dialect
):
    (tmp_path / "servers").mkdir()
    (tmp_path / "servers/tickets.py").write_text(MCP_SERVER, encoding="utf-8-sig", newline="\r\n")
    assert "needs the variable TICKET_WORD" in check(WITH_TICKETS.format(harness)).err
    monkeypatch.setenv("TICKET_WORD", "plum")
    found = check(WITH_TICKETS.format(harness)).json()
    assert found["ok"] and found["dialects"] == [dialect] and harness in found["version"], found
    assert "tickets" not in str(found["advice"])
    assert "find_plum" in lorimer("harness", "show", tmp_path / "mine.toml").out


@pytest.mark.slow
def test_so_does_openclaw(check, tmp_path, monkeypatch):
    (tmp_path / "servers").mkdir()
    (tmp_path / "servers/tickets.py").write_text(MCP_SERVER)
    monkeypatch.setenv("TICKET_WORD", "plum")
    assert "behind a search" in str(check(WITH_TICKETS.format("openclaw")).json()["advice"])
    own = BUILT_IN["openclaw"].read_text().replace("  mcp: ", "  tools: {toolSearch: false},\n  mcp: ")
    top, _, tables = WITH_TICKETS.format("").replace('extends = ""', "").partition("[mcp_servers")
    assert "find_plum" in str(check(f"{top}{own}\n[mcp_servers{tables}").json()["tools"])


def test_a_private_wheel_is_installed_and_known_by_its_content(check, tmp_path):
    def build(folder, word):
        folder.mkdir(exist_ok=True)
        info = "mine-1.0.dist-info"
        with zipfile.ZipFile(folder / "mine-1.0-py3-none-any.whl", "w") as wheel:
            for name, text in {
                "mine.py": f"print({word!r})",
                f"{info}/METADATA": "Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n",
                f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
                f"{info}/RECORD": "",
            }.items():
                wheel.writestr(zipfile.ZipInfo(name), text)
        (folder / "mine.toml").write_text(recipe)
        return name_harness_image(
            "r/lorimer:1", load_recipes([str(folder / "mine.toml")])["mine.toml"].install.digest
        )

    recipe = 'command = "$HARNESS_DIR/bin/python -m mine"\ninstall.wheels = ["mine-1.0-py3-none-any.whl"]'
    assert build(tmp_path, "plum") == build(tmp_path / "moved", "plum") != build(tmp_path / "other", "fig")
    found = check(recipe).json()
    assert found["problems"][0].endswith("Its last output:\nplum") and found["version"].startswith(
        "mine-1.0-py3"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "claude"', "extends: did you mean claude-code?"),
        ('command = "a"\ncopy.a = "../b"', "in or below the recipe's folder"),
        ('command = "a"\ncopy.a = "b"', "No such file"),
        ('command = "a"\nenv.A = "${LICENCE}"', "unknown variable LICENCE"),
        ('command = "a"\nmcp_servers.b.command = "c"', "nothing hands them to the harness"),
        ('extends = "codex"\nmcp_servers.b.command = "${KEY}"', "unknown variable KEY"),
        ('extends = "codex"\nmcp_servers.b.command = "npx"', "would download in each episode"),
        ('command = "a"\ninstall = { image = "b", npm = ["c"] }', "an image or packages, not both"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(tmp_path, text, message):
    """It only parses, so that nothing is installed or started even if a mistake goes unnoticed."""
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        load_recipes([str(tmp_path / "mine.toml")])


def test_a_mistake_in_a_recipe_ends_the_check(check):
    result = check('command = "true"\nenv.A = "${LICENCE}"')
    assert result.code == 2
    assert "unknown variable LICENCE" in result.err


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ('env.A = "https://me:plum1234@localhost/"', "env"),
        ('mcp_servers.b.url = "https://localhost/?api_key=plum1234"', "mcp_servers"),
        ('install.pip = ["b @ https://me:plum1234@localhost/b.whl"]', "install"),
        ('copy."settings.json" = "settings.json"', "files"),
    ],
)
def test_a_recipe_that_holds_a_secret_is_refused(tmp_path, monkeypatch, text, key):
    monkeypatch.setenv("TICKETS_KEY", "plum-and-fig-and-pear")
    (tmp_path / "settings.json").write_text('{"tickets": "plum-and-fig-and-pear"}')
    (tmp_path / "mine.toml").write_text(f'extends = "codex"\n{text}')
    with pytest.raises(InputError, match=f"{key}: it holds") as refusal:
        load_recipes([str(tmp_path / "mine.toml")])
    assert "plum1234" not in str(refusal.value)
    assert "pear" not in str(refusal.value)


def test_weights_give_each_harness_its_share_of_the_groups():
    everyone = ["claude-code", "mine.toml", "S0T0O0C0W0", "S1T0O0C0W0"]
    schedule = HarnessSchedule(everyone, 2, "nearest", 0, 0, {"claude-code": 5, "mine.toml": 3})
    groups = Counter(name for draw in range(100) for name in schedule.draw_harnesses(draw))
    assert [groups[name] for name in everyone] == [100, 60, 20, 20]


def test_packages_are_added_to_those_of_the_recipe_that_is_extended(tmp_path):
    (tmp_path / "a.toml").write_text(
        'extends = "codex"\ninstall = { npm = ["@acme/mcp@1"], conda = ["nodejs=22"] }'
    )
    install = load_recipes([str(tmp_path / "a.toml")])["a.toml"].install
    assert (install.npm, install.conda) == (["@openai/codex@0.177.3", "@acme/mcp@1"], ["nodejs=22"])
