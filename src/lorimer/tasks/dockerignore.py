"""The rules of a .dockerignore file."""

import posixpath
import re
from collections.abc import Callable
from pathlib import Path

from lorimer import input_limits
from lorimer.errors import InputError, TaskError
from lorimer.text import read_text

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_MOST_STARS = 8  # each multiplies the ways to match


def read_ignore_rules(context: Path) -> Callable[[Path], bool]:
    """Tells whether a path in the build context is left out. The last rule that matches it decides."""
    file = context / ".dockerignore"
    try:
        text = read_text(file, input_limits.SETTINGS_BYTES) if file.is_file() else ""
    except InputError as error:
        raise TaskError(str(error)) from error
    lines = [line.strip() for line in text.splitlines()]
    rules = [
        (_compile(line.removeprefix("!")), not line.startswith("!"))
        for line in reversed(lines)
        if line and not line.startswith("#")
    ]

    def ignored(path: Path) -> bool:
        name = path.relative_to(context).as_posix()
        return next((excludes for pattern, excludes in rules if pattern.fullmatch(name)), False)

    return ignored


def _compile(pattern: str) -> re.Pattern[str]:
    pieces = re.findall(r"\*\*/?|\[\^?[\w.-]+\]|.", posixpath.normpath(pattern).lstrip("/"))
    if sum(piece.startswith("*") for piece in pieces) > _MOST_STARS:
        raise TaskError(f".dockerignore: {pattern[:100]!r} has over {_MOST_STARS} wildcards")
    parts = [_WILDCARDS.get(piece, piece if len(piece) > 1 else re.escape(piece)) for piece in pieces]
    try:
        return re.compile("".join(parts) + "(?:/.*)?")
    except re.error as error:
        raise TaskError(f".dockerignore: {pattern!r} is not a pattern") from error
