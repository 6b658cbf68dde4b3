"""This module defines the result of a tool that can show images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lorimer.core.images import Image, split_at_images
from lorimer.sandbox.protocol import CommandResult


@dataclass(frozen=True)
class ToolResult(CommandResult):
    """A ToolResult is a result whose `output` holds a reference to each of its `images`."""

    images: tuple[Image, ...] = ()


def get_attached_images(result: CommandResult) -> tuple[Image, ...]:
    return result.images if isinstance(result, ToolResult) else ()


def cut_around_images(output: str, images: Sequence[Image], cut: Callable[[str], str]) -> str:
    """Apply `cut` to an output's text alone. If that cuts anything, the images follow what is left."""
    if not images:
        return cut(output)
    names = {image.name for image in images}
    text = "".join(stretch for stretch, _ in split_at_images(output, names))
    shortened = cut(text)
    if shortened == text:
        return output
    return "\n".join([shortened, *(image.reference for image in images)])
