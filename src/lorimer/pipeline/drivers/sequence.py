"""This module maps each stage's name to its function, and runs the stages in order in this process."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.drivers.local_round import rollout_and_train
from lorimer.pipeline.drivers.work_left import estimate_work_left
from lorimer.pipeline.stages.curriculum import curriculum
from lorimer.pipeline.stages.evaluate import evaluate
from lorimer.pipeline.stages.judge import judge
from lorimer.pipeline.stages.prepare import prepare
from lorimer.pipeline.stages.probe import probe
from lorimer.pipeline.stages.publish import publish
from lorimer.pipeline.stages.rollout import rollout
from lorimer.pipeline.stages.synthesis import synthesis
from lorimer.pipeline.stages.train import train_when_fed
from lorimer.pipeline.stages.warm_start import warm_start
from lorimer.report.page import write_report
from lorimer.runs.names import FINAL_STAGES, ROUND_STAGES_BY_GOAL, SETUP_STAGES
from lorimer.runs.run import Run

# Each takes the context. A stage of a round also takes the round's number. runs/names.py has their order.
STAGE_FUNCTIONS: dict[str, Callable[..., None]] = {
    "prepare": prepare,
    "warm-start": warm_start,
    "probe": probe,
    "curriculum": curriculum,
    "synthesis": synthesis,
    "rollout": rollout,
    "train": train_when_fed,
    "evaluate": evaluate,
    "judge": judge,
    "publish": publish,
}

# The number of tasks is known only after prepare, and that of rewrites only after synthesis.
_ESTIMATE_BEFORE = ("prepare", "warm-start", "probe", "curriculum", "rollout")
# The report reads every round, so it is rewritten only when the rounds have grown by this factor.
_REPORT_GROWTH = 1.3


class StageCall(NamedTuple):
    """A StageCall names a stage, with its round if it belongs to one."""

    stage: str
    round_number: int | None = None


def run_stages(context: RunContext, until: StageCall | None = None) -> None:
    """Run the stages in order, and stop before `until`. A stage that is already done returns at once."""
    run = context.run
    last_reported_round = 0
    for call in list_stages(run):
        stage, round_number = call
        if call == until:
            return
        if stage in _ESTIMATE_BEFORE:
            context.progress.expect(estimate_work_left(run, round_number or 1))

        if round_number is None:
            STAGE_FUNCTIONS[stage](context)
        elif stage == "rollout":
            rollout_and_train(context, round_number)
        elif stage != "train":  # it has just run, together with rollout
            STAGE_FUNCTIONS[stage](context, round_number)

        if stage == "evaluate" and round_number:
            is_due = round_number >= _REPORT_GROWTH * last_reported_round
            if is_due and round_number < run.graph.rounds:
                write_report(run)
                last_reported_round = round_number


def list_stages(run: Run) -> Iterator[StageCall]:
    goal = run.file.goal
    yield from map(StageCall, SETUP_STAGES[goal])
    for round_number in range(1, run.graph.rounds + 1):
        for stage in ROUND_STAGES_BY_GOAL[goal]:
            if round_number <= run.graph.rounds:  # a limit may have ended the rounds in the meantime
                yield StageCall(stage, round_number)
    yield from map(StageCall, FINAL_STAGES[goal])
