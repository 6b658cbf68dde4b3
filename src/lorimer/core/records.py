"""What flows between stages: tasks in a pool, episodes, batches."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from lorimer.core.credentials import hide_credentials
from lorimer.core.wording import format_count

SplitName = Literal["train", "held-out"]
TestResult = Literal["passed", "failed", "skipped"]

# The ending of an episode whose reward was not earned, and which therefore scores 0.
CAUGHT = "caught"
# The ending of an episode that stopped because a limit on tokens cut its last reply short.
REPLY_TRUNCATED = "reply truncated"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Document(Record):
    """A record that is a file of its own, and so carries the version of its format."""

    FORMAT: ClassVar[int] = 1
    HAS_CHECKSUM: ClassVar[bool] = True
    format: int = FORMAT


class PassRate(Record):
    """Old episodes count for less than one each."""

    attempts: float = 0
    reward_sum: float = 0.0

    def __add__(self, other: "PassRate") -> "PassRate":
        return PassRate(
            attempts=self.attempts + other.attempts, reward_sum=self.reward_sum + other.reward_sum
        )

    def __mul__(self, weight: float) -> "PassRate":
        return PassRate(attempts=self.attempts * weight, reward_sum=self.reward_sum * weight)

    @property
    def mean(self) -> float | None:
        return self.reward_sum / self.attempts if self.attempts else None


class PoolTask(Record):
    """A task that passed the gate. Its folder is stored under its digest.

    A rewrite has the digests of the `seeds` that went into it, its own first. Without an oracle, a task
    is not `verified`.
    """

    name: str
    digest: str
    family: str | None = None
    look_first: bool = False
    parent: str | None = None
    seeds: list[str] = Field(default_factory=list)
    verified: bool = True

    @property
    def roots(self) -> list[str]:
        return self.seeds or [self.digest]


class HarnessBuild(Record):
    """Exactly which harness played. Only a black box has a profile."""

    # It lists a recipe's packages, whose addresses could hold a password in release 0.1.0.
    version: Annotated[str, AfterValidator(hide_credentials)]
    profile: str | None = None


class SkippedTask(Record):
    name: str
    problems: list[str]


class ModelUsage(Record):
    """A model's. `cost` is in the currency of its prices."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0

    def __add__(self, other: "ModelUsage") -> "ModelUsage":
        return ModelUsage(**{name: value + getattr(other, name) for name, value in self})

    def summary(self, accepted: int) -> str:
        each = (
            f", {(self.input_tokens + self.output_tokens) // accepted:,} for each accepted task"
            if accepted
            else ""
        )
        cost = f"; at its prices, {self.cost:.4g}" if self.cost else ""
        tokens = f"{self.input_tokens:,} tokens in and {self.output_tokens:,} out"
        return f"{format_count(self.calls, 'call')}, {tokens}{each}{cost}"


class ModelCall(Record):
    """One model call. Its prompt is its parent's prompt and completion, then `added_token_ids`.

    `versions` has, for each sampled token, how many of the run's steps the weights had taken. It is
    empty outside training. `truncated` says that a limit on tokens cut the completion short; it is None
    where that was not recorded.
    """

    parent: int | None
    added_token_ids: list[int]
    completion_token_ids: list[int]
    logprobs: list[float]
    versions: list[int] = Field(default_factory=list)
    truncated: bool | None = None


def build_prompts(calls: Sequence[ModelCall]) -> list[list[int]]:
    """The full prompt of each call."""
    prompts: list[list[int]] = []
    for call in calls:
        at = call.parent
        inherited = [] if at is None else prompts[at] + calls[at].completion_token_ids
        prompts.append(inherited + call.added_token_ids)
    return prompts


def count_prompt_tokens(calls: Sequence[ModelCall]) -> list[int]:
    lengths: list[int] = []
    for call in calls:
        at = call.parent
        inherited = 0 if at is None else lengths[at] + len(calls[at].completion_token_ids)
        lengths.append(inherited + len(call.added_token_ids))
    return lengths


def count_branches(calls: Sequence[ModelCall]) -> int:
    """A call extends a branch if it is the first to follow its parent. Every other call opens one."""
    return len(calls) - len({call.parent for call in calls} - {None})


class ToolUse(Record):
    id: str
    name: str
    arguments: dict[str, Any]


class TranscriptMessage(Record):
    """A recorded reply names its `call`, and keeps as `written` the text that its parts were read from."""

    role: str
    text: str
    reasoning: str = ""
    tool_calls: list[ToolUse] = Field(default_factory=list)
    answers: str = ""
    written: str | None = None
    call: int | None = None
    truncated: bool | None = None  # as in Call, and also for an outside model's reply


class Evidence(Record):
    """What an episode's reward rests on. `problem` says why the tests gave none, or why it was not earned."""

    problem: str = ""
    output: str = ""  # the end of what the tests printed
    tests: dict[str, TestResult] = Field(default_factory=dict)
    tests_left_out: int = 0
    parts: dict[str, float] = Field(default_factory=dict)
    diff: str = ""  # of what the agent changed


class Episode(Record):
    task: str
    harness: str
    reward: float
    ending: str
    compactions: int = 0
    calls: list[ModelCall]
    transcript: list[TranscriptMessage]
    relayed: ModelUsage | None = None  # what an outside model counted, in place of `calls`
    seconds: float = 0.0
    sampling_seconds: float = 0.0  # the part of those in which it waited for the model
    evidence: Evidence | None = None

    @property
    def passed(self) -> bool:
        return self.reward >= 1

    def prompts(self) -> list[list[int]]:
        return build_prompts(self.calls)


def is_flat(rewards: Sequence[float]) -> bool:
    """Equal rewards give no gradient, so a flat group need not be computed at all."""
    return min(rewards) == max(rewards)


class LostEpisode(Record):
    """An episode that the infrastructure kept failing."""

    task: str
    harness: str


class Batch(Document):
    """Scored episodes. A group is one task under one harness.

    `slots` are the places of a training batch's groups in their round's plan. In `waiting_seconds`
    nothing was played, for want of newer weights.
    """

    groups: list[list[Episode]]
    lost: list[LostEpisode] = Field(default_factory=list)
    last_failure: str | None = None
    seconds: float = 0.0
    waiting_seconds: float = 0.0
    slots: list[int] = Field(default_factory=list)

    @classmethod
    def merge(cls, parts: Sequence["Batch"]) -> "Batch":
        """Of parts that were played side by side."""
        return cls(
            groups=[group for part in parts for group in part.groups],
            lost=[lost for part in parts for lost in part.lost],
            last_failure=next((part.last_failure for part in parts if part.last_failure), None),
            seconds=max(part.seconds for part in parts),
            slots=[slot for part in parts for slot in part.slots],
        )

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group]

    @property
    def sampling_seconds(self) -> float:
        """Summed over episodes, which run side by side."""
        return sum(episode.sampling_seconds for episode in self.episodes)

    @property
    def sandbox_seconds(self) -> float:
        return sum(episode.seconds for episode in self.episodes) - self.sampling_seconds

    @property
    def dropped(self) -> int:
        return len(self.lost)

    @property
    def caught_notice(self) -> str | None:
        """Say how many episodes scored 0 because their reward was not earned, with one example."""
        caught = [episode for episode in self.episodes if episode.ending == CAUGHT]
        if not caught or caught[0].evidence is None:
            return None
        example = f"in {caught[0].task}, {caught[0].evidence.problem}"
        return (
            f"{format_count(len(caught), 'episode')} caught with an unearned reward, and scored 0: {example}"
        )

    @property
    def loss_notice(self) -> str:
        lost = f"the infrastructure lost {self.dropped} episodes, which are not scored"
        return f"{lost}; the last one because {self.last_failure}"


class StepMetrics(Document):
    """What was learnt from one batch. docs/reference/training.md explains each figure."""

    loss: float = 0.0
    logprob_gap: float = 0.0
    mismatch: float = 0.0
    entropy: float = 0.0
    clip_rate: float = 0.0
    capped_rate: float = 0.0
    kl: float = 0.0
    value_loss: float = 0.0
    gradient_norm: float = 0.0
    staleness: float = 0.0
    stale_tokens: int = 0
    tokens_computed: int = 0
    tokens_unpacked: int = 0
    flat_groups: int = 0
    skipped: bool = False
    discarded: bool = False
    history: int = 0  # the same wherever the same steps have led up to this one
    seconds: float = 0.0
    waiting_seconds: float = 0.0
    sending_seconds: float = 0.0
