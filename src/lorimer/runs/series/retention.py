"""This module prunes the episodes and weights of a series' older runs.

Scores, tasks, reports and the user's own files always stay.
"""

from collections.abc import Iterator

from lorimer.core.errors import LorimerError
from lorimer.core.progress import Progress
from lorimer.runs import outputs
from lorimer.runs.own_files import EPISODES_NAME, STATE_NAME, WEIGHTS_NAME
from lorimer.runs.run import Run, configured_tracking_uri
from lorimer.runs.series.state import Series, SeriesState
from lorimer.store.batches.index import parts_folder
from lorimer.store.ledger import GROUPS, JOURNAL
from lorimer.store.locations import open_store


def prune(newest: Run, series: Series, progress: Progress) -> None:
    """Apply the newest run's [retention] settings. A failure is only a warning: the next run prunes again."""
    retention = newest.config.retention
    if retention.episodes is None and retention.checkpoints is None:
        return

    try:
        with series.edit_state() as state:  # the lock keeps a rollback from meeting a half-removed model
            for run in _open_older_runs(series, state, retention.episodes):
                if _prune_episodes(run):
                    progress.say(f"pruned the episodes of {run.store.locate()}")

            models_in_use = _list_models_in_use(series, state)
            for run in _open_older_runs(series, state, retention.checkpoints):
                if _prune_weights(run, models_in_use):
                    progress.say(f"pruned checkpoints of {run.store.locate()}")
    except (LorimerError, OSError) as error:
        progress.warn(f"pruning stopped: {error}")


def _open_older_runs(series: Series, state: SeriesState, keep: int | None) -> Iterator[Run]:
    """Yield the runs before the newest `keep`, except one that is still active. None keeps them all."""
    if keep is None:
        return
    older = max(len(state.runs) - keep, 0)
    for name in state.runs[:older]:
        store = open_store(series.locate(name))
        is_active = state.active and state.active.run == name
        if store.exists(outputs.RUN_FILE) and not is_active:
            yield Run(store)


def _prune_episodes(run: Run) -> bool:
    """Remove a run's episodes and their images. Return False if that was done before."""
    if run.store.exists(outputs.PRUNED):
        return False

    for unit in run.graph.units:
        run.store.remove(unit / GROUPS)
        run.store.remove(unit / JOURNAL)
        # An empty batch replaces each one, because batches are counted by their files.
        for name in filter(EPISODES_NAME.fullmatch, run.store.names(unit.key)):
            run.save(unit / name, outputs.NO_EPISODES)
            run.own_files.remove_parts(unit / parts_folder(name))
    run.own_files.remove_images()
    run.save(outputs.PRUNED, outputs.Notice(text="retention.episodes has removed its episodes"))
    return True


def _list_models_in_use(series: Series, state: SeriesState) -> set[str]:
    """Return the locations of the series' current models, and of the one that a rollback would restore."""
    names = (state.latest, state.champion, state.pending, *state.former[-1:])
    return {Run(open_store(series.locate(name))).last_model for name in names if name}


def _prune_weights(run: Run, models_in_use: set[str]) -> bool:
    """Remove a run's weights and optimizer state, except a final model that is needed. Say if any went."""
    if run.file.goal != "train":
        return False

    checkpoints = run.graph.checkpoints[1:]  # a `base` inside the run is the model that the series began with
    training_units = [checkpoint.made_by for checkpoint in checkpoints if checkpoint.made_by]
    # RUN/model comes first, since the checksums of its small files are kept with the last checkpoint.
    keys = [outputs.MODEL] if run.store.exists(outputs.MODEL) else []
    for unit in training_units:
        names = run.store.names(unit.key)
        keys += [unit / name for name in names if WEIGHTS_NAME.fullmatch(name) or STATE_NAME.fullmatch(name)]

    # MLflow's model version points at the last checkpoint or, in a local run, at MLflow's own copy of it.
    mlflow_folders = [
        f"mlflow-artifacts/{name}/artifacts/checkpoints" for name in run.store.names("mlflow-artifacts")
    ]
    checkpoint_names = {checkpoint.name for checkpoint in checkpoints}
    for folder in mlflow_folders:
        keys += [f"{folder}/{name}" for name in run.store.names(folder) if name in checkpoint_names]
    checksums = run.own_files.recorded_checksums(keys)

    if keys and _is_final_model_needed(run, models_in_use):
        final_model = {outputs.MODEL, training_units[-1] / outputs.MODEL}
        final_model.update(f"{folder}/{checkpoints[-1].name}" for folder in mlflow_folders)
        keys = [key for key in keys if key not in final_model]

    pruned = [key for key in keys if run.own_files.prune(key, checksums)]
    return bool(pruned)


def _is_final_model_needed(run: Run, models_in_use: set[str]) -> bool:
    """Tell whether the series uses a run's final model, the user pinned it, or it has an alias in MLflow."""
    if run.last_model in models_in_use or run.store.exists(outputs.PINNED):
        return True
    if run.tracking_uri is None:
        return False

    from lorimer.runs.series.aliases import list_aliased_runs  # MLflow is slow to import

    # A run that has its own MLflow database is always the candidate there, so that alias means nothing.
    ignored = () if configured_tracking_uri(run.config) else ("candidate",)
    return run.location in list_aliased_runs(run.tracking_uri, ignored)
