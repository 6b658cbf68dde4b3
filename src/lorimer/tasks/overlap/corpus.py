"""This module finds, among many tasks, one that is the same as a given task."""

from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from pathlib import Path

from lorimer.tasks.overlap.comparison import TaskPair
from lorimer.tasks.overlap.features import TaskFeatures
from lorimer.tasks.task import Task

# A key is common once this many different tasks have it, or this many tasks including copies.
_DIFFERENT_TASKS_FOR_COMMON = 4
_TASKS_FOR_COMMON = 20
_MAX_CANDIDATES = 8


class Corpus:
    """A Corpus indexes tasks by their shingles, and learns which are common, such as those of a template.

    Common shingles say nothing about whether two tasks are the same. Copies of one task count once towards
    making a shingle common, so that copying a task often does not hide it.

    Rows are left out. They have only a prompt to compare, and equal prompts are kept in one split.
    """

    def __init__(self, tasks: Iterable[Task] = ()) -> None:
        self._features: dict[Path, TaskFeatures] = {}
        # For each task, the earliest one that is the same task, which may be itself.
        self._originals: dict[TaskFeatures, TaskFeatures] = {}
        # The inverted index. A key moves from here to `_common_keys` once many tasks have it.
        self._tasks_by_key: dict[int, tuple[TaskFeatures, ...]] = {}
        self._common_keys: set[int] = set()
        self._by_question_and_setup: dict[tuple[int, int], list[TaskFeatures]] = defaultdict(list)
        for task in tasks:
            self.add(task)

    def add(self, task: Task) -> None:
        if task.is_row or task.folder in self._features:
            return

        features = TaskFeatures(task)
        self._originals[features] = self._find_original(features)
        self._features[task.folder] = features
        self._by_question_and_setup[features.question_hash, features.setup_hash].append(features)
        for key in features.index_keys - self._common_keys:
            tasks_with_key = (*self._tasks_by_key.pop(key, ()), features)
            if self._are_enough_to_be_common(tasks_with_key):
                self._common_keys.add(key)
            else:
                self._tasks_by_key[key] = tasks_with_key

    def iter_pairs(self, task: Task, among: Container[Path]) -> Iterator[tuple[Path, TaskPair]]:
        """Pair a task with each task in the folders `among` that may be the same, the likeliest first."""
        if task.is_row:
            return
        features = self._features.get(task.folder) or TaskFeatures(task)
        for candidate in self._iter_candidates(features, among):
            yield candidate.task.folder, TaskPair(features, candidate, self._common_keys)

    def _find_original(self, features: TaskFeatures) -> TaskFeatures:
        for candidate in self._iter_candidates(features, self._features):
            if TaskPair(features, candidate, self._common_keys).are_same_task():
                return self._originals[candidate]
        return features

    def _are_enough_to_be_common(self, tasks: tuple[TaskFeatures, ...]) -> bool:
        if len(tasks) < _DIFFERENT_TASKS_FOR_COMMON:
            return False
        originals = {self._originals[task] for task in tasks}
        return len(originals) >= _DIFFERENT_TASKS_FOR_COMMON or len(tasks) >= _TASKS_FOR_COMMON

    def _iter_candidates(self, features: TaskFeatures, among: Container[Path]) -> Iterator[TaskFeatures]:
        shared_key_counts: Counter[TaskFeatures] = Counter()
        for key in features.index_keys & self._tasks_by_key.keys():
            shared_key_counts.update(self._tasks_by_key[key])
        candidates = [other for other in shared_key_counts if other.task.folder in among]
        candidates.sort(key=lambda other: (-shared_key_counts[other], other.task.folder))
        yield from candidates[:_MAX_CANDIDATES]

        # Tasks that differ only in their data have no key of their own.
        for other in self._by_question_and_setup.get((features.question_hash, features.setup_hash), ()):
            if other.task.folder in among and other.data.identity == features.data.identity:
                yield other


class HeldOutIndex:
    """A HeldOutIndex finds the held-out task that another task would leak, by being the same task."""

    def __init__(self, tasks: Mapping[str, Task], corpus: Corpus, status: str = "is held out") -> None:
        """Add the tasks to the corpus, which should hold the training tasks too.

        `status` ends the message about a match, and says why these tasks are protected.
        """
        self._names = {task.folder: name for name, task in tasks.items()}
        self._corpus = corpus
        self._status = status
        for task in tasks.values():
            corpus.add(task)

    def find_problem(self, task: Task) -> str | None:
        """Return a message if a task is the same as one of these tasks."""
        name = self.match(task)
        return f"it is nearly the same as {name}, which {self._status}" if name else None

    def match(self, task: Task) -> str | None:
        """Return the name of the task here that is the same as the given one, if there is one."""
        if not self._names:
            return None
        for folder, pair in self._corpus.iter_pairs(task, self._names):
            if pair.are_same_task():
                return self._names[folder]
        return None


class DuplicateIndex:
    """A DuplicateIndex collects tasks of which no two are near-duplicates."""

    def __init__(self, corpus: Corpus) -> None:
        self._names: dict[Path, str] = {}
        self._corpus = corpus

    def admit(self, name: str, task: Task) -> str | None:
        """Add a task and return None, or return a message that names the task which it duplicates."""
        self._corpus.add(task)
        problem = self.find_problem(task)
        if not problem:
            self._names[task.folder] = name
        return problem

    def find_problem(self, task: Task, replaced: Collection[str] = ()) -> str | None:
        """Return a message if a task is a duplicate. It may resemble one it replaces, but not equal it."""
        for folder, pair in self._corpus.iter_pairs(task, self._names):
            name = self._names[folder]
            if pair.are_identical():
                return f"it is a copy of {name}"
            if name not in replaced and pair.are_near_duplicates():
                return f"it is nearly a copy of {name}"
        return None
