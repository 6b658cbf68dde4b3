"""The rules of a .dockerignore file."""

import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from lorimer.core import input_limits
from lorimer.core.errors import InputError, TaskError
from lorimer.core.text import read_text
from lorimer.tasks.docker.errors import make_container_error
from lorimer.tasks.docker.wildcards import PathPattern, matched_depths, name_pattern

IGNORE_FILE = ".dockerignore"
OWN_IGNORE_FILE = "Dockerfile.dockerignore"  # Docker reads it in place of the other.
_MOST_STARS = 8


@dataclass(frozen=True)
class _Rule:
    pattern: PathPattern
    is_exception: bool


def ignore_file(context: Path) -> Path | None:
    return next(filter(Path.is_file, [context / OWN_IGNORE_FILE, context / IGNORE_FILE]), None)


def read_ignore_rules(context: Path) -> Callable[[Path], bool]:
    """Return a test of whether a path in the build context is left out. The last rule to match decides."""
    file = ignore_file(context)
    try:
        text = read_text(file, input_limits.SETTINGS_BYTES) if file else ""
    except InputError as error:
        raise TaskError(str(error)) from error
    lines = [line.strip() for line in text.split("\n") if line.strip() and not line.startswith("#")]
    if len(lines) > input_limits.IGNORE_RULES:
        raise TaskError(f".dockerignore has over {input_limits.IGNORE_RULES:,} rules")
    rules = [_Rule(_compile(line.removeprefix("!").strip()), line.startswith("!")) for line in lines]
    return lambda path: bool(rules) and _is_ignored(path.relative_to(context).parts, rules)


def _is_ignored(names: Sequence[str], rules: Sequence[_Rule]) -> bool:
    ignored_depths: set[int] = set()  # at which the path itself, or a folder above it, is ignored so far
    is_disputed = False
    for rule in rules:
        depths = matched_depths(rule.pattern, names)
        if not depths:
            continue
        if rule.is_exception:
            # BuildKit passes over an exception for a folder that is not ignored. Other builders do not.
            if len(names) in ignored_depths and ignored_depths.isdisjoint(depths):
                is_disputed = True
            ignored_depths -= set(range(depths[0], len(names) + 1))
        else:
            is_disputed = False
            ignored_depths |= set(range(depths[0], len(names) + 1))
    if is_disputed:
        raise make_container_error(f".dockerignore both leaves out and keeps {'/'.join(names)[:200]}")
    return len(names) in ignored_depths


def _compile(pattern: str) -> PathPattern:
    if len(re.findall(r"\*+", pattern)) > _MOST_STARS:
        raise TaskError(f".dockerignore: {pattern[:100]!r} has over {_MOST_STARS} wildcards")
    path = posixpath.normpath(pattern).lstrip("/")
    if re.fullmatch(r"\*\*[\w.-]+", path):
        path = f"**/{path[1:]}"  # Docker takes `**.log` for an ending, at any depth.
    elif path.endswith("/**") or path == "**":
        path = path[:-1]  # A rule that matches a folder also matches all that is in it.
    names = path.split("/")
    if any("**" in name and name != "**" for name in names):
        raise make_container_error(f".dockerignore has ** within a name, in {pattern[:100]!r}")
    try:
        return [None if name == "**" else name_pattern(name) for name in names]
    except ValueError as error:
        raise TaskError(f".dockerignore: {pattern[:100]!r} is not a pattern: {error}") from error
