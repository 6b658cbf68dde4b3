"""Faster float32 linear layers on CPUs: the same products, in the same precision.

PyTorch sends float32 products to MKL. That leaves AMD's vector units half idle, which the oneDNN
that PyTorch also ships does not. On Intel, MKL is slow for the few rows of a decoding step unless
the weights come first in the product.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_FEW_ROWS = range(5, 56)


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


class WeightsFirstLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        rows = input.flatten(0, -2)
        if torch.is_grad_enabled() or len(rows) not in _FEW_ROWS:
            return super().forward(input)
        output: Tensor = (self.weight @ rows.t()).t().contiguous().unflatten(0, input.shape[:-1])
        return output if self.bias is None else output.add_(self.bias)


def speed_up_linear_layers(model: nn.Module) -> None:
    cpu = Path("/proc/cpuinfo")
    description = cpu.read_text() if cpu.exists() else ""
    if "AuthenticAMD" in description and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        replace_linear_layers(model, OneDnnLinear)
    elif "GenuineIntel" in description:
        replace_linear_layers(model, WeightsFirstLinear)


def replace_linear_layers(model: nn.Module, kind: type[nn.Linear]) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = kind
