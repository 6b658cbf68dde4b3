"""This module loads the policy: the model that is trained and sampled from, with its tokenizer."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from lorimer.core.errors import Damaged
from lorimer.core.memory import explain_out_of_memory, keep_freed_memory
from lorimer.model.architecture import choose_auto_class, explain_why_no_tree, find_non_text_modules
from lorimer.model.attention.cpu import CpuPlan
from lorimer.model.attention.cuda_kernels import avoid_building_cudnn_kernels
from lorimer.model.attention.plan import TREE_ATTENTION, AttentionPlan
from lorimer.model.cpu_linear import speed_up_linear_layers
from lorimer.model.images.encoder import ImageEncoder
from lorimer.model.images.processor import load_image_processor
from lorimer.model.linear_attention import install_delta_rule_kernels
from lorimer.model.loading.layout import ModelLayout, explain_load_errors
from lorimer.model.loading.side_files import read_side_files
from lorimer.model.loading.tensor_checks import refuse_faults
from lorimer.model.rope_scaling import RopeScaling, choose_rope_scaling, get_longest_context
from lorimer.model.routers import Routers, find_routers
from lorimer.model.settings import Precision
from lorimer.model.tokenizer import (
    check_vocabulary,
    find_stop_tokens,
    load_generation_config,
    load_tokenizer,
)

_OUT_OF_MEMORY_ADVICE = (
    'the model does not fit: set train.precision="bfloat16", or more train.gpus and engine.gpus'
)

# This small tree tests a model's attention. It has two branches after its second node.
_TRIAL_TOKENS = [5, 6, 7, 8, 9, 11, 12]
_TRIAL_POSITIONS = [0, 1, 2, 3, 4, 2, 3]
_TRIAL_ENDS = [7, 7, 5, 5, 5, 7, 7]
_TRIAL_LAST_BRANCH = [0, 1, 5, 6]


class Policy:
    """A Policy is a loaded model. It stays in eval mode, or dropout would make training and sampling differ.

    If the model cannot attend over a prefix tree, `no_tree_reason` says why, and it gets plain sequences.
    It has `routers` if it is a mixture of experts whose routing can be recorded and replayed.
    It has an `image_processor` and an `image_encoder` if it can be given images.
    A policy keeps all that it takes to write the model, because a fetched folder may be gone by then.
    """

    def __init__(
        self,
        folder: Path,
        context_tokens: int | None = None,
        precision: Precision | None = None,
        layout: ModelLayout | None = None,
    ) -> None:
        """Load the model in a folder. Under ZeRO-3, the folder's `layout` must be made beforehand."""
        self.layout = layout or ModelLayout(folder)
        self.context_tokens = context_tokens
        self.rope_scaling = choose_rope_scaling(self.layout.config, context_tokens)
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.dtype: torch.dtype = getattr(torch, precision or default_precision())
        if self.device.type == "cuda":
            avoid_building_cudnn_kernels()

        with explain_load_errors(folder), explain_out_of_memory(_OUT_OF_MEMORY_ADVICE):
            self.tokenizer = load_tokenizer(folder)
            check_vocabulary(self.tokenizer, self.layout.config)
            self._generation_config = load_generation_config(folder)
            self.image_processor = load_image_processor(folder, self.tokenizer)
            self.side_files = read_side_files(folder)
            self.unloaded_tensors = self.layout.map_unloaded_tensors()
            self.model = _load_model(self.layout, self.dtype, self.rope_scaling)
            if not self.is_sharded:
                self.model.to(self.device)
                _check_finite(self.model, folder)
        self.model.eval()
        install_delta_rule_kernels(self.model)
        router_layout = find_routers(self.layout)
        self.routers = Routers(self.model, router_layout) if router_layout else None
        self.image_encoder: ImageEncoder | None = None
        if self.image_processor:
            self.image_encoder = ImageEncoder(self.image_processor, self.model, self.layout, self.is_sharded)

        if self.device.type == "cpu" and self.dtype == torch.float32 and not self.is_sharded:
            speed_up_linear_layers(self.model)
            keep_freed_memory()

        self.no_tree_reason = explain_why_no_tree(self.model, context_tokens or self.longest_context)
        if not self.no_tree_reason and not self._try_tree_attention():
            self.no_tree_reason = "it gives other results over a prefix tree"

    @property
    def is_sharded(self) -> bool:
        """Whether ZeRO-3 has sharded the weights. The model then runs only inside a trainer."""
        return hasattr(next(self.model.parameters()), "ds_id")

    @property
    def stop_tokens(self) -> frozenset[int]:
        return find_stop_tokens(self.tokenizer, self._generation_config)

    @property
    def longest_context(self) -> int | None:
        return get_longest_context(self.model.config)

    def plan_attention(self, ends: np.typing.NDArray[np.int64], spare_bytes: float = 0) -> AttentionPlan:
        """Return the plan for a whole tree. It may use `spare_bytes` so that no layer has to attend twice."""
        if self.device.type == "cpu":
            return CpuPlan(ends, self.dtype, spare_bytes)
        from lorimer.model.attention.cuda import CudaPlan

        return CudaPlan(ends, spare_bytes)

    def _try_tree_attention(self) -> bool:
        """Switch to tree attention and return True, unless the model then computes something else."""
        usual_attention = self.model.config.get_text_config()._attn_implementation
        if self.is_sharded:  # it cannot run yet
            self._set_text_attention(TREE_ATTENTION)
            return True

        trial_tree = [_TRIAL_TOKENS, _TRIAL_POSITIONS]
        tokens, positions = torch.tensor(trial_tree, device=self.device)[:, None]
        plan = _TrialPlan()
        tolerance = 1e-3 if self.dtype == torch.float32 else 0.3
        with torch.no_grad():
            expected = self.model(input_ids=tokens[:, _TRIAL_LAST_BRANCH], use_cache=False).logits
            try:
                self._set_text_attention(TREE_ATTENTION)
                actual = self.model(tokens, position_ids=positions, use_cache=False, tree_plan=plan).logits
                gaps = actual[0, -1].float().log_softmax(-1) - expected[0, -1].float().log_softmax(-1)
                if gaps.abs().mean() < tolerance:
                    return True
            except (TypeError, ValueError, RuntimeError, AttributeError):
                pass
        self._set_text_attention(usual_attention)
        return False

    def _set_text_attention(self, implementation: str) -> None:
        """Choose the language model's attention. A vision encoder that is in use keeps its own."""
        has_encoder = self.image_encoder and self.image_encoder.is_in_model
        self.model.set_attn_implementation({"text_config": implementation} if has_encoder else implementation)


def default_precision() -> Precision:
    return "bfloat16" if torch.cuda.is_available() else "float32"


def _load_model(layout: ModelLayout, dtype: torch.dtype, rope_scaling: RopeScaling | None) -> PreTrainedModel:
    config = rope_scaling.apply(layout.config) if rope_scaling else None
    loaded: tuple[PreTrainedModel, dict[str, Any]] = choose_auto_class(layout.config).from_pretrained(
        layout.folder, config=config, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    model, report = loaded
    # Quantisers and ZeRO-3 load in ways of their own, which the layout's dry run has not covered.
    refuse_faults(f"{layout.folder} did not load whole", report["missing_keys"])
    for module in find_non_text_modules(model):
        module.requires_grad_(False)
    return model


def _check_finite(model: PreTrainedModel, folder: Path) -> None:
    for name, parameter in model.named_parameters():
        # torch cannot add up a quantised model's 8-bit floats.
        if parameter.element_size() > 1 and not parameter.detach().sum().isfinite():
            raise Damaged(str(folder), f"{name} holds values that are not finite")


class _TrialPlan:
    """A _TrialPlan attends over the trial's tree on the CPU, because a GPU would first compile a kernel."""

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        plan = CpuPlan(np.array(_TRIAL_ENDS), torch.float32)
        cpu_query, cpu_key, cpu_value = (tensor.cpu().float() for tensor in (query, key, value))
        cpu_sinks = None if sinks is None else sinks.cpu()
        return plan.attend(layer, cpu_query, cpu_key, cpu_value, scale, window, cpu_sinks).to(query)
