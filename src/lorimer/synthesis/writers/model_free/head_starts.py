"""This module makes a task easier by a head start.

It runs the first part of the oracle in a sandbox, and adds the files that this wrote to the task's fixtures.
"""

import base64
import io
import re
import tarfile
from collections.abc import AsyncIterator
from shlex import join

from lorimer.core.text import read_text
from lorimer.synthesis.gate.written_files import (
    HELPER_TIMEOUT_SECONDS,
    MAX_FILES_PER_COMMAND,
    track_written_files,
)
from lorimer.synthesis.writers.base import Desk, Draft
from lorimer.tasks.editing import add_fixtures, add_to_instruction
from lorimer.tasks.files.contents import write_texts
from lorimer.tasks.scripts import sets_state, split_statements
from lorimer.tasks.task import Task

_MAX_FIXTURES = 40
_MAX_ARCHIVE_BYTES = 8 << 20
_MAX_NAMED_FILES = 8
_UNSAFE_IN_DOCKERFILE = re.compile(r'[$<\\"]')
_HEAD_START = "Some of the work has been done for you:"

_Fixtures = dict[str, tuple[bytes, int]]  # each file's contents and mode, by its path in the sandbox


async def draft_head_starts(task: Task, desk: Desk) -> AsyncIterator[Draft]:
    """Yield drafts in which half of the oracle has run, then three quarters, then all but one statement."""
    if len(task.steps) > 1:
        return
    oracle = task.steps[0].oracle
    statements = split_statements(read_text(oracle))
    count = len(statements)

    tried_paths: list[set[str]] = []
    for cut in dict.fromkeys([count // 2, 3 * count // 4, count - 1]):
        if cut <= 0:
            continue
        done = statements[:cut]
        fixtures = await _run_and_collect_files("\n".join(done), task, desk)
        if not fixtures or set(fixtures) in tried_paths:
            continue
        tried_paths.append(set(fixtures))

        # The rest of the oracle still needs the variables and the working folder that its start has set.
        shortened_oracle = "\n".join(["#!/bin/bash", *filter(sets_state, done), *statements[cut:], ""])
        draft = _draft_with_fixtures(task, desk, fixtures)
        write_texts(draft.folder, {str(oracle.relative_to(task.folder)): shortened_oracle})
        yield draft
        # If the shortened oracle fails, the whole one may still work on top of the head start.
        yield _draft_with_fixtures(task, desk, fixtures)


def _draft_with_fixtures(task: Task, desk: Desk, fixtures: _Fixtures) -> Draft:
    folder = desk.new_folder(task)
    add_fixtures(folder, "head-start", fixtures)
    visible_paths = [path for path in fixtures if "/." not in path]
    named = ", ".join(visible_paths[:_MAX_NAMED_FILES]) or "look around"
    add_to_instruction(folder, f"{_HEAD_START} {named}.")
    return Draft(folder, "head start")


async def _run_and_collect_files(script: str, task: Task, desk: Desk) -> _Fixtures:
    """Return the files that a script writes, or none if they are too many, too large or all empty."""
    async with desk.sandbox(task) as sandbox:
        work = sandbox.run(script, task.steps[0].agent.seconds)
        written = await track_written_files(sandbox, work, include_moved=True)
        candidates = written.paths[:MAX_FILES_PER_COMMAND]
        paths = [path for path in candidates if not _UNSAFE_IN_DOCKERFILE.search(path)]
        if not paths or len(paths) > _MAX_FIXTURES:
            return {}
        command = f"tar -cf - --hard-dereference {join(paths)} 2>/dev/null | base64"
        packed = await sandbox.run(command, HELPER_TIMEOUT_SECONDS, _MAX_ARCHIVE_BYTES)

    try:
        fixtures = _unpack(packed.output, paths)
    except (ValueError, tarfile.TarError):  # The archive was too large, and so was truncated.
        return {}
    has_contents = any(data for data, _ in fixtures.values())
    return fixtures if has_contents else {}


def _unpack(encoded_archive: str, paths: list[str]) -> _Fixtures:
    """Read these paths from a base64 tar archive. It came from a sandbox, so other members are ignored."""
    data = base64.b64decode(encoded_archive.replace("\n", ""), validate=True)
    fixtures: _Fixtures = {}
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        for member in archive.getmembers():
            path = f"/{member.name}"
            if not member.isfile() or member.issparse() or path not in paths:
                continue
            contents = archive.extractfile(member)
            if contents:
                readable_mode = member.mode & 0o777 | 0o400
                fixtures[path] = (contents.read(), readable_mode)
    return fixtures
