"""Every wire API in the registry passes these tests. A new API needs one entry in CLIENTS."""

from dataclasses import dataclass

import pytest

from lorimer.gateway.apis import registry
from lorimer.gateway.apis.base import ApiError, Route
from lorimer.gateway.apis.chat import ChatApi
from lorimer.gateway.recording import Budget

QUESTION = [{"role": "user", "content": "Go."}]


@dataclass(frozen=True)
class Client:
    """A Client says how an API's own clients ask the question "Go."."""

    path: str
    key_header: str
    key_prefix: str
    body: dict
    counting_path: str | None = None
    streaming_path: str | None = None

    def stream(self, episode):
        return self.post(episode, self.body | {"stream": True}, self.streaming_path)

    def post(self, episode, body=None, path=None, key=None):
        headers = {self.key_header: self.key_prefix + (key or episode.api_key)}
        return episode.http.post(path or self.path, headers=headers, json=self.body if body is None else body)


CLIENTS = {
    "chat": Client("/v1/chat/completions", "authorization", "Bearer ", {"messages": QUESTION}),
    "responses": Client("/v1/responses", "authorization", "Bearer ", {"input": QUESTION}),
    "messages": Client(
        "/v1/messages", "x-api-key", "", {"messages": QUESTION}, counting_path="/v1/messages/count_tokens"
    ),
    "gemini": Client(
        "/v1beta/models/org/model:generateContent",
        "x-goog-api-key",
        "",
        {"contents": [{"parts": [{"text": "Go."}]}]},
        counting_path="/v1beta/models/org/model:countTokens",
        streaming_path="/v1beta/models/org/model:streamGenerateContent?alt=sse",
    ),
}


@pytest.fixture(params=registry.WIRE_APIS, ids=lambda api: api.name)
def api(request):
    return request.param


@pytest.fixture
def client(api):
    return CLIENTS[api.name]


def test_a_call_is_answered_and_recorded_once_whether_streamed_or_not(served, client):
    episode, engine = served("Hello there", "Another sample")
    whole = client.post(episode)
    assert whole.status_code == 200 and "Hello there" in str(whole.json())

    streamed = client.stream(episode)
    assert streamed.headers["content-type"].startswith("text/event-stream")
    assert "Hello there" in streamed.text
    assert episode.parents() == [None]
    assert engine.text(0) == "<|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\n"


def test_errors_have_the_apis_own_format_and_are_not_retried(served, api, client):
    def describe_shape(value):
        return {key: describe_shape(item) for key, item in value.items()} if isinstance(value, dict) else None

    episode, engine = served("a", budget=Budget(calls=0))
    failures = [
        (401, client.post(episode, key="wrong")),
        (400, client.post(episode, body={})),
        (400, client.post(episode)),
        (405, episode.http.get(client.path)),
    ]
    expected_shape = describe_shape(api.format_error(ApiError(400, "invalid_request", "no")))
    for status, response in failures:
        assert (response.status_code, response.headers["x-should-retry"]) == (status, "false")
        assert describe_shape(response.json()) == expected_shape
    assert engine.prompts == []


def test_a_full_context_is_reported_and_nothing_is_sampled(served, client):
    episode, engine = served("a", context_tokens=5)
    for response in (client.post(episode), client.stream(episode)):
        assert "error" in response.text and "tokens" in response.text
    assert engine.prompts == []


def test_a_counting_route_gives_the_prompts_length_and_samples_nothing(served, api, client):
    counting_routes = [route for route in api.routes if route.format_token_count]
    assert bool(counting_routes) == bool(client.counting_path)
    for route in counting_routes:
        episode, engine = served("a")
        counted = client.post(episode, path=client.counting_path).json()
        assert engine.prompts == []
        client.post(episode)
        assert counted == route.format_token_count(len(engine.prompts[0]))


def test_an_api_with_its_own_routes_key_and_errors_needs_only_an_entry_in_the_registry(served, monkeypatch):
    class OtherApi(ChatApi):
        name = "other"
        routes = (
            Route("/other/[^/]+:generate"),
            Route("/other/[^/]+:count", format_token_count=lambda count: {"total": count}),
        )

        def claims(self, request):
            return request.path.startswith("/other/")

        def find_keys(self, request):
            return [request.query.get("key", "")]

        def format_error(self, error):
            return {"problem": error.code}

    monkeypatch.setattr(registry, "WIRE_APIS", (*registry.WIRE_APIS, OtherApi()))
    episode, engine = served("a")

    def post(action, key=episode.api_key):
        return episode.http.post(f"/other/model:{action}?key={key}", json={"messages": QUESTION})

    assert post("generate").status_code == 200
    assert post("count").json() == {"total": len(engine.prompts[0])}
    assert post("generate", key="wrong").json() == {"problem": "invalid_api_key"}
    assert post("embed").json() == {"problem": "not_found"}
