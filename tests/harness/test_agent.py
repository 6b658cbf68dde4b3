import asyncio

import pytest

from lorimer.config import SandboxConfig
from lorimer.gateway.conversation import Message, ToolCall
from lorimer.harness.agent import Agent
from lorimer.harness.space import Harness
from lorimer.harness.tools import Toolbox
from lorimer.sandbox.base import CommandResult
from lorimer.sandbox.bubblewrap import Bubblewrap
from lorimer.tasks.harbor import load_task
from support.tasks import make_task


def trace(name, turns, output="a<b"):
    """Every request to a model that always runs a command, and every command."""
    harness, requests, commands = Harness.parse(name), [], []
    toolbox = Toolbox(harness.tools, 0)

    async def speaker(messages, tools, purpose):
        requests.append((purpose, [message.content for message in messages], tools))
        number = sum(request[0] == purpose for request in requests)
        return Message("assistant", f"{purpose} {number}", (ToolCall(toolbox.shell_name, {"command": "ls"}),))

    async def shell(command):
        commands.append(command)
        return CommandResult(output, 0)

    assert asyncio.run(Agent(harness, toolbox, speaker, shell).run("task", turns)) == "out of turns"
    return requests, commands


@pytest.mark.parametrize("factor", "STOCW")
def test_each_level_of_a_factor_changes_what_the_model_sees(factor):
    names = ["S0T0O0C0W0".replace(f"{factor}0", f"{factor}{level}") for level in range(3)]
    assert len({repr(trace(name, 9)[0][-1]) + str(len(trace(name, 9)[0])) for name in names}) == 3


def test_workflows_plan_first_and_check_every_three_steps():
    purposes = {level: [one[0] for one in trace(f"S0T0O0C0W{level}", 7)[0]] for level in range(3)}
    assert purposes[0] == ["act"] * 7
    assert purposes[1] == ["plan"] + ["act"] * 7
    assert purposes[2] == ["plan", *(["act"] * 3 + ["check"]) * 2, "act"]


def test_c1_keeps_five_turns_and_the_models_summary():
    last = trace("S0T0O0C1W0", 8)[0][-1][1]
    assert last[1:3] == ["task", "Earlier turns: summary 1"]
    assert [text for text in last if text.startswith("act")] == [f"act {turn}" for turn in range(3, 8)]


def test_c2_keeps_three_turns_and_moves_the_summary_to_a_file():
    requests, commands = trace("S0T0O0C2W0", 6)
    last = requests[-1][1]
    assert [text for text in last if text.startswith("act")] == ["act 3", "act 4", "act 5"]
    assert not any("summary 1" in text for text in last)
    assert any("summary 1" in command and "/tmp/notes" in command for command in commands)


def test_xml_observations_escape_the_output():
    assert (
        trace("S0T0O2C0W0", 2)[0][-1][1][-1]
        == '<result tool="bash" exit="0" pid="2" time="0s">a&lt;b</result>'
    )


@pytest.mark.parametrize("level", range(3))
def test_tools_work_under_any_names_and_treat_text_as_text(tmp_path, level):
    toolbox = Toolbox(level, 5)
    shell, read, write, edit, *distractors = (tool.name for tool in toolbox.tools)
    path, text = "new folder/-it's.txt", "$(touch x) * old\nold"
    calls = [
        (write, path, text),
        (edit, path, "* old", "& \\1"),
        (read, path),
        (shell, "ls"),
        ("nope",),
        (edit,),
    ]

    parameters = {tool.name: tool.required for tool in toolbox.tools}
    calls = [ToolCall(name, dict(zip(parameters.get(name, ()), rest, strict=False))) for name, *rest in calls]

    async def go():
        async with Bubblewrap(SandboxConfig()).open(load_task(make_task(tmp_path))) as sandbox:
            return [await toolbox.execute(call, lambda command: sandbox.run(command, 10)) for call in calls]

    _, _, content, listing, unknown, incomplete = asyncio.run(go())
    assert (content.output, listing.output) == ("$(touch x) & \\1\nold\n", "new folder\n")
    assert "unknown tool" in unknown.output and incomplete.exit_code == 2
    assert len(distractors) == (2 if level else 0)
