"""This module decides which part of a Dockerfile must be built, and where its base images come from.

Plain copies at the end of a Dockerfile are made as each episode starts instead. So tasks that differ only in
those files share one image.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lorimer.core.errors import TaskError
from lorimer.tasks.docker.dockerignore import DOCKERFILE_IGNORE_FILE, IGNORE_FILE
from lorimer.tasks.docker.syntax import find_unusual_directive, iter_instructions, parse_dockerfile
from lorimer.tasks.files import archives
from lorimer.tasks.files.contents import hash_file, hash_task

# These lines have no flags, variables or here-documents, whose meaning would depend on the lines before.
_PLAIN_LINE = re.compile(
    r"(COPY|WORKDIR|CMD|EXPOSE|LABEL) (?!--)[^$<\\]*"
    rf"|ADD [\w/]*{re.escape(archives.ARCHIVE_PATTERN)}\s++[\w./-]+"
)
# With any of these in a COPY line, its sources cannot be found by a simple glob.
_COMPLEX_SOURCE = re.compile(r"""[$<\[\]'"\\]|\.\.|\*\*""")
_MAX_NAME_BYTES = 255
_FROM = re.compile(r"^([ \t]*FROM[ \t]+(?:--\S+[ \t]+)*)(\S+)(?:[ \t]+AS[ \t]+(\S+))?[ \t]*$", re.I | re.M)


@dataclass(frozen=True)
class BuildPlan:
    """A BuildPlan divides a Dockerfile into the part that is built and the part that is applied later."""

    built: str
    """The lines that a builder must run."""
    rest: str
    """The plain lines after them, which are applied as each episode starts."""
    context: Path
    digest: str
    """A hash of the built lines, and of every file that they can read."""


def split_dockerfile(text: str) -> tuple[str, str]:
    """Return the lines that must be built, and the plain lines after them."""
    lines = text.rstrip().split("\n")
    end = 0
    for instruction in parse_dockerfile(text):
        if not _PLAIN_LINE.fullmatch(f"{instruction.keyword} {instruction.arguments}"):
            end = instruction.last_line
    if find_unusual_directive(text):
        end = len(lines)
    return "\n".join(lines[:end]) + "\n", "\n".join(lines[end:])


def plan_build(dockerfile: str, context: Path, mirrors: Sequence[str], whole: bool = False) -> BuildPlan:
    """Return the plan for building a Dockerfile. With `whole`, even its plain last lines are built."""
    text = apply_mirrors_to_dockerfile(dockerfile, mirrors)
    built, rest = (text, "") if whole else split_dockerfile(text)

    # The builder is given a copy of the Dockerfile, beside which it would not find this ignore file.
    copies_files = any(keyword in ("COPY", "ADD") for keyword, _ in iter_instructions(built))
    if copies_files and (context / DOCKERFILE_IGNORE_FILE).exists():
        raise TaskError(f"a build does not read {DOCKERFILE_IGNORE_FILE}; rename it to {IGNORE_FILE}")

    digest = hashlib.sha256(built.encode())
    for path in list_build_inputs(built, context):
        content = hash_task(path) if path.is_dir() else hash_file(path)
        modes = [entry.lstat().st_mode & 0o7777 for entry in (path, *sorted(path.rglob("*")))]
        digest.update(ascii((str(path.relative_to(context)), content, modes)).encode())
    return BuildPlan(built, rest, context, digest.hexdigest()[:24])


def list_build_inputs(built: str, context: Path) -> list[Path]:
    """Return the files and folders that some lines may put into an image: if in doubt, the whole context."""
    patterns = [IGNORE_FILE]
    for keyword, arguments in iter_instructions(built):
        if keyword in ("COPY", "ADD") and "--from" not in arguments:
            if _COMPLEX_SOURCE.search(arguments):
                return [context]
            patterns += [word.strip("/") for word in arguments.split()[:-1] if not word.startswith("--")]
        elif "--mount" in arguments or keyword == "ONBUILD":
            return [context]

    if any(len(pattern.encode()) > _MAX_NAME_BYTES or not Path(pattern).parts for pattern in patterns):
        return [context]
    return sorted({path for pattern in patterns for path in context.glob(pattern) if path.exists()})


def apply_mirrors(image: str, rules: Sequence[str]) -> str:
    """Return an image's name after the first `PATTERN=TARGET` rule that matches it as it is written.

    A `*` at the end of a pattern stands for the rest of the name.
    """
    for rule in rules:
        pattern, _, target = rule.partition("=")
        if pattern == image:
            return target
        if pattern.endswith("*") and image.startswith(pattern[:-1]):
            return target.replace("*", image[len(pattern) - 1 :])
    return image


def apply_mirrors_to_dockerfile(text: str, rules: Sequence[str]) -> str:
    """Return a Dockerfile with the rules applied to each FROM that names an image, and not a stage."""
    stages = {"scratch"}

    def replace_from(line: re.Match[str]) -> str:
        start, image, stage = line.groups()
        source = image if image.lower() in stages else apply_mirrors(image, rules)
        stages.add((stage or "").lower())
        return f"{start}{source} AS {stage}" if stage else f"{start}{source}"

    return _FROM.sub(replace_from, text)
