"""This module finds the newest weights that a run has saved, however it was stopped."""

import re
from dataclasses import dataclass

from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.store.ledger import WorkUnit
from lorimer.training.checkpoints import STATE_INDEX


@dataclass(frozen=True)
class SavedCheckpoint:
    """A SavedCheckpoint has the store keys of those forms of one set of weights that a run still has.

    In the middle of a round there is only the trainer's state. Round 0 stands for all that precedes RL.
    """

    round: int
    step: int
    model: str | None = None
    state: str | None = None
    adapter: str | None = None


def find_newest_checkpoint(run: Run) -> SavedCheckpoint | None:
    """Return the run's newest checkpoint, or None if it has saved nothing beyond its base model."""
    for round_number in range(count_rounds_with_pools(run), 0, -1):
        unit = run.graph.unit("train", round_number)
        if run.ledger.is_done(unit):
            return _find_outputs(run, unit, round_number, run.last_step(round_number))
        saved_state = _find_newest_state(run, round_number) if run.ledger.has_begun(unit) else None
        if saved_state:
            return saved_state

    for checkpoint in (run.graph.checkpoint_after(0), run.graph.checkpoints[0]):
        if checkpoint.made_by and run.ledger.is_done(checkpoint.made_by):
            return _find_outputs(run, checkpoint.made_by, round_number=0, step=0)
    return None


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


def has_weights(run: Run, key: str) -> bool:
    return any(name.endswith(".safetensors") for name in run.store.names(key))


def _find_newest_state(run: Run, round_number: int) -> SavedCheckpoint | None:
    unit = run.graph.unit("train", round_number)
    keys_by_step = find_numbered_folders(run, unit, outputs.INTERIM_STATE)
    keys_by_step[run.last_step(round_number)] = unit / outputs.FINAL_STATE
    for step, key in sorted(keys_by_step.items(), reverse=True):
        if _is_whole_state(run, key):
            return SavedCheckpoint(round_number, step, state=key)
    return None


def _find_outputs(run: Run, unit: WorkUnit, round_number: int, step: int) -> SavedCheckpoint:
    """Return what is left of a finished unit's outputs. Retention or the user may have removed any."""
    models = [unit / outputs.MODEL]
    if run.ledger.is_done(run.graph.publish):
        models.append(outputs.MODEL)
    state = unit / outputs.FINAL_STATE
    adapter = unit / outputs.ADAPTER
    return SavedCheckpoint(
        round_number,
        step,
        model=next((key for key in models if has_weights(run, key)), None),
        state=state if _is_whole_state(run, state) else None,
        adapter=adapter if has_weights(run, adapter) else None,
    )


def _is_whole_state(run: Run, key: str) -> bool:
    return run.store.exists(f"{key}/{STATE_INDEX}")
