"""This module chooses which of an episode's images the judge is shown."""

from collections.abc import Mapping, Sequence
from typing import Any

from lorimer.core.images import Image, read_base64_image
from lorimer.gateway.metered import estimate_image_tokens


def list_image_urls(message: Mapping[str, Any]) -> list[str]:
    """Return the data URL of each image in an OpenAI-style message."""
    if isinstance(message["content"], str):
        return []
    return [part["image_url"]["url"] for part in message["content"] if part["type"] == "image_url"]


def choose_images(urls: Sequence[str], max_count: int, max_tokens: int) -> dict[str, Image]:
    """Return the images that fit within both limits, by their URLs and in the episode's order.

    The last image counts most, since it shows the outcome. Next is the first, which may be part of the task.
    The others follow from the end backwards.
    """
    by_priority = list(dict.fromkeys([*urls[-1:], *urls[:1], *reversed(urls)]))
    chosen = {}
    for url in by_priority[:max_count]:
        image = read_base64_image(url.partition(",")[2])
        max_tokens -= estimate_image_tokens(image)
        if max_tokens < 0:
            break
        chosen[url] = image
    return {url: chosen[url] for url in urls if url in chosen}
