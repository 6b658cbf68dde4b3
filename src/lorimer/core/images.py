"""This module defines an image as a harness sends it, and its place among a prompt's tokens.

An image is named by its bytes. Text refers to it by that name, as in `[image 0123456789abcdef01234567.png]`.
So two messages that differ only in their pixels also differ in their text.
"""

import base64
import hashlib
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from lorimer.core.errors import InputError

if TYPE_CHECKING:
    import PIL.Image

MAX_IMAGE_BYTES = 20 << 20
MAX_IMAGE_PIXELS = 32_000_000
# Qwen's image processor refuses an image that is thinner than this.
MAX_ASPECT_RATIO = 200

IMAGE_NAME = re.compile(r"[0-9a-f]{24}\.(?:png|jpeg|gif|webp)")
_REFERENCE = re.compile(rf"\[image ({IMAGE_NAME.pattern})\]")
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_NAME_DIGITS = 24
_MAX_CHECKED_FILES = 100_000


class UnusableImage(InputError):
    """An image cannot be shown to a model. The message completes the words "image omitted:"."""


@dataclass(frozen=True)
class Image:
    """An Image is a file that is known to decode. `read_image` creates one."""

    name: str
    width: int
    height: int
    data: bytes = field(compare=False, repr=False)

    @property
    def reference(self) -> str:
        """The text that stands for this image in a message."""
        return format_reference(self.name)

    @property
    def media_type(self) -> str:
        return get_media_type(self.name)

    def encode_base64(self) -> str:
        return base64.b64encode(self.data).decode()

    def encode_data_url(self) -> str:
        return f"data:{self.media_type};base64,{self.encode_base64()}"

    def decode(self) -> "PIL.Image.Image":
        """Return the pixels in RGB: upright, of the first frame, and on white where they are transparent."""
        return _convert_to_rgb(_load_upright(_open(self.data)))


@dataclass(frozen=True)
class ImagePlace:
    """An ImagePlace says which tokens stand for an image: `length` of them, from `start` on.

    `max_edge` is the value of `episode.image_edge` with which those tokens were counted.
    """

    name: str
    start: int
    length: int
    max_edge: int | None = None

    def move(self, distance: int) -> "ImagePlace":
        return ImagePlace(self.name, self.start + distance, self.length, self.max_edge)

    @property
    def indices(self) -> slice:
        return slice(self.start, self.start + self.length)


@dataclass(frozen=True)
class PromptImage:
    """A PromptImage is an image together with its place in a prompt."""

    image: Image
    place: ImagePlace

    def move(self, distance: int) -> "PromptImage":
        return PromptImage(self.image, self.place.move(distance))


# A harness sends each screenshot again in every later call, and a group's episodes begin with the same one.
_images_in_use: WeakValueDictionary[str, Image] = WeakValueDictionary()
# A model server and the trainer keep no image between calls, but need not decode it again to learn its size.
_checked_files: dict[str, tuple[str, int, int]] = {}


def read_image(data: bytes) -> Image:
    """Return the image in a file's bytes, or raise UnusableImage."""
    if len(data) > MAX_IMAGE_BYTES:
        raise UnusableImage(f"it takes more than {MAX_IMAGE_BYTES >> 20} MiB")
    digest = hashlib.sha256(data).hexdigest()[:_NAME_DIGITS]
    image = _images_in_use.get(digest)
    if image is None:
        if len(_checked_files) > _MAX_CHECKED_FILES:
            _checked_files.clear()
        extension, width, height = _checked_files.get(digest) or _check_file(data)
        _checked_files[digest] = (extension, width, height)
        image = Image(f"{digest}.{extension}", width, height, data)
        _images_in_use[digest] = image
    return image


def read_base64_image(text: str) -> Image:
    """Return the image in base64 text of either alphabet, or raise UnusableImage."""
    try:
        data = base64.urlsafe_b64decode(text + "==")
    except ValueError as error:
        raise UnusableImage("it is not valid base64") from error
    return read_image(data)


def make_blank_image(edge: int) -> Image:
    """Return a white square."""
    import PIL.Image

    file = io.BytesIO()
    PIL.Image.new("RGB", (edge, edge), "white").save(file, "PNG")
    return read_image(file.getvalue())


def describe_omission(reason: object) -> str:
    """Return the text that a model reads in place of an image."""
    return f"[image omitted: {reason}]"


def format_reference(name: str) -> str:
    return f"[image {name}]"


def get_media_type(name: str) -> str:
    return f"image/{name.rpartition('.')[2]}"


def split_at_images(text: str, names: Collection[str]) -> Iterator[tuple[str, str | None]]:
    """Yield each stretch of a text with the name of the image after it, which is None for the last.

    A reference to an image that is not among `names` is only text. So a file cannot bring in an image.
    """
    start = 0
    for reference in _REFERENCE.finditer(text):
        if reference[1] in names:
            yield text[start : reference.start()], reference[1]
            start = reference.end()
    yield text[start:], None


def _open(data: bytes) -> "PIL.Image.Image":
    """Read an image's header, and refuse one that is too large before its pixels take any memory."""
    import PIL.Image

    too_many_pixels = UnusableImage(f"it has more than {MAX_IMAGE_PIXELS:,} pixels")
    try:
        opened = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
    except PIL.Image.DecompressionBombError as error:
        raise too_many_pixels from error
    except (OSError, ValueError) as error:
        raise UnusableImage("it is not a PNG, JPEG, GIF or WebP file") from error

    if opened.width * opened.height > MAX_IMAGE_PIXELS:
        raise too_many_pixels
    if max(opened.size) > MAX_ASPECT_RATIO * min(opened.size):
        raise UnusableImage(f"one side is more than {MAX_ASPECT_RATIO} times as long as the other")
    return opened


def _check_file(data: bytes) -> tuple[str, int, int]:
    """Decode a whole file, and return its extension, and its width and height when it is upright."""
    opened = _open(data)
    extension = "jpeg" if opened.format == "MPO" else str(opened.format).lower()  # Cameras write MPO.
    width, height = _load_upright(opened).size
    return extension, width, height


def _load_upright(opened: "PIL.Image.Image") -> "PIL.Image.Image":
    import PIL.ImageOps

    try:
        PIL.ImageOps.exif_transpose(opened, in_place=True)
    except Exception as error:  # Each of Pillow's decoders raises errors of its own.
        raise UnusableImage("its file is damaged") from error
    return opened


def _convert_to_rgb(pixels: "PIL.Image.Image") -> "PIL.Image.Image":
    import PIL.Image

    if pixels.mode == "I;16":  # Pillow would clip these values to 255, and not scale them.
        pixels = pixels.point(lambda value: value / 256)
    white = PIL.Image.new("RGBA", pixels.size, "white")
    return PIL.Image.alpha_composite(white, pixels.convert("RGBA")).convert("RGB")
