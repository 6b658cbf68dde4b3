"""This module sets up DeepSpeed's ZeRO from a run's settings."""

import logging
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lorimer.model.architecture import find_decoder_layers, find_expert_blocks
from lorimer.model.policy import default_precision
from lorimer.training.distributed.layer_loading import load_layer_by_layer
from lorimer.training.settings import TrainConfig

os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")

import deepspeed as deepspeed  # reads the variable above

logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # DeepSpeed's calls
# This op would take minutes to compile, and gloo does its work. The whole table is replaced, because reading
# it probes every op, and on a GPU without a CUDA toolkit each failed probe prints a warning.
deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}

_MAX_GRADIENT_NORM = 1.0
# DeepSpeed's own bucket sizes would set aside gigabytes on a CPU.
_CPU_BUCKET_ELEMENTS = 1 << 22
_GPU_BUCKET_ELEMENTS = 1 << 27
# By default, ZeRO-3 never releases a parameter of up to this size.
_MAX_PERSISTENT_ELEMENTS = 100_000


def _choose_release_thresholds(model: nn.Module) -> dict[str, int]:
    """Return how much ZeRO-3 may keep gathered, in proportion to the model's largest layer.

    DeepSpeed's fixed defaults would keep a billion parameters, and never release any of a small model.
    """
    layer_elements = max(
        sum(get_full_shape(parameter).numel() for parameter in layer.parameters())
        for layer in find_decoder_layers(model) or [model]
    )
    return {
        # Norms and biases stay whole.
        "stage3_param_persistence_threshold": min(layer_elements // 64, _MAX_PERSISTENT_ELEMENTS),
        # A checkpointed layer keeps its weights from its second forward pass to its backward pass.
        "stage3_max_reuse_distance": 2 * layer_elements,
        # Prefetching runs ever further ahead, until this many are gathered.
        "stage3_max_live_parameters": 3 * layer_elements,
    }


def _build_config(model: nn.Module, settings: TrainConfig, precision: str, stage: int) -> dict[str, Any]:
    on_gpu = torch.cuda.is_available()
    bucket_elements = _GPU_BUCKET_ELEMENTS if on_gpu else _CPU_BUCKET_ELEMENTS
    zero: dict[str, Any] = {
        "stage": stage,
        "reduce_bucket_size": bucket_elements,
        "allgather_bucket_size": bucket_elements,
        # DeepSpeed's own linear function cannot be compiled. Activation checkpointing frees the weights too.
        "memory_efficient_linear": not settings.uses_compile(on_gpu),
        **_choose_release_thresholds(model),
    }
    to_host = {"device": "cpu", "pin_memory": on_gpu}
    if stage and settings.offload != "none":
        zero["offload_optimizer"] = to_host
    if settings.offload == "all":
        zero["offload_param"] = to_host

    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": _MAX_GRADIENT_NORM if stage else 0,
        "bf16": {"enabled": precision == "bfloat16"},
        # At stage 1, this would bring in an optimizer that does not skip non-finite steps.
        "data_types": {"grad_accum_dtype": "fp32"} if stage > 1 else {},
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler
    }


@contextmanager
def shard_while_loading(skeleton: nn.Module, settings: TrainConfig) -> Iterator[None]:
    """Under ZeRO-3, shard a model that is loaded in this block, so that no rank ever holds all of it."""
    if not settings.shards_weights:
        yield
        return
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    deepspeed.init_distributed()
    config = _build_config(skeleton, settings, settings.precision or default_precision(), 3)
    _kept_alive = HfDeepSpeedConfig(config)  # transformers holds only a weak reference to it
    try:
        with load_layer_by_layer():
            yield
    finally:
        unset_hf_deepspeed_config()


class ZeroEngine:
    """A ZeroEngine runs a module under DeepSpeed. Without an optimizer, it holds a frozen model."""

    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        settings: TrainConfig,
        dtype: torch.dtype,
        is_compiled: bool = False,
    ) -> None:
        precision = str(dtype).removeprefix("torch.")
        self.stage = settings.resolve_zero_stage(precision)
        self._rank_count = settings.ranks
        self._module = module

        # ZeRO-3 gathers all the weights of a leaf module at once. Otherwise ranks that route to different
        # experts would ask for different weights, and hang. And compiled code cannot stop to gather weights.
        leaves = find_decoder_layers(module) if is_compiled else find_expert_blocks(module)
        if self.stage == 3 and leaves:
            deepspeed.utils.set_z3_leaf_modules(module, list({type(leaf) for leaf in leaves}))

        config = _build_config(module, settings, precision, self.stage)
        if optimizer is None:
            config["zero_optimization"].pop("offload_optimizer", None)
        self.engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)
        # Stage 0 has one rank, and averaging gradients over one rank only copies them.
        self.engine.enable_backward_allreduce = self.stage > 0

    def begin_pass(self, is_last: bool) -> None:
        """Tell DeepSpeed whether the next pass is the last before an optimizer step."""
        self.engine.set_gradient_accumulation_boundary(is_last)

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of this rank's part of the loss. The ranks' parts are summed, not averaged."""
        self.engine.backward(loss * self._rank_count)

    def step(self) -> float:
        """Take the optimizer step and return the gradient's norm. If that is not finite, nothing changed."""
        if self.stage:
            self.engine.step()
            if self.stage < 3:
                # DeepSpeed links parameters to their moments as soon as the first group has stepped. A value
                # head, which is the second group, has none by then, so its state could not be saved.
                self.engine.optimizer._relink_hp_params_optimizer_state()
            return float(self.engine.get_global_grad_norm())

        parameters = [parameter for parameter in self._module.parameters() if parameter.grad is not None]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True)
        if not math.isfinite(norm):
            self._module.zero_grad()
        elif norm > _MAX_GRADIENT_NORM:
            nn.utils.clip_grads_with_norm_(parameters, _MAX_GRADIENT_NORM, norm, foreach=True)
        self.engine.step()
        return float(norm)


def gather_parameter(parameter: Tensor) -> Tensor:
    """Return a parameter's full value. Under ZeRO-3, every rank must call this for it."""
    if not hasattr(parameter, "ds_id"):
        return parameter.detach()
    with deepspeed.zero.GatheredParameters([parameter]):
        return parameter.detach().clone()


@torch.no_grad()
def set_parameter(parameter: Tensor, value: Tensor) -> None:
    """Give a parameter this full value, before any engine holds it. Every rank must call this."""
    with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
        parameter.copy_(value)


def get_full_shape(parameter: Tensor) -> torch.Size:
    """Return a parameter's shape as it would be if it were not sharded."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))
