"""This module recovers from a damaged file of a run, by rebuilding it or going back to the last good one.

The damage may be an edit by the user, so the file is moved or copied to kept/ first. Each function returns a
phrase that tells the user what was done. A unit of work whose manifest is removed here will be run again.
"""

from contextlib import suppress

from lorimer.core.errors import Damaged
from lorimer.core.records.steps import StepMetrics
from lorimer.core.wording import format_list
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.pipeline.recovery.damaged_images import list_blocked_batches
from lorimer.runs import outputs
from lorimer.runs.own_files import EPISODES_NAME
from lorimer.runs.run import Run
from lorimer.store.batches.index import ROUTING, open_batch, parts_folder
from lorimer.store.images import IMAGES, has_intact_image
from lorimer.store.ledger import MANIFEST, STARTED, WorkUnit
from lorimer.training.checkpoints import STATE_INDEX

_STATE = "state"
_CHECKPOINT_PREFIX = "checkpoint-"


def find_damaged_key(run: Run, error: BaseException | None) -> str | None:
    """Return the key of this run's file that the error, or one of its causes, reports as damaged.

    It returns None for a file of another store, and for run.json, which nothing can rebuild.
    """
    while error is not None:
        if isinstance(error, Damaged):
            for root in (run.location, run.store.locate()):
                if error.location.startswith(f"{root}/"):
                    key = error.location.removeprefix(f"{root}/")
                    return None if key == outputs.RUN_FILE else key
        error = error.__cause__
    return None


def recover_file(run: Run, key: str) -> str:
    """Get the run past the damaged file at this key."""
    if key.startswith("tasks/"):
        return _recover_task(run, key)
    if key.startswith(f"{IMAGES}/") and not key.endswith(".json"):
        return _recover_image(run, key)

    for unit in run.graph.units:
        if key.startswith(f"{unit.key}/"):
            name = key.removeprefix(f"{unit.key}/").partition("/")[0]
            if not name.startswith("."):
                return _recover_output(run, unit, name, key)

    run.own_files.move_to_kept(key)
    return "it has been removed"


def _recover_output(run: Run, unit: WorkUnit, name: str, key: str) -> str:
    """Recover a unit's output called `name`. If that is a folder, `key` is the damaged file inside it."""
    index_name = name if name.endswith(".json") else f"{name}.json"
    if EPISODES_NAME.fullmatch(index_name):
        if key.startswith(unit / f"{name}/{ROUTING}/"):
            run.own_files.move_to_kept(key)
            return "the trainer chooses its own experts for that episode"
        return _discard_episodes(run, unit / index_name)

    if name.endswith(".json"):
        run.own_files.copy_to_kept(key)

    if name in (MANIFEST, STARTED):
        run.ledger.restore(unit, name)
        return "it has been written again"
    if name.startswith("update-"):
        run.save(key, StepMetrics())
        return "that step's figures are lost"
    if name == outputs.DIFFS:
        run.save(key, outputs.Diffs(texts={}))
        return "the report leaves out how those tasks were changed"
    if name.startswith("scores"):
        return _recompute_scores(run, unit, key)

    is_only_state = name == _STATE and not (run.ledger.is_done(unit) or _can_replay(run, unit))
    if name.startswith((_STATE, _CHECKPOINT_PREFIX, f"{outputs.ADAPTER}-")) and not is_only_state:
        run.own_files.clear(unit / name)
        return "training goes on from the checkpoint before it"
    return _redo_unit(run, unit, name)


def _discard_episodes(run: Run, index_key: str) -> str:
    """Empty a batch whose index is damaged, or one of whose parts is."""
    run.own_files.copy_to_kept(index_key, parts=parts_folder(index_key))
    run.save(index_key, outputs.NO_EPISODES)
    return "its episodes are discarded"


def _recover_image(run: Run, key: str) -> str:
    """Discard the batches that cannot be trained on. A journal finds such episodes by itself."""
    if has_intact_image(run.store, key.removeprefix(f"{IMAGES}/")):
        return "a later episode has stored it again"
    batch_keys = list_blocked_batches(run, key)
    run.own_files.move_to_kept(key)
    for batch_key in batch_keys:
        _discard_episodes(run, batch_key)
    if batch_keys:
        return f"the episodes of {format_list(batch_keys)} are discarded"
    return "the episodes that still need it run again"


def _can_replay(run: Run, train_unit: WorkUnit) -> bool:
    """Tell whether the trainer has an earlier state, from which it can take the round's steps again."""
    train_keys = [run.graph.unit("train", number).key for number in range(1, run.graph.rounds + 1)]
    index = train_keys.index(train_unit.key)
    return (
        index == 0
        or run.store.exists(f"{train_keys[index - 1]}/{_STATE}/{STATE_INDEX}")
        or any(name.startswith(_CHECKPOINT_PREFIX) for name in run.store.names(train_unit.key))
    )


def _recover_task(run: Run, key: str) -> str:
    run.own_files.move_to_kept(key)
    digest = key.split("/")[1]

    split = run.load_split()
    if any(task.is_row for task in split.held_out):
        run.store.remove(run.graph.tasks / MANIFEST)
        return f"{run.graph.tasks.key} makes it again"

    pools = {run.graph.tasks: [*split.train, *split.held_out]}
    for round_number in range(1, run.graph.rounds + 1):
        unit = run.graph.unit("synthesis", round_number)
        if run.ledger.is_done(unit):
            pools[unit] = run.load_pool(round_number)

    # The first pool that holds the task is that of the unit which made it.
    for unit, pool in pools.items():
        if any(task.digest == digest for task in pool):
            run.store.remove(unit / MANIFEST)
            return f"{unit.key} makes it again"
    return "it has been removed"


def _recompute_scores(run: Run, unit: WorkUnit, key: str) -> str:
    episode_keys = [unit / name for name in run.store.names(unit.key) if EPISODES_NAME.fullmatch(name)]
    source = next((candidate for candidate in episode_keys if outputs.scores_key(candidate) == key), None)
    if source is None:
        run.store.remove(key)
        return "those figures are lost"

    with suppress(Damaged):
        batch = open_batch(run.store, source)
        if batch.groups:
            run.save(key, BatchScores.from_batch(batch))
            return "it has been worked out again from its episodes"

    run.store.remove(key)
    run.own_files.clear_unit(unit.key)
    return f"so are its episodes, so {unit.key} starts over"


def _redo_unit(run: Run, unit: WorkUnit, name: str) -> str:
    run.store.remove(unit / MANIFEST)
    if name.endswith(".json"):
        run.store.remove(unit / name)  # a copy has been kept
    else:
        run.own_files.clear(unit / name)

    if not unit.key.endswith("/train"):
        return f"{unit.key} makes it again"
    if run.store.exists(unit / f"{_STATE}/{STATE_INDEX}"):
        return "it is written again from the trainer's state"

    # The optimizer that the round began with is gone, so the weights of its batches would not come back.
    run.own_files.clear_unit(unit.key)
    run.own_files.clear_unit(unit.key.replace("/train", "/rollout"))
    return "the run goes back to the round before"
