"""Going back from a damaged file of a run to the last good one.

The damage may be an edit by the user, so the file is kept.
"""

import re
from contextlib import suppress

from lorimer.core.errors import Damaged
from lorimer.core.records import Batch, StepMetrics
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.runs import outputs
from lorimer.runs.own_files import EPISODES_NAME
from lorimer.runs.run import Run
from lorimer.store.ledger import MANIFEST, STARTED, WorkUnit
from lorimer.training.brief import STATE_INDEX


def damaged_key(run: Run, error: Exception) -> str | None:
    """By its words, since it may have come from the trainer or a model server."""
    roots = "|".join(map(re.escape, (run.location, run.store.locate())))
    found = re.search(rf"(?:{roots})/(\S+) is damaged", str(error))
    return found[1] if found and found[1] != outputs.RUN_FILE else None


def mend(run: Run, key: str) -> str:
    """Says what it has done. A step whose manifest it has removed must be taken again."""
    if key.startswith("tasks/"):
        return _make_task_again(run, key)
    step = next((one for one in run.graph.steps if key.startswith(f"{one.key}/")), None)
    if step is None or (name := key.removeprefix(f"{step.key}/").partition("/")[0]).startswith("."):
        run.own_files.move_to_kept(key)
        return "it has been removed"
    if name.endswith(".json"):
        run.own_files.copy_to_kept(key)
    if name in (MANIFEST, STARTED):
        run.ledger.restore(step, name)
    elif name.startswith("update-"):
        run.save(key, StepMetrics())
        return "that step's figures are lost"
    elif name == outputs.DIFFS:
        run.save(key, outputs.Diffs(texts={}))
        return "the report leaves out how those tasks were changed"
    elif name.startswith("scores"):
        return _score_again(run, step, key)
    elif EPISODES_NAME.fullmatch(name):
        run.save(key, outputs.NO_EPISODES)
        return "its episodes are discarded"
    elif name == "state" and not (run.ledger.is_done(step) or _can_replay(run, step)):
        return _take_again(run, step, name)
    elif name.startswith(("state", "checkpoint-", f"{outputs.ADAPTER}-")):
        run.own_files.clear(step / name)
        return "training goes on from the checkpoint before it"
    else:
        return _take_again(run, step, name)
    return "it has been written again"


def _can_replay(run: Run, step: WorkUnit) -> bool:
    number = next(at for at in range(1, run.graph.rounds + 1) if run.graph.step("train", at).key == step.key)
    return (
        number == 1
        or run.store.exists(run.graph.step("train", number - 1) / f"state/{STATE_INDEX}")
        or any(name.startswith("checkpoint-") for name in run.store.names(step.key))
    )


def _make_task_again(run: Run, key: str) -> str:
    run.own_files.move_to_kept(key)
    digest, split = key.split("/")[1], run.split()
    pools = {run.graph.tasks: [*split.train, *split.held_out]}
    for number in range(1, run.graph.rounds + 1):
        if run.ledger.is_done(step := run.graph.step("synthesis", number)):
            pools[step] = run.pool(number)
    if maker := next((step for step, pool in pools.items() if digest in (one.digest for one in pool)), None):
        run.store.remove(maker / MANIFEST)
    return f"{maker.key} makes it again" if maker else "it has been removed"


def _score_again(run: Run, step: WorkUnit, key: str) -> str:
    for name in filter(EPISODES_NAME.fullmatch, run.store.names(step.key)):
        if outputs.scores_key(step / name) == key:
            with suppress(Damaged):
                if (batch := run.load(step / name, Batch)).groups:
                    run.save(key, BatchScores.from_batch(batch))
                    return "it has been worked out again from its episodes"
            run.store.remove(key)
            run.own_files.clear_step(step.key)
            return f"so are its episodes, so {step.key} starts over"
    run.store.remove(key)
    return "those figures are lost"


def _take_again(run: Run, step: WorkUnit, name: str) -> str:
    run.store.remove(step / MANIFEST)
    if name.endswith(".json"):
        run.store.remove(step / name)  # a copy has been kept
    else:
        run.own_files.clear(step / name)
    if not step.key.endswith("/train"):
        return f"{step.key} makes it again"
    if run.store.exists(step / f"state/{STATE_INDEX}"):
        return "it is written again from the trainer's state"
    # The optimizer that the round began with is gone, so the weights of its batches would not come back.
    for key in (step.key, step.key.replace("/train", "/rollout")):
        run.own_files.clear_step(key)
    return "the run goes back to the round before"
