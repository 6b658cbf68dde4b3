"""This module finds a series by the name that a user gives, and says where its models are."""

import os
import posixpath

from lorimer.core.errors import InputError
from lorimer.core.mounts import STORE_VARIABLE
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.runs.series.state import STATE_FILE, SUFFIX, Series, SeriesState
from lorimer.store.locations import open_store


def open_series(reference: str) -> Series:
    """Open `FOLDER/NAME`, or a bare name under LORIMER_STORE or else the current folder."""
    parent, name = posixpath.split(reference.rstrip("/").removesuffix(SUFFIX))
    series = Series(parent or os.environ.get(STORE_VARIABLE) or ".", name)
    if not series.store.exists(STATE_FILE):
        raise InputError(
            f"there is no series at {series.locate(name)}; write the folder of its runs, then its name"
        )
    return series


def locate_models(series: Series, state: SeriesState) -> dict[str, str | None]:
    """Return where the champion, the latest model and the model that awaits approval are."""
    first_model = state.origin.model if state.origin else None
    return {
        "champion": _locate_model(series, state.champion) or first_model,
        "latest": _locate_model(series, state.latest) or first_model,
        "pending": _locate_model(series, state.pending),
    }


def _locate_model(series: Series, run_name: str | None) -> str | None:
    if not run_name:
        return None
    store = open_store(series.locate(run_name))
    if store.exists(outputs.RUN_FILE):
        return Run(store).last_model
    return f"{series.locate(run_name)}/{outputs.MODEL}"
