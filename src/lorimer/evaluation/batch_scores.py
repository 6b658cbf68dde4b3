"""This module holds a batch's scores without its tokens and transcripts.

The scores are all that statistics need, at a small fraction of the batch's size.
"""

from collections.abc import Collection, Sequence
from typing import Any

from pydantic import Field

from lorimer.core.records import Document, Record
from lorimer.core.records.episodes import CAUGHT, BatchOf, EpisodeOutcome, EpisodeSummary, LostEpisode


class EpisodeScore(Record):
    """An episode's score holds its reward, how it ended, and its counts of calls and tokens."""

    task: str
    harness: str
    reward: float
    parts: dict[str, float] = Field(default_factory=dict)
    """The value of each named part of the reward, before its weight."""
    ending: str = ""
    group: int = 0
    """The index of the episode's group in its batch."""
    turns: int = 0
    """The number of model calls."""
    input_tokens: int = 0
    """This counts each call's whole prompt, as an API would."""
    output_tokens: int = 0
    branches: int = 0
    """The number of calls that opened a new branch of the token tree."""
    compactions: int = 0
    truncated_replies: int = 0
    unseen_images: int = Field(default=0, exclude_if=lambda count: not count)
    """The number of images for which a model that reads text only got a note."""

    @property
    def passed(self) -> bool:
        return self.reward >= 1

    @property
    def is_caught(self) -> bool:
        """Whether the episode was caught with a reward that it had not earned."""
        return self.ending == CAUGHT


class BatchScores(Document):
    """A batch's scores hold one `EpisodeScore` for each scored episode, and the batch's timings."""

    episodes: list[EpisodeScore]
    lost: list[LostEpisode] = Field(default_factory=list)
    """The episodes that were dropped because the infrastructure failed."""
    seconds: float = 0.0
    waiting_seconds: float = 0.0
    sampling_seconds: float = 0.0
    sandbox_seconds: float = 0.0
    cache_hit_rate: float | None = None
    """The share of prompt tokens that the engine found in its prefix cache, if it says so."""
    slots: list[int] = Field(default_factory=list)
    versions: list[int] = Field(default_factory=list)
    """The weight versions that sampled any part of the batch."""
    episode_seconds: list[float] = Field(default_factory=list)
    """How long each episode took, which tells it from others with the same score. It may be empty."""

    @classmethod
    def from_batch(cls, batch: BatchOf[Any]) -> "BatchScores":
        episodes = []
        versions: set[int] = set()
        for group_index, group in enumerate(batch.groups):
            for episode in group:
                summary = episode.summarize()
                episodes.append(_score_episode(summary, group_index))
                versions.update(summary.versions)

        return cls(
            episodes=episodes,
            lost=batch.lost,
            seconds=batch.seconds,
            waiting_seconds=batch.waiting_seconds,
            sampling_seconds=batch.sampling_seconds,
            sandbox_seconds=batch.sandbox_seconds,
            cache_hit_rate=compute_cache_hit_rate(batch.episodes),
            slots=batch.slots,
            versions=sorted(versions),
            episode_seconds=[episode.seconds for episode in batch.episodes],
        )

    @classmethod
    def concatenate(cls, parts: Sequence["BatchScores"]) -> "BatchScores":
        """Join the scores of batches that ran one after another, so that their times add up."""
        return cls(
            episodes=[episode for part in parts for episode in part.episodes],
            lost=[lost for part in parts for lost in part.lost],
            seconds=sum(part.seconds for part in parts),
            episode_seconds=[seconds for part in parts for seconds in part.episode_seconds],
        )

    @property
    def caught(self) -> int:
        """The number of episodes that were caught with an unearned reward."""
        return sum(episode.is_caught for episode in self.episodes)

    @property
    def truncated_rate(self) -> float:
        return compute_truncated_rate(self.episodes)

    @property
    def harnesses(self) -> list[str]:
        """Every harness in the batch, including those whose episodes were all dropped."""
        scored = {episode.harness for episode in self.episodes}
        dropped = {lost.harness for lost in self.lost}
        return sorted(scored | dropped)

    @property
    def groups(self) -> list[list[EpisodeScore]]:
        groups: dict[int, list[EpisodeScore]] = {}
        for episode in self.episodes:
            groups.setdefault(episode.group, []).append(episode)
        return list(groups.values())

    def for_harnesses(self, harnesses: Collection[str]) -> "BatchScores":
        """Return only the episodes that ran under these harnesses, without the timings."""
        wanted = set(harnesses)
        return BatchScores(
            episodes=[episode for episode in self.episodes if episode.harness in wanted],
            lost=[lost for lost in self.lost if lost.harness in wanted],
        )


def compute_truncated_rate(episodes: Sequence[EpisodeScore]) -> float:
    """Return the share of replies that a token limit cut short."""
    replies = sum(episode.turns for episode in episodes)
    truncated = sum(episode.truncated_replies for episode in episodes)
    return truncated / replies if replies else 0.0


def compute_cache_hit_rate(episodes: Sequence[EpisodeOutcome]) -> float | None:
    """Return the share of prompt tokens that were in the prefix cache, or None if the engine did not say."""
    queries = sum(episode.cache_queries for episode in episodes)
    return sum(episode.cache_hits for episode in episodes) / queries if queries else None


def _score_episode(summary: EpisodeSummary, group_index: int) -> EpisodeScore:
    return EpisodeScore(group=group_index, **summary.model_dump(include=set(EpisodeScore.model_fields)))
