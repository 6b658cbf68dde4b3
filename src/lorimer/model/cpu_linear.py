"""Faster float32 linear layers on CPUs: the same products, in the same precision.

PyTorch sends float32 products to MKL, which leaves AMD's vector units half idle; the oneDNN that it
also ships does not. And both lay the weights out anew for each product, which takes as long as the
product itself for the few rows of a decoding step.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_USUAL_ROWS = 32
# oneDNN compiles a kernel for each shape. Its two caches would keep 1,024, and grow to 450 MB over hours.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
os.environ.setdefault("LRU_CACHE_CAPACITY", "128")
_layouts: ContextVar[dict[nn.Module, Tensor] | None] = ContextVar("layouts", default=None)


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right.T + bias"""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        rows, input_rows = gradient.flatten(0, -2), inputs.flatten(0, -2)
        bias_gradient = rows.sum(0) if ctx.needs_input_grad[2] else None
        weight_gradient = _product(rows.t(), input_rows.t()) if ctx.needs_input_grad[1] else None
        return _product(gradient, weight.t()), weight_gradient, bias_gradient


class OneDnnLinear(nn.Linear):
    trains_by_onednn = True

    def forward(self, input: Tensor) -> Tensor:
        if input.numel() and (layouts := _layouts.get()) is not None:
            if self not in layouts:
                layouts[self] = torch.ops.mkldnn._reorder_linear_weight(self.weight, _USUAL_ROWS)
            return _product(input, layouts[self], self.bias)
        if not (input.numel() and self.trains_by_onednn):
            return super().forward(input)
        result: Tensor = _Linear.apply(input, self.weight, self.bias)
        return result


@contextmanager
def cache_packed_weights(layouts: dict[nn.Module, Tensor]) -> Iterator[None]:
    """For sampling. `layouts` gets a second copy of the weights, which is good until they change."""
    token = _layouts.set(layouts)
    try:
        yield
    finally:
        _layouts.reset(token)


def speed_up_linear_layers(model: nn.Module) -> None:
    cpu = Path("/proc/cpuinfo")
    description = cpu.read_text() if cpu.exists() else ""
    if " avx2 " in description and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = OneDnnLinear
                module.trains_by_onednn = "AuthenticAMD" in description  # type: ignore[assignment]
