"""This module counts the arithmetic that a model does for a token, from its config alone."""

from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedConfig

from lorimer.model.architecture import build_empty_model, find_decoder_layers, find_expert_blocks


@dataclass(frozen=True)
class ModelOperations:
    """ModelOperations hold the sizes that decide a model's speed."""

    common_parameters: int  # those that every token is multiplied by
    expert_parameters: int
    active_share: float  # the share of the experts that one token goes through
    routing_bytes: int  # what is stored of one token's choices of experts
    attention_width: int  # heads times their size
    full_layers: int  # the layers that attend to the whole context

    def count_active_parameters(self, tokens: float = 1) -> float:
        """Return how many parameters that many tokens use between them, if each picks experts at random."""
        idle_share: float = (1 - self.active_share) ** tokens
        return self.common_parameters + self.expert_parameters * (1 - idle_share)

    def count_attention_operations(self, context: float) -> float:
        """Return what one token spends on attending to a context. Windows and recurrent layers add little."""
        return 4 * self.attention_width * self.full_layers * context

    def count_weight_operations(self, expert_cost: float) -> float:
        """Return what one token spends on the weights, if those of experts count that many times."""
        return 2 * (self.common_parameters + expert_cost * self.active_share * self.expert_parameters)


def measure_operations(model_config: PreTrainedConfig) -> ModelOperations:
    model = build_empty_model(model_config)
    config = model.config.get_text_config()
    # In Gemma 4 the layers differ, and the last is one of full attention.
    layer_config = config.per_layer_config[-1] if getattr(config, "is_heterogeneous", False) else config

    all_experts = [block.get_submodule("experts") for block in find_expert_blocks(model)]
    expert_parameters = sum(map(count_parameters, all_experts))
    picks = getattr(config, "num_experts_per_tok", None) or 1
    expert_count = 0
    if all_experts:
        expert_count = getattr(all_experts[0], "num_experts", None) or len(list(all_experts[0].children()))

    used_parameters = sum(map(count_parameters, [*find_decoder_layers(model), model.get_output_embeddings()]))
    heads = getattr(layer_config, "num_attention_heads", 0)
    head_dim = getattr(layer_config, "head_dim", None)
    layer_types = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    return ModelOperations(
        common_parameters=used_parameters - expert_parameters,
        expert_parameters=expert_parameters,
        active_share=picks / max(expert_count, picks),
        routing_bytes=len(all_experts) * picks * (1 if expert_count <= 256 else 2),
        attention_width=heads * head_dim if head_dim else layer_config.hidden_size,
        full_layers=layer_types.count("full_attention"),
    )


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
