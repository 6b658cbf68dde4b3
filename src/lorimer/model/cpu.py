"""Faster float32 linear layers on AMD processors.

PyTorch sends float32 products to MKL, which leaves AMD's vector units half idle. The oneDNN that
PyTorch also ships does not, and computes the same product in the same precision.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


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
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        rows, input_rows = gradient.flatten(0, -2), inputs.flatten(0, -2)
        bias_gradient = rows.sum(0) if ctx.needs_input_grad[2] else None
        return _product(gradient, weight.t()), _product(rows.t(), input_rows.t()), bias_gradient


class OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if input.numel() == 0:
            return super().forward(input)
        if not torch.is_grad_enabled():
            return _product(input, self.weight, self.bias)
        result: Tensor = _Linear.apply(input, self.weight, self.bias)
        return result


def onednn_is_faster() -> bool:
    cpu = Path("/proc/cpuinfo")
    return (
        cpu.exists()
        and "AuthenticAMD" in cpu.read_text()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


def use_onednn(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = OneDnnLinear
