"""This module applies .harborignore files, which keep files out of /tests and /solution.

They have the syntax of .gitignore.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lorimer.core import input_limits
from lorimer.core.errors import TaskError
from lorimer.core.text import read_text
from lorimer.tasks.docker.wildcards import (
    PathPattern,
    compile_path_pattern,
    find_matching_depths,
)

_IGNORE_FILE = ".harborignore"
_FILTERED_FOLDERS = ("tests", "solution")


@dataclass(frozen=True)
class _HarborIgnoreRule:
    folder: Path  # The folder of the .harborignore that has this rule.
    pattern: PathPattern
    is_exception: bool
    is_for_folders: bool

    def matches(self, path: Path) -> bool:
        names = path.relative_to(self.folder).parts
        is_right_kind = not self.is_for_folders or path.is_dir()
        return is_right_kind and len(names) in find_matching_depths(self.pattern, names)


def list_unignored(folder: Path) -> list[Path]:
    """Return the entries of one of a task's folders that a sandbox gets, each folder before its content."""
    if folder.name in _FILTERED_FOLDERS and folder.is_dir():
        return list(_iter_unignored(folder, []))
    return sorted(folder.rglob("*"))


def _iter_unignored(folder: Path, inherited: Sequence[_HarborIgnoreRule]) -> Iterator[Path]:
    rules = [*inherited, *_read_rules(folder)]
    if len(rules) > input_limits.IGNORE_RULES:
        raise TaskError(f"{_IGNORE_FILE} has over {input_limits.IGNORE_RULES:,} rules")

    for path in sorted(folder.iterdir()):
        last_match = next((rule for rule in reversed(rules) if rule.matches(path)), None)
        if path.name == _IGNORE_FILE or (last_match and not last_match.is_exception):
            continue
        yield path
        if path.is_dir() and not path.is_symlink():
            yield from _iter_unignored(path, rules)


def _read_rules(folder: Path) -> list[_HarborIgnoreRule]:
    file = folder / _IGNORE_FILE
    text = read_text(file, input_limits.SETTINGS_BYTES) if file.exists() else ""
    lines = [line for line in text.split("\n") if line.strip() and not line.startswith("#")]
    return [_parse_rule(line, folder) for line in lines]


def _parse_rule(line: str, folder: Path) -> _HarborIgnoreRule:
    path = line.removeprefix("!").rstrip(" ")
    if path.endswith("\\") and line.endswith(" "):
        path += " "  # An escaped space at the end is part of the name.
    is_for_folders = path.endswith("/")
    path = path.removesuffix("/")
    if "/" not in path:
        path = f"**/{path}"
    if path.endswith("/**"):
        path += "/*"

    # Git negates a class of characters with either ! or ^.
    names = re.sub(r"(?<!\\)\[!", "[^", path).removeprefix("/").split("/")
    try:
        if "[:" in path:
            raise ValueError("list the characters of a class such as [:digit:]")
        pattern = compile_path_pattern(names)
    except ValueError as error:
        raise TaskError(f"{_IGNORE_FILE}: {line[:100]!r} cannot be read: {error}") from error
    return _HarborIgnoreRule(folder, pattern, line.startswith("!"), is_for_folders)
