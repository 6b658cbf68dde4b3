"""The model being trained, with its tokenizer."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from lorimer.core.errors import Damaged
from lorimer.core.memory import explain_out_of_memory, keep_freed_memory
from lorimer.model.architecture import choose_auto_class, explain_why_no_tree, find_non_text_modules
from lorimer.model.attention.cpu import plan_cpu_segments
from lorimer.model.attention.cuda_kernels import avoid_building_cudnn_kernels
from lorimer.model.attention.plan import TREE_ATTENTION, AttentionPlan
from lorimer.model.attention.segments import SegmentPlan
from lorimer.model.cpu_linear import speed_up_linear_layers
from lorimer.model.loading.layout import ModelLayout, explain_load_errors
from lorimer.model.loading.side_files import read_side_files
from lorimer.model.loading.tensor_checks import refuse_faults
from lorimer.model.settings import Precision
from lorimer.model.tokenizer import (
    check_vocabulary,
    find_stop_tokens,
    get_longest_context,
    load_generation_config,
    load_tokenizer,
)

TOO_LARGE = 'the model does not fit: set train.precision="bfloat16", or more train.gpus and engine.gpus'
# Tokens, positions and ends: two branches after the second node.
_TRIAL_TREE = ([5, 6, 7, 8, 9, 11, 12], [0, 1, 2, 3, 4, 2, 3], [7, 7, 5, 5, 5, 7, 7])


class Policy:
    """Always in eval mode: dropout would make training disagree with sampling.

    `why_chains` says why it gets plain sequences, if it cannot share prefixes in a tree. A policy
    keeps all that it takes to write the model, because a folder that was fetched may be gone by then.
    """

    def __init__(
        self,
        folder: Path,
        context_tokens: int | None = None,
        precision: Precision | None = None,
        layout: ModelLayout | None = None,
    ) -> None:
        """Under ZeRO-3, the folder's `layout` must be made beforehand."""
        self.layout = layout or ModelLayout(folder)
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.dtype: torch.dtype = getattr(torch, precision or default_precision())
        if self.device.type == "cuda":
            avoid_building_cudnn_kernels()
        with explain_load_errors(folder), explain_out_of_memory(TOO_LARGE):
            self.tokenizer = load_tokenizer(folder)
            check_vocabulary(self.tokenizer, self.layout.config)
            self._generation = load_generation_config(folder)
            self.side_files = read_side_files(folder)
            self.unloaded_tensors = self.layout.map_unloaded()
            self.model = _load_model(self.layout, self.dtype)
            if not self.is_sharded:
                self.model.to(self.device)
                _check_finite(self.model, folder)
        self.model.eval()
        if self.device.type == "cpu" and self.dtype == torch.float32 and not self.is_sharded:
            speed_up_linear_layers(self.model)
            keep_freed_memory()
        self.context_tokens = context_tokens
        self.no_tree_reason = (
            explain_why_no_tree(self.model, context_tokens or self.longest_context) or self._try_tree()
        )

    @property
    def is_sharded(self) -> bool:
        """By ZeRO-3, under which it runs only inside a trainer."""
        return hasattr(next(self.model.parameters()), "ds_id")

    @property
    def stop_tokens(self) -> frozenset[int]:
        return find_stop_tokens(self.tokenizer, self._generation)

    @property
    def longest_context(self) -> int | None:
        return get_longest_context(self.model.config)

    def plan_attention(self, ends: np.typing.NDArray[np.int64], spare_bytes: float = 0) -> AttentionPlan:
        """The plan may spend `spare_bytes` to spare a checkpointed layer from attending twice."""
        if self.device.type == "cpu":
            return SegmentPlan(plan_cpu_segments(ends, self.dtype), spare_bytes)
        from lorimer.model.attention.cuda import CudaPlan

        return CudaPlan(ends, spare_bytes)

    def _try_tree(self) -> str | None:
        """Switch to tree attention, unless a small tree shows that the model then computes something else."""
        usual = self.model.config._attn_implementation
        if self.is_sharded:
            self.model.set_attn_implementation(TREE_ATTENTION)
            return None
        tokens, positions, ends = torch.tensor(_TRIAL_TREE, device=self.device)[:, None]
        plan = _SmallPlan(ends)
        with torch.no_grad():
            expected = self.model(input_ids=tokens[:, [0, 1, 5, 6]], use_cache=False).logits[0, -1]
            try:
                self.model.set_attn_implementation(TREE_ATTENTION)
                actual = self.model(tokens, position_ids=positions, use_cache=False, tree_plan=plan).logits
                gaps = actual[0, -1].float().log_softmax(-1) - expected.float().log_softmax(-1)
                if gaps.abs().mean() < (1e-3 if self.dtype == torch.float32 else 0.3):
                    return None
            except (TypeError, ValueError, RuntimeError, AttributeError):
                pass
        self.model.set_attn_implementation(usual)
        return "it gives other results over a prefix tree"


def _load_model(layout: ModelLayout, dtype: torch.dtype) -> PreTrainedModel:
    loaded = choose_auto_class(layout.config).from_pretrained(
        layout.folder, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    model: PreTrainedModel = loaded[0]
    report = loaded[1]
    # Quantisers and ZeRO-3 load in ways of their own, which the layout has not rehearsed.
    refuse_faults(f"{layout.folder} did not load whole", report["missing_keys"])
    for module in find_non_text_modules(model):
        module.requires_grad_(False)
    return model


def _check_finite(model: PreTrainedModel, folder: Path) -> None:
    for name, parameter in model.named_parameters():
        # torch cannot add up a quantised model's 8-bit floats.
        if parameter.element_size() > 1 and not parameter.detach().sum().isfinite():
            raise Damaged(str(folder), f"{name} holds values that are not finite")


class _SmallPlan:
    """Under a whole mask, which needs no kernel to be compiled."""

    def __init__(self, ends: Tensor) -> None:
        nodes = torch.arange(ends.shape[-1], device=ends.device)
        self._mask = (nodes <= nodes[:, None]) & (nodes[:, None] < ends)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        return scaled_dot_product_attention(
            query, key, value, self._mask, scale=scale, enable_gqa=True
        ).transpose(1, 2)


def default_precision() -> Precision:
    return "bfloat16" if torch.cuda.is_available() else "float32"
