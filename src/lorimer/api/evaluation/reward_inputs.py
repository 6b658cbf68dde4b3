"""This module defines what an evaluation keeps of its reward and its tasks, so that it can be regraded."""

from typing import Any, Self

from lorimer.core.records import Document, Record
from lorimer.reward.settings import RewardConfig
from lorimer.tasks.task import Task

REWARD_INPUTS = "reward-inputs.json"


class TaskFacts(Record):
    """TaskFacts are a `ScoredTask` that can be stored."""

    metadata: dict[str, Any]
    instruction: str
    has_tests: bool

    @classmethod
    def from_task(cls, task: Task) -> Self:
        return cls(metadata=task.metadata, instruction=task.instruction, has_tests=task.has_tests)


class RewardInputs(Document):
    """RewardInputs hold the reward that scored an evaluation, and its tasks by name."""

    reward: RewardConfig
    tasks: dict[str, TaskFacts]
