"""`lorimer series status`, `approve` and `rollback`."""

import os
import posixpath
from argparse import Namespace

from lorimer.core.errors import InputError
from lorimer.core.live_progress import LiveProgress
from lorimer.core.mounts import STORE_VARIABLE
from lorimer.core.terminal import print_json, print_table
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.runs.series import promotion
from lorimer.runs.series.state import STATE_FILE, SUFFIX, Series
from lorimer.store.locations import open_store


def status(arguments: Namespace) -> None:
    state = (series := _series(arguments.series)).load_state()

    def model(run: str | None) -> str | None:
        if run and (store := open_store(series.locate(run))).exists(outputs.RUN_FILE):
            return Run(store).last_model
        return run and f"{series.locate(run)}/{outputs.MODEL}"

    origin = state.origin and state.origin.model
    models = {
        "champion": model(state.champion) or origin,
        "latest": model(state.latest) or origin,
        "pending": model(state.pending),
    }
    if arguments.json:
        print_json(
            state.model_dump(mode="json", include={"champion", "latest", "pending", "history"})
            | {"models": models}
        )
        return
    for name, location in (models | {"begun": state.active and series.locate(state.active.run)}).items():
        if location:
            print(f"{name:10}{location}")
    if state.history:
        print()
        rows = [(f"{one.time:%Y-%m-%d %H:%M}", one.run, one.kind, one.text) for one in state.history]
        print_table(["UTC", "run", "outcome", "why"], rows)


def approve(arguments: Namespace) -> None:
    promotion.approve(_series(arguments.series), arguments.run, LiveProgress())


def rollback(arguments: Namespace) -> None:
    promotion.roll_back(_series(arguments.series), LiveProgress())


def _series(text: str) -> Series:
    parent, name = posixpath.split(text.rstrip("/").removesuffix(SUFFIX))
    series = Series(parent or os.environ.get(STORE_VARIABLE) or ".", name)
    if not series.store.exists(STATE_FILE):
        raise InputError(
            f"there is no series at {series.locate(name)}; write the folder of its runs, then its name"
        )
    return series
