"""This module makes a whole run in this process, with the tests' tiny model and tasks that it can learn."""

import contextlib
import os
import shutil
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType

from benchmarks.peer import ROOT, WORK
from lorimer.cli.main import main

FOLDER = WORK / "growth"
_CONFIG = """
model = "tiny"
tasks = "tasks"
rounds = {size.rounds}
harness = {{ train = ["S0T0O0C0W0", "S1T0O1C1W0"], held_out = ["S2T0O2C0W0"] }}
episode = {{ max_turns = 1, reply_tokens = 16, temperature = 1.2 }}
sandbox.containers = "none"
warm_start = {{ demonstrations = 60, batch_size = 2, learning_rate = 1e-2 }}
curriculum.probes = 2
train = {{ steps = {size.steps}, tasks_per_step = 4, group_size = {size.group_size}, learning_rate = 1e-5 }}
evaluation.episodes = {size.evaluations}
"""


@dataclass(frozen=True)
class Size:
    tasks: int = 12
    rounds: int = 2
    steps: int = 2
    group_size: int = 6
    evaluations: int = 6


def write_inputs(size: Size) -> Path:
    shutil.rmtree(FOLDER, ignore_errors=True)
    _support("weeks").add_tasks(FOLDER / "tasks", range(size.tasks))
    _support("models").save_tiny_model(FOLDER / "tiny")
    config = FOLDER / "config.toml"
    config.write_text(_CONFIG.format(size=size))
    return config


def run(config: Path) -> None:
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with (FOLDER / "log").open("w") as log, contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
        code = main(["run", str(config), f"--out={FOLDER / 'run'}"])
    if code:
        sys.exit(f"the run failed; see {log.name}")


def cpu_seconds() -> float:
    """Return this process's CPU time, with that of its children that have ended."""
    return sum(os.times()[:4])


def _support(name: str) -> ModuleType:
    """The tests' modules import each other from their own folder."""
    tests = str(ROOT / "tests")
    if tests not in sys.path:
        sys.path.append(tests)
    return import_module(f"support.{name}")
