"""Wildcards as Docker reads them, which is by Go's filepath.Match."""

import re
from collections.abc import Sequence
from pathlib import Path

from lorimer.tasks.docker.errors import make_container_error

_PIECE = re.compile(r"\*+|\[(?:\\.|[^\\\]])*+\]|\\.|.", re.S)
_CLASS_MEMBER = re.compile(r"(\\.|[^\\-])(?:-(\\.|[^\\-]))?", re.S)

# A pattern for each name of a path. None stands for `**`, which is any number of folders.
PathPattern = Sequence[re.Pattern[str] | None]


def name_pattern(pattern: str) -> re.Pattern[str]:
    """Compile the pattern for one name of a path. Raise ValueError if it is malformed."""
    runs = [""]  # what lies between the stars
    for piece in _PIECE.findall(pattern):
        if piece.startswith("*"):
            runs.append("")
        else:
            runs[-1] += _one_character(piece)
    if len(runs) == 1:
        return re.compile(runs[0], re.S)
    # Each run in the middle keeps the first place where it fits. Trying others would take exponential time.
    middle = "".join(f"(?>.*?{run})" for run in runs[1:-1])
    return re.compile(f"{runs[0]}{middle}.*{runs[-1]}", re.S)


def has_wildcard(pattern: str) -> bool:
    return any(piece[0] in "*?[" for piece in _PIECE.findall(pattern))


def matches_in(folder: Path, pattern: str) -> list[Path]:
    """Return the paths that a relative pattern matches. `**` is the same as `*`."""
    paths = [folder]
    for name in map(name_pattern, pattern.split("/")):
        parents = [path for path in paths if path.is_dir()]
        if any(path.is_symlink() for path in parents):
            raise make_container_error(f"the Dockerfile copies {pattern[:200]} through a link")
        paths = [path for parent in parents for path in sorted(parent.iterdir()) if name.fullmatch(path.name)]
    return paths


def matched_depths(pattern: PathPattern, names: Sequence[str]) -> list[int]:
    """Return how many names the path has, and each folder above it, where the pattern matches them."""
    depths = [0]  # how many names the pattern so far may have matched
    for part in pattern:
        if part is None:
            depths = list(range(depths[0], len(names)))
        else:
            depths = [depth + 1 for depth in depths if depth < len(names) and part.fullmatch(names[depth])]
        if not depths:
            break
    return depths


def _one_character(piece: str) -> str:
    if piece in ("[", "\\"):
        raise ValueError(f"a {piece} in a pattern is not finished")
    if piece == "?":
        return "."
    return _character_class(piece[1:-1]) if piece.startswith("[") else re.escape(piece[-1])


def _character_class(inside: str) -> str:
    members = inside.removeprefix("^")
    if not members or _CLASS_MEMBER.sub("", members):
        raise ValueError(f"[{inside}] is not a class of characters")
    ranges = [(low[-1], (high or low)[-1]) for low, high in _CLASS_MEMBER.findall(members)]
    if any(low > high for low, high in ranges):
        raise ValueError(f"[{inside}] has a range that runs backwards")
    listed = "".join(f"{re.escape(low)}-{re.escape(high)}" for low, high in ranges)
    return f"[^{listed}]" if inside.startswith("^") else f"[{listed}]"
