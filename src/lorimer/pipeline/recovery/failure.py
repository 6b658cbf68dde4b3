"""Telling of a run's failure once, however many of its stages then fail."""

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
class Known:
    """As much as the stage has come to know of its run."""

    location: str
    config: Config | None = None
    store: Store | None = None


@contextmanager
def reporting(stage: str, location: str, progress: Progress) -> Iterator[Known]:
    known = Known(location)
    try:
        yield known
    except Busy:
        raise  # the run itself goes on
    except Exception as error:
        text = f"{stage} failed: {redact(str(error) or repr(error))}"
        if _is_news(known, text):
            # An error may quote a task, or its tests.
            is_wanted = known.config and known.config.webhook.details
            said = text if is_wanted else f"{stage} failed; its log says why"
            notify(known.config, "failed", known.location, said, progress)
        raise
    with suppress(LorimerError, OSError):  # the engine may have tried this stage again
        earlier = known.store and load_if_exists(known.store, outputs.FAILURE, outputs.Notice)
        if known.store and earlier and earlier.text.startswith(f"{stage} failed"):
            known.store.remove(outputs.FAILURE)


def _is_news(known: Known, text: str) -> bool:
    with suppress(LorimerError, OSError):
        if (store := known.store) and store.exists(outputs.RUN_FILE):
            if store.exists(outputs.FAILURE):
                return False
            save(store, outputs.FAILURE, outputs.Notice(text=text))
        if (
            store
            and known.config
            and known.config.series
            and (series := Series.beside(store, known.config.series)).store.exists(STATE_FILE)
        ):
            with series.edit_state() as state:
                state.add_event(get_run_name(store), "failed", text.partition("\n")[0])
    return True
