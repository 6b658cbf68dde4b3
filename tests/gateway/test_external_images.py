"""Images on their way to an external model, through the makers' own clients."""

import asyncio

import pytest

from lorimer.core.errors import InfrastructureError
from lorimer.gateway.conversation import Message, Request, ToolCall
from lorimer.gateway.external import ExternalModel, RequestRefused
from lorimer.gateway.recording import ContextFull
from lorimer.gateway.relay import Relay
from lorimer.gateway.settings import EndpointConfig
from support.screenshots import make_screenshot
from support.writers import endpoint

FIRST = make_screenshot(1)
SECOND = make_screenshot(2)
OMITTED = "[image omitted: this model reads text only]"
REQUEST = Request(
    [
        Message("user", f"{FIRST.reference} is not {SECOND.reference}", images=(FIRST,)),
        Message("assistant", "", (ToolCall("look", {}, "a"), ToolCall("wait", {}, "b"))),
        Message("tool", f"seen{SECOND.reference}\n", answers="a", images=(SECOND,)),
        Message("tool", "waited", answers="b"),
    ]
)


def connect(server, **settings):
    return ExternalModel(EndpointConfig(url=server.url, model="m", **settings), "warm_start.teacher")


def play(model):
    recording = Relay(model.ask, 100, 10_000).open_episode(0)
    asyncio.run(recording.complete(REQUEST))
    return recording


def text(words):
    return {"type": "text", "text": words}


def refusing_images(status, message):
    return lambda request: (status, message) if "base64" in str(request) else "OK"


def test_openai_gets_a_results_image_after_the_last_result():
    def image(one):
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{one.encode_base64()}"}}

    with endpoint(["OK"]) as server:
        assert not play(connect(server)).unseen_images
    user, _, *rest = server.requests[0]["messages"]
    assert user["content"] == [image(FIRST), text(f" is not {SECOND.reference}")]
    assert rest == [
        {"role": "tool", "content": "seen[an image, which follows the tool results]\n", "tool_call_id": "a"},
        {"role": "tool", "content": "waited", "tool_call_id": "b"},
        {"role": "user", "content": [text("From the result of the tool call a:"), image(SECOND)]},
    ]


def test_anthropic_gets_a_results_image_inside_it():
    def image(one):
        return {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": one.encode_base64()},
        }

    with endpoint(["OK"]) as server:
        play(connect(server, api="anthropic"))
    user, _, seen, waited = (message["content"] for message in server.requests[0]["messages"])
    assert user == [image(FIRST), text(f" is not {SECOND.reference}")]
    assert seen == [{"type": "tool_result", "tool_use_id": "a", "content": [text("seen"), image(SECOND)]}]
    assert waited == [{"type": "tool_result", "tool_use_id": "b", "content": "waited"}]


@pytest.mark.parametrize(
    ("api", "status", "message"),
    [
        ("openai", 400, "unknown variant, expected `text`"),
        ("openai", 404, "No endpoints found that support image input"),
        ("anthropic", 500, "image input is not supported"),
    ],
)
def test_an_endpoint_that_refuses_images_gets_notes_from_then_on(api, status, message):
    with endpoint(refusing_images(status, message)) as server:
        model = connect(server, api=api)
        assert play(model).unseen_images == {FIRST.name, SECOND.name}
        server.requests.clear()
        assert play(model).unseen_images == {FIRST.name, SECOND.name}
    (request,) = server.requests
    assert str(request).count(OMITTED) == 2


def test_the_setting_decides_without_a_trial():
    with endpoint(refusing_images(400, "m is not a multimodal model")) as server:
        assert len(play(connect(server, images=False)).unseen_images) == 2
        with pytest.raises(
            RequestRefused, match=r"not a multimodal.*set warm_start\.teacher\.images to false"
        ):
            play(connect(server, images=True))
    assert len(server.requests) == 2


def test_no_other_failure_makes_a_model_blind():
    script = [(400, "maximum context length"), (401, "wrong key"), 400, 400, "OK", (400, "too many")]
    with endpoint(script) as server:
        model = connect(server)
        for error in (ContextFull, InfrastructureError, RequestRefused):
            with pytest.raises(error):
                play(model)
        assert not play(model).unseen_images
        with pytest.raises(RequestRefused, match="may be too many or too large"):
            play(model)
    assert len(server.requests) == len(script)
