"""This module splits a batch into minibatches, and gives each sampled token its advantage and weight."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lorimer.core.records.calls import ModelCall
from lorimer.core.records.episodes import Episode, is_flat
from lorimer.core.tokens import EpisodeTokens
from lorimer.training.algorithms.base import Algorithm


@dataclass
class Minibatch:
    """A Minibatch holds the episodes of one optimizer step.

    Every tensor is [sampled tokens], in the order of the episodes and their model calls.
    """

    episodes: Sequence[EpisodeTokens]
    token_counts: list[int]  # how many tokens each episode sampled
    rollout_logprobs: Tensor  # as the engine reported them
    staleness: Tensor  # how many steps old the weights are that sampled the token
    reply_ids: Tensor  # the same number for all the tokens of one reply
    loss_weights: Tensor
    advantages: Tensor

    # The trainer computes these before the batch's first optimizer step, where the loss needs them.
    old_logprobs: Tensor | None = None
    old_values: Tensor | None = None
    reference_logprobs: Tensor | None = None
    returns: Tensor | None = None


def split_batch(
    groups: Sequence[Sequence[EpisodeTokens]],
    algorithm: Algorithm,
    weight_version: int,
    shuffle: random.Random | None = None,
) -> list[Minibatch]:
    """Deal a batch's groups into `train.minibatches` minibatches, and return those with tokens to train on.

    `shuffle` shuffles the advantages within each group. This is for a control experiment: the update is as
    large as usual, but the model should learn nothing from it.
    """
    settings = algorithm.settings
    advantages = compute_batch_advantages(groups, algorithm)
    if shuffle:
        advantages = [shuffle.sample(of_group, len(of_group)) for of_group in advantages]
    skips_flat_groups = settings.skip_flat and algorithm.compares_within_groups

    minibatches = []
    for first_group in range(settings.minibatches):
        episodes: list[EpisodeTokens] = []
        episode_advantages: list[float] = []
        skipped: list[EpisodeTokens] = []
        for index in range(first_group, len(groups), settings.minibatches):
            if skips_flat_groups and not any(advantages[index]):
                skipped += groups[index]
            else:
                episodes += groups[index]
                episode_advantages += advantages[index]
        if not episodes:
            continue

        token_counts = [_count_sampled_tokens(episode) for episode in episodes + skipped]
        loss_weights = algorithm.compute_loss_weights(token_counts)[: len(episodes)]
        minibatch = _build_minibatch(episodes, episode_advantages, loss_weights, weight_version)
        is_too_stale = minibatch.staleness > settings.max_staleness
        minibatch.loss_weights[is_too_stale] = 0
        if len(minibatch.loss_weights):
            minibatches.append(minibatch)
    return minibatches


def compute_batch_advantages(
    groups: Sequence[Sequence[EpisodeTokens]], algorithm: Algorithm
) -> list[list[float]]:
    """Return the advantage of each episode of each group."""
    batch_rewards = [episode.reward for group in groups for episode in group]
    advantages = []
    for group in groups:
        rewards = [episode.reward for episode in group]
        if algorithm.compares_within_groups and is_flat(rewards):
            advantages.append([0.0] * len(rewards))
        else:
            advantages.append(algorithm.compute_advantages(rewards, batch_rewards))
    return advantages


def build_demonstration_minibatch(demonstrations: Sequence[EpisodeTokens]) -> Minibatch:
    """Return a minibatch for supervised learning, in which every token counts equally."""
    total_tokens = sum(map(_count_sampled_tokens, demonstrations))
    loss_weights = [1 / max(total_tokens, 1)] * len(demonstrations)
    return _build_minibatch(demonstrations, [1.0] * len(demonstrations), loss_weights, weight_version=0)


def build_sequence_minibatch(sequences: Sequence[list[int]]) -> Minibatch:
    """Return a minibatch in which all but the first token of each sequence count as sampled."""
    episodes = []
    for tokens in sequences:
        call = ModelCall(
            parent=None, added_token_ids=tokens[:1], completion_token_ids=tokens[1:], logprobs=[]
        )
        episodes.append(Episode(task="", harness="", reward=0, ending="", calls=[call], transcript=[]))
    return build_demonstration_minibatch(episodes)


def _build_minibatch(
    episodes: Sequence[EpisodeTokens],
    advantages: Sequence[float],
    loss_weights: Sequence[float],
    weight_version: int,
) -> Minibatch:
    """Spread each episode's advantage and loss weight over its tokens."""
    token_counts = [_count_sampled_tokens(episode) for episode in episodes]
    calls = [call for episode in episodes for call in episode.calls]
    reply_lengths = [len(call.completion_token_ids) for call in calls]

    # A demonstration has neither logprobs nor versions, so its tokens keep these values.
    rollout_logprobs = np.zeros(sum(token_counts), np.float32)
    versions = np.full(sum(token_counts), weight_version, np.int32)
    start = 0
    for call, length in zip(calls, reply_lengths, strict=True):
        if len(call.logprobs):
            rollout_logprobs[start : start + length] = call.logprobs
        if len(call.versions):
            versions[start : start + length] = call.versions
        start += length

    repeats = torch.tensor(token_counts, dtype=torch.long)
    return Minibatch(
        episodes,
        token_counts,
        rollout_logprobs=torch.from_numpy(rollout_logprobs),
        staleness=torch.from_numpy(weight_version - versions),
        reply_ids=torch.repeat_interleave(torch.tensor(reply_lengths, dtype=torch.int32)),
        loss_weights=torch.tensor(loss_weights, dtype=torch.float32).repeat_interleave(repeats),
        advantages=torch.tensor(advantages, dtype=torch.float32).repeat_interleave(repeats),
    )


def _count_sampled_tokens(episode: EpisodeTokens) -> int:
    return sum(len(call.completion_token_ids) for call in episode.calls)
