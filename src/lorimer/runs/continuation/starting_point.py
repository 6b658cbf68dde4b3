"""This module chooses the checkpoint that a new run takes over, and later finds that checkpoint again."""

from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.runs.continuation.newest_checkpoint import SavedCheckpoint, find_newest_checkpoint
from lorimer.runs.outputs import RUN_FILE, EarlierRun, StartingPoint
from lorimer.runs.run import Run
from lorimer.store.activity import is_in_use
from lorimer.store.locations import open_store


def choose_starting_point(earlier: Run, config: Config) -> EarlierRun:
    """Return the earlier run with its newest checkpoint. The model's fingerprint is left to be compared."""
    began_with_own_model = earlier.base_model == earlier.config.model
    may_have_moved = began_with_own_model and not earlier.file.model_revision
    if earlier.config.model != config.model and not may_have_moved:
        raise InputError(
            f"{earlier.location} began with the model {earlier.config.model}, not {config.model}"
        )

    checkpoint = find_newest_checkpoint(earlier)
    if checkpoint and not (checkpoint.model or checkpoint.state):
        raise InputError(f"the model of {earlier.location} has been removed")
    round_number = checkpoint.round if checkpoint else 0
    start = StartingPoint(
        run_id=earlier.file.id,
        round=round_number,
        step=checkpoint.step if checkpoint else 0,
        has_weights=checkpoint is not None,
        model_fingerprint=earlier.file.model_fingerprint if began_with_own_model else None,
        model_revision=earlier.file.model_revision,
        seen_harnesses=[*earlier.trained_harnesses(round_number), *earlier.file.seen_before],
        evaluation_generation=earlier.file.evaluation_generation,
    )
    return EarlierRun(location=earlier.location, model=config.model, start=start)


def refuse_running_run(earlier: Run) -> None:
    if is_in_use(earlier.store, known_lock="train"):
        raise InputError(
            f"{earlier.location} is still running, and it removes each checkpoint once it has a newer one; "
            "stop it first, with Ctrl-C or in its orchestrator"
        )


def open_earlier_run(run: Run) -> Run | None:
    """Return the run that this one continues from, or None if there is none or it has been removed."""
    if run.file.earlier is None:
        return None
    store = open_store(run.file.earlier.location)
    if not store.exists(RUN_FILE):
        return None
    earlier = Run(store)
    is_another_run = run.file.start and run.file.start.run_id != earlier.file.id
    return None if is_another_run else earlier


def require_earlier_run(run: Run) -> Run:
    """Return the run that this one continues from, which must still exist."""
    assert run.file.earlier
    earlier = open_earlier_run(run)
    if earlier is None:
        raise InputError(
            f"continue_from: {run.file.earlier.location} is gone, and this run still has to copy from it; "
            "put it back"
        )
    return earlier


def find_starting_checkpoint(run: Run, earlier: Run) -> SavedCheckpoint | None:
    """Return the checkpoint that was chosen when the run began. Raise if that is no longer the newest."""
    start = run.file.start
    assert start
    checkpoint = find_newest_checkpoint(earlier)
    position = (checkpoint.round, checkpoint.step) if checkpoint else None
    chosen_position = (start.round, start.step) if start.has_weights else None
    if position != chosen_position:
        raise InputError(
            f"continue_from: {earlier.location} has trained on since this run chose {start.description}; "
            "stop it, and start this run again in a new folder"
        )
    return checkpoint


def may_name_same_run(start: StartingPoint, location: str) -> bool:
    """Tell whether a location may stand for a starting point's run, which can be moved or removed."""
    store = open_store(location)
    return not store.exists(RUN_FILE) or Run(store).file.id == start.run_id
