"""A run's loss, put together from its algorithm and corrections."""

import random
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from lorimer.core.records import Episode
from lorimer.training.algorithms import grpo, gspo, ppo
from lorimer.training.corrections import importance_weights, kl_estimate
from lorimer.training.minibatch import Lesson, lesson_of
from lorimer.training.scorer import Scores
from lorimer.training.settings import TrainConfig

# Sums over tokens, which ranks add up.
SUMS = ("loss", "tokens", "entropy", "clipped", "capped", "kl", "value_loss", "fresh", "mismatch")
Sums = defaultdict[str, float]


class Objective:
    def __init__(self, settings: TrainConfig, has_experts: bool) -> None:
        self._settings = settings
        self.algorithm = settings.algorithm or ("gspo" if has_experts else "grpo")
        low, high = gspo.CLIP if self.algorithm == "gspo" else grpo.CLIP
        self._clip = (settings.clip_low or low, settings.clip_high or high)
        self._average = settings.average or ("episode" if self.algorithm == "gspo" else "token")

    def lessons(
        self, groups: Sequence[Sequence[Episode]], version: int, shuffle: random.Random | None
    ) -> list[Lesson]:
        """One for each minibatch. Shuffled advantages are a control: as large a step, to no purpose."""
        settings = self._settings
        advantages = grpo.advantages(
            [[one.reward for one in group] for group in groups], settings.advantage_scale
        )
        if shuffle:
            advantages = [shuffle.sample(own, len(own)) for own in advantages]
        skips = settings.skip_flat and self.algorithm != "ppo"
        lessons = []
        for first in range(settings.minibatches):
            own = range(first, len(groups), settings.minibatches)
            kept = [at for at in own if any(advantages[at]) or not skips]
            lesson = lesson_of(
                [episode for at in kept for episode in groups[at]],
                [advantage for at in kept for advantage in advantages[at]],
                [episode for at in own if at not in kept for episode in groups[at]],
                self._average,
                version,
            )
            lesson.shares *= lesson.ages <= settings.max_staleness
            lessons += [lesson] if len(lesson.shares) else []
        return lessons

    def estimate_advantages(
        self, lessons: Sequence[Lesson], values: Sequence[Tensor], shuffle: random.Random | None
    ) -> None:
        """PPO's, from the value head's output for each lesson."""
        settings, parts = self._settings, []
        for lesson, own in zip(lessons, values, strict=True):
            rewards = [episode.reward for episode in lesson.episodes]
            rewards = shuffle.sample(rewards, len(rewards)) if shuffle else rewards
            estimates = [
                ppo.generalised_advantages(part, reward, settings.discount, settings.gae_lambda)
                for part, reward in zip(own.split(lesson.lengths), rewards, strict=True)
                if len(part)
            ]
            parts.append(torch.cat(estimates))
            lesson.returns = parts[-1] + own
        for lesson, part in zip(
            lessons, parts if settings.advantage_scale == "none" else ppo.whitened(parts), strict=True
        ):
            lesson.advantages = part

    def loss(self, lesson: Lesson, places: Tensor, scores: Scores, sums: Sums) -> Tensor:
        """These tokens' part of the lesson's loss. It adds to `sums`, and keeps the largest `gap` there."""
        settings, logprobs = self._settings, scores.logprobs

        def own(values: Tensor) -> Tensor:
            return values[places].to(logprobs.device)

        old = logprobs.detach() if lesson.old is None else own(lesson.old)
        moved, gaps = logprobs - old, old - own(lesson.sampled)
        behind = gaps
        if self.algorithm == "gspo":
            moved, behind = (gspo.reply_means(one, own(lesson.replies)) for one in (moved, gaps))
        weights, is_capped = importance_weights(behind, settings.importance, settings.importance_cap)
        losses, is_clipped = grpo.clipped_loss(moved, own(lesson.advantages), self._clip)
        losses, is_fresh = losses * weights, own(lesson.ages) == 0
        terms = {"entropy": scores.entropies, "clipped": is_clipped, "capped": is_capped, "fresh": is_fresh}
        terms["mismatch"] = gaps.abs() * is_fresh
        if lesson.reference is not None:
            terms["kl"] = kl_estimate(logprobs, own(lesson.reference))
            losses = losses + settings.kl * terms["kl"]
        if lesson.returns is not None:
            terms["value_loss"] = ppo.value_loss(scores.values, own(lesson.returns))
            losses = losses + ppo.VALUE_WEIGHT * terms["value_loss"]
        for name, term in terms.items():
            sums[name] += term.sum().item()
        sums["gap"] = max(sums["gap"], gaps.abs().max().item())
        return (losses * own(lesson.shares)).sum()


def imitation_loss(lesson: Lesson, places: Tensor, scores: Scores, sums: Sums) -> Tensor:
    sums["entropy"] += scores.entropies.sum().item()
    return -(scores.logprobs * lesson.shares[places].to(scores.logprobs.device)).sum()
