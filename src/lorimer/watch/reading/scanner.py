"""This module lists a run's store with few requests, to find how far the run is and which files it has.

A scan lists the top of the run, its locks, and the stages that may be under way. A finished stage changes
only if the run is restarted or pruned, which shows at the top, or if it is repaired. So the finished stages
take turns, and each scan lists just one of them.
"""

import re
import time
from dataclasses import dataclass, field, replace
from typing import Literal

from lorimer.evaluation.scored_checkpoint import StoredEvaluation
from lorimer.harness.whitebox.space import HarnessSpace
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.store.documents import load, load_if_exists
from lorimer.store.ledger import DROPPED, JOURNAL, MANIFEST, STARTED, WorkUnit
from lorimer.watch.reading.stages import Stage, StageState, describe_stage
from lorimer.watch.reading.watched_store import WatchedStore

RunState = Literal["waiting", "running", "stopped", "failed", "finished", "skipped"]

# A process renews its lock in S3 every five seconds. One that is killed leaves the lock behind.
_SILENT_SECONDS = 30
# This leaves out a journal that is being removed, which a folder store first renames to a hidden name.
_JOURNAL_FILE = re.compile(rf"(/[^./][^/]*)?(/{re.escape(DROPPED)})?/[0-9a-f]+\.json")


@dataclass(frozen=True)
class Snapshot:
    """A Snapshot is the result of one scan. `run` is None for an evaluation, and before a run has begun."""

    run: Run | None = None
    model: str = ""
    space: HarnessSpace = field(default_factory=HarnessSpace)
    seen_harnesses: list[str] = field(default_factory=list)
    notices: dict[str, str] = field(default_factory=dict)  # by the name of each notice's file
    stages: list[Stage] = field(default_factory=list)
    is_working: bool = False

    @property
    def state(self) -> RunState:
        if self.stages and all(stage.state == "done" for stage in self.stages):
            return "finished"
        if self.is_working:
            return "running"
        if outputs.SKIPPED in self.notices:
            return "skipped"
        if outputs.FAILURE in self.notices:
            return "failed"
        return "stopped" if self.stages else "waiting"


class Scanner:
    """A Scanner remembers its last scan, so that it reads a document again only when that has changed."""

    def __init__(self, store: WatchedStore) -> None:
        self._store = store
        self._top_files: dict[str, float] = {}
        self._top = Snapshot()
        self._stages: dict[str, Stage] = {}
        self._states: dict[str, tuple[list[float | None], StageState]] = {}
        self._scans = 0
        self._lock_time: float | None = None
        self._lock_seen_at = 0.0

    def scan(self) -> Snapshot:
        # The locks come first. Otherwise a run that ends during the scan would seem to have been stopped.
        is_working = self._is_working()
        top_files = self._store.list_documents("", recursive=False)
        if top_files != self._top_files:
            self._top = self._read_top(top_files)
            self._top_files = top_files
            self._stages = {}

        self._scans += 1
        run = self._top.run
        stages = self._scan_run(run) if run else self._scan_evaluation()
        return replace(self._top, stages=stages, is_working=is_working)

    def _is_working(self) -> bool:
        lock_time = self._store.find_last_work_time()
        if lock_time is None:
            return False
        if self._lock_time is None or lock_time > self._lock_time:
            # Only the first look compares the store's clock with this machine's.
            self._lock_seen_at = lock_time if self._lock_time is None else time.time()
            self._lock_time = lock_time
        return time.time() - self._lock_seen_at < _SILENT_SECONDS

    def _read_top(self, files: dict[str, float]) -> Snapshot:
        notices = {}
        for name in files.keys() & {outputs.FAILURE, outputs.SKIPPED, outputs.PRUNED}:
            notice = load_if_exists(self._store, name, outputs.Notice)
            if notice:
                notices[name] = notice.text

        if outputs.RUN_FILE in files:
            run = Run(self._store)
            if run.cutoff:
                notices[outputs.CUTOFF] = run.cutoff.text
            return Snapshot(run, run.config.model, run.harnesses.space, run.seen_harnesses, notices)

        if outputs.EVALUATION in files:
            stored = load(self._store, outputs.EVALUATION, StoredEvaluation)
            stage = Stage("", 0, "evaluating", "evaluation", 0, stored.checkpoint, "done", files)
            return Snapshot(None, stored.model, stored.space, stored.seen, notices, [stage])
        return Snapshot(notices=notices)

    def _scan_evaluation(self) -> list[Stage]:
        if self._top.stages or outputs.UNFINISHED not in self._top_files:
            return self._top.stages
        files = self._list_journals(JOURNAL)
        return [Stage("", 0, "evaluating", "evaluation", state="begun", files=files)]

    def _scan_run(self, run: Run) -> list[Stage]:
        finished = [key for key, stage in self._stages.items() if stage.state == "done"]
        trusted = set(finished)
        if finished:
            trusted.remove(finished[self._scans % len(finished)])

        stages: dict[str, Stage] = {}
        for position, unit in enumerate(run.graph.units):
            inputs = [stages[earlier.key] for earlier in unit.inputs]
            if any(earlier.state != "done" for earlier in inputs):
                stages[unit.key] = describe_stage(run, unit, position)
            elif unit.key in trusted:
                stages[unit.key] = self._stages[unit.key]
            else:
                stages[unit.key] = self._list_stage(run, unit, describe_stage(run, unit, position), inputs)
        self._stages = stages
        return list(stages.values())

    def _list_stage(self, run: Run, unit: WorkUnit, stage: Stage, inputs: list[Stage]) -> Stage:
        # The journal comes first, so that an episode which moves into a batch meanwhile is in either listing.
        files = {}
        was_done = unit.key in self._states and self._states[unit.key][1] == "done"
        if stage.kind and not was_done:
            files = self._list_journals(unit / JOURNAL)
        files |= self._store.list_documents(unit.key, recursive=False)

        times = [files.get(unit / STARTED), files.get(unit / MANIFEST)]
        times += [earlier.files.get(f"{earlier.key}/{MANIFEST}") for earlier in inputs]
        if unit.key not in self._states or self._states[unit.key][0] != times:
            self._states[unit.key] = (times, _read_state(run, unit))

        # What a waiting stage holds was made from other inputs, and will be removed when it begins.
        state = self._states[unit.key][1]
        return stage if state == "waiting" else replace(stage, state=state, files=files)

    def _list_journals(self, folder: str) -> dict[str, float]:
        files = self._store.list_documents(folder, recursive=True)
        return {key: when for key, when in files.items() if _JOURNAL_FILE.fullmatch(key.removeprefix(folder))}


def _read_state(run: Run, unit: WorkUnit) -> StageState:
    if run.ledger.is_done(unit):
        return "done"
    return "begun" if run.ledger.has_begun(unit) else "waiting"
