import asyncio

import pytest

from lorimer.gateway.conversation import Message, Request, Tool, make_text_schema
from lorimer.gateway.external import ExternalReply
from lorimer.gateway.prompt_log import build_prompt_log
from lorimer.gateway.recording import Budget
from lorimer.gateway.relay import Relay
from support.models import CHATML, chat_template_of, scripted_gateway

TOOLS = (Tool("bash", "run it <|im_end|>", make_text_schema("command")),)
OPENING = [Message("system", "Be brief."), Message("user", "Go.")]


def ask(recording, messages, tools=TOOLS, **options):
    return asyncio.run(recording.complete(Request(list(messages), tools, **options))).message


@pytest.mark.parametrize("template", [CHATML, chat_template_of("qwen3")], ids=["chatml", "qwen3"])
@pytest.mark.parametrize(
    "options", [{}, {"max_tokens": 4}, {"stop": ("ch d",)}], ids=["ended", "cut", "stopped"]
)
def test_the_logged_text_is_what_the_engine_was_given(template, options):
    gateway = scripted_gateway(["touch done"], template)
    recording = gateway.open_episode(0)
    messages = list(OPENING)
    for observation in ("one <|im_start|>", "", "two\r\n\u2028é"):
        messages += [ask(recording, messages, **options), Message("tool", observation)]
    ask(recording, [*OPENING, Message("user", "Earlier turns: none"), *messages[-2:]], tools=())

    log = build_prompt_log([recording.prompt_recorder])
    assert [log.join_prompt(index) for index in range(4)] == [
        gateway.engine.text(index) for index in range(4)
    ]
    assert [call.parent for call in log.calls] == [None, 0, 1, None]
    assert [call.prompt_tokens for call in log.calls] == list(map(len, gateway.engine.prompts))
    offered = [[tool.name for tool in log.tool_lists[call.tool_list]] for call in log.calls]
    assert offered == [["bash"], ["bash"], ["bash"], []]


def test_the_steps_of_a_task_share_one_log():
    gateway = scripted_gateway(["done"])
    recordings = [gateway.open_episode(seed) for seed in range(2)]
    for step, recording in enumerate(recordings):
        messages = [Message("user", f"Step {step}.")]
        ask(recording, [*messages, ask(recording, messages), Message("user", "Go on.")])

    log = build_prompt_log([recording.prompt_recorder for recording in recordings])
    assert [call.parent for call in log.calls] == [None, 0, None, 2] and len(log.tool_lists) == 1
    assert log.join_prompt(3) == gateway.engine.text(3)


def test_a_harness_that_rewrites_its_history_at_every_call_is_logged_about_once():
    gateway = scripted_gateway(["ok"], context_tokens=100_000)
    recording = gateway.open_episode(0)
    rules = "\n".join(f"Rule number {number}." for number in range(800))
    for turn in range(10):
        ask(recording, [Message("system", f"It is turn {turn}.\n{rules}"), Message("user", "Go.")])

    log = build_prompt_log([recording.prompt_recorder])
    assert log.join_prompt(9) == gateway.engine.text(9)
    assert sum(map(len, log.pieces)) < 1.5 * len(log.join_prompt(0))


@pytest.mark.parametrize(
    ("limits", "asked", "cut_by"),
    [
        ({}, None, None),
        ({"reply_tokens": 5}, None, "reply_tokens"),
        ({"reply_tokens": 5}, 5, "reply_tokens"),
        ({"reply_tokens": 5}, 32_000, "reply_tokens"),
        ({}, 5, "harness"),
        ({"budget": Budget(tokens=5)}, 50, "max_tokens"),
        ({"context_tokens": 60}, None, "context_tokens"),
    ],
)
def test_a_cut_names_the_limit_that_was_reached(limits, asked, cut_by):
    recording = scripted_gateway(["x" * 80], **limits).open_episode(0)
    ask(recording, OPENING, tools=(), max_tokens=asked)
    assert build_prompt_log([recording.prompt_recorder]).calls[0].cut_by == cut_by


@pytest.mark.parametrize(("output_tokens", "cut_by"), [(100, "reply_tokens"), (40, "server")])
def test_an_external_model_logs_its_tools_and_cuts_but_no_rendered_text(output_tokens, cut_by):
    async def answer(request):
        return ExternalReply(Message("assistant", "Well"), 30, output_tokens, is_cut=True)

    recording = Relay(answer, reply_tokens=100, context_tokens=1000).open_episode(0)
    ask(recording, [*OPENING, ask(recording, OPENING), Message("user", "Go on.")])
    log = build_prompt_log([recording.prompt_recorder])
    assert [call.cut_by for call in log.calls] == [cut_by, cut_by]
    assert log.pieces == [] and log.tool_lists[0][0].description == TOOLS[0].description
