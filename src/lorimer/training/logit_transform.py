"""What a model does to its head's output: some scale it, cap it, or cut off a padded vocabulary.

Architectures give these settings different names and meanings, so Lorimer measures their effect.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from lorimer.core.errors import InputError

# No cap bends the first of these logits, and any cap holds the second.
_TINY = 2.0**-12
_HUGE = 2.0**40
_LARGEST_USUAL = 60
_TOLERANCE = 1e-4


def probe_logits(vocabulary: int, device: torch.device) -> Tensor:
    """Return made-up logits for three positions. Two measure a transform, and the last checks it."""
    tiny = torch.full((vocabulary,), _TINY, device=device)
    huge = torch.full((vocabulary,), _HUGE, device=device)
    usual = torch.linspace(-_LARGEST_USUAL, _LARGEST_USUAL, vocabulary, device=device)
    return torch.stack([tiny, huge, usual])[None]


@dataclass(frozen=True)
class LogitTransform:
    vocabulary: int
    scale: float
    cap: float | None

    @classmethod
    def measured(cls, probe: Tensor, result: Tensor) -> Self:
        """`result` is what the model gave when its head gave the `probe`."""
        from_tiny, from_huge, _ = result[0, :, 0].tolist()
        scale = from_tiny / _TINY
        is_capped = from_huge < scale * _HUGE / 2
        transform = cls(result.shape[-1], scale, from_huge if is_capped else None)
        if not torch.allclose(transform.apply(probe), result.float(), rtol=_TOLERANCE, atol=_TOLERANCE):
            raise InputError(
                "this model cannot be trained: it changes its head's logits in another way than by a scale "
                "and a soft cap, so the trainer's logprobs would not be its own"
            )
        return transform

    def apply(self, logits: Tensor, temperature: float = 1.0) -> Tensor:
        """Return the model's logits in float32, divided by the temperature."""
        if self.vocabulary < logits.shape[-1]:
            logits = logits[..., : self.vocabulary]
        logits = logits.float()
        scale = self.scale
        if self.cap:
            logits = (logits * (scale / self.cap)).tanh()
            scale = self.cap
        return logits if scale == temperature else logits * (scale / temperature)
