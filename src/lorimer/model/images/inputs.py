"""This module says which nodes of a forward pass stand for which image, and gives them their positions.

The engine and the trainer both describe a pass as stretches of sequences, and both get their inputs here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lorimer.core.errors import InputError
from lorimer.core.images import Image, PromptImage
from lorimer.model.images.processor import ImageLayout, ImageProcessor

_TEXT = -1


class ScaledImage(NamedTuple):
    """A ScaledImage is all that the encoder's output depends on, apart from its weights."""

    image: Image
    max_edge: int | None


class Stretch(NamedTuple):
    """A Stretch is the part of one sequence that a pass computes. `images` are those of all the sequence."""

    indices: range
    images: Sequence[PromptImage]


@dataclass(frozen=True)
class PassImages:
    """PassImages describes the nodes of a pass. Its arrays are -1 for a node that is ordinary text."""

    images: list[ScaledImage]
    image_numbers: NDArray[np.int64]  # [nodes]: the index in `images`
    feature_rows: NDArray[np.int64]  # [nodes]: the row of that image's features
    positions: NDArray[np.int64]  # [nodes], or [3, nodes] of time, row and column for Qwen-VL

    def select(self, nodes: NDArray[np.int64]) -> "PassImages":
        return PassImages(
            self.images, self.image_numbers[nodes], self.feature_rows[nodes], self.positions[..., nodes]
        )


def describe_pass(processor: ImageProcessor, stretches: Sequence[Stretch]) -> PassImages:
    """Describe a pass whose nodes are these stretches, one after another."""
    node_count = sum(len(stretch.indices) for stretch in stretches)
    numbers: dict[ScaledImage, int] = {}
    image_numbers = np.full(node_count, _TEXT)
    feature_rows = np.full(node_count, _TEXT)
    positions = np.empty((3, node_count), np.int64)
    has_grids = False

    first_node = 0
    for stretch in stretches:
        nodes = slice(first_node, first_node + len(stretch.indices))
        first_node = nodes.stop
        indices = np.arange(stretch.indices.start, stretch.indices.stop)
        positions[:, nodes] = indices

        for placed in stretch.images:
            layout = _lay_out(processor, placed)
            offsets = indices - placed.place.start
            if layout.grid:
                positions[:, nodes] += _measure_grid_shifts(offsets, *layout.grid)
                has_grids = True

            is_inside = (offsets >= 0) & (offsets < placed.place.length)
            if is_inside.any():
                number = numbers.setdefault(ScaledImage(placed.image, placed.place.max_edge), len(numbers))
                rows = layout.feature_rows[offsets[is_inside]]
                feature_rows[nodes][is_inside] = rows
                image_numbers[nodes][is_inside] = np.where(rows == _TEXT, _TEXT, number)

    return PassImages(list(numbers), image_numbers, feature_rows, positions if has_grids else positions[0])


def _lay_out(processor: ImageProcessor, placed: PromptImage) -> ImageLayout:
    layout = processor.lay_out(placed.image, placed.place.max_edge)
    if len(layout.tokens) != placed.place.length:
        raise InputError(
            f"the image {placed.place.name} was given {placed.place.length} tokens, but this model's image "
            f"processor makes {len(layout.tokens)} of it"
        )
    return layout


def _measure_grid_shifts(offsets: NDArray[np.int64], rows: int, columns: int) -> NDArray[np.int64]:
    """Return how one image moves Qwen-VL's three positions, for tokens at these offsets from its start.

    The image's own tokens all have the time of its start, and add their row and column to that. The text
    after it goes on from the largest position in it.
    """
    token_count = rows * columns
    in_grid = np.stack([np.zeros_like(offsets), offsets // columns, offsets % columns])
    inside_or_after = np.where(offsets < token_count, in_grid - offsets, max(rows, columns) - token_count)
    return np.where(offsets < 0, 0, inside_or_after)
