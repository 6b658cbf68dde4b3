"""DeepSpeed, set up from a run's settings."""

import logging
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lorimer.model.architecture import decoder_layers, expert_blocks
from lorimer.model.policy import usual_precision
from lorimer.training.settings import TrainConfig

os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")

import deepspeed as deepspeed  # reads the variable above

logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # of its calls
# This op would take minutes to compile, and gloo does its work.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

_MAX_GRADIENT_NORM = 1.0
# Elements. DeepSpeed's own sizes would set aside gigabytes on a CPU.
_BUCKET = {False: 1 << 22, True: 1 << 27}


def _config(settings: TrainConfig, precision: str, stage: int) -> dict[str, Any]:
    on_gpu = torch.cuda.is_available()
    zero: dict[str, Any] = {"stage": stage}
    zero |= dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), _BUCKET[on_gpu])
    # DeepSpeed's own linear function cannot be compiled. Checkpointing does its job of freeing the weights.
    zero["memory_efficient_linear"] = not settings.uses_compile(on_gpu)
    host = {"device": "cpu", "pin_memory": on_gpu}
    zero |= {"offload_optimizer": host} if settings.offload != "none" and stage else {}
    zero |= {"offload_param": host} if settings.offload == "all" else {}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": _MAX_GRADIENT_NORM if stage else 0,
        "bf16": {"enabled": precision == "bfloat16"},
        # At stage 1, that would bring in an optimizer which does not skip non-finite steps.
        "data_types": {"grad_accum_dtype": "fp32"} if stage > 1 else {},
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler
    }


@contextmanager
def sharding_on_load(settings: TrainConfig) -> Iterator[None]:
    """Under ZeRO-3, a model that is loaded in this block is never whole on any rank."""
    if not settings.shards_weights:
        yield
        return
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    deepspeed.init_distributed()
    config = _config(settings, settings.precision or usual_precision(), 3)
    _kept = HfDeepSpeedConfig(config)  # transformers holds it only weakly
    try:
        yield
    finally:
        unset_hf_deepspeed_config()


class Backend:
    """Without an optimizer, it holds a frozen model."""

    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        settings: TrainConfig,
        dtype: torch.dtype,
        is_compiled: bool = False,
    ) -> None:
        precision = str(dtype).removeprefix("torch.")
        self.stage, self._ranks = settings.resolve_zero_stage(precision), settings.ranks
        self._module = module
        # Ranks that route to different experts would ask for different weights, and hang. And compiled
        # code cannot stop to gather weights.
        gathered_whole = decoder_layers(module) if is_compiled else expert_blocks(module)
        if self.stage == 3 and gathered_whole:
            deepspeed.utils.set_z3_leaf_modules(module, list({type(one) for one in gathered_whole}))
        config = _config(settings, precision, self.stage)
        if optimizer is None:
            config["zero_optimization"].pop("offload_optimizer", None)
        self.engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)
        # Averaging gradients over one rank only copies them.
        self.engine.enable_backward_allreduce = self.stage > 0

    def begin_pass(self, is_last: bool) -> None:
        self.engine.set_gradient_accumulation_boundary(is_last)

    def backward(self, loss: Tensor) -> None:
        """`loss` is this rank's part of a sum. DeepSpeed would take the mean."""
        self.engine.backward(loss * self._ranks)

    def step(self) -> float:
        """After the last pass. Gives the gradient's norm; if that is not finite, nothing has changed."""
        if self.stage:
            self.engine.step()
            return float(self.engine.get_global_grad_norm())
        parameters = [one for one in self._module.parameters() if one.grad is not None]
        norm = nn.utils.get_total_norm([one.grad for one in parameters], foreach=True)  # type: ignore[misc]
        if not math.isfinite(norm):
            self._module.zero_grad()
        elif norm > _MAX_GRADIENT_NORM:
            nn.utils.clip_grads_with_norm_(parameters, _MAX_GRADIENT_NORM, norm, foreach=True)
        self.engine.step()
        return float(norm)


def whole(tensor: Tensor) -> Tensor:
    """A parameter's value. Under ZeRO-3, every rank must ask for it."""
    if not hasattr(tensor, "ds_id"):
        return tensor.detach()
    with deepspeed.zero.GatheredParameters([tensor]):
        return tensor.detach().clone()


def shape_of(tensor: Tensor) -> torch.Size:
    return torch.Size(getattr(tensor, "ds_shape", tensor.shape))
