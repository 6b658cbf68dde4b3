"""A reply that a limit on tokens cuts short is labelled so in every API and record."""

import asyncio

import pytest
from aiohttp import web

from lorimer.gateway.conversation import Message, Request, Tool, make_text_schema
from lorimer.gateway.external import ExternalModel
from lorimer.gateway.relay import Relay
from lorimer.gateway.settings import EndpointConfig
from support.gateway import serving
from support.models import scripted_gateway

WHOLE = "```bash\nls\n```\n"
TWO_CALLS = f"{WHOLE}```bash\nrm -r /tmp/build\n```"
CAP = len(WHOLE) + 12
SCHEMA = make_text_schema("command")
GO = [{"role": "user", "content": "Go."}]


def test_chat_says_length_after_a_whole_call(served):
    episode, _ = served(TWO_CALLS, reply_tokens=CAP)
    tools = [{"type": "function", "function": {"name": "bash", "parameters": SCHEMA}}]
    create = episode.openai.chat.completions.create
    (choice,) = create(model="any", messages=GO, tools=tools).choices
    assert (choice.finish_reason, len(choice.message.tool_calls)) == ("length", 1)
    *_, last = create(model="any", messages=GO, tools=tools, stream=True)
    assert last.choices[0].finish_reason == "length"


def test_messages_says_max_tokens_after_a_whole_call(served):
    episode, _ = served(TWO_CALLS)
    request = {
        "model": "any",
        "messages": GO,
        "max_tokens": CAP,
        "tools": [{"name": "bash", "input_schema": SCHEMA}],
    }
    with episode.anthropic.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    for answer in (streamed, episode.anthropic.messages.create(**request)):
        assert (answer.stop_reason, answer.content[-1].input) == ("max_tokens", {"command": "ls"})


def test_responses_says_incomplete_after_a_whole_call(served):
    episode, _ = served(TWO_CALLS, reply_tokens=CAP)
    request = {
        "model": "any",
        "input": GO,
        "tools": [{"type": "function", "name": "bash", "parameters": SCHEMA}],
    }
    *_, last = episode.openai.responses.create(**request, stream=True)
    assert last.type == "response.incomplete"
    for answer in (last.response, episode.openai.responses.create(**request)):
        assert (answer.status, answer.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        statuses = {item.type: item.status for item in answer.output}
        assert statuses == {"message": "incomplete", "function_call": "completed"}


def test_the_record_marks_a_cut_call_but_not_one_that_just_fits_or_meets_a_stop(served):
    episode, _ = served("Done.")
    for limits in ({"max_tokens": 5}, {"max_tokens": 6}, {"max_tokens": 5, "stop": "n"}):
        episode.openai.chat.completions.create(model="any", messages=GO, **limits)
    assert [call["truncated"] for call in episode.record()["calls"]] == [True, False, False]


def _chat_answer(arguments):
    calls = [{"function": {"name": "bash", "arguments": text}} for text in arguments]
    return {"choices": [{"finish_reason": "length", "message": {"tool_calls": calls}}]}


def _messages_answer(inputs):
    blocks = [{"type": "tool_use", "name": "bash", "input": one} for one in inputs]
    return {"stop_reason": "max_tokens", "content": blocks}


@pytest.mark.parametrize(
    ("api", "answer"),
    [
        ("openai", _chat_answer(['{"command": "ls"}', '{"command": "rm -r /tmp'])),
        ("anthropic", _messages_answer([{"command": "ls"}, {"command": "rm -r /tmp"}])),
    ],
)
def test_an_external_models_cut_call_is_not_passed_on_or_taught_as_an_ending(api, answer):
    async def respond(request):
        return web.json_response(answer)

    application = web.Application()
    application.router.add_post("/v1/{route:.*}", respond)
    request = Request([Message("user", "Go.")], (Tool("bash", "", SCHEMA),))
    with serving(application) as url:
        model = ExternalModel(EndpointConfig(url=f"{url}/v1", model="any", api=api), "endpoint")

        async def teacher(request):
            return (await model.ask(request)).message

        relayed = Relay(model.ask, 100, 1000).open_episode(0)
        taught = scripted_gateway([]).open_episode(0, reply_writer=teacher)
        for recording in (relayed, taught):
            reply = asyncio.run(recording.complete(request))
            assert [call.arguments for call in reply.message.calls] == [{"command": "ls"}]
            assert reply.finish == "length"
