"""This module makes the small copies of images that the report embeds, for as many as fit in its budget."""

import base64
import io
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from lorimer.core.errors import Damaged
from lorimer.store.base import Store
from lorimer.store.images import PARALLEL_IMAGES, load_image

if TYPE_CHECKING:
    import PIL.Image

_MAX_EDGE = 640
# A small screenshot keeps its exact pixels. A photograph would take more than this that way.
_MAX_LOSSLESS_BYTES = 24_000
_QUALITY = 50
# Nearly blank screenshots would fit by the thousand, but each takes time to decode.
_MAX_PIXELS_READ = 400_000_000


@dataclass(frozen=True)
class ImageCopy:
    """An ImageCopy is a data URL with the original's size. It is reduced unless it has the exact pixels."""

    url: str
    width: int
    height: int
    is_reduced: bool


@dataclass(frozen=True)
class EmbeddedImages:
    """EmbeddedImages are the copies of some of `total` images, by name. A damaged image has None."""

    copies: dict[str, ImageCopy | None]
    total: int


def embed_images(store: Store, names: Iterable[str], max_bytes: int) -> EmbeddedImages:
    """Copy each image once, in the order given, until `max_bytes` are used."""
    distinct_names = list(dict.fromkeys(names))
    copies: dict[str, ImageCopy | None] = {}
    used_bytes = 0
    used_pixels = 0
    for name, copy in zip(distinct_names, _copy_images(store, distinct_names), strict=True):
        used_bytes += len(name)
        if copy:
            used_bytes += len(copy.url)
            used_pixels += copy.width * copy.height
        if used_bytes > max_bytes or used_pixels > _MAX_PIXELS_READ:
            break
        copies[name] = copy
    return EmbeddedImages(copies, len(distinct_names))


def _copy_images(store: Store, names: Sequence[str]) -> Iterator[ImageCopy | None]:
    """Yield the copies, made a few at a time, so that little is read beyond the budget."""
    with ThreadPoolExecutor(PARALLEL_IMAGES) as pool:
        for start in range(0, len(names), PARALLEL_IMAGES):
            yield from pool.map(partial(_copy_image, store), names[start : start + PARALLEL_IMAGES])


def _copy_image(store: Store, name: str) -> ImageCopy | None:
    try:
        image = load_image(store, name)
    except Damaged:
        return None

    pixels = image.decode()
    if max(pixels.size) <= _MAX_EDGE:
        exact_url = _encode_url(pixels, is_lossless=True)
        if len(exact_url) <= _MAX_LOSSLESS_BYTES:
            return ImageCopy(exact_url, image.width, image.height, is_reduced=False)
    pixels.thumbnail((_MAX_EDGE, _MAX_EDGE))
    return ImageCopy(_encode_url(pixels, is_lossless=False), image.width, image.height, is_reduced=True)


def _encode_url(pixels: "PIL.Image.Image", is_lossless: bool) -> str:
    file = io.BytesIO()
    pixels.save(file, "WEBP", lossless=is_lossless, quality=_QUALITY, method=2)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
