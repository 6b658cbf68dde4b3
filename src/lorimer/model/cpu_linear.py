"""This module speeds up float32 linear layers on CPUs. It computes the same products, in the same precision.

PyTorch sends float32 products to MKL, which leaves AMD's vector units half idle. The oneDNN that PyTorch also
ships does not. Both libraries repack the weights for each product, which takes as long as the product itself
for the few rows of a decoding step. So sampling caches the packed weights.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# oneDNN packs a weight to suit this many rows of input.
_TYPICAL_ROWS = 32
# oneDNN compiles a kernel for each shape. Its two caches would keep 1,024, and grow to 450 MB over hours.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
os.environ.setdefault("LRU_CACHE_CAPACITY", "128")
_packed_weights: ContextVar[dict[nn.Module, Tensor] | None] = ContextVar("packed_weights", default=None)


def _multiply(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return left @ right.T + bias, as oneDNN computes it."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return result


class _OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _multiply(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        gradient_rows = gradient.flatten(0, -2)
        input_rows = inputs.flatten(0, -2)
        bias_gradient = gradient_rows.sum(0) if ctx.needs_input_grad[2] else None
        weight_gradient = _multiply(gradient_rows.t(), input_rows.t()) if ctx.needs_input_grad[1] else None
        return _multiply(gradient, weight.t()), weight_gradient, bias_gradient


class OneDnnLinear(nn.Linear):
    """A OneDnnLinear uses oneDNN inside `cache_packed_weights`, and elsewhere if `trains_by_onednn`."""

    trains_by_onednn = True

    def forward(self, input: Tensor) -> Tensor:
        if not input.numel():
            return super().forward(input)

        cache = _packed_weights.get()
        if cache is not None:
            if self not in cache:
                cache[self] = torch.ops.mkldnn._reorder_linear_weight(self.weight, _TYPICAL_ROWS)
            return _multiply(input, cache[self], self.bias)

        if not self.trains_by_onednn:
            return super().forward(input)
        result: Tensor = _OneDnnProduct.apply(input, self.weight, self.bias)
        return result


@contextmanager
def cache_packed_weights(cache: dict[nn.Module, Tensor]) -> Iterator[None]:
    """Have linear layers keep a packed copy of their weights in `cache`. Clear it when the weights change."""
    token = _packed_weights.set(cache)
    try:
        yield
    finally:
        _packed_weights.reset(token)


def speed_up_linear_layers(model: nn.Module) -> None:
    """Turn the model's linear layers into OneDnnLinear, if this processor and this torch allow it."""
    cpu_info_file = Path("/proc/cpuinfo")
    cpu_info = cpu_info_file.read_text() if cpu_info_file.exists() else ""
    if " avx2 " not in cpu_info or not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = OneDnnLinear
            module.trains_by_onednn = "AuthenticAMD" in cpu_info  # type: ignore[assignment]
