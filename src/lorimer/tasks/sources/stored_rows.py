"""This module keeps a run's rows in its store: all of them in one document, and their environment once."""

import threading
from collections.abc import Collection
from typing import Any

from lorimer.core.errors import Damaged
from lorimer.core.records import Document
from lorimer.store.base import Store
from lorimer.store.documents import load_if_exists, save
from lorimer.tasks.files.contents import has_digest, hash_task
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.rows.row_set import make_row_task
from lorimer.tasks.sources.stored import StoredTasks
from lorimer.tasks.task import Task

ROWS_KEY = "tasks/rows.json"


class RowsFile(Document):
    """A RowsFile holds every row of a run, by its digest."""

    environment: str
    """The digest of the stored task folder that the rows share."""
    prompt_field: str
    rows: dict[str, dict[str, Any]]


class StoredRows:
    """StoredRows saves rows in a store, and makes a row's task when it is asked for."""

    def __init__(self, store: Store, stored_tasks: StoredTasks) -> None:
        self._store = store
        self._stored_tasks = stored_tasks
        self._lock = threading.Lock()
        self._loaded: tuple[RowsFile, Task] | None = None

    def keep(self, tasks: Collection[Task], prompt_field: str) -> None:
        """Store the rows of one file, in place of any that were stored before."""
        environment = next(iter(tasks)).folder
        digest = hash_task(environment)
        self._stored_tasks.keep(digest, environment)

        rows = {str(task.row_digest): task.metadata for task in tasks}
        save(self._store, ROWS_KEY, RowsFile(environment=digest, prompt_field=prompt_field, rows=rows), None)
        self._loaded = None

    def is_complete(self) -> bool:
        """Return whether the store has both the rows and their environment."""
        file = load_if_exists(self._store, ROWS_KEY, RowsFile)
        return file is not None and self._store.exists(f"tasks/{file.environment}")

    def task(self, name: str, digest: str) -> Task:
        """Return the task of the row with this digest. Raise Damaged if the store has lost it."""
        with self._lock:
            self._loaded = self._loaded or self._load()
            file, shared_task = self._loaded
        if digest not in file.rows:
            raise Damaged(self._store.locate(ROWS_KEY), f"it no longer has the row {name}")
        return make_row_task(shared_task, file.rows[digest], file.prompt_field, digest)

    def _load(self) -> tuple[RowsFile, Task]:
        file = load_if_exists(self._store, ROWS_KEY, RowsFile)
        if file is None:
            raise Damaged(self._store.locate(ROWS_KEY), "it is missing")
        folder = self._stored_tasks.folder(file.environment)
        if folder is None or not has_digest(folder, file.environment):
            location = self._store.locate(f"tasks/{file.environment}")
            raise Damaged(location, "it no longer holds the files that the rows share")
        return file, load_task(folder)
