"""The Gemini API, called by Google's own client."""

import pytest

from lorimer.gateway.apis.gemini_schema import convert_schema

TWO_CALLS = "<think>Both.</think>On it.\n```look\nnote\n```\n```add\n2\n3\n```"
LOOK = {"name": "look", "parameters_json_schema": {"properties": {"path": {"type": "string"}}}}
ADD = {
    "name": "add",
    "parameters": {"type": "OBJECT", "properties": {"a": {"type": "INTEGER"}, "b": {"type": "INTEGER"}}},
}
SETTINGS = {
    "system_instruction": "Rule A.",
    "tools": [{"function_declarations": [LOOK, ADD]}],
    "thinking_config": {"include_thoughts": True},
}
GO = {"role": "user", "parts": [{"text": "Go."}]}
GENERATE = "/v1beta/models/m:generateContent"


@pytest.fixture
def connect(served, genai):
    def serve(*replies, key=None, **settings):
        episode, engine = served(*replies, **settings)
        options = {"base_url": str(episode.http.base_url)}
        return genai.Client(api_key=key or episode.api_key, http_options=options), episode, engine

    return serve


def ask(client, contents, config=None, stream=False):
    if not stream:
        return client.models.generate_content(model="m", contents=contents, config=config)
    (response,) = client.models.generate_content_stream(model="m", contents=contents, config=config)
    return response


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_and_parallel_calls_come_back_as_one_chain(connect, stream):
    client, episode, engine = connect(TWO_CALLS, "Done")
    first = ask(client, [GO], SETTINGS, stream)
    thinking, words, *_ = first.parts
    assert (thinking.thought, thinking.text, words.text) == (True, "Both.", "On it.")
    assert [(call.name, call.args) for call in first.function_calls] == [
        ("look", {"path": "note"}),
        ("add", {"a": 2, "b": 3}),
    ]

    # These results have no ids, and come in the other order.
    results = [
        {"function_response": {"name": "add", "response": {"sum": 5}}},
        {"function_response": {"name": "look", "response": {"output": 'a "plum"'}}},
    ]
    second = ask(
        client, [GO, first.candidates[0].content, {"role": "user", "parts": results}], SETTINGS, stream
    )
    assert (second.text, second.candidates[0].finish_reason) == ("Done", "STOP")
    assert engine.text(1).index('a "plum"') < engine.text(1).index('{"sum":5}')

    one, two = episode.calls()
    assert (one["completion_token_ids"], two["parent"]) == (engine.spell(TWO_CALLS), 0)
    usage = first.usage_metadata
    assert usage.prompt_token_count == len(one["prompt_token_ids"]) and usage.thoughts_token_count > 0
    assert usage.candidates_token_count + usage.thoughts_token_count == len(one["completion_token_ids"])


def test_the_clients_own_loop_calls_a_python_function_in_one_chain(connect):
    def double(number: int) -> int:
        """Double a number."""
        return 2 * number

    client, episode, engine = connect("```double\n21\n```", "It is 42.", "You are welcome.")
    chat = client.chats.create(model="m", config={"tools": [double]})
    assert chat.send_message("Double 21.").text == "It is 42."
    assert chat.send_message("Thanks.").text == "You are welcome."
    assert '{"result":42}' in engine.text(1)
    assert episode.parents() == [None, 0, 1]


def test_thinking_is_left_out_unless_asked_for(connect):
    client, _, _ = connect("<think>Hm.</think>Yes")
    assert [part.text for part in ask(client, "Go.").parts] == ["Yes"]


def test_a_cap_cuts_the_reply_and_a_stop_sequence_ends_it(connect):
    client, _, _ = connect("one two three", "one two three")
    assert ask(client, "Go.", {"max_output_tokens": 2}).candidates[0].finish_reason == "MAX_TOKENS"
    assert ask(client, "Again.", {"stop_sequences": [" two"]}).text == "one"


def test_calls_can_be_turned_off(connect):
    client, _, _ = connect(TWO_CALLS)
    off = {"tool_config": {"function_calling_config": {"mode": "NONE"}}}
    assert not ask(client, "Go.", SETTINGS | off).function_calls


def test_tokens_are_counted_with_or_without_the_rest_of_a_request(connect):
    client, episode, _ = connect("Yes", "No")
    counted = client.models.count_tokens(model="m", contents="Go.").total_tokens
    assert counted == ask(client, "Go.").usage_metadata.prompt_token_count

    request = {"contents": [GO], "systemInstruction": {"parts": [{"text": "Rule A."}]}}
    nested = episode.post("/v1beta/models/m:countTokens", json={"generateContentRequest": request}).json()
    usage = episode.post(GENERATE, json=request).json()["usageMetadata"]
    assert nested["totalTokens"] == usage["promptTokenCount"] > counted


@pytest.mark.parametrize(
    ("settings", "config", "status", "words"),
    [
        ({"key": "wrong"}, {}, "UNAUTHENTICATED", "belongs to no open episode"),
        ({"context_tokens": 5}, {}, "INVALID_ARGUMENT", "exceeds the maximum number of tokens allowed (4)"),
        ({}, {"candidate_count": 2}, "INVALID_ARGUMENT", "generationConfig.candidateCount"),
        ({}, {"cached_content": "cachedContents/a"}, "INVALID_ARGUMENT", "send the whole conversation"),
    ],
)
def test_the_client_reads_an_error(connect, genai, settings, config, status, words):
    client, _, engine = connect("a", **settings)
    with pytest.raises(genai.errors.ClientError) as caught:
        ask(client, "Go.", config)
    assert caught.value.status == status and words in caught.value.message
    assert engine.prompts == []


def test_what_is_not_honoured_is_listed(connect, genai):
    client, _, engine = connect("a")
    image = genai.types.Part.from_bytes(data=b"pixels", mime_type="image/png")
    response = ask(client, ["Look.", image], {"top_k": 3, "tools": [{"google_search": {}}]})
    ignored = response.sdk_http_response.headers["x-lorimer-ignored"]
    assert ignored == "generationConfig.topK, hosted tools, image"
    assert "Look.\n[image omitted" in engine.text(0)


def test_the_key_may_be_in_the_address(served):
    episode, _ = served("a")
    assert episode.http.post(f"{GENERATE}?key={episode.api_key}", json={"contents": [GO]}).status_code == 200


def test_googles_own_kind_of_schema_is_shown_as_json_schema():
    names = {"type": "ARRAY", "items": {"any_of": [{"type": "STRING"}]}, "minItems": "1", "nullable": True}
    schema = {"type": "OBJECT", "properties": {"file_names": names}, "property_ordering": ["file_names"]}
    assert convert_schema(schema) == {
        "type": "object",
        "properties": {
            "file_names": {"type": ["array", "null"], "items": {"anyOf": [{"type": "string"}]}, "minItems": 1}
        },
    }
