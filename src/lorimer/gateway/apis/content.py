"""This module reads the content of a message: its texts, and the images that a request carries with it.

An image that cannot be used becomes a note for the model, and not an error. The policy may have made that
image, and a harness that gets an error for it would send it again in every later call.
"""

from collections.abc import Iterable, Iterator

from lorimer.core.images import Image, UnusableImage, describe_omission, read_base64_image
from lorimer.gateway.apis.parsing import Fields
from lorimer.gateway.conversation import Message, Role, ToolCall

Part = str | Image

NOT_FETCHED = "addresses are not fetched, so send the image itself"
# Chat templates refuse an image in any other message, or drop it.
_ROLES_WITH_IMAGES = ("user", "tool")
_WRONG_ROLE = "only a user's message or a tool's result can hold one"
_TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_MEDIA_NAMES = {
    **dict.fromkeys(("audio", "input_audio"), "audio"),
    **dict.fromkeys(("document", "file", "input_file"), "file"),
}


def build_message(
    role: Role, parts: Iterable[Part], calls: tuple[ToolCall, ...] = (), answers: str = ""
) -> Message:
    """Join content parts into a message. Texts that follow each other go on separate lines."""
    content = ""
    images = []
    follows_text = False
    for part in filter(None, parts):
        if isinstance(part, Image) and role in _ROLES_WITH_IMAGES:
            content += part.reference
            images.append(part)
            follows_text = False
            continue
        if follows_text:
            content += "\n"
        content += part if isinstance(part, str) else describe_omission(_WRONG_ROLE)
        follows_text = True
    return Message(role, content, calls, answers=answers, images=tuple(images))


def read_parts(parent: Fields, name: str) -> Iterator[Part]:
    """Read a field that holds a string, or content parts as OpenAI's and Anthropic's APIs write them."""
    value = parent.values.get(name)
    if isinstance(value, str):
        return iter([value])
    if value is not None and not isinstance(value, list):
        raise parent.make_error(name, "expected a string or an array")
    return map(read_part, parent.iter_children(name))


def read_part(part: Fields) -> Part:
    """Return a content part's text or image, or a note for the model if it has neither."""
    part_type = part.require("type", str)
    if part_type in _TEXT_TYPES:
        return part.require("text", str)
    if part_type in _IMAGE_TYPES:
        return _read_image_part(part)
    if part_type == "refusal":
        return part.require("refusal", str)
    if part_type == "tool_reference":
        return f"[tool available: {part.require('tool_name', str)}]"
    if part_type == "document" and part.get_child("source").get("type", str) == "text":
        return part.get_child("source").require("data", str)
    return omit_media(part, _MEDIA_NAMES.get(part_type, "content"))


def read_inline_image(part: Fields, base64_text: str) -> Part:
    try:
        return read_base64_image(base64_text)
    except UnusableImage as error:
        return omit_image(part, error)


def omit_image(part: Fields, reason: object) -> str:
    """Note that this image is left out, and return the text that tells the model why."""
    part.ignored.append("image")
    return describe_omission(reason)


def omit_media(part: Fields, media_name: str) -> str:
    """Note that this part is left out, and return the text that tells the model so."""
    part.ignored.append(media_name)
    return f"[{media_name} omitted: this model cannot read it]"


def _read_image_part(part: Fields) -> Part:
    source = part.get_child("source")
    if source.get("type", str) == "base64":
        return read_inline_image(part, source.require("data", str))

    # Chat Completions nests the address in an object, and the Responses API does not.
    is_nested = isinstance(part.values.get("image_url"), dict)
    url = part.get_child("image_url").get("url", str) if is_nested else part.get("image_url", str)
    header, _, data = (url or "").partition(",")
    if header.lower().startswith("data:"):
        return read_inline_image(part, data)
    return omit_image(part, NOT_FETCHED)
