"""What a model's architecture allows."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_layers import GradientCheckpointingLayer

_WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
# peft refuses to adapt `out_proj` in these, whose fused kernels read that layer's weight directly.
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def choose_auto_class(config: PreTrainedConfig) -> Any:
    """Some multimodal models, such as Mistral 3, have no class that is only a causal language model."""
    is_multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
    if is_multimodal and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def build_empty_model(config: PreTrainedConfig, auto_class: Any = None) -> PreTrainedModel:
    """Builds the model on the meta device, by default in the class that Lorimer runs."""
    auto_class = auto_class or choose_auto_class(config)
    with torch.device("meta"):
        # transformers writes to the config that it is given, which may be that of a model in use.
        model: PreTrainedModel = auto_class.from_config(deepcopy(config), trust_remote_code=False)
    return model


def find_non_text_modules(model: PreTrainedModel) -> set[nn.Module]:
    """Gives the parts of a multimodal model that text never reaches, such as its vision tower."""
    if model.config.get_text_config() is model.config:
        return set()
    for_text = {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}
    return {module for module in model.modules() if for_text.isdisjoint(module.modules())}


def explain_why_no_tree(model: PreTrainedModel, context_tokens: int | None) -> str | None:
    """None if a tree mask gives what a plain sequence does, in contexts up to that length."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ("full_attention", *_WINDOWS))
    if kinds - {"full_attention", *_WINDOWS} or any(isinstance(one, nn.Conv1d) for one in model.modules()):
        return "it has recurrent or linear-attention layers"
    has_sinks = any(name.endswith(".sinks") for name, _ in model.named_parameters())
    if has_sinks or getattr(config, "attn_logit_softcapping", None) or not model._supports_attention_backend:
        return "its attention is of a kind of its own"
    window = min(
        filter(None, (getattr(config, _WINDOWS.get(kind, ""), None) for kind in kinds)), default=None
    )
    if window and window < (context_tokens or window + 1):
        return f"its attention has a window of {window:,} tokens"
    return None


def find_decoder_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def find_expert_blocks(model: nn.Module) -> list[nn.Module]:
    """Each holds a router and its experts."""
    return [module for module in model.modules() if isinstance(getattr(module, "experts", None), nn.Module)]


def find_lora_targets(model: PreTrainedModel) -> dict[str, nn.Linear]:
    """For LoRA: every linear layer of the language model but the head, the routers and the experts."""
    left_out = {
        *find_non_text_modules(model),
        model.get_output_embeddings(),
        *(one for block in find_expert_blocks(model) for one in block.modules()),
    }
    if model.config.model_type in _MAMBA_TYPES:
        left_out.update(one for name, one in model.named_modules() if name.endswith(".out_proj"))
    return {
        name: one for name, one in model.named_modules() if isinstance(one, nn.Linear) and one not in left_out
    }
