"""This module tries a stage again after a passing fault or a damaged file.

A stage does its own retrying, because some releases of Kubeflow ignore retries inside a loop.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import tenacity

from lorimer.core.errors import InputError, LorimerError, NonRetryableError, PreemptedError
from lorimer.core.progress import Progress
from lorimer.core.records import Document
from lorimer.pipeline.recovery.damaged_files import find_damaged_key, recover_file
from lorimer.pipeline.recovery.damaged_images import list_blocked_batches
from lorimer.runs.run import Run
from lorimer.store.ledger import JOURNAL

T = TypeVar("T")

_RETRY_SECONDS = 10.0
_MAX_PREEMPTIONS = 20


def run_with_recovery(
    run: Run,
    work: Callable[[], T],
    progress: Progress,
    process_name: str = "run",
    redo_earlier_stages: Callable[[], None] = lambda: None,
) -> T:
    """Run `work`, and whenever it meets a damaged file of this run, recover that file and run it again.

    Recovery may undo earlier stages, so `redo_earlier_stages` is called next, even if that falls to a later
    process of the same name. A file that is damaged twice is given up on, except for an image that has
    since come to hold up other batches.
    """
    recovered: set[tuple[str, ...]] = set()
    redo_marker = f".going-back/{process_name}.json"
    while True:
        try:
            if run.store.exists(redo_marker):
                redo_earlier_stages()
                run.store.remove(redo_marker)
            return work()
        except LorimerError as error:
            key = find_damaged_key(run, error)
            if key is None:
                raise
            damage = (key, *list_blocked_batches(run, key))
            if damage in recovered:
                raise
            recovered.add(damage)
            run.save(redo_marker, Document())
            outcome = recover_file(run, key)
            progress.warn(f"{run.store.locate(key)} is damaged; {outcome}")


def run_with_retries(
    work: Callable[[], T],
    name: str,
    retries: int,
    progress: Progress,
    measure_done: Callable[[], int] = lambda: 0,
) -> T:
    """Run `work`, and retry it after a fault that may pass.

    Only failures in a row count against `retries`. The count starts again whenever `measure_done`, which says
    how much is stored, gives a new value. Preemptions have a larger allowance of their own.
    """
    failures = 0
    preemptions = 0
    amounts_done = {0}

    def should_retry(error: BaseException) -> bool:
        nonlocal failures, preemptions
        is_expected = isinstance(error, LorimerError | OSError)
        is_permanent = isinstance(error, InputError | NonRetryableError)
        if not retries or not is_expected or is_permanent:
            return False

        amount_done = measure_done()
        if amount_done not in amounts_done:
            amounts_done.add(amount_done)
            failures = 0
            preemptions = 0

        if isinstance(error, PreemptedError):
            preemptions += 1
        else:
            failures += 1
        if failures > retries or preemptions > _MAX_PREEMPTIONS:
            return False

        progress.warn(f"{name} failed, and will try again: {error}")
        return True

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(should_retry), wait=lambda _: _RETRY_SECONDS * max(failures, 1)
    )
    return retrying(work)


def count_stored_files(run: Run) -> int:
    """Count the run's outputs and journaled episodes. It returns 0 if the store does not answer."""
    store = run.store
    with suppress(LorimerError, OSError):
        total = 0
        for unit in run.graph.units:
            journals = store.names(unit / JOURNAL)
            total += len(store.names(unit.key)) + len(journals)
            total += sum(len(store.names(unit / f"{JOURNAL}/{journal}")) for journal in journals)
        return total
    return 0
