"""This module compiles a model's decoder layers, which fuses their norms, rotations and activations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lorimer.model.architecture import find_decoder_layers, find_expert_blocks, find_non_text_modules

# Compiling takes up to a minute, which shorter passes would hardly repay.
MIN_TOKENS_TO_COMPILE = 1024


def compile_layers(model: PreTrainedModel) -> None:
    """Compile the parts of every decoder layer. All layers share that code, for passes of any length.

    Each part is compiled by itself. In some versions of transformers, a layer's own `forward` does the
    activation checkpointing, and torch then silently gives up on compiling it.
    """
    # Which experts run depends on the tokens, so tracing them would give a graph for each pass.
    expert_blocks = set(find_expert_blocks(model))
    # A vision encoder's layers take inputs of other shapes, and mostly run only once for an image.
    non_text = find_non_text_modules(model)
    for layer in find_decoder_layers(model):
        if layer in non_text:
            continue
        for part in set(layer.children()) - expert_blocks:
            # This is the method of its class, whatever an earlier trainer has put in its place.
            eager_forward = type(part).forward.__get__(part)
            part.forward = _compile_for_training(eager_forward)


def _compile_for_training(eager_forward: Callable[..., Any]) -> Callable[..., Any]:
    compiled_forward = torch.compile(eager_forward, dynamic=True)

    def forward(*arguments: Any, **keywords: Any) -> Any:
        hidden_states = next(value for value in (*arguments, *keywords.values()) if isinstance(value, Tensor))
        is_short = hidden_states.shape[-2] < MIN_TOKENS_TO_COMPILE
        # The embedded engine samples from the same layers, in inference mode.
        is_sampling = torch.is_inference_mode_enabled()
        if is_short or is_sampling:
            return eager_forward(*arguments, **keywords)
        return compiled_forward(*arguments, **keywords)

    return forward
