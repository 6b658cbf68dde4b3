"""Making a task easier by a head start in its fixtures."""

import base64
import io
import re
import tarfile
from collections.abc import AsyncIterator
from shlex import join

from lorimer.core.text import read_text
from lorimer.synthesis.gate.written_files import CHORE_SECONDS, MOST_FILES, watching
from lorimer.synthesis.writers.base import Desk, Draft
from lorimer.tasks.editing import add_fixtures, add_to_instruction
from lorimer.tasks.files.contents import write_texts
from lorimer.tasks.scripts import sets_state, split_statements
from lorimer.tasks.task import Task

_MOST_FILES, _MOST_BYTES = 40, 8 << 20
_HEAD_START = "Some of the work has been done for you:"


async def head_starts(task: Task, desk: Desk) -> AsyncIterator[Draft]:
    """The first part of the solution is run, and what it wrote becomes fixtures."""
    if len(task.steps) > 1:
        return
    step = task.steps[0]
    parts, tried = split_statements(read_text(step.oracle)), []
    for cut in dict.fromkeys([len(parts) // 2, 3 * len(parts) // 4, len(parts) - 1]):
        files = await _written_by("\n".join(parts[:cut]), task, desk) if cut > 0 else {}
        if not files or files.keys() in tried:
            continue
        tried.append(files.keys())
        rest = "\n".join(["#!/bin/bash", *filter(sets_state, parts[:cut]), *parts[cut:], ""])
        for solution in ({str(step.oracle.relative_to(task.folder)): rest}, {}):
            folder = desk.new_folder(task)
            add_fixtures(folder, "head-start", files)
            shown = [path for path in files if "/." not in path][:8] or ["look around"]
            add_to_instruction(folder, f"{_HEAD_START} {', '.join(shown)}.")
            write_texts(folder, solution)
            yield Draft(folder, "head start")


async def _written_by(script: str, task: Task, desk: Desk) -> dict[str, tuple[bytes, int]]:
    async with desk.sandbox(task) as sandbox:
        _, products = await watching(
            sandbox, sandbox.run(script, task.steps[0].agent.seconds), with_moved=True
        )
        paths = [path for path in products.paths[:MOST_FILES] if not re.search(r'[$<\\"]', path)]
        if not 0 < len(paths) <= _MOST_FILES:
            return {}
        packed = await sandbox.run(
            f"tar -cf - --hard-dereference {join(paths)} 2>/dev/null | base64", CHORE_SECONDS, _MOST_BYTES
        )
    try:
        with tarfile.open(
            fileobj=io.BytesIO(base64.b64decode(packed.output.replace("\n", ""), validate=True)), mode="r:"
        ) as archive:
            members = [
                one for one in archive if one.isfile() and not one.issparse() and f"/{one.name}" in paths
            ]
            contents = [(one, archive.extractfile(one)) for one in members]
            files = {
                f"/{one.name}": (data.read(), one.mode & 0o777 | 0o400) for one, data in contents if data
            }
    except (ValueError, tarfile.TarError):  # it was too large, and so was cut
        return {}
    return files if any(data for data, _ in files.values()) else {}
