"""Formats that do not quote strings are read by the tool's JSON Schema."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorimer.gateway.conversation import Tool, ToolCall, make_text_schema
from lorimer.gateway.formats.fenced import Fenced
from lorimer.gateway.formats.native import Glm, QwenXml
from lorimer.gateway.formats.replies import ReplyFormat

STRING, INTEGER, NULL = ({"type": name} for name in ("string", "integer", "null"))
DEFINITIONS = {
    "$defs": {
        "Name": STRING,
        "a/b": INTEGER,
        "Level": {"$anchor": "level", "enum": [1, 2]},
        "Loop": {"anyOf": [INTEGER, {"$ref": "#/$defs/Loop"}, {"$ref": "#/$defs/Loop"}]},
    },
    "definitions": {"Count": {"$ref": "#/$defs/Level"}},
}
QWEN = QwenXml()
CALLS = {
    QWEN: "<tool_call>\n<function=set>\n<parameter=value>\n%s\n</parameter>\n</function>\n</tool_call>",
    Glm("glm47", ""): "<tool_call>set<arg_key>value</arg_key><arg_value>%s</arg_value></tool_call>",
    Fenced(): "```set\n%s\n```",
}


def read(text, tool_schema, tool_format):
    tool = Tool("set", "", {"required": ["value"], **tool_schema})
    (call,) = ReplyFormat(tool_format).read(CALLS[tool_format] % text, [tool]).calls
    return call.arguments["value"]


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": "string", "nullable": True}, "None", None),
        (STRING, "None", "None"),
        (STRING, '{"a": 1}', '{"a": 1}'),
        ({}, "12", "12"),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": [1, 2]}, "3", 3),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"enum": ["None", None]}, "None", "None"),
        ({"enum": ["auto", False]}, "False", False),
        ({"const": 2}, "2", 2),
        ({"const": None}, "None", None),
        ({"anyOf": [STRING, NULL]}, "None", None),
        ({"anyOf": [STRING, {"type": "array"}]}, '["a"]', ["a"]),
        ({"anyOf": [STRING, {"type": "array"}]}, "[ -f a ]", "[ -f a ]"),
        ({"oneOf": [{"const": 1}, {"const": "all"}]}, "1", 1),
        ({"anyOf": [STRING, {"type": "integer", "minimum": 100}]}, "12", "12"),
        ({"anyOf": [{"type": "string", "pattern": "^[a-z]+$"}, {"type": "number"}]}, "1.10", 1.1),
        ({"type": ["string", "number"]}, "1.10", "1.10"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"allOf": [INTEGER, {"minimum": 1}]}, "2", 2),
        ({"allOf": [{"type": ["string", "integer"]}, STRING]}, "2", "2"),
        ({"type": ["string", "null"], "not": NULL}, "None", "None"),
        ({"if": STRING, "then": {"const": "all"}, "else": INTEGER}, "2", 2),
        ({"$ref": "#/$defs/Name"}, "12", "12"),
        ({"$ref": "#/$defs/a~1b"}, "12", 12),
        ({"$ref": "#level"}, "2", 2),
        ({"$ref": "#/$defs/Loop"}, "2", 2),
        ({"allOf": [{"$ref": "#/definitions/Count"}]}, "2", 2),
        ({"anyOf": [{"$ref": "#/$defs/Name"}, NULL]}, "true", "true"),
        ({"items": INTEGER}, "[1]", [1]),
        ({"minimum": 0}, "1", 1),
        ({"type": "integer", "maximum": 9}, "12", 12),
        (INTEGER, "5.0", 5),
        (INTEGER, "many", "many"),
        ({"type": "array"}, "['a', {'b': True}]", ["a", {"b": True}]),
    ],
)
def test_a_value_gets_the_type_that_its_schema_asks_for(schema, text, expected):
    for tool_format in CALLS:
        value = read(text, {"properties": {"value": schema}, **DEFINITIONS}, tool_format)
        assert json.dumps(value) == json.dumps(expected)  # in Python, 1 == 1.0 == True


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/All", "$defs": {"All": {"properties": {"value": INTEGER}}}},
        {"allOf": [{"properties": {"other": STRING}}, {"properties": {"value": INTEGER}}]},
        {"oneOf": [{"properties": {"other": STRING}}, {"properties": {"value": INTEGER}}]},
        {"additionalProperties": INTEGER},
        {"patternProperties": {"^v": INTEGER, "^w": STRING}, "additionalProperties": STRING},
    ],
)
def test_an_argument_may_be_declared_outside_properties(schema):
    assert read("2", schema, QWEN) == 2


KEYWORDS = st.sampled_from(
    [
        "type",
        "enum",
        "const",
        "anyOf",
        "oneOf",
        "allOf",
        "not",
        "if",
        "then",
        "$ref",
        "$id",
        "$defs",
        "nullable",
        "pattern",
        "minimum",
        "maxLength",
        "properties",
        "patternProperties",
        "additionalProperties",
        "value",
    ]
)
SCHEMAS = st.recursive(
    st.sampled_from([None, True, 2, 2.5, "#", "#/properties/value", "#a", "(", "string", "integer"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=4),
)


@given(schema=st.dictionaries(KEYWORDS, SCHEMAS, max_size=4))
def test_a_malformed_schema_is_no_error(schema):
    assert read("2", {**schema, "properties": {"value": schema}}, QWEN) in (2, "2")


def test_a_pattern_that_would_backtrack_is_matched_quickly():
    schema = {"type": ["string", "number"], "pattern": r"^(\d+)+x$"}
    assert read("0." + "1" * 60, {"properties": {"value": schema}}, QWEN) == pytest.approx(1 / 9)
    assert read("1" * 60, {"properties": {"value": schema}}, QWEN) == float("1" * 60)


@pytest.mark.parametrize("tool_format", list(CALLS)[:2], ids=lambda one: one.name)
def test_a_value_may_hold_the_formats_own_closing_tags(tool_format):
    text = "sed 's|</parameter>|</arg_value>|; s|</function></tool_call>||' parser.py"
    assert read(text, make_text_schema("value"), tool_format) == text


@pytest.mark.parametrize(
    ("tool_format", "closing"), [(QwenXml(), "</parameter>"), (Glm("glm47", ""), "</arg_value>")]
)
def test_a_value_without_its_closing_tag_does_not_swallow_the_next(tool_format, closing):
    tools = [Tool("write", "", make_text_schema("path", "text"))]
    whole = ToolCall("write", {"path": "a", "text": "b"})
    written = tool_format.write(whole, tools)
    for broken in (written.replace(closing, "", 1), "".join(written.rsplit(closing, 1))):
        reply = ReplyFormat(tool_format).read(f"{broken}\n{written}", tools)
        assert (reply.content, reply.calls) == (broken, (whole,))


@pytest.mark.parametrize("schema", [make_text_schema("command"), {"additionalProperties": True}])
def test_a_fenced_object_may_hold_an_argument_that_the_tool_does_not_list(schema):
    reply = ReplyFormat(Fenced()).read('```run\n{"command": "ls", "wait": 5}\n```', [Tool("run", "", schema)])
    assert reply.calls[0].arguments == {"command": "ls", "wait": 5}
