"""The folder of `lorimer eval --out`, which keeps each episode as it finishes, in order to resume."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from lorimer.core.errors import InputError
from lorimer.core.progress import Progress
from lorimer.core.records import Batch, Document
from lorimer.core.wording import format_count, format_list
from lorimer.evaluation.scored_checkpoint import StoredEvaluation
from lorimer.report.page import write_evaluation_report
from lorimer.rollout.collect import Journal
from lorimer.runs import outputs
from lorimer.runs.own_files import OwnFiles
from lorimer.store.documents import load_if_exists, save, serialize
from lorimer.store.ledger import JOURNAL
from lorimer.store.locations import check_writable, make_absolute, open_store

_UNFINISHED = "unfinished.json"


class Unfinished(Document):
    """A hash of each thing that the episodes depend on. An endpoint's address may hold a key."""

    conditions: dict[str, str]


class EvalFolder:
    def __init__(self, location: str) -> None:
        """Refuse a folder that cannot be written, or that holds anything but an unfinished evaluation."""
        self.store = open_store(location)
        self._location = location
        self._unfinished()
        check_writable(make_absolute(location))

    @contextmanager
    def journal(self, conditions: Mapping[str, object], progress: Progress) -> Iterator[Journal]:
        """Lock the folder, and yield the episodes that were played under the same conditions."""
        hashes = {name: _hash(value) for name, value in conditions.items()}
        with self.store.lock("eval"):
            earlier = self._unfinished()
            played = len(self.store.names(JOURNAL))
            if earlier is None:
                self.store.remove(JOURNAL)
            elif played:
                changed = [name for name, old in earlier.conditions.items() if hashes.get(name, old) != old]
                if changed:
                    raise InputError(
                        f"--out {self._location} holds an unfinished evaluation that differs in its "
                        f"{format_list(changed)}; repeat that command, or choose another folder"
                    )
                progress.say(f"resuming {self._location}, which holds {format_count(played, 'episode')}")
            save(self.store, _UNFINISHED, Unfinished(conditions=hashes))
            yield Journal(self.store, JOURNAL)

    def finish(
        self, evaluation: StoredEvaluation, batch: Batch, summary: outputs.Summary, progress: Progress
    ) -> None:
        files = OwnFiles(self.store, progress)
        files.write(outputs.EPISODES, serialize(batch))
        files.write(outputs.SUMMARY, serialize(summary, indent=1))
        files.write(outputs.EVALUATION, serialize(evaluation))
        write_evaluation_report(self.store, progress)
        self.store.remove(_UNFINISHED)
        self.store.remove(JOURNAL)

    def _unfinished(self) -> Unfinished | None:
        unfinished = load_if_exists(self.store, _UNFINISHED, Unfinished) if self.store.names() else None
        if unfinished is None and self.store.names():
            raise InputError(f"--out {self._location} holds files; choose an empty or new folder")
        return unfinished


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
