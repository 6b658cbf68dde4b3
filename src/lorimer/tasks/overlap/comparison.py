"""This module decides whether two tasks are the same, or only share a repository, a database or a template.

The decision must be right for a pair alone. Where there are more tasks, it also ignores the `common`
shingles, which several different tasks have. Any other shingle is called distinctive.
docs/reference/tasks.md gives the rules in words.
"""

import re
from collections.abc import Iterable, Sequence
from collections.abc import Set as AbstractSet
from functools import cached_property

from lorimer.tasks.overlap.features import (
    SHINGLE_WORDS,
    FileSet,
    TaskFeatures,
    read_small_text,
    split_code_lines,
    split_words,
)

# Two tasks must share at least this much for the match not to be chance.
_MIN_SUPPORTING_SHINGLES = 4
_MIN_PATCH_SHINGLES = 6
_MIN_SOLUTION_SHINGLES = 20
_MIN_QUESTION_WORDS = 8
_MIN_QUESTION_WORDS_WITHOUT_SUPPORT = 40

# These are thresholds on similarities, which run from 0 to 1.
_NEARLY_ALL = 0.8
_MAJORITY = 0.6
_HALF = 0.5
_NEAR_DUPLICATE = 0.75

_MIN_NEW_PASSAGE_WORDS = 4
_MAX_FILES_READ = 50

_SCRIPT_SUFFIXES = (".sh", ".py", ".js", ".mjs", ".ts", ".bats")
_LITERAL_VALUE = re.compile(r"""\d+|(?<=[a-z,] )[A-Z][a-z]+|(?<=[ (]["'`])\w+""")
_FILE_OR_FUNCTION_NAME = re.compile(r"[\w-]+\.[a-z]\w{0,4}\b|\w*_\w+|\w+(?=\()")


class TaskPair:
    """A TaskPair compares two tasks. It checks the cheap evidence first, and reads data only if it must."""

    def __init__(self, first: TaskFeatures, second: TaskFeatures, common: AbstractSet[int]) -> None:
        self._first = first
        self._second = second
        self._common = common
        self._both_orders = ((first, second), (second, first))

    def are_same_task(self) -> bool:
        """Return whether training on one of the tasks would leak the other."""
        if self._first.page_fingerprint and self._second.page_fingerprint:
            # MiniWoB's tasks share their files and often their words. What differs is drawn in the browser.
            return self._first.page_fingerprint == self._second.page_fingerprint
        if self.are_identical() or self._have_same_patch() or self._differ_only_in_wording():
            return True
        are_alike = self._have_same_solution or self._have_same_question() or self._combine_same_parts()
        return are_alike and not self._are_variants()

    def are_near_duplicates(self) -> bool:
        """Return whether they are the same task and alike in each part, unlike a task and its rewrite."""
        first = self._first
        second = self._second
        return (
            _jaccard(first.question_shingles, second.question_shingles) >= _NEAR_DUPLICATE
            and _jaccard(first.solution.shingles, second.solution.shingles) >= _NEAR_DUPLICATE
            and self.are_same_task()
            and _jaccard(*_read_contents(first.tests, second.tests, by_line=True)) >= _NEAR_DUPLICATE
            and _jaccard(*_read_contents(first.data, second.data, by_line=False)) >= _NEAR_DUPLICATE
        )

    def are_identical(self) -> bool:
        return self._first.sentences == self._second.sentences and self._are_identical_except_question()

    def _are_identical_except_question(self) -> bool:
        return (
            self._first.setup_hash == self._second.setup_hash
            and self._first.solution.lines == self._second.solution.lines
            and self._first.data.identity == self._second.data.identity
        )

    # The following methods look for evidence that the two are the same task.

    @cached_property
    def _distinctive_solutions(self) -> tuple[AbstractSet[int], AbstractSet[int]]:
        return self._first.solution.shingles - self._common, self._second.solution.shingles - self._common

    @cached_property
    def _shared_solution_shingle_count(self) -> int:
        return len((self._first.solution.shingles & self._second.solution.shingles) - self._common)

    def _differ_only_in_wording(self) -> bool:
        """Return whether only the instructions differ, where that cannot be two questions with one answer."""
        question_hashes = (self._first.question_hash, self._second.question_hash)
        is_stock_question = not self._common.isdisjoint(question_hashes)
        answer_identifies_task = is_stock_question or self._first.solution.edits_files
        return answer_identifies_task and self._are_identical_except_question()

    def _have_same_patch(self) -> bool:
        first = self._first.solution
        second = self._second.solution
        return (
            first.is_patch
            and second.is_patch
            and len(first.shingles & second.shingles) >= _MIN_PATCH_SHINGLES
            and _jaccard(first.shingles, second.shingles) >= _NEARLY_ALL
            and _jaccard(*self._distinctive_solutions) >= _NEARLY_ALL
        )

    @cached_property
    def _have_same_solution(self) -> bool:
        share_enough = self._shared_solution_shingle_count >= _MIN_SOLUTION_SHINGLES
        return share_enough and _containment(*self._distinctive_solutions) >= _NEARLY_ALL

    @cached_property
    def _solutions_agree(self) -> bool:
        """Return whether the solutions are alike enough to support a match between the questions."""
        share_enough = self._shared_solution_shingle_count >= _MIN_SUPPORTING_SHINGLES
        return share_enough and _containment(*self._distinctive_solutions) >= _HALF

    def _have_same_question(self) -> bool:
        first = _QuestionCoverage(self._first, self._second, self._common)
        second = _QuestionCoverage(self._second, self._first, self._common)
        best = max(first, second, key=lambda coverage: (coverage.fraction, coverage.shared_words))
        is_quoted_whole = _containment(self._first.question_shingles, self._second.question_shingles) == 1
        is_significant = best.shared_words >= _MIN_QUESTION_WORDS or is_quoted_whole or self._solutions_agree
        if best.fraction < _MAJORITY or not is_significant:
            return False

        if self._tests_agree:
            # Two questions may have one answer by chance, so they differ if each asks something of its own.
            if first.has_passage_missing_from(second) and second.has_passage_missing_from(first):
                return False
            return not _each_has_extra(_find_literal_values(self._first), _find_literal_values(self._second))
        if self._solutions_agree:
            return True

        # Only the words match, so one question must contain all of the other.
        if best.fraction < 1:
            return False
        return best.shared_words >= _MIN_QUESTION_WORDS_WITHOUT_SUPPORT or not self._data_differs

    def _combine_same_parts(self) -> bool:
        """Compare whole sentences and solutions, since a generated task may have no phrase of its own."""
        for task, other in self._both_orders:
            distinctive = {sentence for sentence in task.sentences if hash(sentence) not in self._common}
            is_long_enough = len(split_words(" ".join(distinctive))) >= _MIN_QUESTION_WORDS
            if is_long_enough and distinctive <= set(other.sentences) and not self._data_differs:
                return True

        return (
            len(self._first.solution.shingles) >= _MIN_SOLUTION_SHINGLES
            and self._first.solution_hash == self._second.solution_hash
            and self._first.solution_hash not in self._common
            and _containment(set(self._first.question_words), set(self._second.question_words)) >= _MAJORITY
        )

    # The following methods look for evidence that they are different tasks.

    def _are_variants(self) -> bool:
        """Return whether one generator could have made both tasks, from different values."""
        script_overlap = _containment(self._first.test_script_shingles, self._second.test_script_shingles)
        if script_overlap < _HALF:
            # They were packaged separately, so much differs anyway. Only a change to shared data counts.
            return not self._have_same_solution and self._data_differs and self._share_data()
        if self._questions_differ() and self._answers_differ():
            return True

        have_equal_questions = self._first.question_words == self._second.question_words
        ask_about_other_data = (
            have_equal_questions and self._first.data.identity != self._second.data.identity
        )
        if ask_about_other_data and self._answers_differ():
            return True

        differ_in_image = self._first.image != self._second.image and not self._have_same_solution
        if differ_in_image and (self._tests_agree or have_equal_questions):
            return True
        return self._data_differs

    def _questions_differ(self) -> bool:
        first = self._mask_renamed(self._first.sentences)
        second = self._mask_renamed(self._second.sentences)
        return _each_has_extra(first, second)

    def _answers_differ(self) -> bool:
        first = self._mask_renamed(self._first.solution.lines)
        second = self._mask_renamed(self._second.solution.lines)
        if not (first and second):
            return not self._tests_agree
        if not _each_has_extra(first, second):
            return not self._tests_agree and not self._have_same_solution and first != second

        first_tests, second_tests = self._test_contents
        if first_tests != second_tests:
            return True
        # The same tests may pass two questions whose answers happen to be equal.
        return all(self._solution_uses_own_value(task, other) for task, other in self._both_orders)

    def _solution_uses_own_value(self, task: TaskFeatures, other: TaskFeatures) -> bool:
        """Return whether a task's question and solution both have a word that the other task lacks."""

        def collect_words(lines: Iterable[str]) -> set[str]:
            return set(split_words(" ".join(self._mask_renamed(lines))))

        used_values = collect_words(task.sentences) & collect_words(task.solution.lines)
        return bool(used_values - collect_words(other.sentences) - collect_words(other.solution.lines))

    @cached_property
    def _test_contents(self) -> tuple[set[str], set[str]]:
        first, second = _read_contents(self._first.tests, self._second.tests, by_line=True)
        return self._mask_renamed(first), self._mask_renamed(second)

    @property
    def _tests_agree(self) -> bool:
        """Return whether they have the same tests, or one has all of the other's. Both must have some."""
        have_tests = self._first.task.has_tests and self._second.task.has_tests
        return have_tests and not _each_has_extra(*self._test_contents)

    @cached_property
    def _data_differs(self) -> bool:
        first, second = _read_contents(self._first.data, self._second.data, by_line=False)
        return _each_has_extra(self._mask_renamed(first), self._mask_renamed(second))

    def _share_data(self) -> bool:
        return _containment(self._first.data.paths.keys(), self._second.data.paths.keys()) >= _HALF

    def _mask_renamed(self, texts: Iterable[str]) -> set[str]:
        """Return the texts with `_` in place of each file or function that seems to have been renamed."""
        pattern = self._renamed_pattern
        return {pattern.sub("_", text) for text in texts} if pattern else set(texts)

    @cached_property
    def _renamed_pattern(self) -> re.Pattern[str] | None:
        """Return a pattern for the names that only one instruction has, if the solutions are alike enough."""
        if self._shared_solution_shingle_count < _MIN_PATCH_SHINGLES:
            return None
        names = _find_unshared_names(self._first, self._second)
        names |= _find_unshared_names(self._second, self._first)
        if not names:
            return None
        alternatives = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        return re.compile(rf"(?<!\w)(?:{alternatives})(?!\w)", re.IGNORECASE)


class _QuestionCoverage:
    """A _QuestionCoverage measures how much of one task's distinctive wording is also in another's."""

    def __init__(self, task: TaskFeatures, other: TaskFeatures, common: AbstractSet[int]) -> None:
        is_common = _mark_covered_words(task, common)
        is_shared = _mark_covered_words(task, other.question_shingles)
        self.shared_words = 0
        # These are the runs of words that are neither common nor in the other question.
        self._own_passages: list[list[str]] = [[]]
        for position, word in enumerate(task.question_words):
            if not (is_common[position] or is_shared[position]):
                self._own_passages[-1].append(word)
                continue
            if not is_common[position]:
                self.shared_words += 1
            if self._own_passages[-1]:
                self._own_passages.append([])

        distinctive_words = self.shared_words + sum(map(len, self._own_passages))
        self.fraction = self.shared_words / distinctive_words if self.shared_words else 0.0

    def has_passage_missing_from(self, other: "_QuestionCoverage") -> bool:
        """Return whether this question has a passage that is new, and not the other's lightly reworded."""
        other_words = {word for passage in other._own_passages for word in passage}
        return any(
            len(set(passage) - other_words) >= _MIN_NEW_PASSAGE_WORDS for passage in self._own_passages
        )


def _mark_covered_words(task: TaskFeatures, shingles: AbstractSet[int]) -> Sequence[int]:
    """Return, for each word of a task's question, 1 if it lies in one of these shingles and 0 if not."""
    marks = bytearray(len(task.question_words) + SHINGLE_WORDS)
    for start, shingle in enumerate(task.ordered_question_shingles):
        if shingle in shingles:
            marks[start : start + SHINGLE_WORDS] = b"\1" * SHINGLE_WORDS
    return marks


def _find_literal_values(features: TaskFeatures) -> set[str]:
    """Return the numbers, proper names and quoted words of an instruction, which rewording leaves alone."""
    return {value.lower() for value in _LITERAL_VALUE.findall(features.task.instruction)}


def _find_unshared_names(features: TaskFeatures, other: TaskFeatures) -> set[str]:
    """Return the files and functions in one instruction that the other task's instruction and oracle lack."""
    other_text = " ".join([other.task.instruction, *other.solution.lines]).lower()
    names = set(_FILE_OR_FUNCTION_NAME.findall(features.task.instruction.lower()))
    return {name for name in names if not re.search(rf"(?<!\w){re.escape(name)}(?!\w)", other_text)}


def _read_contents(first: FileSet, second: FileSet, by_line: bool) -> tuple[set[str], set[str]]:
    """Return what two sets of files hold, as sets to compare. Only the files that differ are read."""
    shared_hashes = first.paths.keys() & second.paths.keys()
    differing_count = len(first.paths) + len(second.paths) - 2 * len(shared_hashes)
    is_worth_reading = differing_count <= _MAX_FILES_READ

    def read(files: FileSet) -> set[str]:
        contents = shared_hashes | files.settings
        for digest in files.paths.keys() - shared_hashes:
            path = files.paths[digest]
            text = read_small_text(path) if is_worth_reading else None
            if text is None:
                contents.add(digest)
            elif by_line and path.suffix in _SCRIPT_SUFFIXES:
                contents.update(split_code_lines(text))
            else:
                contents.add("\n".join(split_code_lines(text)))
        return contents

    return read(first), read(second)


def _each_has_extra(first: AbstractSet[str], second: AbstractSet[str]) -> bool:
    """Return whether each set has an element that the other lacks."""
    return not (first <= second or second <= first)


def _containment(first: AbstractSet[object], second: AbstractSet[object]) -> float:
    """Return the fraction of the smaller set that is also in the larger."""
    return len(first & second) / min(len(first), len(second)) if first and second else 0.0


def _jaccard(first: AbstractSet[object], second: AbstractSet[object]) -> float:
    return len(first & second) / len(first | second) if first or second else 1.0
