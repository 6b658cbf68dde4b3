import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st
from properties.texts import NAMES, VALUES, near

from lorimer.gateway.conversation import Message, Tool, ToolCall, make_text_schema
from lorimer.gateway.formats.fenced import Fenced
from lorimer.gateway.formats.native import CONTROL_TAGS, NATIVE_FORMATS, Llama, QwenJson
from lorimer.gateway.formats.replies import ReplyFormat

FORMATS = {one.name: one for one in (Fenced(), *NATIVE_FORMATS)}
TOOLS = (Tool("run", "run it", make_text_schema("command")),)
CALL = ToolCall("run", {"command": "ls"})
KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
WORDS = (
    *CONTROL_TAGS,
    *'{}[]":,;',
    "```",
    "````",
    "run",
    "<function=run>",
    "</function>",
    "<parameter=command>",
)
in_each_format = pytest.mark.parametrize("tool_format", FORMATS.values(), ids=FORMATS)


@in_each_format
@given(
    calls=st.dictionaries(NAMES, st.dictionaries(NAMES, VALUES, max_size=3), min_size=1, max_size=3),
    words=st.sampled_from(["", "I will look.", "Two\nlines"]),
    reasoning=st.sampled_from(["", "Why not?"]),
)
def test_arguments_of_any_type_survive_being_written_and_read(tool_format, calls, words, reasoning):
    tools = [
        Tool(
            name,
            "",
            {"properties": {key: {"type": KINDS.get(type(one), "null")} for key, one in own.items()}},
        )
        for name, own in calls.items()
    ]
    replies = ReplyFormat(tool_format, ("<think>\n", "\n</think>\n\n"))
    said = Message("assistant", words, tuple(ToolCall(*call) for call in calls.items()), reasoning)
    read = replies.read(replies.write(said, tools), tools)
    assert (read.calls, read.reasoning) == (said.calls, reasoning)
    assert read.content == ("" if isinstance(tool_format, Llama) else words)


@in_each_format
@given(data=st.data(), schema=st.dictionaries(st.sampled_from(["properties", "required"]), VALUES))
def test_any_reply_is_words_and_calls_that_can_be_sent_on(tool_format, data, schema):
    written = tool_format.write(CALL, TOOLS)
    tools = [Tool("run", "", make_text_schema("command") | schema)]
    text = data.draw(near([written, f"{written}\nAnd:\n{written}"], *WORDS))
    whole, first = (ReplyFormat(tool_format).read(text, tools, most) for most in (None, 1))
    assert first.calls == whole.calls[:1] and whole.written == text
    assert whole.calls or whole.content == text or text.lstrip().startswith("<think>")
    for call in whole.calls:
        assert call.name and orjson.loads(orjson.dumps(call.arguments)) == call.arguments


@pytest.mark.parametrize("tool_format", [Fenced(), QwenJson(), Llama()], ids=lambda one: one.name)
@given(data=st.data())
def test_a_format_that_quotes_can_carry_its_own_markup(tool_format, data):
    call = ToolCall("run", {"command": data.draw(near([tool_format.write(CALL, TOOLS)], *WORDS))})
    assert ReplyFormat(tool_format).read(tool_format.write(call, TOOLS), TOOLS).calls == (call,)


# A model that is stuck repeats itself. Each of these takes many minutes if it is read again from each repeat.
@pytest.mark.parametrize(
    ("name", "start", "repeated", "end"),
    [
        ("fenced", "", "```run\n", ""),
        ("fenced", "```run\n", " ", "."),
        ("hermes", "", '<tool_call>{"\n', ""),
        ("qwen3_coder", "", "<tool_call><function=run>", ""),
        ("qwen3_coder", "<tool_call><function=run>", "<parameter=", "</function></tool_call>"),
        ("qwen3_coder", "<tool_call><function=run>", "<parameter=a>", "</function></tool_call>"),
        ("glm47", "", "<tool_call>run", ""),
        ("glm47", "<tool_call>run", "<arg_key>a</arg_key><arg_value>", "</tool_call>"),
    ],
)
def test_a_megabyte_of_calls_that_never_close_is_words(name, start, repeated, end):
    text = start + repeated * (1_000_000 // len(repeated)) + end
    reply = ReplyFormat(FORMATS[name]).read(text, TOOLS)
    assert (reply.content, reply.calls) == (text, ())
