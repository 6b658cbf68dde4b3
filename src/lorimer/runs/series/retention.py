"""Pruning a series' older runs. Scores, tasks, reports and the user's own files always stay."""

from collections.abc import Iterator

from lorimer.core.errors import LorimerError
from lorimer.core.progress import Progress
from lorimer.runs import outputs
from lorimer.runs.own_files import EPISODES_NAME, STATE_NAME, WEIGHTS_NAME
from lorimer.runs.run import Run, configured_tracking_uri
from lorimer.runs.series.state import Series, SeriesState
from lorimer.store.ledger import GROUPS, JOURNAL
from lorimer.store.locations import open_store


def prune(newest: Run, series: Series, progress: Progress) -> None:
    """A failure is only told, since the next run prunes again."""
    wanted = newest.config.retention
    if wanted.episodes is None and wanted.checkpoints is None:
        return
    try:
        with series.edit_state() as state:  # so that no rollback meets a half-removed model
            for run in _older(series, state, wanted.episodes):
                if _prune_episodes(run):
                    progress.say(f"pruned the episodes of {run.store.locate()}")
            spared = _spared(series, state)
            for run in _older(series, state, wanted.checkpoints):
                if _prune_weights(run, spared):
                    progress.say(f"pruned checkpoints of {run.store.locate()}")
    except (LorimerError, OSError) as error:
        progress.warn(f"pruning stopped: {error}")


def _older(series: Series, state: SeriesState, kept: int | None) -> Iterator[Run]:
    for name in state.runs[: max(len(state.runs) - kept, 0)] if kept is not None else ():
        store = open_store(series.locate(name))
        if store.exists(outputs.RUN_FILE) and not (state.active and state.active.run == name):
            yield Run(store)


def _prune_episodes(run: Run) -> bool:
    """An empty file stays for each, because batches are counted by their files."""
    if run.store.exists(outputs.PRUNED):
        return False
    for step in run.graph.steps:
        for hidden in (GROUPS, JOURNAL):
            run.store.remove(step / hidden)
        for name in filter(EPISODES_NAME.fullmatch, run.store.names(step.key)):
            run.save(step / name, outputs.NO_EPISODES)
    run.save(outputs.PRUNED, outputs.Notice(text="retention.episodes has removed its episodes"))
    return True


def _spared(series: Series, state: SeriesState) -> set[str]:
    """Models that are in use, and the one that a rollback would restore."""
    names = filter(None, (state.latest, state.champion, state.pending, *state.former[-1:]))
    return {Run(open_store(series.locate(name))).last_model for name in names}


def _prune_weights(run: Run, spared: set[str]) -> bool:
    if run.file.goal != "train":
        return False
    makers = [one.made_by for one in run.graph.checkpoints if one.made_by]
    # RUN/model comes first, since the checksums of its small files lie with the last checkpoint.
    keys = [outputs.MODEL] if run.store.exists(outputs.MODEL) else []
    for step in makers:
        names = run.store.names(step.key)
        keys += [step / name for name in names if WEIGHTS_NAME.fullmatch(name) or STATE_NAME.fullmatch(name)]
    # MLflow's version points at the last checkpoint, or in a folder at a copy of its own.
    copies = [
        f"mlflow-artifacts/{name}/artifacts/checkpoints" for name in run.store.names("mlflow-artifacts")
    ]
    checkpoints = {one.name for one in run.graph.checkpoints}
    keys += [f"{copy}/{name}" for copy in copies for name in run.store.names(copy) if name in checkpoints]
    digests = run.own_files.recorded_checksums(keys)
    published = {
        outputs.MODEL,
        makers[-1] / outputs.MODEL,
        *(f"{copy}/{run.graph.checkpoints[-1].name}" for copy in copies),
    }
    if keys and (run.last_model in spared or run.store.exists(outputs.PINNED) or _has_alias(run)):
        keys = [key for key in keys if key not in published]
    pruned = [key for key in keys if run.own_files.prune(key, digests)]
    return bool(pruned)


def _has_alias(run: Run) -> bool:
    """In a database of its own, every run is the candidate."""
    if run.tracking_uri is None:
        return False
    from lorimer.runs.series.aliases import aliased_runs

    without = () if configured_tracking_uri(run.config) else ("candidate",)
    return run.location in aliased_runs(run.tracking_uri, without)
