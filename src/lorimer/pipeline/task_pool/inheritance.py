"""This module gives a continued run the rewrites that the earlier run made."""

from collections.abc import Sequence
from pathlib import Path

from lorimer.core.records.tasks import PoolTask
from lorimer.runs.continuation.newest_checkpoint import count_rounds_with_pools
from lorimer.runs.run import Run
from lorimer.tasks.lineage import read_lineage
from lorimer.tasks.overlap.corpus import Corpus, HeldOutIndex


def inherit_pool(
    run: Run, earlier: Run, seeds: Sequence[PoolTask], held_out: Sequence[PoolTask]
) -> list[PoolTask]:
    """Return the earlier run's last pool, less the tasks whose seeds are gone, with the new seeds added.

    An edited seed counts as one that is gone and one that is new. A seed whose rewrite cannot be kept returns
    to the pool itself.
    """
    seeds_by_digest = {seed.digest: seed for seed in seeds}
    digests_by_name = {entry.name: entry.digest for entry in (*seeds, *held_out)}
    corpus = Corpus(run.task(seed) for seed in seeds)
    held_out_index = HeldOutIndex({entry.name: run.task(entry) for entry in held_out}, corpus)

    pool = []
    for entry in earlier.load_candidates(count_rounds_with_pools(earlier)):
        if not all(digest in seeds_by_digest for digest in entry.roots):
            continue
        if entry.digest in seeds_by_digest:
            pool.append(seeds_by_digest[entry.digest])
            continue

        own_seed = entry.roots[0]
        name_is_taken = digests_by_name.get(entry.name, own_seed) != own_seed
        if name_is_taken:
            continue
        rewrite = earlier.task(entry)
        if not held_out_index.find_problem(rewrite):
            pool.append(entry)
            run.stored_tasks.keep(entry.digest, rewrite.folder)
            _copy_ancestors(rewrite.folder, earlier, run)

    seeds_in_pool = {entry.roots[0] for entry in pool}
    return pool + [seed for seed in seeds if seed.digest not in seeds_in_pool]


def _copy_ancestors(folder: Path, earlier: Run, run: Run) -> None:
    """Copy the tasks that a rewrite was made from, so that the curriculum can undo the rewrite."""
    for rewrite in read_lineage(folder):
        ancestor = earlier.stored_tasks.folder(rewrite.parent_digest)
        if ancestor:
            run.stored_tasks.keep(rewrite.parent_digest, ancestor)
