"""This module checks and names the rows of a file, and makes a `Task` of each."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from lorimer.core import input_limits
from lorimer.core.errors import InputError
from lorimer.core.records.tasks import ROW_DIGEST_PREFIX, PoolTask, SkippedTask
from lorimer.core.wording import format_count
from lorimer.tasks.files.contents import hash_task
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.importers.importing import make_folder_name
from lorimer.tasks.importers.rows import Row
from lorimer.tasks.rows.csv_file import MissingPromptField
from lorimer.tasks.rows.environment import get_shared_folder
from lorimer.tasks.rows.fields import get_field
from lorimer.tasks.rows.prompts import render_prompt
from lorimer.tasks.rows.reading import iter_rows
from lorimer.tasks.task import Task

_NAME_HASH_DIGITS = 12


@dataclass(frozen=True)
class RowSet:
    """A RowSet holds the tasks that a file's rows make, sorted by name whatever the file's order."""

    tasks: dict[str, Task]
    refused: list[SkippedTask]
    notices: list[str]


def read_rows(file: Path, prompt_field: str, environment: Path) -> RowSet:
    """Read a file of rows. Raise InputError if it is malformed, or if no row makes a task."""
    shared_task = load_task(environment)
    shared_digest = hash_task(get_shared_folder(environment))

    tasks_by_hash: dict[str, Task] = {}
    refused = []
    repeats = []
    fields: dict[str, None] = {}
    for count, (place, row) in enumerate(iter_rows(file, prompt_field), 1):
        if count > input_limits.COUNT:
            raise InputError(f"{file} has over {input_limits.COUNT:,} rows")
        fields.update(dict.fromkeys(row))
        try:
            row_hash = _hash_row(row)
            digest = hashlib.sha256(f"{row_hash} {prompt_field} {shared_digest}".encode()).hexdigest()
            task = make_row_task(shared_task, row, prompt_field, ROW_DIGEST_PREFIX + digest[:20], place)
        except ValueError as error:
            refused.append(SkippedTask(name=f"{file.name}, {place}", problems=[str(error)]))
            continue
        if tasks_by_hash.setdefault(row_hash, task) is not task:
            repeats.append(place)

    if not tasks_by_hash:
        if not refused:
            raise InputError(f"{file} holds no row")
        if prompt_field.lower() not in map(str.lower, fields):
            raise MissingPromptField(file, prompt_field, list(fields))
        raise InputError(f"{file} holds no usable row; {refused[0].name}: {refused[0].problems[0]}")

    notices = []
    if repeats:
        repeated = format_count(len(repeats), "row")
        notices.append(f"{file.name}: left out {repeated} that an earlier row equals, such as {repeats[0]}")
    return RowSet(_name_tasks(tasks_by_hash), refused, notices)


def make_row_task(shared_task: Task, row: Row, prompt_field: str, digest: str, place: str = "") -> Task:
    """Return a row's task. `shared_task` is the rows' environment, as loaded from its folder."""
    step = replace(shared_task.steps[0], instruction=render_prompt(get_field(row, prompt_field)))
    return replace(shared_task, steps=(step,), metadata=row, row_digest=digest, row_place=place)


def make_row_entry(name: str, task: Task) -> PoolTask:
    """Return the entry that lists a row in a pool."""
    return PoolTask(name=name, digest=str(task.row_digest), verified=False)


def get_row_id(row: Row) -> str | None:
    """Return what a row calls itself, in its `id` or else in its `name`."""
    for field in ("id", "name"):
        value = get_field(row, field)
        if isinstance(value, str | int | float):
            return str(value).strip()
    return None


def _hash_row(row: Row) -> str:
    """Return a hash of a row's values. Empty ones are left out, so that a new column changes no old row."""
    filled = {key: value for key, value in row.items() if value not in (None, "")}
    try:
        data = json.dumps(filled, sort_keys=True, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise ValueError("it holds half of a surrogate pair, which is not text") from error
    return hashlib.sha256(data).hexdigest()


def _name_tasks(tasks_by_hash: dict[str, Task]) -> dict[str, Task]:
    """Name each task by its id, or else by its hash. Rows that share an id all get their hash added."""
    ids = {row_hash: get_row_id(task.metadata) for row_hash, task in tasks_by_hash.items()}
    stems = {row_hash: make_folder_name(row_id) for row_hash, row_id in ids.items() if row_id}
    stem_counts = Counter(stems.values())

    tasks = {}
    for row_hash, task in tasks_by_hash.items():
        stem = stems.get(row_hash)
        is_unique = stem is not None and stem_counts[stem] == 1
        name = stem if stem and is_unique else f"{stem or 'row'}-{row_hash[:_NAME_HASH_DIGITS]}"
        tasks[name] = task
    return dict(sorted(tasks.items()))
