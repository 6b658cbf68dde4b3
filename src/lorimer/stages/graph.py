"""The steps that a run leaves in its store, each with its inputs."""

from dataclasses import dataclass

from lorimer.config import Config
from lorimer.stages.names import LAST_STAGE, ROUND_STAGES
from lorimer.store.ledger import Step


@dataclass(frozen=True)
class Checkpoint:
    name: str
    made_by: Step | None  # None for the base model, which stays where it is
    scored_by: Step


class Graph:
    def __init__(self, config: Config) -> None:
        self.tasks = Step("prepare/tasks")
        self.checkpoints = [Checkpoint("base", None, Step("prepare/base-scores", (self.tasks,)))]
        self.warm_start: Step | None = None
        if config.warm_start.demonstrations:
            self.warm_start = Step("prepare/warm-start", (self.tasks,))
            scores = Step("prepare/warm-start-scores", (self.warm_start,))
            self.checkpoints.append(Checkpoint("warm-start", self.warm_start, scores))
        self._before_rounds = len(self.checkpoints)
        self.probes = Step("prepare/probes", tuple(checkpoint.scored_by for checkpoint in self.checkpoints))
        self.steps = [self.tasks]
        self.steps += [step for one in self.checkpoints for step in (one.made_by, one.scored_by) if step]
        self.steps.append(self.probes)
        self._rounds: list[dict[str, Step]] = []
        for number in range(1, config.rounds + 1):
            self._add_round(number)
        self.publish = Step(LAST_STAGE, (self.steps[-1],))
        self.steps.append(self.publish)

    def step(self, stage: str, number: int) -> Step:
        return self._rounds[number - 1][stage]

    def checkpoint_after(self, number: int) -> Checkpoint:
        """Round 0 stands for prepare."""
        return self.checkpoints[self._before_rounds - 1 + number]

    def _add_round(self, number: int) -> None:
        steps: dict[str, Step] = {}
        for stage, after in ROUND_STAGES.items():
            inputs = tuple(steps[name] for name in after) or (self.steps[-1],)
            steps[stage] = Step(f"round-{number}/{stage}", inputs)
        self._rounds.append(steps)
        self.steps += steps.values()
        self.checkpoints.append(Checkpoint(f"round-{number}", steps["train"], steps["evaluate"]))
