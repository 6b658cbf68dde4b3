"""Finding, among many tasks, one that is the same as a given task."""

from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from pathlib import Path

from lorimer.tasks.overlap.comparison import Pair
from lorimer.tasks.overlap.features import Features
from lorimer.tasks.task import Task

# A shingle is common once this many different tasks have it, or this many tasks of any kind.
_DIFFERENT_TASKS_FOR_COMMON = 4
_TASKS_FOR_COMMON = 20
_CANDIDATES = 8


class Corpus:
    """A set of tasks. It learns what they have in common, such as a template, which is particular to none.

    Copies of one task count once, so that copying a task often does not hide it.
    """

    def __init__(self, tasks: Iterable[Task] = ()) -> None:
        self._features: dict[Path, Features] = {}
        self._originals: dict[Features, Features] = {}
        self._holders: dict[int, tuple[Features, ...]] = {}
        self._common: set[int] = set()
        self._look_alikes: dict[tuple[int, int], list[Features]] = defaultdict(list)
        for task in tasks:
            self.add(task)

    def add(self, task: Task) -> None:
        if task.folder in self._features:
            return
        features = Features(task)
        same = (
            other for other in self._candidates(features, self._features) if self._are_one(features, other)
        )
        first = next(same, None)
        self._originals[features] = self._originals[first] if first else features
        self._features[task.folder] = features
        self._look_alikes[features.question_hash, features.setting_hash].append(features)
        for shingle in features.index_keys - self._common:
            holders = (*self._holders.pop(shingle, ()), features)
            if self._are_many(holders):
                self._common.add(shingle)
            else:
                self._holders[shingle] = holders

    def pairs(self, task: Task, among: Container[Path]) -> Iterator[tuple[Path, Pair]]:
        """Pair a task with each of those folders' tasks that may be the same, the likeliest first."""
        features = self._features.get(task.folder) or Features(task)
        for other in self._candidates(features, among):
            yield other.task.folder, Pair(features, other, self._common)

    def _are_one(self, first: Features, second: Features) -> bool:
        return Pair(first, second, self._common).are_one_task()

    def _are_many(self, holders: tuple[Features, ...]) -> bool:
        if len(holders) < _DIFFERENT_TASKS_FOR_COMMON:
            return False
        originals = {self._originals[holder] for holder in holders}
        return len(originals) >= _DIFFERENT_TASKS_FOR_COMMON or len(holders) >= _TASKS_FOR_COMMON

    def _candidates(self, features: Features, among: Container[Path]) -> Iterator[Features]:
        votes: Counter[Features] = Counter()
        for shingle in features.index_keys & self._holders.keys():
            votes.update(self._holders[shingle])
        wanted = [other for other in votes if other.task.folder in among]
        wanted.sort(key=lambda other: (-votes[other], other.task.folder))
        yield from wanted[:_CANDIDATES]
        # Tasks that are told apart by their data alone have no key of their own.
        for other in self._look_alikes.get((features.question_hash, features.setting_hash), ()):
            if other.task.folder in among and other.data.identity == features.data.identity:
                yield other


class HeldOutIndex:
    """Tasks that a training task would give away, if it were the same as one of them."""

    def __init__(self, tasks: Mapping[str, Task], corpus: Corpus, standing: str = "is held out") -> None:
        """Add the tasks to the corpus, which should have the training tasks too."""
        self._names = {task.folder: name for name, task in tasks.items()}
        self._corpus = corpus
        self._standing = standing
        for task in tasks.values():
            corpus.add(task)

    def find_problem(self, task: Task) -> str | None:
        name = self.match(task)
        return name and f"it is nearly the same as {name}, which {self._standing}"

    def match(self, task: Task) -> str | None:
        for folder, pair in self._corpus.pairs(task, self._names) if self._names else ():
            if pair.are_one_task():
                return self._names[folder]
        return None


class DuplicateIndex:
    """Tasks of which no two are near-duplicates."""

    def __init__(self, corpus: Corpus) -> None:
        self._names: dict[Path, str] = {}
        self._corpus = corpus

    def admit(self, name: str, task: Task) -> str | None:
        """Add the task, or say why not."""
        self._corpus.add(task)
        problem = self.find_problem(task)
        if not problem:
            self._names[task.folder] = name
        return problem

    def find_problem(self, task: Task, replaced: Collection[str] = ()) -> str | None:
        """Say which task it duplicates. It may be close to one that it replaces, but not identical."""
        for folder, pair in self._corpus.pairs(task, self._names):
            name = self._names[folder]
            if pair.are_identical():
                return f"it is a copy of {name}"
            if name not in replaced and pair.are_near_duplicates():
                return f"it is nearly a copy of {name}"
        return None
