"""This module describes a run's units of work as the page shows them."""

from dataclasses import dataclass, field
from typing import Literal

from lorimer.runs.graph import INHERITED
from lorimer.runs.run import Run
from lorimer.store.ledger import JOURNAL, WorkUnit

StageState = Literal["waiting", "begun", "done"]
EpisodeKind = Literal["training", "evaluation", "probe", "demonstration"]

_SETUP_TITLES = {
    "prepare/tasks": "checking tasks",
    INHERITED: "copying from the earlier run",
    "prepare/warm-start": "warm start",
    "prepare/probes": "probing tasks",
}


@dataclass(frozen=True)
class Stage:
    """A Stage is one unit of work, as it was when its folder was last listed."""

    key: str
    position: int
    title: str
    kind: EpisodeKind | None = None  # what its episodes are for, if it runs any
    round: int = 0  # 0 outside the rounds
    checkpoint: str | None = None  # the model that it evaluates
    state: StageState = "waiting"
    files: dict[str, float] = field(default_factory=dict)  # when each of its documents was written

    @property
    def update_count(self) -> int:
        """How many optimizer steps it has stored."""
        return sum("/update-" in key for key in self.files)

    @property
    def journaled_count(self) -> int:
        """How many episodes have ended and are not yet in a batch."""
        return sum(f"{JOURNAL}/" in key for key in self.files)

    @property
    def source(self) -> str:
        """The name under which the page lists its episodes."""
        if self.kind == "training":
            return f"round {self.round}"
        if self.kind == "probe":
            return f"probes of round {self.round}" if self.round else "probes"
        if self.kind == "evaluation":
            return f"evaluation of {self.checkpoint}" if self.checkpoint else "evaluation"
        return "demonstrations"


def describe_stage(run: Run, unit: WorkUnit, position: int) -> Stage:
    """Return what is known of a unit before its folder is listed."""
    graph = run.graph
    folder, _, name = unit.key.partition("/")
    round_number = int(folder.removeprefix("round-")) if folder.startswith("round-") else 0

    evaluated = next((one.name for one in graph.checkpoints if one.scored_by is unit), None)
    if unit is graph.judge:
        evaluated = "champion"
    if evaluated:
        return Stage(unit.key, position, f"evaluating {evaluated}", "evaluation", round_number, evaluated)

    kinds: dict[str, EpisodeKind] = {
        "warm-start": "demonstration",
        "probes": "probe",
        "synthesis": "probe",
        "rollout": "training",
    }
    title = _SETUP_TITLES.get(unit.key, name or folder)
    return Stage(unit.key, position, title, kinds.get(name), round_number)
