"""This module makes a group of episodes in which each turn adds a screenshot, and keeps all earlier ones.

The episodes share their first screenshot and no other. Pixels do not affect the time, so they are random.
"""

import asyncio
import io
import random
from collections.abc import Sequence

import PIL.Image

from lorimer.core.images import Image, read_image
from lorimer.core.records.episodes import Episode
from lorimer.gateway.conversation import Message, Request, Tool, ToolCall, make_text_schema
from lorimer.gateway.gateway import Gateway
from lorimer.gateway.settings import EpisodeConfig
from lorimer.gateway.template import ChatTemplate
from lorimer.inference.engine import Generation, Sampling

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_EDGE = 512
GROUP_SIZE = 4
TURNS = 10
_SCREEN = (160, 210)
_TOOLS = (Tool("click", "click a pixel", make_text_schema("x", "y")),)


class _NoEngine:
    takes_images = True

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Generation:
        raise AssertionError("the replies are written, not sampled")


def make_group(template: ChatTemplate) -> list[Episode]:
    gateway = Gateway.from_config(EpisodeConfig(image_edge=IMAGE_EDGE), _NoEngine(), template, None)
    first_screenshot = _make_screenshot(random.Random(0))
    return [asyncio.run(_play(gateway, first_screenshot, seed)) for seed in range(1, GROUP_SIZE + 1)]


async def _play(gateway: Gateway, first_screenshot: Image, seed: int) -> Episode:
    rng = random.Random(seed)

    async def click_somewhere(request: Request) -> Message:
        arguments = {"x": str(rng.randrange(_SCREEN[0])), "y": str(rng.randrange(_SCREEN[1]))}
        return Message("assistant", "", (ToolCall("click", arguments),))

    recording = gateway.open_episode(seed, reply_writer=click_somewhere)
    messages = [Message("user", f"Book the flight.{first_screenshot.reference}", images=(first_screenshot,))]
    for _ in range(TURNS):
        reply = (await recording.complete(Request(list(messages), _TOOLS))).message
        screenshot = _make_screenshot(rng)
        result = Message("tool", screenshot.reference, answers=reply.calls[0].id, images=(screenshot,))
        messages += [reply, result]
    return Episode(
        task="",
        harness="",
        reward=1,
        ending="",
        calls=recording.calls,
        transcript=[],
        images=recording.images,
    )


def _make_screenshot(rng: random.Random) -> Image:
    blocks = PIL.Image.frombytes("RGB", (8, 8), rng.randbytes(8 * 8 * 3))
    file = io.BytesIO()
    blocks.resize(_SCREEN, PIL.Image.Resampling.NEAREST).save(file, "PNG")
    return read_image(file.getvalue())
