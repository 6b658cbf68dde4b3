"""This module counts the matrix operations of some work, and those that this machine does in a second."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.trainer.work import wait_for_device

_SIZE = 2048
_REPEATS = 8


def _linear(rows: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * torch.Size(rows).numel() * weight[0]


def _attention(products: int, query_index: int, is_causal_index: int) -> Callable[..., int]:
    """Return a counter for an attention kernel. The indices are positions among the kernel's arguments."""

    def count(*shapes: Any, **_: Any) -> int:
        _batch, heads, queries, width = shapes[query_index]
        keys = shapes[query_index + 1][2]
        scores = queries * keys
        is_causal = len(shapes) > is_causal_index and shapes[is_causal_index]
        if is_causal:
            scores -= keys * (keys - 1) / 2
        return int(2 * products * heads * width * scores)

    return count


def operations_in(work: Callable[[], object]) -> int:
    """Count the matrix operations of `work`, including those of kernels that torch does not count."""
    more = {
        torch.ops.mkldnn._linear_pointwise: _linear,
        torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1],
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention(2, 0, 4),
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention(5, 1, 7),
    }
    with FlopCounterMode(display=False, custom_mapping=more) as counter:
        work()
    return int(counter.get_total_flops())


def matrix_rate(device: torch.device) -> float:
    """Return the operations a second on large float32 matrices, by torch's faster library on a CPU."""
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
