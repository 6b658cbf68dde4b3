"""This module keeps the index up to date, in short turns, so that new episodes never wait behind old ones."""

import sqlite3
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from lorimer.core.errors import Damaged, LorimerError
from lorimer.core.redaction import collect_episode_secrets, redact
from lorimer.runs.continuation.parts import EarlierPart, load_earlier_parts
from lorimer.store.batches.parts import PARALLEL_PARTS
from lorimer.store.locations import is_remote
from lorimer.watch.reading.files import FileContents, StoredFile, list_files, read_file
from lorimer.watch.reading.index import Index
from lorimer.watch.reading.previews import make_preview
from lorimer.watch.reading.scanner import Scanner, Snapshot
from lorimer.watch.reading.texts import TextReader
from lorimer.watch.reading.watched_store import WatchedStore
from lorimer.watch.reading.words import list_distinct_words, split_into_sections

_FOLDER_SCAN_SECONDS = 1.0
_S3_SCAN_SECONDS = 5.0
# After a slow scan, the pause is this many times as long, so that listing never takes most of the time.
_PAUSE_PER_SCAN_SECOND = 5
_TURN_SECONDS = 0.5
_EPISODES_PER_READ = 32


class Follower:
    """A Follower is driven by calls of `take_turn`, one at a time. Other threads may read its attributes."""

    def __init__(self, store: WatchedStore, index: Index) -> None:
        self.store = store
        self.index = index
        self.snapshot = Snapshot()
        self.earlier_parts: list[EarlierPart] = []
        self.launch = uuid.uuid4().hex  # This tells its versions from those of an earlier process.
        self.version = 0  # It rises whenever a view may have changed.
        self.is_loading = True  # The files of the first scan are still being read.
        self.trouble = ""  # This says why the last turn failed.
        self.unreadable: dict[str, str] = {}  # This has a message for each file that could not be parsed.

        self._scanner = Scanner(store)
        self._texts = TextReader(store)
        self._is_remote = is_remote(store.locate())
        self._scan_seconds = _S3_SCAN_SECONDS if self._is_remote else _FOLDER_SCAN_SECONDS
        self._next_scan = 0.0
        self._listed: dict[str, StoredFile] = {}
        self._unread: list[StoredFile] = []  # The newest is last.
        self._read_times: dict[str, float] = {}

    def take_turn(self) -> float:
        """Do the most urgent work for a moment, and return how many seconds the next turn can wait."""
        try:
            if time.monotonic() >= self._next_scan:
                self._scan()
            deadline = time.monotonic() + _TURN_SECONDS
            self._read_files(deadline)
            has_more_work = bool(self._unread) or self._read_words(deadline)
        except (LorimerError, OSError, sqlite3.OperationalError) as error:
            is_index_error = isinstance(error, sqlite3.OperationalError)
            advice = "; its index is kept in the folder that TMPDIR names" if is_index_error else ""
            self.trouble = redact(f"{error}{advice}")
            return self._scan_seconds
        self.trouble = ""
        return 0.0 if has_more_work else max(self._next_scan - time.monotonic(), 0.0)

    def catch_up(self) -> None:
        """Scan the store now, and take turns until there is nothing left to read."""
        self._next_scan = 0.0
        while self.take_turn() == 0:
            pass

    def _scan(self) -> None:
        started = time.monotonic()
        snapshot = self._scanner.scan()
        pause = max(self._scan_seconds, _PAUSE_PER_SCAN_SECOND * (time.monotonic() - started))
        if snapshot != self.snapshot:
            self._take_in(snapshot)
        self._next_scan = time.monotonic() + pause

    def _take_in(self, snapshot: Snapshot) -> None:
        has_new_top = replace(snapshot, stages=[]) != replace(self.snapshot, stages=[])
        if has_new_top or snapshot.stages[:2] != self.snapshot.stages[:2]:
            self.earlier_parts = load_earlier_parts(snapshot.run) if snapshot.run else []

        files = [file for stage in snapshot.stages for file in list_files(snapshot, stage)]
        self._listed = {file.key: file for file in files}
        unread = [file for file in files if self._read_times.get(file.key) != file.written]
        self._unread = sorted(unread, key=_rank_by_urgency)
        self.snapshot = snapshot
        self.version += 1

    def _read_files(self, deadline: float) -> None:
        has_changed = False
        with ThreadPoolExecutor(PARALLEL_PARTS if self._is_remote else 1) as pool:
            while self._unread and time.monotonic() < deadline:
                files = sorted(self._unread[-PARALLEL_PARTS:], key=lambda file: file.written)
                for file, contents in zip(files, pool.map(self._read_file, files), strict=True):
                    if contents:
                        self.index.replace_file(file, contents)
                        self._read_times[file.key] = file.written
                del self._unread[-PARALLEL_PARTS:]
                has_changed = True

        # A journal's file is forgotten only once the batch that replaced it has been read.
        unread_stages = {file.stage.key for file in self._unread if file.role != "journal"}
        for key in self._read_times.keys() - self._listed.keys():
            if not any(key.startswith(stage) for stage in unread_stages):
                self.index.remove_file(key)
                del self._read_times[key]
                self.unreadable.pop(key, None)
                has_changed = True

        self.index.commit()
        if has_changed or self.is_loading:
            self.is_loading = self.is_loading and bool(self._unread)
            self.version += 1

    def _read_file(self, file: StoredFile) -> FileContents | None:
        """Return None if the file has gone. The next scan finds what has replaced it."""
        self.unreadable.pop(file.key, None)
        try:
            return read_file(self.store, file, self.snapshot.seen_harnesses)
        except FileNotFoundError:
            return None
        except Damaged as error:
            self.unreadable[file.key] = redact(str(error))
            return FileContents()

    def _read_words(self, deadline: float) -> bool:
        """Make the newest episodes searchable, and say whether some are left."""
        episodes = self.index.list_not_searchable(_EPISODES_PER_READ)
        if not episodes:
            return False

        secrets = collect_episode_secrets()
        while episodes and time.monotonic() < deadline:
            for number, key, row in episodes:
                self._add_words(number, key, row, secrets)
            episodes = self.index.list_not_searchable(_EPISODES_PER_READ)
        self.index.commit()
        self.version += 1
        return bool(episodes)

    def _add_words(self, number: int, key: str, row: int, secrets: dict[str, str]) -> None:
        try:
            texts = self._texts.read(key, row)
        except Damaged:  # Most often it has just moved into a batch, from which it will be read.
            self.index.give_up_words(number)
            return
        sections = split_into_sections(texts, secrets)
        words = {name: list_distinct_words(text) for name, text in sections.items()}
        self.index.add_words(number, words, make_preview(texts, secrets))


def _rank_by_urgency(file: StoredFile) -> tuple[int, int, float]:
    """Rank a round's updates with its batches, so that the curves fill in from the newest step."""
    return (file.stage.round, file.step or file.stage.position, file.written)
