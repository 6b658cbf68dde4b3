"""This module says how far a run has come, and what its held-out scores are so far."""

import json
import sqlite3
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lorimer.evaluation.formatting import format_score
from lorimer.evaluation.intervals import Estimate
from lorimer.evaluation.rewards import MEAN_REWARD, PASS_RATE
from lorimer.watch.reading.scanner import Snapshot
from lorimer.watch.reading.stages import Stage


@dataclass(frozen=True)
class RunProgress:
    """RunProgress is what the top of every view says about the run."""

    current_stages: list[Stage]
    steps: int
    planned_steps: int
    quiet_seconds: float | None  # the time since the run last stored anything


@dataclass(frozen=True)
class HeldOutRow:
    """A HeldOutRow is one checkpoint's evaluation, with a formatted score for each group of harnesses."""

    stage: Stage
    episodes: int
    truncated_rate: float
    scores: dict[str, str]
    parts: dict[str, float]


def measure_progress(snapshot: Snapshot) -> RunProgress:
    stages = snapshot.stages
    begun = [stage for stage in stages if stage.state == "begun"]
    upcoming = [stage for stage in stages if stage.state == "waiting"]
    training = [stage for stage in stages if stage.key.endswith("/train")]
    last_write = max((max(stage.files.values(), default=0) for stage in stages), default=0)

    run = snapshot.run
    planned_steps = 0
    if run and training:
        last_steps = run.cutoff.steps if run.cutoff else run.config.train.steps
        planned_steps = (len(training) - 1) * run.config.train.steps + last_steps
    return RunProgress(
        current_stages=begun or upcoming[:1],
        steps=sum(stage.update_count for stage in training),
        planned_steps=planned_steps,
        quiet_seconds=max(time.time() - last_write, 0) if last_write else None,
    )


def list_held_out_rows(connection: sqlite3.Connection, stages: Sequence[Stage]) -> list[HeldOutRow]:
    query = "SELECT stage, figures FROM figures WHERE NOT step"
    figures: dict[str, Any] = {row["stage"]: json.loads(row["figures"]) for row in connection.execute(query)}
    is_shaped = any(evaluation["measure"] == MEAN_REWARD for evaluation in figures.values())
    measure = MEAN_REWARD if is_shaped else PASS_RATE

    rows = []
    for stage in stages:
        if stage.key in figures:
            own = figures[stage.key]
            scores = {title: format_score(Estimate(**one), measure) for title, one in own["scores"].items()}
            rows.append(HeldOutRow(stage, own["episodes"], own["truncated_rate"], scores, own["parts"]))
    return rows
