"""A continued run's first pool: the earlier run's rewrites, as far as their seeds are still there."""

from collections.abc import Sequence

from lorimer.core.records import PoolTask
from lorimer.pipeline.context.run_context import RunContext
from lorimer.runs.run import Run
from lorimer.tasks.lineage import read_lineage
from lorimer.tasks.overlap.corpus import Corpus, HeldOutIndex


def inherited(
    context: RunContext, earlier: Run, seeds: Sequence[PoolTask], held_out: Sequence[PoolTask]
) -> list[PoolTask]:
    """A seed that was edited counts as withdrawn and added. One whose rewrite is lost comes back itself."""
    present = {seed.digest: seed for seed in seeds}
    corpus = Corpus(map(context.run.task, seeds))
    guarded = HeldOutIndex({one.name: context.run.task(one) for one in held_out}, corpus)
    taken = {one.name: one.digest for one in (*seeds, *held_out)}
    pool = []
    for entry in earlier.candidates(earlier.graph.rounds):
        if not present.keys() >= set(entry.roots):
            continue
        if entry.digest in present:
            pool.append(present[entry.digest])
        elif taken.get(entry.name, entry.roots[0]) == entry.roots[0] and not guarded.find_problem(
            task := earlier.task(entry)
        ):
            pool.append(entry)
            context.run.stored_tasks.keep(entry.digest, task.folder)
            # Its ancestors come too, so that a rewrite can be undone.
            for descent in read_lineage(task.folder):
                if ancestor := earlier.stored_tasks.folder(descent.parent_digest):
                    context.run.stored_tasks.keep(descent.parent_digest, ancestor)
    represented = {entry.roots[0] for entry in pool}
    return pool + [seed for seed in seeds if seed.digest not in represented]
