"""This module counts what a new reward changes: in each episode, in each group's ranking, and on average."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Literal

from lorimer.core.records.calls import ModelUsage
from lorimer.core.records.episodes import EpisodeOutcome
from lorimer.reward.scoring import Reward

# "reversed": an episode now beats one that beat it. "ties changed": only ties were made or broken.
RankingChange = Literal["reversed", "now flat", "no longer flat", "ties changed"]

# Rewards are compared to this many digits, so that adding parts in another order is no change.
_DIGITS = 12


@dataclass(frozen=True)
class EpisodeChange:
    """An EpisodeChange has an episode's reward and parts, as stored and under the new reward."""

    id: str
    task: str
    harness: str
    before: float
    after: float
    parts_before: Mapping[str, float]
    parts_after: Mapping[str, float]
    explanations: Mapping[str, str]
    """The reasons that the new reward's sources gave, by the source's name."""

    @property
    def change(self) -> float:
        return self.after - self.before


@dataclass(frozen=True)
class GroupChange:
    """A GroupChange has the rewards of a group whose episodes now rank differently."""

    id: str
    task: str
    change: RankingChange
    before: Sequence[float]
    after: Sequence[float]


@dataclass
class Totals:
    """Totals sum up the regraded episodes of one part of a run, such as a round's training."""

    episodes: int = 0
    raised: int = 0
    lowered: int = 0
    sum_before: float = 0.0
    sum_after: float = 0.0

    @property
    def mean_before(self) -> float:
        return self.sum_before / self.episodes

    @property
    def mean_after(self) -> float:
        return self.sum_after / self.episodes


@dataclass
class RegradeResult:
    """A RegradeResult grows group by group. It keeps only the episodes and groups that change."""

    matching_episodes: int
    """How many stored episodes the filters allow."""
    chosen_episodes: int
    """How many of those are in the sample."""
    totals: dict[str, Totals]
    """The totals of each part of the run, in the run's order."""
    episodes: list[EpisodeChange] = field(default_factory=list)
    groups: list[GroupChange] = field(default_factory=list)
    compared_groups: int = 0
    """How many groups had at least two episodes regraded."""
    unreadable: Counter[str] = field(default_factory=Counter)
    """How many episodes could not be read, for each reason."""
    failed: dict[str, str] = field(default_factory=dict)
    """Why the new reward gave no score, by the episode's id."""
    stopped: str | None = None
    """Why the work ended before it had tried every chosen episode."""
    judge_usage: ModelUsage = field(default_factory=ModelUsage)

    @property
    def regraded_episodes(self) -> int:
        return sum(totals.episodes for totals in self.totals.values())

    def add_episode(self, part: str, episode_id: str, outcome: EpisodeOutcome, reward: Reward) -> None:
        direction = _compare(reward.value, outcome.reward)
        totals = self.totals[part]
        totals.episodes += 1
        totals.raised += direction > 0
        totals.lowered += direction < 0
        totals.sum_before += outcome.reward
        totals.sum_after += reward.value
        if not direction:
            return

        change = EpisodeChange(
            id=episode_id,
            task=outcome.task,
            harness=outcome.harness,
            before=outcome.reward,
            after=reward.value,
            parts_before=outcome.parts,
            parts_after=reward.parts,
            explanations={
                name: score.explanation for name, score in reward.scores.items() if score.explanation
            },
        )
        self.episodes.append(change)

    def add_group(self, group_id: str, task: str, before: Sequence[float], after: Sequence[float]) -> None:
        if len(before) < 2:
            return
        self.compared_groups += 1
        change = compare_rankings(before, after)
        if change:
            self.groups.append(GroupChange(group_id, task, change, before, after))

    def sort(self) -> None:
        """Put the largest changes first. Equal ones go by their ids, and not by which was scored first."""
        self.episodes.sort(key=lambda episode: (-round(abs(episode.change), _DIGITS), episode.id))
        self.groups.sort(key=lambda group: (group.change != "reversed", group.id))


def compare_rankings(before: Sequence[float], after: Sequence[float]) -> RankingChange | None:
    """Say how the order of a group's episodes differs between two sets of rewards, if it does."""
    old_order = [_compare(first, second) for first, second in combinations(before, 2)]
    new_order = [_compare(first, second) for first, second in combinations(after, 2)]
    if old_order == new_order:
        return None
    if not any(new_order):
        return "now flat"
    if not any(old_order):
        return "no longer flat"
    is_reversed = any(old * new < 0 for old, new in zip(old_order, new_order, strict=True))
    return "reversed" if is_reversed else "ties changed"


def _compare(first: float, second: float) -> int:
    """Return 1 if the first is larger, -1 if it is smaller, and 0 if they differ only by rounding."""
    if math.isclose(first, second, rel_tol=10**-_DIGITS, abs_tol=10**-_DIGITS):
        return 0
    return 1 if first > second else -1
