"""This module turns an image into a model's placeholder tokens and pixel tensors.

transformers' image processors do the resizing, always with Pillow. So the gateway, the engine and the trainer
get the same pixels, whether or not torchvision is installed.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import transformers
from numpy.typing import NDArray
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from lorimer.core.errors import InputError, first_line
from lorimer.core.images import Image, PromptImage
from lorimer.model.tokenizer import load_model_config

if TYPE_CHECKING:
    import PIL.Image

# A tile is a part of an image that is encoded by itself. These are its arguments to `get_image_features`.
Tile = dict[str, NDArray[Any]]

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_CACHED_LAYOUTS = 4096


@dataclass(frozen=True)
class ImageLayout:
    """An ImageLayout holds the tokens that stand for any image of one size."""

    tokens: list[int]
    feature_rows: NDArray[np.int64]
    """For each token, this is the row of the encoder's output that replaces it, or -1 for ordinary text."""
    tile_count: int
    grid: tuple[int, int] | None
    """These are the rows and columns of tokens, if the model gives them positions in two dimensions."""

    def list_tile_spans(self) -> list[range]:
        """Return the offsets in `tokens` of each tile's placeholders, which are consecutive."""
        offsets_by_tile = np.split(np.flatnonzero(self.feature_rows >= 0), self.tile_count)
        return [range(int(offsets[0]), int(offsets[-1]) + 1) for offsets in offsets_by_tile]


class ImageProcessor(ABC):
    """An ImageProcessor prepares images for one model. Its chat template writes `placeholder` for each."""

    class_name: ClassVar[str]

    def __init__(self, folder: Path, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        self.placeholder = str(tokenizer.convert_ids_to_tokens(config.image_token_id))
        self._config = config
        self._tokenizer = tokenizer
        self._processor = getattr(transformers, self.class_name).from_pretrained(folder)
        self._lay_out_size = lru_cache(_CACHED_LAYOUTS)(self._lay_out_blank_image)

    @property
    def markup(self) -> str:
        """All that the makers' chat template writes for an image."""
        return self.placeholder

    def lay_out(self, image: Image, max_edge: int | None) -> ImageLayout:
        return self._lay_out_size(image.width, image.height, max_edge)

    def cut_into_tiles(self, image: Image, max_edge: int | None) -> list[Tile]:
        return self._split_output(self._process(image.decode(), max_edge))

    def check_place(self, prompt: list[int], placed: PromptImage) -> None:
        """Raise ValueError unless the prompt has an image's own tokens in the place that is given for it."""
        place = placed.place
        expected = self.lay_out(placed.image, place.max_edge).tokens
        if prompt[place.indices] != expected:
            raise ValueError(
                f"the prompt does not have this model's tokens for {place.name} at {place.start}"
            )

    def _lay_out_blank_image(self, width: int, height: int, max_edge: int | None) -> ImageLayout:
        import PIL.Image

        output = self._process(PIL.Image.new("RGB", (width, height)), max_edge)
        tokens = list(self._tokenizer.encode(self._write_placeholders(output), add_special_tokens=False))
        is_placeholder = np.array(tokens) == self._config.image_token_id
        return ImageLayout(
            tokens=tokens,
            feature_rows=np.where(is_placeholder, np.cumsum(is_placeholder) - 1, -1),
            tile_count=len(self._split_output(output)),
            grid=self._measure_grid(output),
        )

    @abstractmethod
    def _process(self, pixels: "PIL.Image.Image", max_edge: int | None) -> Any:
        """Return the output of transformers' image processor."""

    @abstractmethod
    def _split_output(self, output: Any) -> list[Tile]:
        """Return the tiles in the processor's output, in the order of their tokens."""

    @abstractmethod
    def _write_placeholders(self, output: Any) -> str:
        """Return the text that replaces the chat template's one placeholder."""

    def _measure_grid(self, output: Any) -> tuple[int, int] | None:
        return None


class _Idefics3Processor(ImageProcessor):
    """SmolVLM scales an image to a fixed edge, and reads its square tiles and then a small copy of it all."""

    class_name = "Idefics3ImageProcessorPil"

    def _process(self, pixels: "PIL.Image.Image", max_edge: int | None) -> Any:
        own_edge = self._processor.size["longest_edge"]
        size = {"longest_edge": min(own_edge, max_edge or own_edge)}
        return self._processor([[pixels]], size=size, return_row_col_info=True)

    def _split_output(self, output: Any) -> list[Tile]:
        return [{"pixel_values": tile[None, None]} for tile in output["pixel_values"][0]]

    def _write_placeholders(self, output: Any) -> str:
        vision = self._config.vision_config
        tokens_per_side = vision.image_size // vision.patch_size // self._config.scale_factor
        tile = self.placeholder * tokens_per_side**2
        boundary = "<fake_token_around_image>"

        columns = range(1, output["cols"][0][0] + 1)
        text = ""
        for row in range(1, output["rows"][0][0] + 1):
            text += "".join(f"{boundary}<row_{row}_col_{column}>{tile}" for column in columns) + "\n"
        if text:
            text += "\n"
        return f"{text}{boundary}<global-img>{tile}{boundary}"


class _SmolVlm2Processor(_Idefics3Processor):
    class_name = "SmolVLMImageProcessorPil"


class _QwenProcessor(ImageProcessor):
    """Qwen-VL reads an image whole, at about its own size, as a grid of tokens."""

    class_name = "Qwen2VLImageProcessorPil"

    @property
    def markup(self) -> str:
        return f"<|vision_start|>{self.placeholder}<|vision_end|>"

    def _process(self, pixels: "PIL.Image.Image", max_edge: int | None) -> Any:
        if max_edge and max(pixels.size) > max_edge:
            scale = max_edge / max(pixels.size)
            # The shorter side is rounded up, or the image could become too thin for the processor.
            width, height = (min(int(np.ceil(side * scale)), max_edge) for side in pixels.size)
            pixels = pixels.resize((width, height), self._processor.resample)
        return self._processor([pixels])

    def _split_output(self, output: Any) -> list[Tile]:
        return [{name: output[name] for name in ("pixel_values", "image_grid_thw")}]

    def _write_placeholders(self, output: Any) -> str:
        rows, columns = self._measure_grid(output)
        return self.placeholder * (rows * columns)

    def _measure_grid(self, output: Any) -> tuple[int, int]:
        _, patch_rows, patch_columns = output["image_grid_thw"][0].tolist()
        merged = self._config.vision_config.spatial_merge_size
        return patch_rows // merged, patch_columns // merged


_QWEN_TYPES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_PROCESSORS: dict[str, type[ImageProcessor]] = {
    "idefics3": _Idefics3Processor,
    "smolvlm": _SmolVlm2Processor,
    **dict.fromkeys(_QWEN_TYPES, _QwenProcessor),
}


def load_image_processor(folder: Path, tokenizer: PreTrainedTokenizerBase) -> ImageProcessor | None:
    """Return a model's image processor, or None if Lorimer can give that model only text."""
    if not any((folder / name).is_file() for name in _PROCESSOR_FILES):
        return None
    config = load_model_config(folder)
    kind = _PROCESSORS.get(config.model_type)
    if kind is None or config.image_token_id not in tokenizer.added_tokens_decoder:
        return None
    try:
        return kind(folder, config, tokenizer)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{folder} holds no usable image processor: {first_line(error)}") from error
