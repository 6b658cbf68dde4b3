"""This module records a model and multi-turn groups from the demo's warm start and first step."""

import subprocess
import sys

from benchmarks.peer import ROOT, WORK
from lorimer.core.records.episodes import Episode
from lorimer.store.batches.reading import load_batch
from lorimer.store.folder import FolderStore

_RUN = WORK / "recorded"
MODEL = _RUN / "prepare/warm-start/model"
_SETTINGS = (
    *("rounds=1", "train.steps=1", "train.tasks_per_step=12", "train.group_size=8"),
    *("curriculum.probes=0", "curriculum.select=0", "evaluation.episodes=1", "builtin.held_out=1"),
)


def record() -> None:
    """Make the run. If it exists already, it resumes and has nothing left to do."""
    command = [
        sys.executable,
        "-m",
        "lorimer",
        "run",
        str(ROOT / "examples/quickstart.toml"),
        f"--out={_RUN}",
    ]
    subprocess.run([*command, *(f"--set={setting}" for setting in _SETTINGS)], check=True, stdout=sys.stderr)


def groups() -> list[list[Episode]]:
    return load_batch(FolderStore(str(_RUN)), "round-1/rollout/batch-0001.json").groups
