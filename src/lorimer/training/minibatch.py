"""The episodes of one optimizer step, as flat tensors with an entry for each sampled token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lorimer.core.records import Episode


@dataclass
class Lesson:
    """`shares` are each token's weight in the loss. `ages` count the steps since its weights were new."""

    episodes: Sequence[Episode]
    lengths: list[int]
    sampled: Tensor
    ages: Tensor
    replies: Tensor
    shares: Tensor
    advantages: Tensor
    # From passes before the batch's first step, where they are needed.
    old: Tensor | None = None
    reference: Tensor | None = None
    returns: Tensor | None = None


def lesson_of(
    episodes: Sequence[Episode],
    advantages: Sequence[float],
    left_out: Sequence[Episode] = (),
    average: Literal["token", "episode"] = "token",
    version: int = 0,
) -> Lesson:
    """Episodes that are `left_out` still count in the average, so leaving them out changes no gradient."""
    calls = [call for episode in episodes for call in episode.calls]
    lengths = torch.tensor([_length(episode) for episode in episodes], dtype=torch.long)
    if average == "token":
        shares = torch.ones(len(episodes)) / (lengths.sum() + sum(map(_length, left_out)))
    else:
        shares = 1 / (lengths * (len(episodes) + len(left_out)))
    sizes = [len(call.completion_token_ids) for call in calls]
    own = list(zip(calls, sizes, strict=True))
    return Lesson(
        episodes,
        lengths.tolist(),
        sampled=torch.tensor([one for call, size in own for one in call.logprobs or [0.0] * size]),
        ages=version - torch.tensor([one for call, size in own for one in call.versions or [version] * size]),
        replies=torch.repeat_interleave(torch.tensor(sizes, dtype=torch.long)),
        shares=shares.repeat_interleave(lengths),
        advantages=torch.tensor(advantages, dtype=torch.float32).repeat_interleave(lengths),
    )


def _length(episode: Episode) -> int:
    return sum(len(call.completion_token_ids) for call in episode.calls)
