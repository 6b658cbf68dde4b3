"""Changing what lies around a task: distracting files, and other names for its own."""

import random
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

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
_TASKS_OWN = {"test.sh", "solve.sh", "instruction.md", "lineage.json", "run-tests.sh", "setup.sh"}
_STALE = ("old", "bak", "draft", "orig", "prev", "tmp")
_DISTRACTORS, _DISTRACTOR_BYTES, _MOST_DISTRACTIONS = 6, 20_000, 2


def can_distract(task: Task) -> bool:
    return (
        sum(descent.technique == "distractors" for descent in read_lineage(task.folder)) < _MOST_DISTRACTIONS
    )


def with_distractors(task: Task, desk: Desk, rng: random.Random) -> Iterator[Draft]:
    """Stale versions of its fixtures and of the files that it names: in the working folder, or below."""
    context, sources = task.folder / "environment", {}
    words = re.findall(r"\w+", task.instruction)
    for name in _FILE_NAME.findall(task.instruction) or ["notes.txt"]:
        sources[name] = [" ".join(rng.choices(words or ["none"], k=4)) for _ in range(8)]
    for path in list_task_entries(context):
        if (
            path.is_file()
            and path.suffix
            and not re.search(r"Dockerfile|compose|/\.|/distractors-", f"/{path.relative_to(context)}")
        ):
            with path.open("rb") as file:
                data = file.read(_DISTRACTOR_BYTES)
            # A script that sets a task up may hold its answer.
            if (
                b"\0" not in data
                and path.suffix not in (".sh", ".py")
                and re.fullmatch(r"[\w .=-]+", path.name)
            ):
                sources[path.name] = decode(data).splitlines() or [""]
    files = {}
    for name in rng.choices(sorted(sources), k=_DISTRACTORS):
        first, *others = sources[name]
        text = "\n".join([first, *rng.sample(others, 2 * len(others) // 3), ""])
        files[f"{name}.{rng.choice(_STALE)}{rng.randrange(1, 10)}"] = (text.encode(), 0o644)
    for place in ("./", "./archive/"):
        add_fixtures(
            folder := desk.new_folder(task), "distractors", {place + name: files[name] for name in files}
        )
        yield Draft(folder, "distractors")


def list_renamable_files(task: Task) -> list[str]:
    """The files that its instruction names, less any that an image is built with."""
    context, built = task.folder / "environment", ""
    if (context / "Dockerfile").is_file():
        built = split_dockerfile(read_text(context / "Dockerfile"))[0]
        files = [
            path
            for one in list_build_inputs(built, context)
            for path in [one, *list_task_entries(one)]
            if path.is_file()
        ]
        scripts = [decode(path.read_bytes()) for path in files if path.suffix in (".sh", ".py")]
        built = " ".join([built, *(path.name for path in files), *scripts])
    names = dict.fromkeys(_FILE_NAME.findall(task.instruction))
    return [name for name in names if name not in built and name not in _TASKS_OWN]


def other_names(names: Sequence[str], rng: random.Random) -> dict[str, str]:
    words = list_words("train")
    renamed = {}
    for path in map(PurePosixPath, names):
        start, _, last = path.stem.rpartition("_")
        word = rng.choice([word for word in words if word not in path.stem])
        renamed[path.name] = f"{start if start and last in words else path.stem}_{word}{path.suffix}"
    return renamed


def with_other_names(task: Task, desk: Desk, rng: random.Random) -> Iterator[Draft]:
    """All at once, and then singly: a module that is imported, say, cannot be renamed so."""
    names = other_names(list_renamable_files(task), rng)
    singly = [{old: new} for old, new in names.items()][:3] if len(names) > 1 else []
    for chosen in filter(None, [names, *singly]):
        rename_files(folder := desk.new_folder(task), chosen)
        yield Draft(folder, "other names")
