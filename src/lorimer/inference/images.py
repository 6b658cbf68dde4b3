"""This module carries a prompt's images to a model server, in a field that Lorimer adds to vLLM's."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, NonNegativeInt, PositiveInt, TypeAdapter

from lorimer.core.images import ImagePlace, PromptImage, read_base64_image

if TYPE_CHECKING:
    from lorimer.model.images.processor import ImageProcessor

IMAGES_FIELD = "images"


class _SentImage(BaseModel):
    data: str
    start: NonNegativeInt
    length: PositiveInt
    max_edge: PositiveInt | None


_SENT_IMAGES = TypeAdapter(list[_SentImage])


def format_images(images: Sequence[PromptImage]) -> list[dict[str, Any]]:
    return [asdict(placed.place) | {"data": placed.image.encode_base64()} for placed in images]


def parse_images(
    values: Any, prompt: list[int], processor: "ImageProcessor | None"
) -> tuple[PromptImage, ...]:
    """Return a request's images. Raise ValueError or InputError if they do not fit its prompt."""
    if not values:
        return ()
    if processor is None:
        raise ValueError("this server's model reads text only")

    images = []
    free_from = 0
    for sent in _SENT_IMAGES.validate_python(values):
        if sent.start < free_from:
            raise ValueError("the images overlap, or are not in the order of the prompt")
        free_from = sent.start + sent.length
        image = read_base64_image(sent.data)
        images.append(PromptImage(image, ImagePlace(image.name, sent.start, sent.length, sent.max_edge)))
        processor.check_place(prompt, images[-1])
    return tuple(images)
