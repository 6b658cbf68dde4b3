"""What flows between stages: tasks in a pool, episodes, batches."""

from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from lorimer.text import counted


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Document(Record):
    """A record that is a file of its own, and so carries the version of its format."""

    FORMAT: ClassVar[int] = 1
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
    """A task that passed the gate. Its folder is stored under its digest."""

    name: str
    digest: str
    family: str | None = None
    look_first: bool = False
    parent: str | None = None


class SkippedTask(Record):
    name: str
    problems: list[str]


class Spending(Record):
    """A model's. `cost` is in the currency of its prices."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0

    def __add__(self, other: "Spending") -> "Spending":
        return Spending(**{name: value + getattr(other, name) for name, value in self})

    def summary(self, accepted: int) -> str:
        each = (
            f", {(self.input_tokens + self.output_tokens) // accepted:,} for each accepted task"
            if accepted
            else ""
        )
        cost = f"; at its prices, {self.cost:.4g}" if self.cost else ""
        tokens = f"{self.input_tokens:,} tokens in and {self.output_tokens:,} out"
        return f"{counted(self.calls, 'call')}, {tokens}{each}{cost}"


class Call(Record):
    """One model call. Its prompt is its parent's prompt and completion, then `added_token_ids`."""

    parent: int | None
    added_token_ids: list[int]
    completion_token_ids: list[int]
    logprobs: list[float]


def prompts_of(calls: Sequence[Call]) -> list[list[int]]:
    """The full prompt of each call."""
    prompts: list[list[int]] = []
    for call in calls:
        at = call.parent
        inherited = [] if at is None else prompts[at] + calls[at].completion_token_ids
        prompts.append(inherited + call.added_token_ids)
    return prompts


def branches_opened(calls: Sequence[Call]) -> int:
    """A call extends a branch if it is the first to follow its parent. Every other call opens one."""
    return len(calls) - len({call.parent for call in calls} - {None})


class ToolUse(Record):
    id: str
    name: str
    arguments: dict[str, Any]


class Utterance(Record):
    """A recorded reply names its `call`, and keeps as `written` the text that its parts were read from."""

    role: str
    text: str
    reasoning: str = ""
    tool_calls: list[ToolUse] = Field(default_factory=list)
    answers: str = ""
    written: str | None = None
    call: int | None = None

    @property
    def whole_text(self) -> str:
        return self.text if self.written is None else self.written


class Episode(Record):
    task: str
    harness: str
    reward: float
    ending: str
    compactions: int = 0
    calls: list[Call]
    transcript: list[Utterance]
    relayed: Spending | None = None  # what an outside model counted, in place of `calls`

    @property
    def passed(self) -> bool:
        return self.reward >= 1

    def prompts(self) -> list[list[int]]:
        return prompts_of(self.calls)


class Lost(Record):
    """An episode that the infrastructure kept failing."""

    task: str
    harness: str


class Batch(Document):
    """Scored episodes. A group is one task under one harness."""

    groups: list[list[Episode]]
    lost: list[Lost] = Field(default_factory=list)
    last_failure: str | None = None
    seconds: float = 0.0

    @classmethod
    def joined(cls, parts: Sequence["Batch"]) -> "Batch":
        """Of parts that were played side by side."""
        return cls(
            groups=[group for part in parts for group in part.groups],
            lost=[lost for part in parts for lost in part.lost],
            last_failure=next((part.last_failure for part in parts if part.last_failure), None),
            seconds=max(part.seconds for part in parts),
        )

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group]

    @property
    def dropped(self) -> int:
        return len(self.lost)

    @property
    def loss_notice(self) -> str:
        lost = f"the infrastructure lost {self.dropped} episodes, which are not scored"
        return f"{lost}; the last one because {self.last_failure}"


class Update(Document):
    """One optimizer step. `logprob_gap` is the trainer's largest difference from a sampled logprob."""

    loss: float
    logprob_gap: float
    tokens_computed: int
    tokens_unpacked: int
    seconds: float
    flat_groups: int = 0
