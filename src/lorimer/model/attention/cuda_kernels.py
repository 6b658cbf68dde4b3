"""This module calls torch's two fast CUDA attention kernels directly, to get their log-sum-exps."""

import os
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor


def avoid_building_cudnn_kernels() -> None:
    """Keep cuDNN from building a kernel for each new pair of lengths, since episodes' lengths hardly repeat.

    Under this variable, which torch reads once, `CudnnKernel` builds one for each pair of powers of two.
    The variable does not help calls with a mask or a cache, so torch's own attention is kept off cuDNN.
    """
    os.environ["TORCH_CUDNN_SDPA_AVOID_RECOMPILE"] = "1"
    warnings.filterwarnings("ignore", "TORCH_CUDNN_SDPA_AVOID_RECOMPILE=1 is currently experimental")
    torch.backends.cuda.enable_cudnn_sdp(False)


class CudnnKernel:
    """A CudnnKernel is causal from the first key, so any queries past the last key see all the keys."""

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> tuple[Tensor, Tensor]:
        output, log_sum_exps, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *map(_make_node_major, (query, key, value)), None, True, is_causal=True, scale=scale
        )
        return output, log_sum_exps.squeeze(-1)

    def backward(
        self,
        gradient: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        log_sum_exps: Tensor,
        scale: float | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        no_seed = query.new_empty((), dtype=torch.int64)
        gradients: tuple[Tensor, Tensor, Tensor] = (
            torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
                *map(_make_node_major, (gradient, query, key, value, output)),
                # A slice may start at an address that cuDNN cannot load from, so it gets a copy.
                _make_node_major(log_sum_exps.unsqueeze(-1)).clone(),
                philox_seed=no_seed,
                philox_offset=no_seed,
                attn_bias=None,
                cum_seq_q=None,
                cum_seq_k=None,
                max_q=query.shape[2],
                max_k=key.shape[2],
                dropout_p=0.0,
                is_causal=True,
                scale=scale,
            )
        )
        return gradients


@dataclass(frozen=True)
class FlashKernel:
    """A FlashKernel runs FlashAttention 2, which builds nothing. If causal, it needs a query for each key."""

    is_causal: bool

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> tuple[Tensor, Tensor]:
        output, log_sum_exps, *_ = torch.ops.aten._scaled_dot_product_flash_attention(
            query, key, value, is_causal=self.is_causal, scale=scale
        )
        return output, log_sum_exps

    def backward(
        self,
        gradient: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        log_sum_exps: Tensor,
        scale: float | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        no_seed = query.new_empty(2, dtype=torch.uint64)
        gradients: tuple[Tensor, Tensor, Tensor] = (
            torch.ops.aten._scaled_dot_product_flash_attention_backward(
                gradient,
                query,
                key,
                value,
                output,
                log_sum_exps.contiguous(),
                cum_seq_q=None,
                cum_seq_k=None,
                max_q=query.shape[2],
                max_k=key.shape[2],
                dropout_p=0.0,
                is_causal=self.is_causal,
                philox_seed=no_seed,
                philox_offset=no_seed,
                scale=scale,
            )
        )
        return gradients


def _make_node_major(tensor: Tensor) -> Tensor:
    """Return a tensor with each node's heads adjacent in memory. Only then does cuDNN round lengths up."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)
