"""The real programs, from their makers' packages, against a scripted model."""

import asyncio
import json
from pathlib import Path

import pytest

from lorimer.core.errors import HarnessPromptTooLongError
from lorimer.core.records.calls import count_branches
from lorimer.harness.names import load_recipes
from support.harnesses import (
    NOTE_TASK,
    assert_each_sampled_token_is_trained_once,
    fenced,
    parents,
    results,
    run_episode,
)
from support.models import scripted_gateway

MINI_SWE_AGENT = Path(__file__).parents[2] / "examples/harnesses/mini-swe-agent.toml"
ROOMY = {"reply_tokens": 400, "context_tokens": 200_000}
WRITE = "cd /app && echo plum > out.txt  "
TERMINUS = load_recipes(["terminus-2"])["terminus-2"].text_replies
type_in = TERMINUS.write_command
# These take several seconds to start.
SLOW_SHELL_TOOLS = {"gemini-cli": "run_shell_command", "opencode": "bash", "qwen-code": "run_shell_command"}


def slow_cases(*profiles):
    return [
        pytest.param(name + profile, tool, marks=pytest.mark.slow)
        for name, tool in SLOW_SHELL_TOOLS.items()
        for profile in profiles
    ]


@pytest.mark.parametrize(
    ("harness", "tool"),
    [
        ("claude-code", "Bash"),
        ("claude-code:compact", "Bash"),
        ("codex", "exec_command"),
        ("codex:compact", "exec_command"),
        pytest.param("openclaw:compact", "exec", marks=pytest.mark.slow),
        *slow_cases("", ":compact"),
    ],
)
def test_a_task_of_several_turns_is_solved_as_one_unbroken_chain(tmp_path, harness, tool):
    replies = [
        f"<think>Look first.</think>Two looks. \n{fenced(tool, 'cat note.txt')}\n{fenced(tool, 'ls')}",
        fenced("no_such_tool", "x"),
        f"\n\n{fenced(tool, WRITE)}",
        "Done",
    ]
    gateway = scripted_gateway(replies, **ROOMY)
    episode = run_episode(tmp_path, harness, gateway)
    assert (episode.reward, episode.ending) == (1, "finished")
    assert "Write plum to out.txt" in results(episode)[0] and "don't run $(this)" in gateway.engine.text(0)
    assert "no_such_tool" in gateway.engine.text(2).rpartition("<|im_start|>user")[2]
    assert parents(episode) == [None, 0, 1, 2]
    assert_each_sampled_token_is_trained_once(episode, gateway.engine)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("harness", "tool"),
    [
        ("claude-code", "Bash"),
        ("codex", "exec_command"),
        ("openclaw:compact", "exec"),
        *slow_cases(":compact"),
    ],
)
def test_a_call_can_be_held_for_as_long_as_the_recipe_says(tmp_path, harness, tool):
    (recipe,) = load_recipes([harness]).values()
    gateway = scripted_gateway([fenced(tool, "ls"), fenced(tool, WRITE), "Done"], **ROOMY)
    generate = gateway.engine.generate

    async def hold_the_second_call(prompt, sampling):
        if len(gateway.engine.prompts) == 1:
            await asyncio.sleep(recipe.hold_seconds)
        return await generate(prompt, sampling)

    gateway.engine.generate = hold_the_second_call
    files = NOTE_TASK | {"task.toml": "[agent]\ntimeout_sec = 100\n"}
    episode = run_episode(tmp_path, harness, gateway, files)
    assert (episode.reward, episode.ending, parents(episode)) == (1, "finished", [None, 0, 1])
    assert episode.sampling_seconds > 100


@pytest.mark.slow
def test_mini_swe_agent_needs_only_its_recipe_and_branches_where_it_drops_a_reply(tmp_path):
    finish = fenced("bash", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
    replies = [
        fenced("bash", "cat note.txt"),
        fenced("no_such_tool", "DROPPED"),
        fenced("bash", WRITE),
        finish,
    ]
    gateway = scripted_gateway(replies, **ROOMY)
    episode = run_episode(tmp_path, MINI_SWE_AGENT, gateway)
    assert (episode.reward, episode.ending, parents(episode)) == (1, "finished", [None, 0, 0, 2])
    assert "Write plum to out.txt" in results(episode)[0] and "DROPPED" not in gateway.engine.text(2)
    assert_each_sampled_token_is_trained_once(episode, gateway.engine)


@pytest.mark.slow
def test_stock_openclaw_moves_a_message_so_each_call_opens_a_branch(tmp_path):
    gateway = scripted_gateway([fenced("exec", "cat note.txt"), fenced("exec", WRITE), "Done"], **ROOMY)
    episode = run_episode(tmp_path, "openclaw", gateway)
    assert (episode.reward, parents(episode)) == (1, [None, None, None])
    assert_each_sampled_token_is_trained_once(episode, gateway.engine)


@pytest.mark.parametrize(
    ("harness", "tool"), [("claude-code:compact", "Bash"), ("codex:compact", "exec_command")]
)
def test_a_full_context_makes_the_harness_compact_and_go_on_in_a_new_branch(tmp_path, harness, tool):
    def model(prompt):
        if "summar" in prompt.rpartition("<|im_start|>user")[2].lower() and "HALFWAY" not in prompt:
            return "<summary>HALFWAY</summary>"
        if "HALFWAY" not in prompt:
            return fenced(tool, "seq 1000 1400")
        return "Done" if "echo plum" in prompt else fenced(tool, WRITE)

    gateway = scripted_gateway(model, reply_tokens=400, context_tokens=16_000)
    episode = run_episode(tmp_path, harness, gateway, max_turns=30)
    assert (episode.reward, episode.ending) == (1, "finished")
    written = [said.written for said in episode.transcript if said.written]
    summary = written.index("<summary>HALFWAY</summary>")
    assert summary > 2 and parents(episode)[:summary] == [None, *range(summary - 1)]
    assert parents(episode)[summary + 1 :] == [None, summary + 1]
    assert_each_sampled_token_is_trained_once(episode, gateway.engine)


@pytest.mark.slow
def test_openclaw_compacts_too(tmp_path):
    def model(prompt):
        if "Tools, one argument" not in prompt:
            return "HALFWAY"
        if "HALFWAY" not in prompt:
            return fenced("exec", "seq 1000 1800")
        return "Done" if "echo plum" in prompt else fenced("exec", WRITE)

    gateway = scripted_gateway(model, reply_tokens=400, context_tokens=40_000)
    episode = run_episode(tmp_path, "openclaw:compact", gateway, max_turns=40)
    assert (episode.reward, episode.ending) == (1, "finished")
    assert parents(episode)[:3] == [None, 0, 1] and parents(episode)[-2:] == [None, len(episode.calls) - 2]
    assert_each_sampled_token_is_trained_once(episode, gateway.engine)


@pytest.mark.slow
def test_gemini_cli_does_not_compact_within_one_instruction(tmp_path):
    def model(prompt):
        return fenced("run_shell_command", f"seq {len(prompt)} {len(prompt) + 700}")

    episode = run_episode(
        tmp_path, "gemini-cli:compact", scripted_gateway(model, reply_tokens=400, context_tokens=16_000)
    )
    assert episode.ending == "context full" and count_branches(episode.calls) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["opencode", "qwen-code"])
def test_a_harness_that_is_told_the_contexts_size_compacts_and_goes_on(tmp_path, name):
    tool = SLOW_SHELL_TOOLS[name]

    def model(prompt):
        if (
            "Tools, one argument" not in prompt
            or "state_snapshot" in prompt.rpartition("<|im_start|>user")[2]
        ):
            return "<state_snapshot>HALFWAY</state_snapshot>"
        if "HALFWAY" not in prompt:
            return fenced(tool, f"seq {len(prompt)} {len(prompt) + 700}")
        return "Done" if "echo plum" in prompt else fenced(tool, WRITE)

    gateway = scripted_gateway(model, reply_tokens=400, context_tokens=60_000)
    episode = run_episode(tmp_path, f"{name}:compact", gateway, max_turns=40)
    assert (episode.reward, episode.ending) == (1, "finished")
    assert parents(episode)[:3] == [None, 0, 1] and None in parents(episode)[3:]
    assert_each_sampled_token_is_trained_once(episode, gateway.engine)


@pytest.mark.slow
@pytest.mark.parametrize("harness", ["terminus-2", "terminus-2:compact"])
def test_terminus_types_into_a_terminal_in_one_chain(tmp_path, harness):
    replies = [
        type_in('cat "note.txt"'),
        "This is no JSON.",
        type_in(WRITE),
        TERMINUS.finish,
        TERMINUS.finish,
    ]
    gateway = scripted_gateway(replies, **ROOMY)
    episode = run_episode(tmp_path, harness, gateway)
    assert (episode.reward, episode.ending, parents(episode)) == (1, "finished", [None, 0, 1, 2, 3])
    assert "Write plum to out.txt" in gateway.engine.text(1) and "don't run $(this)" in gateway.engine.text(0)
    assert_each_sampled_token_is_trained_once(episode, gateway.engine)


@pytest.mark.slow
def test_terminus_never_goes_on_without_its_prompt(tmp_path):
    gateway = scripted_gateway(lambda prompt: type_in("seq 1000 3000"), reply_tokens=400, context_tokens=4096)
    episode = run_episode(tmp_path, "terminus-2:compact", gateway)
    assert (episode.ending, len(episode.calls)) == ("context full", 1)

    too_long = NOTE_TASK | {"instruction.md": "word " * 9000}
    gateway = scripted_gateway(["Done"], context_tokens=16_000)
    with pytest.raises(HarnessPromptTooLongError):
        run_episode(tmp_path / "second", "terminus-2", gateway, too_long)


@pytest.mark.slow
def test_terminus_summarises_before_the_context_is_full(tmp_path):
    def model(prompt):
        if "Terminal" not in prompt.rpartition("<|im_start|>user")[2] and "HALFWAY" not in prompt:
            return "HALFWAY"
        if "HALFWAY" not in prompt:
            return type_in(f"seq -s, {len(prompt)} {len(prompt) + 600}")
        return TERMINUS.finish if "# cd /app" in prompt else type_in(WRITE)

    gateway = scripted_gateway(model, reply_tokens=400, context_tokens=20_000)
    episode = run_episode(tmp_path, "terminus-2:compact", gateway, max_turns=30)
    assert (episode.reward, episode.ending) == (1, "finished")
    assert count_branches(episode.calls) > 1
    assert_each_sampled_token_is_trained_once(episode, gateway.engine)


@pytest.mark.parametrize(
    "harness",
    [
        "claude-code:compact",
        "codex:compact",
        *(pytest.param(f"{name}:compact", marks=pytest.mark.slow) for name in SLOW_SHELL_TOOLS),
    ],
)
def test_an_instruction_that_starts_with_a_slash_is_not_taken_for_a_command(tmp_path, harness):
    gateway = scripted_gateway(["Done"], **ROOMY)
    run_episode(tmp_path, harness, gateway, NOTE_TASK | {"instruction.md": "/app holds a note. Follow it."})
    assert "/app holds a note." in gateway.engine.text(0)


def test_claude_codes_concurrent_sub_agents_get_a_branch_each(tmp_path):
    def delegate(job):
        return fenced(
            "Agent", json.dumps({"description": job, "prompt": f"JOB {job}", "run_in_background": False})
        )

    def model(prompt):
        if "PLEASE-DELEGATE" in prompt:
            return "Done"
        for job, command in (("look", "cat note.txt"), ("write", WRITE)):
            if f"JOB {job}" in prompt:
                return f"{job} is done" if command in prompt else fenced("Bash", command)
        return f"PLEASE-DELEGATE\n{delegate('look')}\n{delegate('write')}"

    gateway = scripted_gateway(model, **ROOMY)
    episode = run_episode(tmp_path, "claude-code", gateway)
    assert (episode.reward, len(episode.calls), count_branches(episode.calls)) == (1, 6, 3)
    assert parents(episode).count(None) == 3 and parents(episode)[-1] == 0
    assert_each_sampled_token_is_trained_once(episode, gateway.engine)
