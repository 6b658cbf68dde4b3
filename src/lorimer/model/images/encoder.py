"""This module runs a model's vision encoder, and puts its output in place of the placeholders' embeddings.

transformers would encode every image of a sequence in each forward pass, and find their places by token id.
Here an image is encoded once, and its places are given. So a pass may hold any part of an image, and a
placeholder token that the policy has sampled is only a token.
"""

import re
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedModel

from lorimer.core.images import make_blank_image
from lorimer.model.cpu_linear import speed_up_linear_layers
from lorimer.model.images.inputs import PassImages, ScaledImage
from lorimer.model.images.processor import ImageProcessor
from lorimer.model.loading.layout import ModelLayout, silence_warnings
from lorimer.model.loading.tensor_checks import refuse_faults

# This matches the names of the encoder's tensors, on disk and in memory.
ENCODER_TENSOR = re.compile(r"(^|\.)(visual|vision_model|connector)\.")
_CACHE_BYTES = 2 << 30
# Every image processor makes one tile of an image with this edge.
_FILLER_EDGE = 64


class ImageEncoder:
    """An ImageEncoder gives a model the features of images.

    An image's features are [rows, levels, hidden]. The first level replaces embeddings. Qwen3-VL has more,
    which it adds to the output of its first layers.

    A frozen encoder's features stay in a cache in the host's memory, which the embedded engine and the
    trainer share. `images_encoded` counts the images that were not found there.
    """

    def __init__(
        self, processor: ImageProcessor, model: PreTrainedModel, layout: ModelLayout, is_sharded: bool
    ) -> None:
        self.processor = processor
        self.images_encoded = 0
        self.is_in_model = hasattr(model.base_model, "get_image_features")
        self.is_trained = False
        self.stored_tensors = map_encoder_tensors(layout)
        self._model = model
        self._layout = layout
        # Ranks have different images. They would wait for each other if a frozen encoder were sharded.
        self._encoder: Any = model.base_model if self.is_in_model and not is_sharded else None
        self._cache: OrderedDict[tuple[str, int | None], Tensor] = OrderedDict()
        self._cached_bytes = 0

    def unfreeze(self) -> None:
        """Have the model's own encoder trained. Call `clear_cache` whenever its weights have changed."""
        self.is_trained = True
        self._encoder = self._model.base_model
        for name, parameter in self._model.named_parameters():
            if ENCODER_TENSOR.search(name):
                parameter.requires_grad_(True)

    def clear_cache(self) -> None:
        self._cache.clear()
        self._cached_bytes = 0

    @contextmanager
    def show(self, images: PassImages, device: torch.device, uses_cache: bool = True) -> Iterator[None]:
        """Have the model's forward pass in this block see these images.

        Without the cache, the encoder is called exactly once even if there is no image, and the pass depends
        on it. A trained encoder needs that, because all ranks must run and differentiate the same modules.
        """
        is_image = images.image_numbers >= 0
        numbers, index_of_node = np.unique(images.image_numbers[is_image], return_inverse=True)
        used = [images.images[number] for number in numbers]
        if uses_cache and not used:
            yield
            return

        if uses_cache:
            features = [self._fetch_features(image, device).to(device) for image in used]
        else:
            filler = ScaledImage(make_blank_image(_FILLER_EDGE), _FILLER_EDGE)
            features = self._encode(used or [filler], device)
        first_rows = np.cumsum([0, *map(len, features)])
        rows = torch.from_numpy(first_rows[index_of_node] + images.feature_rows[is_image]).to(device)
        with _insert_features(self._model, torch.from_numpy(is_image).to(device), torch.cat(features)[rows]):
            yield

    def _fetch_features(self, image: ScaledImage, device: torch.device) -> Tensor:
        key = (image.image.name, image.max_edge)
        if key in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key]

        with torch.no_grad():
            (features,) = self._encode([image], device)
        self._cache[key] = features.cpu()
        self._cached_bytes += features.nbytes
        while self._cached_bytes > _CACHE_BYTES:
            _, evicted = self._cache.popitem(last=False)
            self._cached_bytes -= evicted.nbytes
        return features

    def _encode(self, images: Sequence[ScaledImage], device: torch.device) -> list[Tensor]:
        """Return each image's features, from one call of the encoder."""
        if self._encoder is None:
            self._encoder = self._load_copy(device)
        tiles = [tile for image in images for tile in self.processor.cut_into_tiles(*image)]
        arguments = {
            name: torch.from_numpy(np.concatenate([tile[name] for tile in tiles])).to(device)
            for name in tiles[0]
        }
        output = self._encoder.get_image_features(**arguments, return_dict=True)
        self.images_encoded += len(images)

        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or [])]
        features = torch.stack([_join_rows(level) for level in levels], dim=1)
        row_counts = [int((self.processor.lay_out(*image).feature_rows >= 0).sum()) for image in images]
        return list(features.split(row_counts))

    def _load_copy(self, device: torch.device) -> nn.Module:
        """Load the encoder by itself, as a model whose language part has no layer and one token."""
        config = deepcopy(self._layout.config)
        vars(config).pop("quantization_config", None)  # The makers quantise only the language model.
        config.text_config.update(
            {"num_hidden_layers": 0, "layer_types": [], "vocab_size": 1, "pad_token_id": None}
        )
        model_class: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        # The language part is filled at random, which must not disturb what else is drawn.
        with silence_warnings(), torch.inference_mode(False), torch.random.fork_rng([]):
            model, report = model_class.from_pretrained(
                None,
                config=config,
                state_dict=dict(self.stored_tensors),
                dtype=self._model.dtype,
                output_loading_info=True,
            )
            model.requires_grad_(False).to(device)
        missing = list(filter(ENCODER_TENSOR.search, report["missing_keys"]))
        refuse_faults(f"the vision encoder in {self._layout.folder} is not whole", missing)

        if device.type == "cpu" and model.dtype == torch.float32:
            speed_up_linear_layers(model)
        encoder: nn.Module = model.base_model
        return encoder


def map_encoder_tensors(layout: ModelLayout) -> dict[str, Tensor]:
    """Map the encoder's tensors from a model's files, under the names that they have there."""
    return layout.map_tensors(set(filter(ENCODER_TENSOR.search, layout.stored)))


def _join_rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    """Return [rows, hidden]. Models and versions of transformers divide their features in different ways."""
    joined = features if isinstance(features, Tensor) else torch.cat(list(features))
    return joined.flatten(0, -2)


@contextmanager
def _insert_features(model: PreTrainedModel, is_image: Tensor, features: Tensor) -> Iterator[None]:
    """Give the nodes for which `is_image` is true these features, [image nodes, levels, hidden]."""
    first_level, *deeper_levels = features.unbind(1)

    def replace_embeddings(module: nn.Module, inputs: Any, embeddings: Tensor) -> Tensor:
        return embeddings.index_put((is_image[None],), first_level.to(embeddings.dtype))

    def add_deeper_levels(module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
        added = {"visual_pos_masks": is_image[None], "deepstack_visual_embeds": deeper_levels}
        return arguments, keywords | added

    with ExitStack() as hooks:
        hooks.enter_context(model.get_input_embeddings().register_forward_hook(replace_embeddings))
        if deeper_levels:
            decoder = model.get_decoder()
            hooks.enter_context(decoder.register_forward_pre_hook(add_deeper_levels, with_kwargs=True))
        yield
