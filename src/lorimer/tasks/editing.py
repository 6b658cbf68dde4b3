"""This module makes small changes to a copy of a task. Writers and importers build on it."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomlkit

from lorimer.core.text import parse_toml, read_text
from lorimer.tasks.docker.dockerignore import find_ignore_file
from lorimer.tasks.docker.image import build_implicit_copy, read_dockerfile
from lorimer.tasks.docker.syntax import escape_word
from lorimer.tasks.files.archives import link_if_shared
from lorimer.tasks.files.contents import write_texts
from lorimer.tasks.files.listing import list_task_entries
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.harbor.values import WrittenFloat

_MAX_TEXT_BYTES = 4 << 20
_MATCHES_NOTHING = "(?!)"


def copy_task(source: Path, folder: Path) -> None:
    """Copy a task so that the copy can be edited, even if the source is read-only."""
    shutil.copytree(source, folder, symlinks=True, copy_function=link_if_shared)
    for path in [folder, *folder.rglob("*")]:
        if path.is_dir() and not path.is_symlink():
            path.chmod(path.stat().st_mode | 0o700)


@contextmanager
def edit_task_file(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield the contents of a task's task.toml, and write them back when the block ends."""
    values = parse_toml(read_text(folder / "task.toml"), "task.toml", WrittenFloat)
    values.setdefault("metadata", {})
    yield values
    write_texts(folder, {"task.toml": tomlkit.dumps(values)})


def mark_as_benchmark(folder: Path) -> None:
    """Mark a task as a benchmark's in its metadata, since a rewrite may have dropped the canary string."""
    with edit_task_file(folder) as values:
        values["metadata"].setdefault("benchmark", "canary")


def set_skills(folder: Path, skills: Iterable[str]) -> None:
    with edit_task_file(folder) as values:
        values["metadata"]["tags"] = sorted(skills)


def add_to_instruction(folder: Path, text: str, instead_of: str = _MATCHES_NOTHING) -> None:
    """Append a paragraph to the first step's instruction, after removing what matches `instead_of`."""
    step_folder = load_task(folder).steps[0].folder
    instruction = re.sub(instead_of, "", read_text(step_folder / "instruction.md"), flags=re.S)
    write_texts(step_folder, {"instruction.md": f"{instruction.rstrip()}\n\n{text}\n"})


def ensure_dockerfile(folder: Path) -> None:
    """Give a task that names a prebuilt image a Dockerfile based on it, so that files can be added."""
    task = load_task(folder)
    if not task.image:
        return

    dockerfile = f"FROM {task.image}\n"
    if build_implicit_copy(task):
        # Move the files down one level, so that the new Dockerfile is not copied with them.
        (folder / "environment").rename(folder / "files")
        (folder / "environment").mkdir()
        (folder / "files").rename(folder / "environment/files")
        dockerfile += "COPY files/ ./\n"
    write_texts(folder, {"environment/Dockerfile": dockerfile})

    with edit_task_file(folder) as values:
        del values["environment"]["docker_image"]


def add_fixtures(folder: Path, label: str, files: Mapping[str, tuple[bytes, int]]) -> None:
    """Add files to a task's sandbox. `files` maps each path in the sandbox to its content and mode.

    The COPY lines go at the end of the Dockerfile, so the image need not be built again.
    """
    ensure_dockerfile(folder)
    context = folder / "environment"
    dockerfile = read_dockerfile(load_task(folder))
    earlier_folders = list(context.glob(f"{label}-*"))
    fixtures = context / f"{label}-{len(earlier_folders) + 1}"
    fixtures.mkdir()

    copy_lines = []
    for number, (target, (data, mode)) in enumerate(files.items(), 1):
        safe_name = re.sub(r"[^A-Za-z0-9_.-]", "_", Path(target).name)
        file = fixtures / f"{number}-{safe_name}"
        file.write_bytes(data)
        file.chmod(mode)
        arguments = [str(file.relative_to(context)), escape_word(target)]
        copy_lines.append(f"COPY {json.dumps(arguments, ensure_ascii=False)}")

    texts = {"Dockerfile": "\n".join([dockerfile.rstrip(), *copy_lines, ""])}
    ignore_file = find_ignore_file(context)
    if ignore_file:
        texts[ignore_file.name] = f"{read_text(ignore_file)}\n!{fixtures.name}\n!{fixtures.name}/*\n"
    write_texts(context, texts)


def rename_files(folder: Path, names: Mapping[str, str]) -> None:
    """Rename files throughout a task, both on disk and wherever a text file mentions them."""
    alternatives = "|".join(map(re.escape, names))
    pattern = re.compile(rf"(?<![\w.-])({alternatives})(?![\w-])".encode())
    for path in list_task_entries(folder):
        if path.is_file() and not path.is_symlink() and path.stat().st_size <= _MAX_TEXT_BYTES:
            data = path.read_bytes()
            if b"\0" not in data and pattern.search(data):
                path.chmod(path.stat().st_mode | 0o600)
                path.write_bytes(pattern.sub(lambda match: names[match[1].decode()].encode(), data))
        if path.name in names and not path.is_dir():
            shutil.move(path, path.with_name(names[path.name]))
