"""This module matches wildcards as Docker does, which is by the rules of Go's filepath.Match."""

import re
from collections.abc import Sequence
from pathlib import Path

from lorimer.tasks.docker.errors import make_container_error

_TOKEN = re.compile(r"\*+|\[(?:\\.|[^\\\]])*+\]|\\.|.", re.S)
_CLASS_MEMBER = re.compile(r"(\\.|[^\\-])(?:-(\\.|[^\\-]))?", re.S)

# This holds one pattern for each component of a path. None stands for `**`, which is any number of folders.
PathPattern = Sequence[re.Pattern[str] | None]


def compile_name_pattern(pattern: str) -> re.Pattern[str]:
    """Compile the pattern for one component of a path. Raise ValueError if it is malformed."""
    segments = [""]  # The regular expressions for what lies between the stars.
    for token in _TOKEN.findall(pattern):
        if token.startswith("*"):
            segments.append("")
        else:
            segments[-1] += _translate_character(token)
    if len(segments) == 1:
        return re.compile(segments[0], re.S)

    # Each middle segment keeps the first place where it fits. Trying others would take exponential time.
    middle = "".join(f"(?>.*?{segment})" for segment in segments[1:-1])
    return re.compile(f"{segments[0]}{middle}.*{segments[-1]}", re.S)


def compile_path_pattern(names: Sequence[str]) -> PathPattern:
    """Compile the components of an ignore rule. Raise ValueError if one is malformed."""
    return [None if name == "**" else compile_name_pattern(name) for name in names]


def has_wildcard(pattern: str) -> bool:
    return any(token[0] in "*?[" for token in _TOKEN.findall(pattern))


def expand_wildcards(folder: Path, pattern: str) -> list[Path]:
    """Return the paths in a folder that a source of COPY matches. There, `**` is the same as `*`."""
    paths = [folder]
    for name in map(compile_name_pattern, pattern.split("/")):
        parents = [path for path in paths if path.is_dir()]
        if any(path.is_symlink() for path in parents):
            raise make_container_error(f"the Dockerfile copies {pattern[:200]} through a link")
        paths = [path for parent in parents for path in sorted(parent.iterdir()) if name.fullmatch(path.name)]
    return paths


def find_matching_depths(pattern: PathPattern, names: Sequence[str]) -> list[int]:
    """Return each n, in ascending order, for which the pattern matches the first n components of a path."""
    depths = [0]  # How many components the pattern so far may have matched.
    for part in pattern:
        if part is None:
            depths = list(range(depths[0], len(names)))
        else:
            depths = [depth + 1 for depth in depths if depth < len(names) and part.fullmatch(names[depth])]
        if not depths:
            break
    return depths


def _translate_character(token: str) -> str:
    """Return the regular expression for a token that matches exactly one character."""
    if token in ("[", "\\"):
        raise ValueError(f"a {token} in a pattern is not finished")
    if token == "?":
        return "."
    if token.startswith("["):
        return _translate_class(token[1:-1])
    return re.escape(token[-1])


def _translate_class(body: str) -> str:
    members = body.removeprefix("^")
    if not members or _CLASS_MEMBER.sub("", members):
        raise ValueError(f"[{body}] is not a class of characters")

    ranges = [(low[-1], (high or low)[-1]) for low, high in _CLASS_MEMBER.findall(members)]
    if any(low > high for low, high in ranges):
        raise ValueError(f"[{body}] has a range that runs backwards")

    escaped = "".join(f"{re.escape(low)}-{re.escape(high)}" for low, high in ranges)
    return f"[^{escaped}]" if body.startswith("^") else f"[{escaped}]"
