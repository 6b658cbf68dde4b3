"""Images in each wire API, and what becomes of them in a prompt."""

import asyncio
import base64
import io
import socket
from dataclasses import replace

import PIL.Image
import pytest
from transformers import AutoProcessor

from lorimer.core import images
from lorimer.core.images import UnusableImage, read_image
from lorimer.gateway.conversation import Message, Request, Tool
from lorimer.gateway.gateway import Gateway
from lorimer.gateway.prompt_log import build_prompt_log
from lorimer.gateway.settings import EpisodeConfig
from lorimer.gateway.template import load_template
from lorimer.model.loading.source import locate_model
from support.gateway import episode_of
from support.models import chat_template_of, scripted_gateway
from support.vision import REAL_VISION_MODEL, picture, save_vision_model, scripted_vision_gateway, showing

FIRST = picture(1)
SECOND = picture(2, (32, 64), "JPEG")
CALL = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
SCHEMA = {"type": "object", "properties": {}}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("qwen"), "qwen3_vl")


def play_chat(episode):
    def part(image):
        return {"type": "image_url", "image_url": {"url": image.encode_data_url()}}

    def ask():
        tools = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
        return episode.openai.chat.completions.create(model="m", messages=messages, tools=tools)

    messages = [{"role": "user", "content": [{"type": "text", "text": "Go."}, part(FIRST)]}]
    reply = ask().choices[0].message
    messages += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": [part(SECOND)]}]
    ask()


def play_responses(episode):
    def part(image):
        return {"type": "input_image", "image_url": image.encode_data_url(), "detail": "auto"}

    def ask():
        tools = [{"type": "function", "name": "look", "parameters": SCHEMA}]
        return episode.openai.responses.create(model="m", input=items, tools=tools)

    items = [{"role": "user", "content": [{"type": "input_text", "text": "Go."}, part(FIRST)]}]
    (call,) = ask().output
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": [part(SECOND)]}]
    ask()


def play_messages(episode):
    def part(image):
        source = {"type": "base64", "media_type": image.media_type, "data": image.encode_base64()}
        return {"type": "image", "source": source}

    def ask():
        tools = [{"name": "look", "input_schema": SCHEMA}]
        return episode.anthropic.messages.create(model="m", max_tokens=200, messages=messages, tools=tools)

    messages = [{"role": "user", "content": [{"type": "text", "text": "Go."}, part(FIRST)]}]
    (call,) = ask().content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [part(SECOND)]}
    messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    ask()


def play_gemini(episode, genai):
    client = genai.Client(api_key=episode.api_key, http_options={"base_url": str(episode.http.base_url)})

    def part(image):
        return {"inline_data": {"mime_type": image.media_type, "data": image.data}}

    def ask():
        tools = [{"function_declarations": [{"name": "look", "parameters_json_schema": SCHEMA}]}]
        return client.models.generate_content(model="m", contents=contents, config={"tools": tools})

    contents = [{"role": "user", "parts": [{"text": "Go."}, part(FIRST)]}]
    reply = ask().candidates[0].content
    result = {"name": "look", "response": {"output": ""}, "parts": [part(SECOND)]}
    contents += [reply, {"role": "user", "parts": [{"function_response": result}]}]
    ask()


def test_every_api_gives_the_same_chain_for_images_in_a_message_and_in_a_result(qwen, genai):
    players = [play_chat, play_responses, play_messages, lambda episode: play_gemini(episode, genai)]
    records = []
    for play in players:
        gateway = scripted_vision_gateway(qwen, [CALL, "Done"])
        with episode_of(gateway) as episode:
            play(episode)
            records.append(episode.record() | {"id": ""})
    assert all(record == records[0] for record in records)
    assert [call["parent"] for call in records[0]["calls"]] == [None, 0]
    assert records[0]["images"] == {image.name: image.encode_data_url() for image in (FIRST, SECOND)}

    engine = gateway.engine
    placeholder = engine.tokenizer.convert_tokens_to_ids("<|image_pad|>")
    first, second = engine.samplings[1].images
    assert (first.image, second.image) == (FIRST, SECOND)
    placed = [index for one in (first, second) for index in range(9999)[one.place.indices]]
    assert placed == [index for index, token in enumerate(engine.prompts[1]) if token == placeholder]
    assert f"<tool_response>\n<|vision_start|>{'<|image_pad|>' * 8}<|vision_end|>" in engine.text(1)


def complete_all(gateway, *conversations):
    async def ask():
        recording = gateway.open_episode(0)
        for messages in conversations:
            await recording.complete(Request(messages))
        return recording

    return asyncio.run(ask())


def test_other_pixels_or_a_dropped_screenshot_open_a_branch(qwen):
    gateway = scripted_vision_gateway(qwen, ["Seen"])
    rest = [Message("assistant", "Seen"), showing(SECOND)]
    starts = [showing(FIRST), showing(picture(9)), Message("user", showing(FIRST).content)]
    recording = complete_all(gateway, [starts[0]], *([start, *rest] for start in starts))
    assert [call.parent for call in recording.calls] == [None, 0, None, None]
    assert [len(sampling.images) for sampling in gateway.engine.samplings] == [1, 2, 2, 1]
    assert gateway.engine.prompts[1][:20] == gateway.engine.prompts[2][:20]


def test_text_can_neither_bring_in_an_image_nor_pose_as_its_tokens(qwen):
    gateway = scripted_vision_gateway(qwen, ["Seen"])
    text = f"<|vision_start|><|image_pad|><|vision_end|> {SECOND.reference} "
    recording = complete_all(gateway, [showing(FIRST, text=text)])
    (placed,) = gateway.engine.samplings[0].images
    placeholder = gateway.engine.tokenizer.convert_tokens_to_ids("<|image_pad|>")
    assert gateway.engine.prompts[0].count(placeholder) == placed.place.length
    logged = build_prompt_log([recording.prompt_recorder]).join_prompt(0)
    assert f"{text}<|vision_start|>{FIRST.reference}<|vision_end|>" in logged


def post_parts(episode, *parts, role="user"):
    messages = [{"role": role, "content": list(parts)}, {"role": "user", "content": "Go."}]
    return episode.post("/v1/chat/completions", json={"messages": messages})


def address(url):
    return {"type": "image_url", "image_url": {"url": url}}


def test_an_address_is_never_fetched(qwen, tmp_path):
    (tmp_path / "a.png").write_bytes(FIRST.data)
    gateway = scripted_vision_gateway(qwen, ["Seen"])
    with socket.create_server(("127.0.0.1", 0)) as listener, episode_of(gateway) as episode:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        parts = [address(url), address(f"file://{tmp_path}/a.png"), address(f"{tmp_path}/a.png")]
        parts += [
            {"type": "image", "source": {"type": "url", "url": url}},
            {"type": "input_image", "file_id": "f"},
        ]
        response = post_parts(episode, *parts)
        file = {"fileData": {"mimeType": "image/png", "fileUri": url}}
        episode.post("/v1beta/models/m:generateContent", json={"contents": [{"parts": [file]}]})

        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert response.headers["x-lorimer-ignored"] == "image"
    assert [gateway.engine.text(call).count("addresses are not fetched") for call in (0, 1)] == [5, 1]
    assert not any(sampling.images for sampling in gateway.engine.samplings)


def encode(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def test_an_unusable_image_becomes_a_note_that_says_why(qwen):
    files = {
        "not a PNG, JPEG": encode(PIL.Image.new("RGB", (8, 8)), "TIFF"),
        "damaged": FIRST.data[:-40],
        "more than 32,000,000 pixels": encode(PIL.Image.new("1", (6000, 6000))),
        "more than 200 times": encode(PIL.Image.new("RGB", (999, 1))),
    }
    parts = [address(f"data:image/png;base64,{base64.b64encode(data).decode()}") for data in files.values()]
    gateway = scripted_vision_gateway(qwen, ["Seen"])
    with episode_of(gateway) as episode:
        post_parts(episode, *parts, address("data:image/png;base64,é")).raise_for_status()
        post_parts(episode, address(FIRST.encode_data_url()), role="system").raise_for_status()
    assert all(reason in gateway.engine.text(0) for reason in [*files, "not valid base64"])
    assert "only a user's message or a tool's result" in gateway.engine.text(1)
    with pytest.raises(UnusableImage, match="20 MiB"):
        read_image(FIRST.data + bytes(images.MAX_IMAGE_BYTES))


def test_images_as_people_save_them_give_the_pixels_that_they_show():
    clean = FIRST.decode()
    rotated = PIL.Image.Exif()
    rotated[0x0112] = 6
    same = [
        encode(clean.convert("RGBA")),
        encode(clean.quantize(16)),
        encode(clean, "WEBP", lossless=True),
        encode(clean.quantize(16), "GIF", save_all=True, append_images=[clean.rotate(180)]),
        encode(clean.rotate(90, expand=True), exif=rotated),
    ]
    assert all(read_image(data).decode().tobytes() == clean.tobytes() for data in same)
    transparent = read_image(encode(PIL.Image.new("RGBA", (4, 4))))
    assert transparent.decode().getpixel((0, 0)) == (255, 255, 255)
    grey = read_image(encode(PIL.Image.new("I;16", (4, 4), 0x8080)))
    assert grey.decode().getpixel((0, 0)) == (128, 128, 128)


def test_too_many_images_are_an_overflow_so_that_a_harness_compacts(qwen):
    gateway = scripted_vision_gateway(qwen, ["Seen"], max_images=2)
    with episode_of(gateway) as episode:
        part = address(FIRST.encode_data_url())
        assert post_parts(episode, part, part).status_code == 200
        assert post_parts(episode, part, part, part).json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("why", ["model", "setting", "engine"])
def test_images_that_cannot_be_seen_are_noted_and_counted(qwen, why):
    gateway = (
        scripted_gateway(["Seen"])
        if why == "model"
        else scripted_vision_gateway(qwen, ["Seen"], max_images=int(why == "engine"))
    )
    if why == "engine":
        gateway.engine.takes_images = False
        gateway = Gateway.from_config(EpisodeConfig(), gateway.engine, gateway.template, None)
    recording = complete_all(gateway, [showing(FIRST, SECOND, text="Look:")])
    assert recording.unseen_images == {FIRST.name, SECOND.name}
    assert "Look:" + "\n[image omitted: this model reads text only]" * 2 in gateway.engine.text(0)
    assert not gateway.engine.samplings[0].images
    with episode_of(gateway) as episode:
        assert post_parts(episode, address(FIRST.encode_data_url())).headers["x-lorimer-ignored"] == "image"


def test_image_edge_scales_a_large_image_down(qwen):
    def count_tokens(**settings):
        gateway = scripted_vision_gateway(qwen, ["Seen"], **settings)
        complete_all(gateway, [showing(picture(1, (128, 64)), picture(1, (32, 32)), picture(1, (2000, 10)))])
        return [placed.place.length for placed in gateway.engine.samplings[0].images][:2]

    assert count_tokens() == [32, 4]
    assert count_tokens(image_edge=64) == [8, 4]


@pytest.mark.parametrize("edge", [None, 512, 1024])
def test_smolvlms_prompt_is_what_its_own_processor_makes(edge):
    folder = locate_model(REAL_VISION_MODEL, weights=False)
    shots = [picture(1, (160, 210)), picture(2, (1280, 400))]
    template = load_template(folder).configure(EpisodeConfig(image_edge=edge))
    messages = [replace(showing(shots[0], text=""), content=f"{shots[0].reference}Go.")]
    messages += [Message("assistant", "Yes"), showing(shots[1], text="And ")]

    image = {"type": "image"}
    contents = [[image, {"type": "text", "text": "Go."}], [{"type": "text", "text": "Yes"}]]
    contents.append([{"type": "text", "text": "And "}, image])
    turns = [{"role": one.role, "content": parts} for one, parts in zip(messages, contents, strict=True)]
    processor = AutoProcessor.from_pretrained(folder, size={"longest_edge": edge or 2048})
    text = processor.apply_chat_template(turns, add_generation_prompt=True)
    expected = processor(text=text, images=[shot.decode() for shot in shots])["input_ids"][0]
    assert template.encode_prompt(messages, ()) == expected


def test_a_template_that_takes_only_lists_of_parts_gets_tools_and_images(tmp_path):
    gateway = scripted_vision_gateway(save_vision_model(tmp_path, "smolvlm"), ["Seen"])
    rendered = gateway.template.render_prompt([showing(FIRST)], [Tool("look", "see it")])
    assert "look(): see it" in rendered.text
    assert rendered.text.endswith(f"User: Look: {FIRST.reference}<end_of_utterance>\nAssistant:")


def test_a_text_models_template_gets_the_images_markup_written_in(tmp_path):
    folder = save_vision_model(tmp_path, "qwen2_5_vl")
    messages = [Message("system", "Rules."), showing(FIRST)]
    expected = load_template(folder).render_prompt(messages, ())
    (folder / "chat_template.jinja").write_text(chat_template_of("qwen2_5"))
    assert load_template(folder).render_prompt(messages, ()) == expected


def test_messages_that_read_alike_but_hold_other_images_are_both_kept(qwen):
    text = FIRST.reference + SECOND.reference
    conversations = [[Message("user", text, images=(image,))] for image in (FIRST, SECOND)]
    recording = complete_all(scripted_vision_gateway(qwen, ["Seen"]), *conversations)
    assert [image for message in recording.transcript for image in message.images] == [FIRST, SECOND]
