"""This module reports a run's failure once, however many of its stages then fail."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from lorimer.config.whole import Config
from lorimer.core.errors import Busy, LorimerError
from lorimer.core.progress import Progress
from lorimer.core.redaction import redact
from lorimer.runs import outputs
from lorimer.runs.series.state import STATE_FILE, Series, get_run_name
from lorimer.runs.series.webhook import notify
from lorimer.store.base import Store
from lorimer.store.documents import load_if_exists, save


@dataclass
class FailureTarget:
    """A FailureTarget says where a failure is reported. A stage fills it in as it learns about its run."""

    location: str
    config: Config | None = None
    store: Store | None = None


@contextmanager
def report_failure(stage: str, location: str, progress: Progress) -> Iterator[FailureTarget]:
    """Record a failure of the block in the run and in its series, and send it to the webhook."""
    target = FailureTarget(location)
    prefix = f"{stage} failed"
    try:
        yield target
    except Busy:
        raise  # another process is running the run, so it has not failed
    except Exception as error:
        text = f"{prefix}: {redact(str(error) or repr(error))}"
        if _record_if_first(target, text):
            # Details are sent only on request, because an error may quote a task or its tests.
            wants_details = target.config and target.config.webhook.details
            message = text if wants_details else f"{prefix}; its log says why"
            notify(target.config, "failed", target.location, message, progress)
        raise

    # This may have been the orchestrator's retry of a stage that failed.
    if target.store:
        with suppress(LorimerError, OSError):
            failure = load_if_exists(target.store, outputs.FAILURE, outputs.Notice)
            if failure and failure.text.startswith(prefix):
                target.store.remove(outputs.FAILURE)


def _record_if_first(target: FailureTarget, text: str) -> bool:
    """Record the failure and return True, unless another stage has already recorded one."""
    store = target.store
    if store is None:
        return True

    with suppress(LorimerError, OSError):
        if store.exists(outputs.RUN_FILE):
            if store.exists(outputs.FAILURE):
                return False
            save(store, outputs.FAILURE, outputs.Notice(text=text))

        if target.config and target.config.series:
            series = Series.beside(store, target.config.series)
            if series.store.exists(STATE_FILE):
                with series.edit_state() as state:
                    state.add_event(get_run_name(store), "failed", text.partition("\n")[0])
    return True
