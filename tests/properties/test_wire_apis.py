import asyncio
import json
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from properties.texts import NAMES, VALUES, near, with_a_part_replaced

from lorimer.gateway.apis.parsing import BadRequest, Fields, ParseCache
from lorimer.gateway.apis.registry import WIRE_APIS
from lorimer.gateway.conversation import Message, Reply, Request, Tool, ToolCall, make_text_schema
from support.models import scripted_gateway

WORDS = st.text(min_size=1, max_size=8)
OBJECTS = st.dictionaries(NAMES, VALUES, max_size=2)
CALLS = st.lists(st.builds(ToolCall, NAMES, OBJECTS, NAMES), max_size=3).map(tuple)
SAID = st.builds(Message, st.just("assistant"), st.text(max_size=8), CALLS)
ASKED = Message("user", "Go.")
USUAL = Request(
    [
        Message("system", "Be brief."),
        ASKED,
        Message("assistant", "So.", (ToolCall("run", {"command": "ls"}, "one"),)),
        Message("tool", "a b", answers="one"),
    ],
    (Tool("run", "run it", make_text_schema("command")),),
    max_tokens=9,
)


def for_chat(request):
    def item(message):
        calls = [
            {"id": one.id, "type": "function", "function": {"name": one.name, "arguments": as_text(one)}}
            for one in message.calls
        ]
        parts = [{"type": "text", "text": message.content}]
        return {"role": message.role, "content": parts, "tool_calls": calls, "tool_call_id": message.answers}

    tools = [{"type": "function", "function": described(tool, "parameters")} for tool in request.tools]
    return {"messages": list(map(item, request.messages)), "tools": tools, "max_tokens": request.max_tokens}


def for_messages(request):
    def item(message):
        if message.role == "tool":
            result = {"type": "tool_result", "tool_use_id": message.answers, "content": message.content}
            return {"role": "user", "content": [result]}
        calls = [
            {"type": "tool_use", "id": one.id, "name": one.name, "input": one.arguments}
            for one in message.calls
        ]
        return {"role": message.role, "content": [{"type": "text", "text": message.content}, *calls]}

    system, *others = request.messages
    return {
        "system": system.content,
        "messages": list(map(item, others)),
        "tools": [described(tool, "input_schema") for tool in request.tools],
        "max_tokens": request.max_tokens,
    }


def for_responses(request):
    def items(message):
        if message.role == "tool":
            yield {"type": "function_call_output", "call_id": message.answers, "output": message.content}
            return
        yield {"role": message.role, "content": [{"type": "input_text", "text": message.content}]}
        for one in message.calls:
            yield {"type": "function_call", "call_id": one.id, "name": one.name, "arguments": as_text(one)}

    system, *others = request.messages
    return {
        "instructions": system.content,
        "input": [item for message in others for item in items(message)],
        "tools": [{"type": "function", **described(tool, "parameters")} for tool in request.tools],
        "max_output_tokens": request.max_tokens,
    }


def for_gemini(request):
    def content(message):
        if message.role == "tool":
            result = {"id": message.answers, "name": "run", "response": {"output": message.content}}
            return {"role": "user", "parts": [{"functionResponse": result}]}
        calls = [
            {"functionCall": {"id": one.id, "name": one.name, "args": one.arguments}} for one in message.calls
        ]
        role = "model" if message.role == "assistant" else "user"
        return {"role": role, "parts": [{"text": message.content}, *calls]}

    system, *others = request.messages
    return {
        "systemInstruction": {"parts": [{"text": system.content}]},
        "contents": list(map(content, others)),
        "tools": [
            {"functionDeclarations": [described(tool, "parametersJsonSchema") for tool in request.tools]}
        ],
        "generationConfig": {"maxOutputTokens": request.max_tokens},
    }


def as_text(call):
    return json.dumps(call.arguments)


def described(tool, schema_field):
    return {"name": tool.name, "description": tool.description, schema_field: tool.schema}


BODIES = {"chat": for_chat, "messages": for_messages, "responses": for_responses, "gemini": for_gemini}
ECHOES = {
    "chat": lambda answer: {"messages": [answer["choices"][0]["message"]]},
    "messages": lambda answer: {"messages": [answer]},
    "responses": lambda answer: {"input": answer["output"]},
    "gemini": lambda answer: {"contents": [answer["candidates"][0]["content"]]},
}
in_each_api = pytest.mark.parametrize("api", WIRE_APIS, ids=lambda api: api.name)
gateway = cache(lambda: scripted_gateway(["```run\nls\n```"], context_tokens=1 << 20))


def read(api, body, parse_cache=None):
    """Return the parsed exchange, and what was ignored in it."""
    parse_cache = parse_cache or ParseCache()
    fields = parse_cache.parse_body(json.dumps(body).encode())
    return api.parse(api.routes[0].path, fields, parse_cache), fields.ignored


def outcome(parse, *arguments):
    try:
        return parse(*arguments)
    except BadRequest as error:
        return str(error)


@st.composite
def requests(draw):
    messages = [Message("system", draw(WORDS)), Message("user", draw(WORDS))]
    for said in draw(st.lists(SAID, max_size=3)):
        results = [Message("tool", draw(st.text(max_size=8)), answers=call.id) for call in said.calls]
        messages += [said, *results, *([ASKED] if not results or draw(st.booleans()) else [])]
    tools = draw(st.lists(st.builds(Tool, NAMES, WORDS, OBJECTS), max_size=2))
    return Request(messages, tuple(tools), draw(st.none() | st.integers(1, 99)))


@given(requests())
def test_a_growing_conversation_reads_the_same_in_every_api(whole):
    for api in WIRE_APIS:
        parse_cache = ParseCache()
        for end in range(2, len(whole.messages) + 1):
            request = replace(whole, messages=whole.messages[:end])
            exchange, _ = read(api, BODIES[api.name](request), parse_cache)
            assert exchange.request == request


@given(SAID, st.text(max_size=8))
def test_an_answer_that_is_sent_back_reads_as_what_was_said(said, reasoning):
    reply = Reply(replace(said, reasoning=reasoning), 3, 0, 2)
    for api in WIRE_APIS:
        exchange, _ = read(api, BODIES[api.name](USUAL) | {"thinking": {"type": "enabled"}})
        echoed, _ = read(api, ECHOES[api.name](exchange.format_reply(reply)))
        assert echoed.request.messages == [said]


@in_each_api
@given(data=st.data())
def test_a_damaged_request_is_answered_or_refused_whatever_came_before(api, data):
    kinds = st.sampled_from(["custom", "namespace", "reasoning", "document", "tool", "assistant", "none"])
    options = ("stop", "stop_sequences", "tool_choice", "stream_options", "thinking", "text", "n", "model")
    usual = BODIES[api.name](USUAL)
    parse_cache = ParseCache()
    body = data.draw(with_a_part_replaced(usual, VALUES | kinds).filter(lambda one: isinstance(one, dict)))
    body |= data.draw(st.dictionaries(st.sampled_from(options), VALUES, max_size=1))
    read(api, usual, parse_cache)
    fresh = outcome(read, api, body)
    later = outcome(read, api, body, parse_cache)
    if isinstance(fresh, str):
        assert later == fresh
        return
    fresh, fresh_ignored = fresh
    later, later_ignored = later
    assert (later.request, later_ignored) == (fresh.request, fresh_ignored)
    reply = asyncio.run(gateway().open_episode(0).complete(fresh.request))
    events = [line[6:] for line in fresh.format_stream(reply).splitlines() if line.startswith(b"data: {")]
    assert len(list(map(json.loads, events))) >= (1 if api.name == "gemini" else 2)


@in_each_api
def test_a_message_nested_deeper_than_python_compares_can_be_sent_twice(api):
    deep = "[" * 1010 + "]" * 1010
    parse_cache = ParseCache()
    items = f'[{{"role": "user", "content": "Go.", "parts": [{{"text": "Go."}}], "extra": {deep}}}]'
    for _ in range(2):
        body = Fields.parse(f'{{"messages": {items}, "input": {items}, "contents": {items}}}'.encode())
        assert api.parse(api.routes[0].path, body, parse_cache).request.messages == [ASKED]


FIRST = '{"m": [{"a": "b"}, 2], "n": []}'


@given(
    near([FIRST, FIRST.replace("2]", '2, "c"]')], *'{}[],:"1', "\\ud83d", "NaN", "1e999", "[" * 1100),
    st.sampled_from(["utf-8", "utf-8", "utf-8-sig", "utf-16", "latin-1"]),
)
@example('{"m": [{"a": "b"}, 2, "\\ud83d"]}', "utf-8")
def test_any_bytes_are_an_object_or_a_bad_request_whatever_came_before(text, encoding):
    data = text.encode(encoding, "replace")
    parse_cache = ParseCache()
    parse_cache.parse_body(FIRST.encode())
    assert outcome(lambda: parse_cache.parse_body(data).values) == outcome(lambda: Fields.parse(data).values)
