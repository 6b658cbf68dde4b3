"""Finding tasks that are nearly the same as others, by their runs of five words."""

import heapq
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from lorimer.tasks.folders import task_entries
from lorimer.tasks.harbor import Task
from lorimer.text import decode

_RUN_OF_WORDS = 5
_LEAST_OVERLAP, _LEAST_LIKENESS = 0.8, 0.75
_BYTES_A_FILE = 20_000
_MOST_FILES = 20
_WORDS_THAT_TELL = 40
# A task is looked up by its smallest hashes alone, and a hash that many share says nothing.
_SKETCH, _CROWD, _CANDIDATES = 32, 100, 5
_WORD, _WORD_OR_SIGN = re.compile(r"\w+"), re.compile(r"\w+|[^\w\s]")


class _Index:
    def __init__(self) -> None:
        self._holders: dict[int, list[str]] = defaultdict(list)

    def add(self, name: str, runs: set[int]) -> None:
        for run in heapq.nsmallest(_SKETCH, runs):
            self._holders[run].append(name)

    def candidates(self, runs: set[int]) -> list[str]:
        sharing = [self._holders[run] for run in sorted(runs & self._holders.keys())]
        votes = Counter(other for names in sharing if len(names) <= _CROWD for other in names)
        return [other for other, _ in votes.most_common(_CANDIDATES)]


class HeldOut:
    """Tasks that a training task would give away, if either were nearly part of the other."""

    def __init__(self, tasks: Mapping[str, Task], standing: str = "is held out") -> None:
        self._standing, self._images = standing, {name: _telling_image(task) for name, task in tasks.items()}
        self._runs, self._index = {name: _content(task) for name, task in tasks.items()}, _Index()
        for name, runs in self._runs.items():
            self._index.add(name, runs)
            self._index.add(name, _runs([tasks[name].instruction], _WORD))  # or large fixtures would drown it

    def problem_with(self, task: Task) -> str | None:
        return (name := self.match(task)) and f"it is nearly the same as {name}, which {self._standing}"

    def match(self, task: Task) -> str | None:
        runs, image = _content(task) if self._runs else set(), _telling_image(task)
        for name in self._index.candidates(runs):
            is_alike = len(runs & self._runs[name]) >= _LEAST_OVERLAP * min(len(runs), len(self._runs[name]))
            if is_alike and (None in (image, self._images[name]) or image == self._images[name]):
                return name
        return None


class Twins:
    """Near-duplicates are alike in each of instruction, fixtures, solution, tests and settings."""

    def __init__(self) -> None:
        self._parts: dict[str, list[set[int]]] = {}
        self._index = _Index()

    def admit(self, name: str, task: Task) -> str | None:
        """Adds it, or says why not."""
        if not (problem := self._problem(parts := _parts(task), ())):
            self._parts[name] = parts
            self._index.add(name, set().union(*parts[:3]))
        return problem

    def problem_with(self, task: Task, replaced: Collection[str]) -> str | None:
        return self._problem(_parts(task), replaced)

    def _problem(self, parts: list[set[int]], replaced: Collection[str]) -> str | None:
        for name in self._index.candidates(set().union(*parts[:3])):
            if parts == self._parts[name]:
                return f"it is a copy of {name}"
            pairs = zip(parts, self._parts[name], strict=True)
            if name not in replaced and all(len(a & b) >= _LEAST_LIKENESS * len(a | b) for a, b in pairs):
                return f"it is nearly a copy of {name}"
        return None


def _telling_image(task: Task) -> str | None:
    """Many tasks may all say "Make the tests pass", and differ in their images alone."""
    return task.image if len(task.instruction.split()) < _WORDS_THAT_TELL else None


def _content(task: Task) -> set[int]:
    files = [*_files(step.oracle.parent for step in task.steps), *_files([task.folder / "environment"])]
    return _runs([task.instruction, *map(_start_of, files[:_MOST_FILES])], _WORD)


def _parts(task: Task) -> list[set[int]]:
    groups = [
        _files([task.folder / "environment"]),
        _files(step.oracle.parent for step in task.steps),
        _files(folder for step in task.steps for folder in step.tests),
        [path for name in ("task.toml", "environment/Dockerfile") if (path := task.folder / name).is_file()],
    ]
    texts = [
        [text for path in files[:_MOST_FILES] for text in (path.name, _start_of(path))] for files in groups
    ]
    return [_runs(own, _WORD_OR_SIGN) for own in [[task.instruction], *texts]]


def _files(folders: Iterable[Path]) -> list[Path]:
    return [
        path for one in folders for path in task_entries(one) if path.is_file() and path.name != "Dockerfile"
    ]


def _start_of(path: Path) -> str:
    with path.open("rb") as file:
        return decode(file.read(_BYTES_A_FILE))


def _runs(texts: Iterable[str], word: re.Pattern[str]) -> set[int]:
    runs = set()
    for words in (word.findall(text.lower()) for text in texts):
        starts = range(max(len(words) - _RUN_OF_WORDS + 1, 1))
        runs |= {
            zlib.crc32(" ".join(words[at : at + _RUN_OF_WORDS]).encode(errors="replace")) for at in starts
        }
    return runs
