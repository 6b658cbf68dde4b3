import asyncio
from itertools import combinations

import pytest

from lorimer.gateway.conversation import Message, ToolCall
from lorimer.harness.whitebox.agent import Agent
from lorimer.harness.whitebox.space import TRAIN_HARNESSES, HarnessSpace, format_harness_name, parse_levels
from lorimer.harness.whitebox.tools import ToolSet
from lorimer.sandbox.bubblewrap.sandboxes import BubblewrapSandboxes
from lorimer.sandbox.protocol import CommandResult
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.reader import load_task
from support.tasks import make_task


def trace(name, turns, output="a<b"):
    """Every request to a model that always runs a command, and every command."""
    options = HarnessSpace().build_options(name)
    requests = []
    commands = []
    tool_set = ToolSet(options, 0)

    async def call_model(messages, tools, purpose):
        requests.append((purpose, [message.content for message in messages], tools, messages))
        number = sum(request[0] == purpose for request in requests)
        return Message(
            "assistant", f"{purpose} {number}", (ToolCall(tool_set.shell_name, {"command": "ls"}),)
        )

    async def shell(command):
        commands.append(command)
        return CommandResult(output, 0)

    assert asyncio.run(Agent(options, tool_set, call_model, shell).run("task", turns)) == "out of turns"
    return requests, commands


def by_factor(name):
    """All that a long episode shows the model and does to the sandbox, sorted by whose business it is."""
    requests, commands = trace(name, 10)
    shell = requests[0][2][0].name
    seen = {factor: [] for factor in "STOCW-"}
    for purpose, texts, tools, messages in requests:
        seen["T"].append(repr(tools))
        seen["C" if purpose == "summary" else "-" if purpose == "act" else "W"].append(purpose)
        if purpose == "act":
            seen["C"].append(tuple(text for text in texts if text.startswith("act")))
        for message in messages:
            if message.role == "system":
                seen["S"].append(message.content)
            elif message.role == "tool":
                seen["O"].append(message.content.replace(f'"{shell}"', "TOOL"))
            elif any(word in message.content.lower() for word in ("summar", "notes")):
                seen["C"].append(message.content)
            elif any(word in message.content.lower() for word in ("plan", "check", "go on")):
                seen["W"].append(message.content)
            else:
                seen["-"].append(message.content)
    for command in commands:
        seen["-" if command == "ls" else "C"].append(command)
    return {factor: set(own) for factor, own in seen.items()}


@pytest.mark.parametrize("factor", "STOCW")
@pytest.mark.parametrize("pair", list(combinations(range(3), 2)), ids=str)
def test_two_levels_differ_in_their_own_factor_and_in_nothing_else(factor, pair):
    for background in TRAIN_HARNESSES:
        one, other = (
            by_factor(format_harness_name({**parse_levels(background), factor: level})) for level in pair
        )
        assert [part for part in one if one[part] != other[part]] == [factor]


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


def test_an_empty_summary_loses_nothing():
    seen = []

    async def call_model(messages, tools, purpose):
        seen.append((purpose, [message.role for message in messages].count("tool")))
        return Message("assistant", "", (ToolCall("bash", {"command": "ls"}),))

    async def shell(command):
        return CommandResult("", 0)

    options = HarnessSpace().build_options("S0T0O0C2W0")
    asyncio.run(Agent(options, ToolSet(options, 0), call_model, shell).run("task", 7))
    assert seen[-4:] == [("summary", 5), ("act", 5), ("summary", 6), ("act", 6)]


@pytest.mark.parametrize(("level", "plainer"), [("C1W0", "C0W0"), ("C2W0", "C0W0"), ("C0W2", "C0W1")])
def test_a_level_is_called_inactive_just_when_it_changes_nothing(level, plainer):
    for turns in range(1, 10):
        one, other = ([seen[:2] for seen in trace(f"S0T0O0{end}", turns)[0]] for end in (level, plainer))
        assert bool(HarnessSpace().describe_inactive_levels([f"S0T0O0{level}"], turns)) == (one == other)


def test_write_keeps_a_texts_end_and_edit_spares_a_binary_file(tmp_path):
    tool_set = ToolSet(HarnessSpace().build_options("S0T0O0C0W0"), 0)
    calls = [
        ToolCall("write", {"path": "ended", "text": "a\n"}),
        ToolCall("write", {"path": "empty", "text": ""}),
        ToolCall("bash", {"command": "printf 'a\\0b' > binary"}),
        ToolCall("edit", {"path": "binary", "old": "a", "new": "xx"}),
        ToolCall("bash", {"command": "stat -c %s ended empty binary"}),
    ]

    async def go():
        async with BubblewrapSandboxes(SandboxConfig()).open(load_task(make_task(tmp_path))) as sandbox:
            return [await tool_set.execute(call, lambda command: sandbox.run(command, 10)) for call in calls]

    *_, edited, sizes = asyncio.run(go())
    assert (edited.exit_code, sizes.output.split()) == (1, ["2", "0", "3"])


def test_xml_observations_escape_the_output():
    assert (
        trace("S0T0O2C0W0", 2)[0][-1][1][-1]
        == '<result tool="bash" exit="0" pid="2" time="0s">a&lt;b</result>'
    )


@pytest.mark.parametrize("level", range(3))
def test_tools_work_under_any_names_and_treat_text_as_text(tmp_path, level):
    tool_set = ToolSet(HarnessSpace().build_options(f"S0T{level}O0C0W0"), 5)
    shell, read, write, edit, *distractors = (tool.name for tool in tool_set.tools)
    path = "new folder/-it's.txt"
    text = "$(touch x) * old\nold"
    calls = [
        (write, path, text),
        (edit, path, "* old", "& \\1"),
        (read, path),
        (shell, "ls"),
        ("nope",),
        (edit,),
    ]

    parameters = {tool.name: tool.required for tool in tool_set.tools}
    calls = [ToolCall(name, dict(zip(parameters.get(name, ()), rest, strict=False))) for name, *rest in calls]

    async def go():
        async with BubblewrapSandboxes(SandboxConfig()).open(load_task(make_task(tmp_path))) as sandbox:
            return [await tool_set.execute(call, lambda command: sandbox.run(command, 10)) for call in calls]

    _, _, content, listing, unknown, incomplete = asyncio.run(go())
    assert (content.output, listing.output) == ("$(touch x) & \\1\nold\n", "new folder\n")
    assert "unknown tool" in unknown.output and incomplete.exit_code == 2
    assert len(distractors) == (2 if level else 0)
