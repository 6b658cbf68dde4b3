"""This module finds the newest weights that a run has saved, however it was stopped."""

import re
from dataclasses import dataclass

from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.store.ledger import WorkUnit
from lorimer.store.locations import open_store
from lorimer.training.checkpoints import STATE_INDEX


@dataclass(frozen=True)
class SavedCheckpoint:
    """A SavedCheckpoint has the locations of those forms of one set of weights that still exist.

    In the middle of a round there is only the trainer's state. Round 0 stands for all that precedes RL.
    """

    round: int
    step: int
    model: str | None = None
    state: str | None = None
    adapter: str | None = None


def find_newest_checkpoint(run: Run) -> SavedCheckpoint | None:
    """Return the run's newest checkpoint, or None if its weights are still those of the config's model."""
    for round_number in range(count_rounds_with_pools(run), 0, -1):
        unit = run.graph.unit("train", round_number)
        if run.ledger.is_done(unit):
            return _find_outputs(run, unit, round_number, run.last_step(round_number))
        saved_state = _find_newest_state(run, round_number) if run.ledger.has_begun(unit) else None
        if saved_state:
            return saved_state

    made_by = run.graph.checkpoint_after(0).made_by
    if made_by and run.ledger.is_done(made_by):
        return _find_outputs(run, made_by, round_number=0, step=0)
    if run.base_model != run.config.model:
        return SavedCheckpoint(0, 0, model=run.base_model if holds_weights(run.base_model) else None)
    return None


def locate_reference(run: Run) -> str | None:
    """Return where the model lies that the run's RL began from, or None if that is the config's model."""
    key = run.find_reference_key()
    if key:
        return f"{run.location}/{key}"
    return None if run.base_model == run.config.model else run.base_model


def count_rounds_with_pools(run: Run) -> int:
    """Return how many of the run's rounds have made their pool of tasks."""
    count = 0
    while count < run.graph.rounds and run.ledger.is_done(run.graph.unit("synthesis", count + 1)):
        count += 1
    return count


def find_numbered_folders(run: Run, unit: WorkUnit, name: str) -> dict[int, str]:
    """Return the keys of a work unit's folders that are called NAME-NUMBER, by their numbers."""
    matches = (re.fullmatch(rf"{name}-(\d+)", folder) for folder in run.store.names(unit.key))
    return {int(match[1]): unit / match[0] for match in matches if match}


def list_saved_steps(run: Run, unit: WorkUnit) -> list[int]:
    """Return the steps inside a round at which the trainer's whole state is stored."""
    states = find_numbered_folders(run, unit, outputs.INTERIM_STATE)
    return [step for step, key in states.items() if _locate_state(run, key)]


def holds_weights(location: str) -> bool:
    return any(name.endswith(".safetensors") for name in open_store(location).names())


def _find_newest_state(run: Run, round_number: int) -> SavedCheckpoint | None:
    unit = run.graph.unit("train", round_number)
    keys_by_step = find_numbered_folders(run, unit, outputs.INTERIM_STATE)
    keys_by_step[run.last_step(round_number)] = unit / outputs.FINAL_STATE
    for step, key in sorted(keys_by_step.items(), reverse=True):
        state = _locate_state(run, key)
        if state:
            return SavedCheckpoint(round_number, step, state=state)
    return None


def _find_outputs(run: Run, unit: WorkUnit, round_number: int, step: int) -> SavedCheckpoint:
    """Return what is left of a finished unit's outputs. Retention or the user may have removed any."""
    models = [f"{run.location}/{unit / outputs.MODEL}"]
    if run.ledger.is_done(run.graph.publish):
        models.append(run.last_model)
    adapter = f"{run.location}/{unit / outputs.ADAPTER}"
    return SavedCheckpoint(
        round_number,
        step,
        model=next(filter(holds_weights, models), None),
        state=_locate_state(run, unit / outputs.FINAL_STATE),
        adapter=adapter if holds_weights(adapter) else None,
    )


def _locate_state(run: Run, key: str) -> str | None:
    """Return the location of a trainer's state, or None unless all of it was written."""
    return f"{run.location}/{key}" if run.store.exists(f"{key}/{STATE_INDEX}") else None
