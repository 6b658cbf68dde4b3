"""A batch without its tokens and transcripts: all that statistics need, at a small part of the size."""

from collections.abc import Collection, Sequence

from pydantic import Field

from lorimer.core.records import (
    CAUGHT,
    Batch,
    Document,
    Episode,
    LostEpisode,
    Record,
    count_branches,
    count_prompt_tokens,
)

_COPIED = ("lost", "seconds", "waiting_seconds", "sampling_seconds", "sandbox_seconds", "slots")


class EpisodeScore(Record):
    """`turns` are model calls. `input_tokens` counts each call's whole prompt, as an API would."""

    task: str
    harness: str
    reward: float
    ending: str = ""
    group: int = 0
    turns: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    branches: int = 0
    compactions: int = 0
    truncated_replies: int = 0

    @property
    def passed(self) -> bool:
        return self.reward >= 1

    @property
    def is_caught(self) -> bool:
        return self.ending == CAUGHT


class BatchScores(Document):
    episodes: list[EpisodeScore]
    lost: list[LostEpisode] = Field(default_factory=list)
    seconds: float = 0.0
    waiting_seconds: float = 0.0
    sampling_seconds: float = 0.0
    sandbox_seconds: float = 0.0
    slots: list[int] = Field(default_factory=list)
    versions: list[int] = Field(default_factory=list)  # of the weights that sampled any of it

    @classmethod
    def from_batch(cls, batch: Batch) -> "BatchScores":
        played = [_played(episode, at) for at, group in enumerate(batch.groups) for episode in group]
        versions = sorted(set[int]().union(*(call.versions for one in batch.episodes for call in one.calls)))
        return cls(episodes=played, versions=versions, **{name: getattr(batch, name) for name in _COPIED})

    @classmethod
    def concatenate(cls, parts: Sequence["BatchScores"]) -> "BatchScores":
        """Of parts that were played one after another."""
        return cls(
            episodes=[episode for part in parts for episode in part.episodes],
            lost=[lost for part in parts for lost in part.lost],
            seconds=sum(part.seconds for part in parts),
        )

    @property
    def caught(self) -> int:
        return sum(episode.is_caught for episode in self.episodes)

    @property
    def truncated_rate(self) -> float:
        return truncated_rate(self.episodes)

    @property
    def harnesses(self) -> list[str]:
        return sorted({one.harness for one in self.episodes} | {one.harness for one in self.lost})

    @property
    def groups(self) -> list[list[EpisodeScore]]:
        groups: dict[int, list[EpisodeScore]] = {}
        for episode in self.episodes:
            groups.setdefault(episode.group, []).append(episode)
        return list(groups.values())

    def for_harnesses(self, harnesses: Collection[str]) -> "BatchScores":
        wanted = set(harnesses)
        return BatchScores(
            episodes=[one for one in self.episodes if one.harness in wanted],
            lost=[one for one in self.lost if one.harness in wanted],
        )


def truncated_rate(episodes: Sequence[EpisodeScore]) -> float:
    """Return the share of replies that a limit on tokens cut short."""
    replies = sum(episode.turns for episode in episodes)
    return sum(episode.truncated_replies for episode in episodes) / replies if replies else 0.0


def _played(episode: Episode, group: int) -> EpisodeScore:
    prompts = count_prompt_tokens(episode.calls)
    sampled, relayed = sum(len(call.completion_token_ids) for call in episode.calls), episode.relayed
    return EpisodeScore(
        task=episode.task,
        harness=episode.harness,
        reward=episode.reward,
        ending=episode.ending,
        group=group,
        turns=relayed.calls if relayed else len(prompts),
        input_tokens=relayed.input_tokens if relayed else sum(prompts),
        output_tokens=relayed.output_tokens if relayed else sampled,
        branches=count_branches(episode.calls),
        compactions=episode.compactions,
        truncated_replies=sum(bool(said.truncated) for said in episode.transcript),
    )
