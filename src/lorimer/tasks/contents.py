"""The files of a task's folder: their hash, and writing them."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from lorimer.errors import TaskError
from lorimer.tasks.folders import is_inside, task_entries


def task_digest(folder: Path, without: str = "") -> str:
    """A task's address: a hash of the names and contents of its files."""
    digest = hashlib.sha256()
    try:
        paths = task_entries(folder)
    except TaskError:
        return "too-large"  # `load_task` refuses it, and the tasks beside it go on
    for path in paths:
        if path == folder / without:
            continue
        if path.is_symlink():
            content = f"link {path.readlink()}"
        elif path.is_file() and os.access(path, os.R_OK):
            with path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        else:
            content = "no content"
        digest.update(os.fsencode(f"{path.relative_to(folder)}\0{content}\0"))
    return digest.hexdigest()[:20]


def write_texts(folder: Path, texts: Mapping[str, str]) -> None:
    for name, text in texts.items():
        if not is_inside((path := folder / name).parent, folder):
            raise TaskError(f"{name} would be written outside the task")
        path.parent.mkdir(parents=True, exist_ok=True)
        is_script = name.endswith(".sh") or (path.is_file() and os.access(path, os.X_OK))
        path.unlink(missing_ok=True)  # it may be a link
        path.write_text(text, encoding="utf-8", errors="replace")
        path.chmod(0o755 if is_script else 0o644)
