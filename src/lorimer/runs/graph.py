"""The steps that a run leaves in its store, each with its inputs."""

from dataclasses import dataclass

from lorimer.runs.names import LAST_STAGE, ROUND_STAGES, ROUNDS
from lorimer.runs.outputs import Cutoff, RunFile
from lorimer.store.ledger import WorkUnit


@dataclass(frozen=True)
class Checkpoint:
    name: str
    made_by: WorkUnit | None  # None for the base model, which stays where it is
    scored_by: WorkUnit


class Graph:
    """`steps` are those that the run's goal takes."""

    def __init__(self, file: RunFile, cutoff: Cutoff | None = None) -> None:
        config, goal = file.config, file.goal
        self.tasks = WorkUnit("prepare/tasks")
        self.checkpoints = [Checkpoint("base", None, WorkUnit("prepare/base-scores", (self.tasks,)))]
        self.warm_start: WorkUnit | None = None
        if config.warm_start.demonstrations and goal == "train" and not file.earlier:
            self.warm_start = WorkUnit("prepare/warm-start", (self.tasks,))
            scores = WorkUnit("prepare/warm-start-scores", (self.warm_start,))
            self.checkpoints.append(Checkpoint("warm-start", self.warm_start, scores))
        self._before_rounds = len(self.checkpoints)
        scored = [] if goal == "synthesize" else self.checkpoints
        self.probes = WorkUnit("prepare/probes", tuple(one.scored_by for one in scored) or (self.tasks,))
        self.steps = [self.tasks, *(step for one in scored for step in (one.made_by, one.scored_by) if step)]
        self.steps += [self.probes] if ROUNDS[goal] else []
        self._rounds: list[dict[str, WorkUnit]] = []
        self.rounds = {"train": cutoff.round if cutoff else config.rounds, "synthesize": 1, "evaluate": 0}[
            goal
        ]
        for number in range(1, self.rounds + 1):
            self._add_round(number, ROUNDS[goal])
        self.judge = WorkUnit("judge", (self.steps[-1],)) if config.series and goal == "train" else None
        self.steps += filter(None, [self.judge])
        self.publish = WorkUnit(LAST_STAGE, (self.steps[-1],))
        self.steps.append(self.publish)

    def step(self, stage: str, number: int) -> WorkUnit:
        return self._rounds[number - 1][stage]

    def checkpoint_after(self, number: int) -> Checkpoint:
        """Round 0 stands for all that comes before the rounds."""
        return self.checkpoints[self._before_rounds - 1 + number]

    def _add_round(self, number: int, taken: tuple[str, ...]) -> None:
        steps: dict[str, WorkUnit] = {}
        for stage, after in ROUND_STAGES.items():
            inputs = tuple(steps[name] for name in after) or (self.steps[-1],)
            steps[stage] = WorkUnit(f"round-{number}/{stage}", inputs)
        self._rounds.append(steps)
        self.steps += [steps[stage] for stage in taken]
        if "train" in taken:
            self.checkpoints.append(Checkpoint(f"round-{number}", steps["train"], steps["evaluate"]))
