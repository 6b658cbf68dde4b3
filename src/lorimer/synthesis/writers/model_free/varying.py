"""This module changes what lies around a task: it adds distracting files, or renames the task's own."""

import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from lorimer.core.text import decode, read_text
from lorimer.synthesis.writers.base import Desk, Draft
from lorimer.tasks.builtin.families.content import list_words
from lorimer.tasks.docker.build_plan import list_build_inputs, split_dockerfile
from lorimer.tasks.editing import add_fixtures, rename_files
from lorimer.tasks.files.listing import list_task_entries
from lorimer.tasks.lineage import read_lineage
from lorimer.tasks.task import Task

_FILE_NAME = re.compile(
    r"(?<![\w.-])[A-Za-z][\w-]*\.(?:txt|csv|tsv|jsonl?|log|md|py|sh|sql|db|xml|ya?ml|html|conf|ini|pem|crt|key)(?![\w-])",
    re.A,
)
_RESERVED_NAMES = {"test.sh", "solve.sh", "instruction.md", "lineage.json", "run-tests.sh", "setup.sh"}
_NOT_A_FIXTURE = re.compile(r"Dockerfile|compose|/\.|/distractors-")
_PLAIN_NAME = re.compile(r"[\w .=-]+")
_SCRIPT_SUFFIXES = (".sh", ".py")
_STALE_SUFFIXES = ("old", "bak", "draft", "orig", "prev", "tmp")
_DISTRACTORS_PER_REWRITE = 6
_MAX_DISTRACTOR_BYTES = 20_000
_MAX_DISTRACTOR_REWRITES = 2
_MAX_SINGLE_RENAMES = 3


def can_add_distractors(task: Task) -> bool:
    earlier_rewrites = sum(entry.technique == "distractors" for entry in read_lineage(task.folder))
    return earlier_rewrites < _MAX_DISTRACTOR_REWRITES


def draft_distractors(task: Task, desk: Desk, rng: random.Random) -> Iterator[Draft]:
    """Yield drafts with stale versions of the task's fixtures, and of the files that its instruction names.

    The first draft has them in the working folder. In case that breaks the task, the second has them below.
    """
    lines_by_name = _invent_named_files(task, rng) | _read_fixture_lines(task.folder / "environment")
    distractors = {}
    for name in rng.choices(sorted(lines_by_name), k=_DISTRACTORS_PER_REWRITE):
        first_line, *other_lines = lines_by_name[name]  # The first line may be a header, so it stays.
        sampled_lines = rng.sample(other_lines, 2 * len(other_lines) // 3)
        text = "\n".join([first_line, *sampled_lines, ""])
        stale_name = f"{name}.{rng.choice(_STALE_SUFFIXES)}{rng.randrange(1, 10)}"
        distractors[stale_name] = (text.encode(), 0o644)

    for location in ("./", "./archive/"):
        folder = desk.new_folder(task)
        add_fixtures(folder, "distractors", {location + name: file for name, file in distractors.items()})
        yield Draft(folder, "distractors")


def _invent_named_files(task: Task, rng: random.Random) -> dict[str, list[str]]:
    """Return lines of random words from the instruction, for each file that the instruction names."""
    words = re.findall(r"\w+", task.instruction) or ["none"]
    names = _FILE_NAME.findall(task.instruction) or ["notes.txt"]
    return {name: [" ".join(rng.choices(words, k=4)) for _ in range(8)] for name in names}


def _read_fixture_lines(context: Path) -> dict[str, list[str]]:
    """Return the first lines of each text fixture, by its name."""
    lines_by_name = {}
    for path in list_task_entries(context):
        if not (path.is_file() and path.suffix and _PLAIN_NAME.fullmatch(path.name)):
            continue
        # A script that sets the task up may hold its answer.
        if path.suffix in _SCRIPT_SUFFIXES or _NOT_A_FIXTURE.search(f"/{path.relative_to(context)}"):
            continue
        with path.open("rb") as file:
            data = file.read(_MAX_DISTRACTOR_BYTES)
        if b"\0" not in data:
            lines_by_name[path.name] = decode(data).splitlines() or [""]
    return lines_by_name


def list_renamable_files(task: Task) -> list[str]:
    """Return the file names in a task's instruction, except any that the build of its image uses."""
    build_text = _read_build_text(task.folder / "environment")
    names = dict.fromkeys(_FILE_NAME.findall(task.instruction))
    return [name for name in names if name not in build_text and name not in _RESERVED_NAMES]


def _read_build_text(context: Path) -> str:
    """Return the Dockerfile's lines that need a build, with the names and the scripts of their inputs."""
    dockerfile = context / "Dockerfile"
    if not dockerfile.is_file():
        return ""
    build_lines, _ = split_dockerfile(read_text(dockerfile))
    files: list[Path] = []
    for source in list_build_inputs(build_lines, context):
        files += filter(Path.is_file, [source, *list_task_entries(source)])
    scripts = [decode(path.read_bytes()) for path in files if path.suffix in _SCRIPT_SUFFIXES]
    return " ".join([build_lines, *(path.name for path in files), *scripts])


def choose_new_names(names: Sequence[str], rng: random.Random) -> dict[str, str]:
    """Return a new name for each file, such as words_plum.txt for words.txt."""
    words = list_words("train")
    new_names = {}
    for path in map(PurePosixPath, names):
        new_word = rng.choice([word for word in words if word not in path.stem])
        # A word that an earlier rewrite added is replaced, so that names do not grow.
        start, _, last_word = path.stem.rpartition("_")
        stem = start if start and last_word in words else path.stem
        new_names[path.name] = f"{stem}_{new_word}{path.suffix}"
    return new_names


def draft_renamed_files(task: Task, desk: Desk, rng: random.Random) -> Iterator[Draft]:
    """Yield a draft with all its files renamed, and then drafts with one renamed each.

    The later drafts are for tasks in which some file cannot be renamed, such as a module that is imported.
    """
    new_names = choose_new_names(list_renamable_files(task), rng)
    attempts = [new_names] if new_names else []
    if len(new_names) > 1:
        attempts += [{old: new} for old, new in new_names.items()][:_MAX_SINGLE_RENAMES]
    for renames in attempts:
        folder = desk.new_folder(task)
        rename_files(folder, renames)
        yield Draft(folder, "other names")
