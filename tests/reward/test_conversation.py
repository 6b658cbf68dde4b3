"""These tests make a harness's calls at the gateway, and check what a reward function is then shown."""

import asyncio
import json

import pytest

from lorimer.core.records.texts import ToolUse, TranscriptMessage
from lorimer.gateway.conversation import Message, Request, Tool, ToolCall
from lorimer.gateway.external import ExternalReply
from lorimer.gateway.relay import Relay
from lorimer.reward.conversation import build_messages, find_final_answer, select_main_conversation
from lorimer.rollout.episode import _convert_message

TOOLS = (Tool("run", "Run it."),)
TASK = Message("user", "How many?")
OPENING = [Message("system", "agent"), TASK]
TITLE = [Message("system", "title"), TASK]


class Harness:
    def __init__(self):
        self.recording = Relay(self._answer, 100, 1000).open_episode(seed=0)

    async def _answer(self, request):
        return ExternalReply(self._reply, 1, 1, is_cut=False)

    def ask(self, messages, reply, tools=TOOLS):
        """Make a call that gets this reply, and return the history that follows. "run" calls the tool."""
        calls = (ToolCall("run", {"x": 1}),) if reply == "run" else ()
        self._reply = Message("assistant", reply, calls)
        said = asyncio.run(self.recording.complete(Request(messages, tools))).message
        return [*messages, said, *(Message("tool", "result", answers=call.id) for call in said.calls)]

    @property
    def transcript(self):
        return [_convert_message(message) for message in self.recording.mark_side_calls()]

    @property
    def shown(self):
        messages = build_messages(select_main_conversation(self.transcript))
        return [message["content"] for message in messages], find_final_answer(self.transcript)


def test_titles_before_and_after_are_left_out():
    harness = Harness()
    harness.ask(TITLE, "A title", tools=())
    history = harness.ask(harness.ask(OPENING, "run"), "7")
    harness.ask([*history, Message("user", "Name this chat.")], "Another title", tools=())
    assert harness.shown == (["agent", "How many?", "run", "result", "7"], "7")
    assert len(harness.transcript) == 9


def test_a_sub_agent_is_left_out():
    harness = Harness()
    history = harness.ask(OPENING, "run")
    helper = [Message("system", "helper"), Message("user", "Count.")]
    harness.ask(harness.ask(harness.ask(helper, "run"), "run"), "3")
    harness.ask(history, "7")
    assert harness.shown == (["agent", "How many?", "run", "result", "7"], "7")


def test_an_agent_may_withdraw_its_tools_to_force_an_answer():
    harness = Harness()
    harness.ask(harness.ask(OPENING, "run"), "7", tools=())
    assert harness.shown == (["agent", "How many?", "run", "result", "7"], "7")


def test_a_conversation_goes_on_after_its_history_is_replaced():
    harness = Harness()
    harness.ask(OPENING, "run")
    harness.ask([OPENING[0], Message("user", "A summary")], "7")
    assert harness.shown == (["agent", "How many?", "run", "A summary", "7"], "7")


def test_without_tools_the_longest_conversation_is_the_agents():
    harness = Harness()
    history = harness.ask(OPENING, "A query", tools=())
    harness.ask([*history, Message("user", "Its rows")], "7", tools=())
    harness.ask(TITLE, "A title", tools=())
    assert harness.shown == (["agent", "How many?", "A query", "Its rows", "7"], "7")


def test_messages_are_in_openais_format():
    harness = Harness()
    harness.ask(harness.ask(OPENING, "run"), "7")
    _, _, reply, result, _ = build_messages(harness.transcript)
    (call,) = reply["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("run", {"x": 1})
    assert result == {"role": "tool", "content": "result", "tool_call_id": call["id"]}


def calling(name, **arguments):
    return {"tool_calls": [ToolUse(id="1", name=name, arguments=arguments)]}


@pytest.mark.parametrize(
    ("fields", "ending", "answer"),
    [
        ({"reasoning": "Perhaps 6."}, "finished", "It is 7."),
        ({"text": "<think>Perhaps 6.</think>\n7"}, "finished", "7"),
        ({"text": "<think>Perhaps 6."}, "finished", ""),
        ({"truncated": True}, "reply truncated", ""),
        ({}, "out of calls", ""),
        ({}, "context full", ""),
        (calling("run_sql", query="SELECT 7"), "finished", ""),
        (calling("final_answer", value=8), "finished", "8"),
        (calling("submit", answer="8", confidence=1), "finished", "8"),
        (calling("StructuredOutput", a=1, b=2), "finished", '{"a": 1, "b": 2}'),
        (calling("finish"), "finished", "It is 7."),
    ],
)
def test_the_final_answer_is_what_the_agent_ended_with(fields, ending, answer):
    earlier = TranscriptMessage(role="assistant", text="An earlier reply")
    last = TranscriptMessage(**{"role": "assistant", "text": "It is 7.", **fields})
    assert find_final_answer([earlier, last], ending) == answer
