"""How many operations on matrices some work executes, and how many this machine can do in a second."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.trainer.work import wait_for_device

_SIZE, _REPEATS = 2048, 8


def _linear(rows: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * torch.Size(rows).numel() * weight[0]


def _attention(products: int, is_causal_at: int) -> Callable[..., int]:
    """A causal call is counted without the scores that it has no need of."""

    def count(*shapes: Any, **_: Any) -> int:
        (_, heads, queries, width), keys = shapes[products == 5], shapes[1 + (products == 5)][2]
        is_causal = len(shapes) > is_causal_at and shapes[is_causal_at]
        return int(2 * products * heads * width * (queries * keys - keys * (keys - 1) / 2 * bool(is_causal)))

    return count


def operations_in(work: Callable[[], object]) -> int:
    """torch counts its usual products. These are the others that Lorimer calls."""
    more = {
        torch.ops.mkldnn._linear_pointwise: _linear,
        torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1],
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention(2, 4),
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention(5, 7),
    }
    with FlopCounterMode(display=False, custom_mapping=more) as counter:
        work()
    return int(counter.get_total_flops())


def matrix_rate(device: torch.device) -> float:
    """For large float32 matrices, by the faster of the two libraries that torch has on a CPU."""
    left, right = torch.randn(2, _SIZE, _SIZE, device=device)
    ways = [lambda: left @ right]
    if device.type == "cpu":
        ways.append(lambda: torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], ""))

    def rate(multiply: Callable[[], object]) -> float:
        multiply()
        wait_for_device()
        started = time.perf_counter()
        for _ in range(_REPEATS):
            multiply()
        wait_for_device()
        return 2 * _SIZE**3 * _REPEATS / (time.perf_counter() - started)

    return max(map(rate, ways))
