"""Screenshots, and episodes that show them. No model is involved."""

import io
import random

import PIL.Image
import PIL.ImageDraw

from lorimer.core.images import ImagePlace, read_image
from lorimer.core.records.calls import ModelCall
from lorimer.core.records.episodes import Episode
from lorimer.core.records.texts import LoggedCall, PromptLog, ToolUse, TranscriptMessage

SMALL = (160, 210)
LARGE = (1280, 720)
IMAGE_TOKENS = 4
_WORDS = ["click", "the", "button", "search", "flight", "from", "inbox", "reply", "order", "total", "next"]


def make_screenshot(seed, size=SMALL):
    """Return a page that is full of small text, under a yellow heading."""
    rng = random.Random(seed)
    width, height = size
    pixels = PIL.Image.new("RGB", size, "white")
    draw = PIL.ImageDraw.Draw(pixels)
    draw.rectangle((0, 0, width, 30), "yellow")
    draw.text((4, 8), f"Click on button {seed}.", "black")
    for top in range(40, height, 40):
        draw.text((4, top), " ".join(rng.choices(_WORDS, k=width // 40)), "black")
        left = rng.randrange(width - 60)
        draw.rectangle((left, top + 16, left + 60, top + 32), "lightblue", "navy")
    file = io.BytesIO()
    pixels.save(file, "PNG", compress_level=1)
    return read_image(file.getvalue())


def make_gui_episode(first, *later, task="click", reward=1.0, remark="", **fields):
    """The task comes with the first image, and each click's result with another. `remark` ends the task."""
    request = f"Look: {first.reference} Now click.{remark}"
    transcript = [TranscriptMessage(role="user", text=request, images=[first.name])]
    for number, image in enumerate(later):
        click = ToolUse(id=f"c{number}", name="click", arguments={"x": number})
        transcript += [
            TranscriptMessage(role="assistant", text="", tool_calls=[click], call=number),
            TranscriptMessage(
                role="tool", text=f"clicked\n{image.reference}", answers=click.id, images=[image.name]
            ),
        ]
    transcript.append(TranscriptMessage(role="assistant", text="Done", call=len(later)))

    calls = []
    logged_calls = []
    for number, image in enumerate([first, *later]):
        parent = number - 1 if number else None
        tokens = {
            "added_token_ids": [1, *[9] * IMAGE_TOKENS, 2],
            "completion_token_ids": [3],
            "logprobs": [-0.5],
        }
        calls.append(ModelCall(parent=parent, images=[ImagePlace(image.name, 1, IMAGE_TOKENS)], **tokens))
        counts = {"prompt_tokens": 7 * number + 6, "reply_tokens": 1}
        logged_calls.append(
            LoggedCall(parent=parent, purpose="act", tool_list=0, pieces=[number], cut_by=None, **counts)
        )
    pieces = [f"<|user|>{message.text}<|assistant|>" for message in transcript if message.images]
    return Episode(
        **{"task": task, "harness": "S0T0O0C0W0", "reward": reward, "ending": "finished"} | fields,
        calls=calls,
        transcript=transcript,
        prompt_log=PromptLog(calls=logged_calls, pieces=pieces, tool_lists=[[]]),
        images={image.name: image for image in (first, *later)},
    )


def measure_images(locator):
    """Wait for a page's images, and return the width that each has and the width at which it is drawn."""
    return locator.evaluate_all("""images => Promise.all(images.map(async (image) => {
        image.loading = "eager";
        await image.decode();
        await new Promise((resolve) => setTimeout(resolve));
        return [image.naturalWidth, image.clientWidth];
    }))""")
