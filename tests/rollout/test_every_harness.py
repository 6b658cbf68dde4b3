"""A policy that knows only what each request shows it, on tasks that take every tool and a memory."""

import asyncio
import re

import pytest

from lorimer.gateway.conversation import Message, ToolCall
from lorimer.harness.whitebox.selection import HarnessSelector
from lorimer.harness.whitebox.space import HarnessSpace, parse_levels
from lorimer.rollout.episode import Assignment, EpisodeRunner
from lorimer.sandbox.bubblewrap.sandboxes import BubblewrapSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.reader import load_task
from support.gateway import collect
from support.harnesses import assert_each_sampled_token_is_trained_once, fenced, run_episode
from support.models import scripted_gateway
from support.tasks import PASS_IF, make_task

pytestmark = pytest.mark.long


def trail(folder, length, word):
    """The word is in the first file, and is needed after the last."""
    files = {f"environment/files/f{at}": f"next=f{at + 1}\n" for at in range(1, length)}
    files[f"environment/files/f{length}"] = "next=end\n"
    files["environment/files/f1"] += f"word={word}\n"
    files["instruction.md"] = (
        "Follow the files from f1. Save 'draft' and the word in out, then make the draft final."
    )
    files["environment/Dockerfile"] = "FROM debian:bookworm\nWORKDIR /app\nCOPY files/ .\n"
    files["tests/test.sh"] = PASS_IF.format(f'[ "$(cat /app/out)" = "final {word}" ]')
    return load_task(make_task(folder, files))


def policy(remembers=True):
    async def speak(request):
        everything = "\n".join(message.content for message in request.messages)
        word = re.search(r"word=\w+", everything)
        if request.purpose != "act":
            keeps = word and remembers and request.purpose == "summary"
            return Message("assistant", word[0] if keeps else "Under way.")
        tools = {tool.description: tool.name for tool in request.tools}

        def call(description, **arguments):
            return Message("assistant", "", (ToolCall(tools[description], arguments),))

        last = next((message.calls[0].name for message in reversed(request.messages) if message.calls), None)
        if last == tools["change file"]:
            return Message("assistant", "Done")
        if last == tools["save file"]:
            return call("change file", path="out", old="draft", new="final")
        following = ["f1", *re.findall(r"next=(\w+)", everything)][-1]
        if following != "end":
            return call("show file", path=following)
        if not word and (notes := re.search(r"are in (\S+)\.", everything)) and last != tools["run it"]:
            return call("run it", command=f"cat {notes[1]}")
        return call(
            "save file", path="out", text=f"draft {word[0].removeprefix('word=') if word else 'unknown'}"
        )

    return lambda assignment, manners: speak


def run_episodes(tasks, harnesses, demonstrator):
    runner = EpisodeRunner(
        scripted_gateway([]), BubblewrapSandboxes(SandboxConfig()), 12, 10, demonstrator=demonstrator
    )
    group = [
        Assignment(name, task, one, at, at)
        for name, task in tasks.items()
        for at, one in enumerate(harnesses)
    ]
    return asyncio.run(collect(runner, [group], 16)).episodes


@pytest.mark.slow
def test_a_competent_policy_solves_the_same_tasks_under_all_243_harnesses(tmp_path):
    tasks = {"short": trail(tmp_path / "short", 1, "fig"), "long": trail(tmp_path / "long", 7, "plum")}
    episodes = run_episodes(tasks, HarnessSelector(HarnessSpace().factors).select(subset="all")[0], policy())
    assert (
        len({(one.task, one.harness) for one in episodes if one.passed and one.ending == "finished"})
        == 2 * 243
    )
    for episode in episodes:
        assert bool(episode.compactions) == (
            episode.task == "long" and parse_levels(episode.harness)["C"] > 0
        )


def test_a_policy_that_writes_poor_summaries_fails_where_the_context_is_compacted(tmp_path):
    harnesses = [f"S0T0O0C{level}W0" for level in range(3)]
    episodes = run_episodes({"long": trail(tmp_path, 7, "plum")}, harnesses, policy(remembers=False))
    assert [episode.reward for episode in episodes] == [1, 0, 0]


def test_plans_checks_and_summaries_are_sampled_and_trained_on(tmp_path):
    def reply(prompt):
        asked = prompt.rpartition("<|im_start|>user")[2]
        words = {"plan": "My plan.", "Progress": "My check.", "Summarize": "My summary."}
        return next((said for cue, said in words.items() if cue in asked), fenced("bash", "true"))

    gateway = scripted_gateway(reply)
    episode = run_episode(tmp_path, "S0T0O0C1W2", gateway, max_turns=8)
    sampled = [gateway.template.decode_reply(call.completion_token_ids) for call in episode.calls]
    assert [text for text in sampled if text.startswith("My")] == [
        "My plan.",
        "My check.",
        "My check.",
        "My summary.",
    ]
    assert "Earlier turns: My summary." in gateway.engine.text(-1)
    assert_each_sampled_token_is_trained_once(episode, gateway.engine)
