"""What flows between stages: tasks in a pool, episodes, batches."""

from typing import ClassVar

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Document(Record):
    """A record that is a file of its own, and so carries the version of its format."""

    FORMAT: ClassVar[int] = 1
    format: int = FORMAT


class PassRate(Record):
    attempts: int = 0
    reward_sum: float = 0.0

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


class Call(Record):
    """One model call. Its prompt is its parent's prompt and completion, then `added_token_ids`."""

    parent: int | None
    added_token_ids: list[int]
    completion_token_ids: list[int]
    logprobs: list[float]


class Utterance(Record):
    role: str
    text: str


class Episode(Record):
    task: str
    harness: str
    reward: float
    ending: str
    compactions: int = 0
    calls: list[Call]
    transcript: list[Utterance]

    @property
    def passed(self) -> bool:
        return self.reward >= 1

    def prompts(self) -> list[list[int]]:
        """The full prompt of each call."""
        prompts: list[list[int]] = []
        for call in self.calls:
            at = call.parent
            inherited = [] if at is None else prompts[at] + self.calls[at].completion_token_ids
            prompts.append(inherited + call.added_token_ids)
        return prompts


class Batch(Document):
    """Scored episodes. A group is one task under one harness; `dropped` were lost to the infrastructure."""

    groups: list[list[Episode]]
    dropped: int = 0
    seconds: float = 0.0

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group]


class Update(Document):
    """One optimizer step. `logprob_gap` is the trainer's largest difference from a sampled logprob."""

    loss: float
    logprob_gap: float
    tokens_computed: int
    tokens_unpacked: int
    seconds: float
    flat_groups: int = 0
