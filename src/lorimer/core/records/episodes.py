"""This module defines a scored episode, and a batch of them."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Generic, Self, TypeVar

from pydantic import Field

from lorimer.core.images import Image
from lorimer.core.records import Document, Record
from lorimer.core.records.calls import ModelCall, ModelUsage, build_prompts, count_branches, count_usage
from lorimer.core.records.texts import EpisodeTexts, Evidence, PromptLog, TranscriptMessage
from lorimer.core.wording import format_count

# An episode has this ending if it got a reward that it had not earned. It scores at most 0.
CAUGHT = "caught"
# An episode has this ending if a limit on tokens cut its last reply short.
REPLY_TRUNCATED = "reply truncated"


class EpisodeOutcome(Record):
    """An EpisodeOutcome says how one attempt at a task under a harness went. `ending` says why it stopped.

    `reward` is any finite number. `parts` has the values behind it, before weighting: each source's under its
    name, such as "judge", if there are several, and a source's own parts under names like "function/format".
    """

    task: str
    harness: str
    reward: float
    ending: str
    parts: dict[str, float] = Field(default_factory=dict)
    compactions: int = 0  # how often the harness shortened its history
    relayed: ModelUsage | None = None  # an external model's usage, which takes the place of `calls`
    seconds: float = 0.0
    sampling_seconds: float = 0.0  # the part of `seconds` spent waiting for the model
    cache_queries: int = 0  # the prompt tokens that the engine says it looked for in its prefix cache
    cache_hits: int = 0  # those that it found there
    # A model that reads text only was sent this many images, and got a note in place of each.
    unseen_images: int = Field(default=0, exclude_if=lambda count: not count)

    @property
    def passed(self) -> bool:
        return self.reward >= 1

    @abstractmethod
    def summarize(self) -> "EpisodeSummary":
        """Return all that scores and messages need of the episode."""


class EpisodeSummary(EpisodeOutcome):
    """An EpisodeSummary has counts in place of an episode's tokens and texts."""

    turns: int
    input_tokens: int  # this counts each call's whole prompt, as an API would
    output_tokens: int
    branches: int
    truncated_replies: int
    versions: list[int]  # the weight versions that sampled any of it
    problem: str  # as in Evidence

    def summarize(self) -> "EpisodeSummary":
        return self


class Episode(EpisodeOutcome):
    """An Episode is one scored attempt, whole: with its tokens, its transcript and its reward's evidence."""

    calls: list[ModelCall]
    transcript: list[TranscriptMessage]
    evidence: Evidence | None = None
    prompt_log: PromptLog | None = None
    # These are the images that the calls and the transcript name. A store keeps each in a file of its own.
    images: dict[str, Image] = Field(default_factory=dict, exclude=True, repr=False)

    @property
    def texts(self) -> EpisodeTexts:
        return EpisodeTexts(transcript=self.transcript, evidence=self.evidence, prompt_log=self.prompt_log)

    def prompts(self) -> list[list[int]]:
        return build_prompts(self.calls)

    def read_routing(self) -> list[bytes]:
        return [call.routing for call in self.calls]

    def read_image(self, name: str) -> Image:
        return self.images[name]

    def summarize(self) -> EpisodeSummary:
        usage = self.relayed or count_usage(self.calls)  # A chat endpoint returns no token ids.
        return EpisodeSummary(
            **{name: getattr(self, name) for name in EpisodeOutcome.model_fields},
            turns=usage.calls,
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            branches=count_branches(self.calls),
            truncated_replies=sum(bool(message.truncated) for message in self.transcript),
            versions=sorted(set().union(*(call.versions for call in self.calls))),
            problem=self.evidence.problem if self.evidence else "",
        )


def is_flat(rewards: Sequence[float]) -> bool:
    """Tell whether a group's rewards are all equal. GRPO gets no gradient from such a group."""
    return min(rewards) == max(rewards)


def describe_unseen_images(where: str, is_external: bool = False) -> str:
    """Return the warning for a model that was sent images which it cannot see."""
    problem = f"in {where} the model was sent images, and got only a note that they were left out"
    if is_external:
        return f"{problem}. To see them, it must be at an endpoint that takes images"
    return (
        f"{problem}. To see them, it must be a SmolVLM or Qwen-VL model, with episode.max_images above 0 "
        "and an engine that takes images"
    )


class LostEpisode(Record):
    """A LostEpisode is one that was dropped because the infrastructure kept failing."""

    task: str
    harness: str
    error: str = Field(default="", exclude_if=lambda error: not error)  # why its last attempt failed


E = TypeVar("E", bound=EpisodeOutcome)


class BatchOf(Document, Generic[E]):
    """A batch holds scored episodes in groups. A group's episodes share a task and a harness.

    In a training batch, `slots` are the groups' positions in their round's plan. `waiting_seconds` is the
    time in which no episode ran because rollouts were waiting for newer weights.
    """

    groups: list[list[E]]
    lost: list[LostEpisode] = Field(default_factory=list)
    last_failure: str | None = None
    seconds: float = 0.0
    waiting_seconds: float = 0.0
    slots: list[int] = Field(default_factory=list)

    @classmethod
    def arrange_like(cls, other: "BatchOf[Any]", episodes: Iterable[E]) -> Self:
        """Return the other batch with these episodes, one by one, in place of its own."""
        remaining = iter(episodes)
        groups = [[next(remaining) for _ in group] for group in other.groups]
        return cls(groups=groups, **other.model_dump(exclude={"format", "groups"}))

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        """Combine batches that ran at the same time."""
        return cls(
            groups=[group for part in parts for group in part.groups],
            lost=[lost for part in parts for lost in part.lost],
            last_failure=next((part.last_failure for part in parts if part.last_failure), None),
            seconds=max(part.seconds for part in parts),
            slots=[slot for part in parts for slot in part.slots],
        )

    @property
    def episodes(self) -> list[E]:
        return [episode for group in self.groups for episode in group]

    @property
    def sampling_seconds(self) -> float:
        """The time spent waiting for the model, summed over episodes, although they run concurrently."""
        return sum(episode.sampling_seconds for episode in self.episodes)

    @property
    def sandbox_seconds(self) -> float:
        return sum(episode.seconds for episode in self.episodes) - self.sampling_seconds

    @property
    def dropped(self) -> int:
        return len(self.lost)

    @property
    def caught_notice(self) -> str | None:
        """A message that counts the episodes whose reward was not earned, and gives one example."""
        caught = [episode for episode in self.episodes if episode.ending == CAUGHT]
        if not caught:
            return None
        example = f"in {caught[0].task}, {caught[0].summarize().problem}"
        return (
            f"{format_count(len(caught), 'episode')} caught with an unearned reward, "
            f"and scored at most 0: {example}"
        )

    @property
    def unseen_images_notice(self) -> str | None:
        """A message that counts the episodes in which a model that reads text only was sent images."""
        blind = [episode for episode in self.episodes if episode.unseen_images]
        if not blind:
            return None
        is_external = blind[0].relayed is not None
        return describe_unseen_images(format_count(len(blind), "episode"), is_external)

    @property
    def dropped_notice(self) -> str:
        """A message that counts the dropped episodes, and gives the last one's cause."""
        lost = f"the infrastructure lost {self.dropped} episodes, which are not scored"
        return f"{lost}; the last one because {self.last_failure}"


class Batch(BatchOf[Episode]):
    """A Batch holds whole episodes in memory. Stages use the `BatchIndex` of a stored one instead."""
