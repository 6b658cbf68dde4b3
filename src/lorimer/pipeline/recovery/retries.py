"""Trying a stage again. It does that by itself: some releases of Kubeflow ignore retries inside a loop."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import tenacity

from lorimer.core.errors import InputError, LorimerError, NonRetryableError, PreemptedError
from lorimer.core.progress import Progress
from lorimer.core.records import Document
from lorimer.pipeline.recovery.damaged_files import damaged_key, mend
from lorimer.runs.run import Run
from lorimer.store.ledger import JOURNAL

T = TypeVar("T")

_RETRY_SECONDS = 10.0
_MOST_PREEMPTIONS = 20


def run_with_recovery(
    run: Run,
    work: Callable[[], T],
    progress: Progress,
    name: str = "run",
    go_back: Callable[[], None] = lambda: None,
) -> T:
    """After a file is mended, `go_back` is called, even by a later process of that name.

    A file that is damaged twice is given up on.
    """
    mended, note = set[str](), f".going-back/{name}.json"
    while True:
        try:
            if run.store.exists(note):
                go_back()
                run.store.remove(note)
            return work()
        except LorimerError as error:
            if (key := damaged_key(run, error)) is None or key in mended:
                raise
            mended.add(key)
            run.save(note, Document())
            progress.warn(f"{run.store.locate(key)} is damaged; {mend(run, key)}")


def run_with_retries(
    work: Callable[[], T], name: str, retries: int, progress: Progress, done: Callable[[], int] = lambda: 0
) -> T:
    """`done` measures what is stored. Only failures with nothing more done between them add up."""
    failures = 0
    preemptions = 0
    amounts_done = {0}

    def should_retry(error: BaseException) -> bool:
        nonlocal failures, preemptions
        is_transient = isinstance(error, LorimerError | OSError) and not isinstance(
            error, InputError | NonRetryableError
        )
        if not retries or not is_transient:
            return False

        amount_done = done()
        if amount_done not in amounts_done:
            amounts_done.add(amount_done)
            failures = 0
            preemptions = 0

        if isinstance(error, PreemptedError):
            preemptions += 1
        else:
            failures += 1
        if failures > retries or preemptions > _MOST_PREEMPTIONS:
            return False

        progress.warn(f"{name} failed, and will try again: {error}")
        return True

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(should_retry), wait=lambda _: _RETRY_SECONDS * max(failures, 1)
    )
    return retrying(work)


def count_stored_files(run: Run) -> int:
    with suppress(LorimerError, OSError):
        folders = [key for step in run.graph.steps for key in (step.key, step / JOURNAL)]
        inner = [f"{key}/{name}" for key in folders[1::2] for name in run.store.names(key)]
        return sum(len(run.store.names(key)) for key in (*folders, *inner))
    return 0
