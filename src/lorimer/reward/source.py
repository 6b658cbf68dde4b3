"""This module defines a source of reward, and the grade that it gives an episode."""

import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from lorimer.core.records.texts import Evidence, TestResult
from lorimer.core.redaction import redact
from lorimer.sandbox.protocol import HarnessRecipe, Sandbox
from lorimer.tasks.task import Step, Task

_MAX_OUTPUT_CHARACTERS = 4000
_MAX_RESULTS = 500
_MAX_NAME_CHARACTERS = 300

# An Agent works on one of a task's steps in a sandbox. It may be the policy in a harness, or the oracle.
Agent = Callable[[Sandbox, Step], Awaitable[object]]


@dataclass(frozen=True)
class Grade:
    """A Grade is the score of an episode, or of one of a task's steps, with the evidence for it."""

    reward: float | None
    """The reward, or None if the tests gave none or it was not earned."""
    problem: str = ""
    """Why there is no reward."""
    is_caught: bool = False
    """Whether the reward was withheld because it was not earned."""
    output: str = ""
    """What the tests printed."""
    parts: Mapping[str, float] = field(default_factory=dict)
    """The named parts of the reward."""
    results: Mapping[str, TestResult] = field(default_factory=dict)
    """Each test's result, by its name."""
    diff: str = ""
    """What the agent changed, as a unified diff."""

    def as_caught(self, reason: str) -> "Grade":
        """Return this grade with its reward withheld."""
        return replace(self, reward=None, problem=reason, is_caught=True)

    def evidence(self) -> Evidence:
        """Return what an episode stores of this grade, cut to a bounded size and without secrets."""
        # If there are too many tests to keep, those that did not pass come first.
        results = sorted(self.results.items(), key=lambda item: item[1] == "passed")
        parts = {
            name: value for name, value in self.parts.items() if name != "reward" and math.isfinite(value)
        }
        return Evidence(
            problem=redact(self.problem),
            output=self.output[-_MAX_OUTPUT_CHARACTERS:],
            tests={name[:_MAX_NAME_CHARACTERS]: result for name, result in results[:_MAX_RESULTS]},
            tests_left_out=max(len(results) - _MAX_RESULTS, 0),
            parts=parts,
            diff=redact(self.diff),
        )


class RewardSource(Protocol):
    """A RewardSource decides what an episode is worth.

    The source calls the agent, and not the other way round, because it must see the sandbox both before and
    after the agent's work.
    """

    async def grade(self, task: Task, agent: Agent, recipe: HarnessRecipe | None = None) -> Grade:
        """Let the agent work on each of the task's steps in a new sandbox, and grade that work.

        `recipe` is that of the agent's harness, if it is a black-box one. Whatever the agent does gets a
        grade. A failure that is not its doing raises InfrastructureError, so it never becomes a zero.
        """
