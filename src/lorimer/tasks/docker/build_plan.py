"""Which part of a Dockerfile must be built. The copies at its end are made as each episode starts instead."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lorimer.core.errors import TaskError
from lorimer.tasks.docker.dockerignore import IGNORE_FILE, OWN_IGNORE_FILE
from lorimer.tasks.docker.syntax import find_unusual_directive, iter_instructions, parse
from lorimer.tasks.files import archives
from lorimer.tasks.files.contents import hash_task

# Without flags, variables or here-documents, whose meaning would depend on the lines before.
_PLAIN = re.compile(
    r"(COPY|WORKDIR|CMD|EXPOSE|LABEL) (?!--)[^$<\\]*"
    rf"|ADD [\w/]*{re.escape(archives.ARCHIVE_PATTERN)}\s++[\w./-]+"
)
_LONGEST_NAME = 255


@dataclass(frozen=True)
class BuildPlan:
    built: str
    rest: str
    context: Path
    digest: str  # of all that the built part can read


def split_dockerfile(text: str) -> tuple[str, str]:
    """Return what must be built, and the plain lines after it."""
    lines = text.rstrip().split("\n")
    others = [one for one in parse(text) if not _PLAIN.fullmatch(f"{one.keyword} {one.arguments}")]
    end = others[-1].last_line if others else 0
    if find_unusual_directive(text):
        end = len(lines)
    return "\n".join(lines[:end]) + "\n", "\n".join(lines[end:])


def plan_build(dockerfile: str, context: Path, mirrors: Sequence[str], whole: bool = False) -> BuildPlan:
    text = apply_mirrors_to_dockerfile(dockerfile, mirrors)
    built, rest = (text, "") if whole else split_dockerfile(text)
    # The Dockerfile is built from a copy, beside which the builder would not find that file.
    copies = any(keyword in ("COPY", "ADD") for keyword, _ in iter_instructions(built))
    if copies and (context / OWN_IGNORE_FILE).exists():
        raise TaskError(f"a build does not read {OWN_IGNORE_FILE}; rename it to {IGNORE_FILE}")
    digest = hashlib.sha256(built.encode())
    for path in list_build_inputs(built, context):
        content = hash_task(path) if path.is_dir() else _file_digest(path)
        modes = [one.lstat().st_mode & 0o7777 for one in (path, *sorted(path.rglob("*")))]
        digest.update(ascii((str(path.relative_to(context)), content, modes)).encode())
    return BuildPlan(built, rest, context, digest.hexdigest()[:24])


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def list_build_inputs(built: str, context: Path) -> list[Path]:
    """The files and folders that these lines may put into an image."""
    patterns = [IGNORE_FILE]
    for keyword, rest in iter_instructions(built):
        if keyword in ("COPY", "ADD") and "--from" not in rest:
            if re.search(r"""[$<\[\]'"\\]|\.\.|\*\*""", rest):
                return [context]
            patterns += [word.strip("/") for word in rest.split()[:-1] if not word.startswith("--")]
        elif "--mount" in rest or keyword == "ONBUILD":
            return [context]
    if any(len(pattern.encode()) > _LONGEST_NAME or not Path(pattern).parts for pattern in patterns):
        return [context]
    return sorted({path for pattern in patterns for path in context.glob(pattern) if path.exists()})


_FROM = re.compile(r"^([ \t]*FROM[ \t]+(?:--\S+[ \t]+)*)(\S+)(?:[ \t]+AS[ \t]+(\S+))?[ \t]*$", re.I | re.M)


def apply_mirrors(image: str, rules: Sequence[str]) -> str:
    """By the first rule that matches the name as it is written. `*` stands for the rest of a name."""
    for pattern, _, target in (rule.partition("=") for rule in rules):
        if pattern == image:
            return target
        if pattern.endswith("*") and image.startswith(pattern[:-1]):
            return target.replace("*", image[len(pattern) - 1 :])
    return image


def apply_mirrors_to_dockerfile(text: str, rules: Sequence[str]) -> str:
    stages = {"scratch"}

    def replace(line: re.Match[str]) -> str:
        start, image, stage = line.groups()
        source = image if image.lower() in stages else apply_mirrors(image, rules)
        stages.add((stage or "").lower())
        return f"{start}{source}" + (f" AS {stage}" if stage else "")

    return _FROM.sub(replace, text)
