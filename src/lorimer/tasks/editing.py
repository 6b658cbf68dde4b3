"""Small changes to a copy of a task."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomlkit

from lorimer.core.text import parse_toml, read_text
from lorimer.tasks.docker.dockerignore import ignore_file
from lorimer.tasks.docker.image import build_implicit_copy, read_dockerfile
from lorimer.tasks.docker.syntax import escaped
from lorimer.tasks.files.archives import link_if_shared
from lorimer.tasks.files.contents import write_texts
from lorimer.tasks.files.listing import list_task_entries
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.harbor.values import WrittenFloat

_LONGEST_TEXT_BYTES = 4 << 20


def copy_task(source: Path, folder: Path) -> None:
    """The copy can be changed even if the source is read-only."""
    shutil.copytree(source, folder, symlinks=True, copy_function=link_if_shared)
    for path in [folder, *folder.rglob("*")]:
        if path.is_dir() and not path.is_symlink():
            path.chmod(path.stat().st_mode | 0o700)


@contextmanager
def edit_task_file(folder: Path) -> Iterator[dict[str, Any]]:
    """Its task.toml, to change."""
    values = parse_toml(read_text(folder / "task.toml"), "task.toml", WrittenFloat)
    values.setdefault("metadata", {})
    yield values
    write_texts(folder, {"task.toml": tomlkit.dumps(values)})


def mark_as_benchmark(folder: Path) -> None:
    """A rewrite may have lost the canary."""
    with edit_task_file(folder) as values:
        values["metadata"].setdefault("benchmark", "canary")


def set_skills(folder: Path, skills: Iterable[str]) -> None:
    with edit_task_file(folder) as values:
        values["metadata"]["tags"] = sorted(skills)


def add_to_instruction(folder: Path, text: str, instead_of: str = "(?!)") -> None:
    """To the first step's. `instead_of` is a pattern."""
    step = load_task(folder).steps[0].folder
    before = re.sub(instead_of, "", read_text(step / "instruction.md"), flags=re.S)
    write_texts(step, {"instruction.md": f"{before.rstrip()}\n\n{text}\n"})


def ensure_dockerfile(folder: Path) -> None:
    """A named image becomes a base, so that files can be added to it."""
    if (task := load_task(folder)).image:
        if lines := build_implicit_copy(task):
            (folder / "environment").rename(folder / "files")
            (folder / "environment").mkdir()
            (folder / "files").rename(folder / "environment/files")
            lines = "COPY files/ ./\n"
        write_texts(folder, {"environment/Dockerfile": f"FROM {task.image}\n{lines}"})
        with edit_task_file(folder) as values:
            del values["environment"]["docker_image"]


def add_fixtures(folder: Path, label: str, files: Mapping[str, tuple[bytes, int]]) -> None:
    """Contents and modes, by their paths in the sandbox. The copies come last, so nothing is built again."""
    ensure_dockerfile(folder)
    context = folder / "environment"
    dockerfile = read_dockerfile(load_task(folder))
    lines = []
    own = context / f"{label}-{len(list(context.glob(f'{label}-*'))) + 1}"
    own.mkdir()
    for number, (target, (data, mode)) in enumerate(files.items(), 1):
        (file := own / f"{number}-{re.sub(r'[^A-Za-z0-9_.-]', '_', Path(target).name)}").write_bytes(data)
        file.chmod(mode)
        lines.append(
            f"COPY {json.dumps([str(file.relative_to(context)), escaped(target)], ensure_ascii=False)}"
        )
    texts = {"Dockerfile": "\n".join([dockerfile.rstrip(), *lines, ""])}
    if rules := ignore_file(context):
        texts[rules.name] = f"{read_text(rules)}\n!{own.name}\n!{own.name}/*\n"
    write_texts(context, texts)


def rename_files(folder: Path, names: Mapping[str, str]) -> None:
    """Wherever a name stands in the task, as a file's or in its text."""
    pattern = re.compile(rf"(?<![\w.-])({'|'.join(map(re.escape, names))})(?![\w-])".encode())
    for path in list_task_entries(folder):
        if path.is_file() and not path.is_symlink() and path.stat().st_size <= _LONGEST_TEXT_BYTES:
            data = path.read_bytes()
            if b"\0" not in data and pattern.search(data):
                path.chmod(path.stat().st_mode | 0o600)
                path.write_bytes(pattern.sub(lambda found: names[found[1].decode()].encode(), data))
        if path.name in names and not path.is_dir():
            shutil.move(path, path.with_name(names[path.name]))
