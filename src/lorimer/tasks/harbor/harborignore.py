"""The .harborignore files that keep things out of /tests and /solution. They are written like .gitignore."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lorimer.core import input_limits
from lorimer.core.errors import TaskError
from lorimer.core.text import read_text
from lorimer.tasks.docker.wildcards import PathPattern, matched_depths, name_pattern

_IGNORE_FILE = ".harborignore"
_FILTERED_FOLDERS = ("tests", "solution")


@dataclass(frozen=True)
class _Rule:
    folder: Path  # of the file that has it
    pattern: PathPattern
    is_exception: bool
    is_for_folders: bool

    def matches(self, path: Path) -> bool:
        names = path.relative_to(self.folder).parts
        is_right_kind = not self.is_for_folders or path.is_dir()
        return is_right_kind and len(names) in matched_depths(self.pattern, names)


def list_unignored(folder: Path) -> list[Path]:
    """Return what a sandbox gets of one of a task's folders, each folder before what it holds."""
    if folder.name in _FILTERED_FOLDERS and folder.is_dir():
        return list(_kept(folder, []))
    return sorted(folder.rglob("*"))


def _kept(folder: Path, inherited: Sequence[_Rule]) -> Iterator[Path]:
    rules = [*inherited, *_rules_of(folder)]
    if len(rules) > input_limits.IGNORE_RULES:
        raise TaskError(f"{_IGNORE_FILE} has over {input_limits.IGNORE_RULES:,} rules")
    for path in sorted(folder.iterdir()):
        last_match = next((rule for rule in reversed(rules) if rule.matches(path)), None)
        if path.name == _IGNORE_FILE or (last_match and not last_match.is_exception):
            continue
        yield path
        if path.is_dir() and not path.is_symlink():
            yield from _kept(path, rules)


def _rules_of(folder: Path) -> list[_Rule]:
    file = folder / _IGNORE_FILE
    text = read_text(file, input_limits.SETTINGS_BYTES) if file.exists() else ""
    return [_rule(line, folder) for line in text.split("\n") if line.strip() and not line.startswith("#")]


def _rule(line: str, folder: Path) -> _Rule:
    path = line.removeprefix("!").rstrip(" ")
    if path.endswith("\\") and line.endswith(" "):
        path += " "
    is_for_folders = path.endswith("/")
    path = path.removesuffix("/")
    if "/" not in path:
        path = f"**/{path}"
    if path.endswith("/**"):
        path += "/*"
    # Git negates a class with either mark.
    names = re.sub(r"(?<!\\)\[!", "[^", path).removeprefix("/").split("/")
    try:
        if "[:" in path:
            raise ValueError("list the characters of a class such as [:digit:]")
        pattern = [None if name == "**" else name_pattern(name) for name in names]
    except ValueError as error:
        raise TaskError(f"{_IGNORE_FILE}: {line[:100]!r} cannot be read: {error}") from error
    return _Rule(folder, pattern, line.startswith("!"), is_for_folders)
