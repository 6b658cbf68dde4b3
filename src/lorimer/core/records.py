"""This module defines the data that passes between stages: tasks in a pool, episodes and batches.

These records are stored, so their field names are part of the run's format.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from lorimer.core.credentials import hide_credentials
from lorimer.core.tokens import CallTokens
from lorimer.core.wording import format_count

SplitName = Literal["train", "held-out"]
TestResult = Literal["passed", "failed", "skipped"]
# What cut a reply short: one of three settings of [episode], the harness's request, or the model's server.
CutBy = Literal["reply_tokens", "context_tokens", "max_tokens", "harness", "server"]

# An episode has this ending if it got a reward that it had not earned. It scores at most 0.
CAUGHT = "caught"
# An episode has this ending if a limit on tokens cut its last reply short.
REPLY_TRUNCATED = "reply truncated"


class Record(BaseModel):
    """A Record is immutable data that can be written as JSON."""

    model_config = ConfigDict(frozen=True)


class Document(Record):
    """A Document is a record that is stored as its own file, so it carries the version of its format."""

    FORMAT: ClassVar[int] = 1
    HAS_CHECKSUM: ClassVar[bool] = True
    format: int = FORMAT


class PassRate(Record):
    """A PassRate sums a task's attempts and rewards. Old episodes weigh less, so both may be fractions."""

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


ROW_DIGEST_PREFIX = "row-"


class PoolTask(Record):
    """A PoolTask is a task that has passed the gate. Its folder, or its row, is stored under its digest.

    For a rewrite, `seeds` are the digests of the seed tasks that went into it, its main one first. A task is
    `verified` if it has an oracle.
    """

    name: str
    digest: str
    family: str | None = None
    look_first: bool = False  # the agent must explore, because the instruction does not say everything
    parent: str | None = None
    seeds: list[str] = Field(default_factory=list)
    verified: bool = True

    @property
    def is_row(self) -> bool:
        return self.digest.startswith(ROW_DIGEST_PREFIX)

    @property
    def roots(self) -> list[str]:
        """The digests of the seed tasks that this task comes from. A seed task is its own root."""
        return self.seeds or [self.digest]


class HarnessBuild(Record):
    """A HarnessBuild says exactly which version of a harness ran. Only a black-box harness has a profile."""

    # It lists a recipe's packages, whose addresses could hold a password in release 0.1.0.
    version: Annotated[str, AfterValidator(hide_credentials)]
    profile: str | None = None


class SkippedTask(Record):
    """A SkippedTask is a task that a run left out, with the reasons."""

    name: str
    problems: list[str]


class ModelUsage(Record):
    """ModelUsage totals the calls to an external model. `cost` is in the currency of its prices."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0

    def __add__(self, other: "ModelUsage") -> "ModelUsage":
        return ModelUsage(**{name: value + getattr(other, name) for name, value in self})

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def summary(self, accepted: int = 0) -> str:
        """Describe the usage. For a model that wrote tasks, `accepted` of them passed the gate."""
        calls = format_count(self.calls, "call")
        text = f"{calls}, {self.input_tokens:,} tokens in and {self.output_tokens:,} out"
        if accepted:
            text += f", {self.tokens // accepted:,} for each accepted task"
        if self.cost:
            text += f"; at its prices, {self.cost:.4g}"
        return text


class ModelCall(Record):
    """A ModelCall holds the tokens of one call to the policy.

    `parent` is the index of the earlier call that this one continues. The prompt is the parent's prompt, then
    the parent's completion, then `added_token_ids`.

    `versions` has the weight version that sampled each token, and is empty outside training. `truncated` says
    that a limit on tokens cut the completion short; it is None where that was not recorded.

    `routing` says which experts the engine chose, in the encoding of `core.routing`. It is empty unless a
    mixture of experts is being trained. It is a hundred times the size of the token ids, and only the trainer
    reads it, so it is never written as JSON.
    """

    parent: int | None
    added_token_ids: list[int]
    completion_token_ids: list[int]
    logprobs: list[float]
    versions: list[int] = Field(default_factory=list)
    truncated: bool | None = None
    routing: bytes = Field(default=b"", exclude=True, repr=False)


def build_prompts(calls: Sequence[ModelCall]) -> list[list[int]]:
    """Return the full prompt of each call."""
    prompts: list[list[int]] = []
    for call in calls:
        parent = call.parent
        inherited = [] if parent is None else prompts[parent] + calls[parent].completion_token_ids
        prompts.append(inherited + call.added_token_ids)
    return prompts


def count_prompt_tokens(calls: Sequence[CallTokens]) -> list[int]:
    """Return the length of each call's full prompt, without building it."""
    lengths: list[int] = []
    for call in calls:
        parent = call.parent
        inherited = 0 if parent is None else lengths[parent] + len(calls[parent].completion_token_ids)
        lengths.append(inherited + len(call.added_token_ids))
    return lengths


def count_usage(calls: Sequence[CallTokens]) -> ModelUsage:
    """Return the calls' tokens as an API would count them, with each call's whole prompt."""
    return ModelUsage(
        calls=len(calls),
        input_tokens=sum(count_prompt_tokens(calls)),
        output_tokens=sum(len(call.completion_token_ids) for call in calls),
    )


def count_branches(calls: Sequence[CallTokens]) -> int:
    """Return the number of branches in the tree of calls, which is the number of calls with no child."""
    parents = {call.parent for call in calls if call.parent is not None}
    return len(calls) - len(parents)


class ToolUse(Record):
    """A ToolUse is one tool call in a transcript."""

    id: str
    name: str
    arguments: dict[str, Any]


class TranscriptMessage(Record):
    """A TranscriptMessage is one message of an episode, in readable form.

    A reply of the policy has the index of its model `call`, and keeps the raw text that it was parsed from in
    `written`. A tool's result has the id of the tool call that it `answers`.
    """

    role: str
    text: str
    reasoning: str = ""
    tool_calls: list[ToolUse] = Field(default_factory=list)
    answers: str = ""
    written: str | None = None
    call: int | None = None
    truncated: bool | None = None  # as in ModelCall, and also for an external model's reply
    is_side: bool = False  # it belongs to a black box's side call, such as for a title or a sub-agent


class SourceScore(Record):
    """A SourceScore is what one source of reward, such as the function or the judge, gave an episode."""

    value: float
    parts: dict[str, float] = Field(default_factory=dict)
    explanation: str = ""
    weight: float = 1.0  # The reward is the weighted mean of its sources' values.


class Evidence(Record):
    """Evidence is what an episode's reward rests on.

    `problem` says why the tests gave no reward, or why the reward was not earned. `scores` has each source's
    score by the source's name. It is empty if the tests are the only source.
    """

    problem: str = ""
    output: str = ""  # the end of what the tests printed
    tests: dict[str, TestResult] = Field(default_factory=dict)
    tests_left_out: int = 0  # how many more tests there were than `tests` lists
    parts: dict[str, float] = Field(default_factory=dict)  # the named components of the tests' reward
    diff: str = ""  # what the agent changed
    harness_output: str = ""  # the last that a black-box harness printed, if it crashed
    scores: dict[str, SourceScore] = Field(default_factory=dict)
    task: dict[str, str] = Field(default_factory=dict)  # the row's or metadata's fields, shortened for people


class ToolDefinition(Record):
    """A ToolDefinition is a tool as a harness offered it to the model."""

    name: str
    description: str
    parameters: str  # a JSON Schema, as JSON text


class LoggedCall(Record):
    """A LoggedCall says what the model was shown in one call. Its numbers index the lists of a `PromptLog`.

    The prompt is that of the `parent` call, and then these `pieces`, which start with the parent's reply.
    """

    parent: int | None
    purpose: str
    tool_list: int
    pieces: list[int]
    prompt_tokens: int
    reply_tokens: int
    cut_by: CutBy | None


class PromptLog(Record):
    """A PromptLog holds each call's tools, and its prompt as the chat template rendered it.

    An external model renders its own prompts, so its log has no pieces.
    """

    calls: list[LoggedCall]
    pieces: list[str]
    tool_lists: list[list[ToolDefinition]]

    def join_prompt(self, index: int | None) -> str:
        """Return the whole text of one call's prompt."""
        numbers: list[int] = []
        while index is not None:
            numbers = self.calls[index].pieces + numbers
            index = self.calls[index].parent
        return "".join(self.pieces[number] for number in numbers)


class EpisodeTexts(Record):
    """EpisodeTexts are the part of an episode that people read."""

    transcript: list[TranscriptMessage]
    evidence: Evidence | None = None
    prompt_log: PromptLog | None = None  # the first release kept none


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

    @property
    def texts(self) -> EpisodeTexts:
        return EpisodeTexts(transcript=self.transcript, evidence=self.evidence, prompt_log=self.prompt_log)

    def prompts(self) -> list[list[int]]:
        return build_prompts(self.calls)

    def read_routing(self) -> list[bytes]:
        return [call.routing for call in self.calls]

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
    def dropped_notice(self) -> str:
        """A message that counts the dropped episodes, and gives the last one's cause."""
        lost = f"the infrastructure lost {self.dropped} episodes, which are not scored"
        return f"{lost}; the last one because {self.last_failure}"


class Batch(BatchOf[Episode]):
    """A Batch holds whole episodes in memory. Stages use the `BatchIndex` of a stored one instead."""


class StepMetrics(Document):
    """StepMetrics describes the training on one batch. docs/reference/training.md explains each figure."""

    loss: float = 0.0
    logprob_gap: float = 0.0
    mismatch: float | None = None  # None if no token was sampled with the trainer's current weights
    weight_gap: float | None = None  # None if no weights were checked before this step
    update_confirmed: bool | None = None  # None if no update was checked before this step
    entropy: float = 0.0
    clip_rate: float = 0.0
    capped_rate: float = 0.0
    replayed_rate: float = 0.0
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
    history: int = 0  # a hash of the steps that led up to this one
    seconds: float = 0.0
    waiting_seconds: float = 0.0
    sending_seconds: float = 0.0
