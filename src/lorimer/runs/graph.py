"""This module lays out a run's units of work, each with its key in the store and the units that it needs."""

from dataclasses import dataclass

from lorimer.runs.names import LAST_STAGE, ROUND_STAGES, ROUND_STAGES_BY_GOAL
from lorimer.runs.outputs import Cutoff, RunFile
from lorimer.store.ledger import WorkUnit

# This unit holds what a run has copied from the run that it continues.
INHERITED = "prepare/inherited"


@dataclass(frozen=True)
class Checkpoint:
    """A Checkpoint is one of a run's models, with the units that make and evaluate it."""

    name: str
    made_by: WorkUnit | None  # None for the base model, which stays where it is
    scored_by: WorkUnit


class Graph:
    """A Graph holds one run's units of work. `units` lists, in order, those that the run's goal needs."""

    def __init__(self, file: RunFile, cutoff: Cutoff | None = None) -> None:
        self.tasks = WorkUnit("prepare/tasks")
        self.units = [self.tasks]

        self.inherited = WorkUnit(INHERITED, (self.tasks,)) if file.start else None
        base_scores = WorkUnit("prepare/base-scores", (self.inherited or self.tasks,))
        base_made_by = self.inherited if file.has_trained_before else None
        self.checkpoints = [Checkpoint("base", base_made_by, base_scores)]
        if self.inherited and not base_made_by:
            self.units.append(self.inherited)

        self.warm_start: WorkUnit | None = None
        if file.config.warm_start.demonstrations and file.goal == "train" and not file.has_trained_before:
            self.warm_start = WorkUnit("prepare/warm-start", (self.tasks,))
            scores = WorkUnit("prepare/warm-start-scores", (self.warm_start,))
            self.checkpoints.append(Checkpoint("warm-start", self.warm_start, scores))
        self._checkpoints_before_rounds = len(self.checkpoints)

        evaluated = [] if file.goal == "synthesize" else self.checkpoints
        for checkpoint in evaluated:
            if checkpoint.made_by:
                self.units.append(checkpoint.made_by)
            self.units.append(checkpoint.scored_by)

        evaluations = tuple(checkpoint.scored_by for checkpoint in evaluated)
        self.probes = WorkUnit("prepare/probes", evaluations or (self.tasks,))
        if ROUND_STAGES_BY_GOAL[file.goal]:
            self.units.append(self.probes)

        self.rounds = _count_rounds(file, cutoff)
        self._round_units: list[dict[str, WorkUnit]] = []
        for round_number in range(1, self.rounds + 1):
            self._add_round(round_number, ROUND_STAGES_BY_GOAL[file.goal])

        self.judge: WorkUnit | None = None
        if file.config.series and file.goal == "train":
            self.judge = WorkUnit("judge", (self.units[-1],))
            self.units.append(self.judge)

        self.publish = WorkUnit(LAST_STAGE, (self.units[-1],))
        self.units.append(self.publish)

    def unit(self, stage: str, round_number: int) -> WorkUnit:
        """Return the unit of that stage in that round."""
        return self._round_units[round_number - 1][stage]

    def checkpoint_after(self, round_number: int) -> Checkpoint:
        """Return the model that a round ends with. Round 0 stands for all that comes before the rounds."""
        return self.checkpoints[self._checkpoints_before_rounds - 1 + round_number]

    def _add_round(self, round_number: int, stages: tuple[str, ...]) -> None:
        units: dict[str, WorkUnit] = {}
        for stage, needs in ROUND_STAGES.items():
            # A round's first stage needs whatever came last before the round.
            inputs = tuple(units[name] for name in needs) or (self.units[-1],)
            units[stage] = WorkUnit(f"round-{round_number}/{stage}", inputs)

        self._round_units.append(units)
        self.units += [units[stage] for stage in stages]
        if "train" in stages:
            self.checkpoints.append(Checkpoint(f"round-{round_number}", units["train"], units["evaluate"]))


def _count_rounds(file: RunFile, cutoff: Cutoff | None) -> int:
    if file.goal == "evaluate":
        return 0
    if file.goal == "synthesize":
        return 1
    return cutoff.round if cutoff else file.config.rounds
