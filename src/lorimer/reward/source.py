"""The score of a step or an episode, with its evidence."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from lorimer.core.records import Evidence, TestResult
from lorimer.core.redaction import redact
from lorimer.tasks.task import Task

_OUTPUT_CHARACTERS = 4000
_MOST_RESULTS = 500
_LONGEST_NAME = 300


@dataclass(frozen=True)
class Grade:
    """`reward` is None if the tests gave none, or if it was not earned. `problem` then says why."""

    reward: float | None
    problem: str = ""
    is_caught: bool = False
    output: str = ""
    parts: Mapping[str, float] = field(default_factory=dict)
    results: Mapping[str, TestResult] = field(default_factory=dict)
    diff: str = ""

    def caught(self, reason: str) -> "Grade":
        return replace(self, reward=None, problem=reason, is_caught=True)

    def evidence(self) -> Evidence:
        """Bound what is kept. If there are many tests, those that did not pass come first."""
        results = sorted(self.results.items(), key=lambda item: item[1] == "passed")
        return Evidence(
            problem=redact(self.problem),
            output=self.output[-_OUTPUT_CHARACTERS:],
            tests={name[:_LONGEST_NAME]: result for name, result in results[:_MOST_RESULTS]},
            tests_left_out=max(len(results) - _MOST_RESULTS, 0),
            parts={
                name: value for name, value in self.parts.items() if name != "reward" and math.isfinite(value)
            },
            diff=redact(self.diff),
        )


def grade_of_episode(task: Task, grades: Sequence[Grade]) -> Grade:
    """Combine the grades of the steps that were played. The output shown is that of the worst step."""
    if len(task.steps) == 1:
        return grades[0]
    rewards = [grade.reward or 0.0 for grade in grades]
    if grades[-1].problem:
        # The steps that a broken one kept from being played count too, or breaking it would raise the mean.
        rewards += [0.0] * (len(task.steps) - len(grades))
    named = list(zip((step.name for step in task.steps), grades, strict=False))
    worst = min(
        reversed(grades), key=lambda grade: (not grade.is_caught, not grade.problem, grade.reward or 0)
    )
    combined = replace(
        worst,
        parts={f"{step}/{name}": value for step, grade in named for name, value in grade.parts.items()},
        results={f"{step}/{name}": result for step, grade in named for name, result in grade.results.items()},
        diff=next((grade.diff for grade in reversed(grades) if grade.diff), ""),
    )
    if worst.is_caught:
        return combined
    return replace(combined, reward=rewards[-1] if task.only_last_step_counts else statistics.fmean(rewards))
