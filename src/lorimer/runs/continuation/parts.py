"""This module keeps the curves of the runs that a run continues, so that they outlive those runs."""

import statistics

from pydantic import Field

from lorimer.core.records import Document, Record
from lorimer.core.records.steps import StepMetrics
from lorimer.core.wording import format_count
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.evaluation.rewards import collect_parts
from lorimer.runs import outputs
from lorimer.runs.continuation.changes import SettingChange, affect_pass_rates, list_setting_changes
from lorimer.runs.continuation.newest_checkpoint import count_rounds_with_pools
from lorimer.runs.run import Run
from lorimer.store.documents import load_if_exists


class EarlierStep(Record):
    """An EarlierStep sums up one training step of an earlier run."""

    round: int
    step: int
    episodes: int
    passed: int
    mean_reward: float
    parts: dict[str, float] = Field(default_factory=dict)
    """This has the mean of each part of the reward."""
    rollout_seconds: float
    update: StepMetrics


class EarlierPart(Record):
    """An EarlierPart is what one run did up to the checkpoint at which the next run took over."""

    location: str
    checkpoint: str
    """This is a phrase for that checkpoint, such as "step 10 of round 2"."""
    steps: list[EarlierStep]
    lost_steps: int
    """The run took this many more steps after the checkpoint. They are not among `steps`."""
    held_out: dict[str, BatchScores]
    """These are the scores of each of the run's evaluated checkpoints, in order."""
    changes: list[SettingChange]
    """The next run changed these settings."""
    notes: list[str]
    """These clauses say what the next run kept, such as the optimizer, and what it could not."""

    @property
    def changes_difficulty(self) -> bool:
        """Whether the same model could score differently in the next run."""
        has_other_tasks = any(
            change.key.startswith(("tasks", "rows.", "builtin.")) for change in self.changes
        )
        return has_other_tasks or affect_pass_rates(self.changes)


class EarlierParts(Document):
    parts: list[EarlierPart]


def load_earlier_parts(run: Run) -> list[EarlierPart]:
    """Return the parts that came before this run, oldest first. This reads only the run's own store."""
    unit = run.graph.inherited
    stored = load_if_exists(run.store, unit / outputs.EARLIER_PARTS, EarlierParts) if unit else None
    return stored.parts if stored else []


def describe_continuation(run: Run) -> list[str]:
    """Return the lines that say how a run follows on from an earlier one. Any other run has none."""
    parts = load_earlier_parts(run)
    if not parts:
        return [f"the run continues from {run.file.earlier.location}"] if run.file.earlier else []

    part = parts[-1]
    lines = [f"the run continues from {part.location}, at {part.checkpoint}"]
    if part.lost_steps:
        lines.append(f"it leaves out {format_count(part.lost_steps, 'step')} after that checkpoint")
    lines += [f"it changes {change}" for change in part.changes]
    return lines + part.notes


def summarize_earlier_run(earlier: Run, later: Run, notes: list[str]) -> EarlierPart:
    """Return the part that an earlier run has in the run that continues it."""
    start = later.file.start
    assert start
    steps = []
    lost_steps = 0
    for round_number in range(1, count_rounds_with_pools(earlier) + 1):
        updates = earlier.load_step_metrics(earlier.graph.unit("train", round_number))
        for step, update in enumerate(updates, 1):
            if (round_number, step) > (start.round, start.step):
                lost_steps += 1
            else:
                steps.append(_summarize_step(earlier, round_number, step, update))

    return EarlierPart(
        location=earlier.location,
        checkpoint=start.description,
        steps=steps,
        lost_steps=lost_steps,
        held_out=earlier.load_held_out_scores(),
        changes=list_setting_changes(earlier.file, later.file),
        notes=notes,
    )


def _summarize_step(run: Run, round_number: int, step: int, update: StepMetrics) -> EarlierStep:
    scores = run.load_scores(run.batch_key(round_number, step))
    return EarlierStep(
        round=round_number,
        step=step,
        episodes=len(scores.episodes),
        passed=sum(episode.passed for episode in scores.episodes),
        mean_reward=statistics.fmean(episode.reward for episode in scores.episodes),
        parts={
            name: statistics.fmean(value for _, value in measurements)
            for name, measurements in collect_parts(scores.episodes).items()
        },
        rollout_seconds=scores.seconds,
        update=update,
    )
