"""This module puts images into prompts, or leaves them out for a model that reads text only."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from lorimer.core.images import Image, ImagePlace, PromptImage, describe_omission
from lorimer.gateway.conversation import Message

if TYPE_CHECKING:
    from lorimer.model.images.processor import ImageProcessor

# This stands for an image in a turn's text, until that is split into parts for the chat template.
_IMAGE_MARKER = f"image{uuid.uuid4().hex}"
_TEXT_ONLY = describe_omission("this model reads text only")


class Rendered(NamedTuple):
    """This is some of a prompt, both as the text that the chat template rendered and as token ids.

    In the text, an image is its reference. The images' places count from the start of `tokens`.
    """

    text: str
    tokens: list[int]
    images: Sequence[PromptImage] = ()


@dataclass(frozen=True)
class ImageExpander:
    """An ImageExpander replaces each placeholder that a chat template writes with its image's tokens."""

    processor: "ImageProcessor"
    max_edge: int | None = None

    def expand(self, text: str, images: Sequence[Image], tokenise: Callable[[str], Rendered]) -> Rendered:
        """Tokenise a text that has one placeholder for each image."""
        first_piece, *later_pieces = map(tokenise, text.split(self.processor.placeholder))
        readable_text = first_piece.text
        tokens = first_piece.tokens
        placed = []
        for image, piece in zip(images, later_pieces, strict=True):
            image_tokens = self.processor.lay_out(image, self.max_edge).tokens
            place = ImagePlace(image.name, len(tokens), len(image_tokens), self.max_edge)
            placed.append(PromptImage(image, place))
            readable_text += image.reference + piece.text
            tokens += image_tokens + piece.tokens
        return Rendered(readable_text, tokens, placed)


def list_images(messages: Sequence[Message]) -> list[Image]:
    """Return the messages' images in the order of their texts. One that is shown twice is listed twice."""
    parts = (part for message in messages if message.images for part in message.split_content())
    return [part for part in parts if isinstance(part, Image)]


def mark_images(message: Message) -> str:
    """Return a message's text, with a marker for each image that `split_into_parts` knows."""
    return message.replace_images(_IMAGE_MARKER).content


def omit_images(message: Message) -> Message:
    """Return a message with a note in place of each image, on a line of its own."""
    if not message.images:
        return message
    lines = (part if isinstance(part, str) else _TEXT_ONLY for part in message.split_content())
    return replace(message, content="\n".join(lines), images=())


def split_into_parts(turn: dict[str, Any], always: bool) -> dict[str, Any]:
    """Return a turn with its content as a list of texts and images, if it has an image or `always`."""
    if not (always or _IMAGE_MARKER in turn["content"]):
        return turn
    first_text, *later_texts = turn["content"].split(_IMAGE_MARKER)
    parts = [{"type": "text", "text": first_text}] if first_text or not later_texts else []
    for text in later_texts:
        parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return turn | {"content": parts}


def write_images_inline(turn: dict[str, Any], markup: str) -> dict[str, Any]:
    return turn | {"content": turn["content"].replace(_IMAGE_MARKER, markup)}
