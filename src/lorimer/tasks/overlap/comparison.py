"""Whether two tasks are one task, or two that share a repository, a database or a template.

The judgement must hold for a pair alone. Where there are more tasks, it also leaves out the `common`
shingles, which several different tasks have. docs/reference/tasks.md gives the rules in words.
"""

import re
from collections.abc import Iterable, Sequence
from collections.abc import Set as AbstractSet
from functools import cached_property

from lorimer.tasks.overlap.features import SHINGLE_WORDS, Features, Files, code_lines, text_of, words_in

# The least that two tasks must share for it not to be chance.
_SUPPORTING_SHINGLES = 4
_TELLING_PATCH_SHINGLES = 6
_TELLING_SOLUTION_SHINGLES = 20
_TELLING_QUESTION_WORDS = 8
_QUESTION_WORDS_THAT_TELL_ALONE = 40

_NEARLY_ALL = 0.8
_MOST = 0.6
_HALF = 0.5
_DUPLICATE = 0.75
_NEW_PASSAGE_WORDS = 4
_MOST_FILES_READ = 50

_SCRIPTS = (".sh", ".py", ".js", ".mjs", ".ts", ".bats")
_VALUE = re.compile(r"""\d+|(?<=[a-z,] )[A-Z][a-z]+|(?<=[ (]["'`])\w+""")
_NAME = re.compile(r"[\w-]+\.[a-z]\w{0,4}\b|\w*_\w+|\w+(?=\()")


class Pair:
    def __init__(self, first: Features, second: Features, common: AbstractSet[int]) -> None:
        self._first = first
        self._second = second
        self._common = common
        self._both_ways = ((first, second), (second, first))

    def are_one_task(self) -> bool:
        if self.are_identical() or self._have_same_patch() or self._differ_only_in_their_description():
            return True
        are_alike = self._have_same_solution or self._have_same_question() or self._combine_same_parts()
        return are_alike and not self._are_variants()

    def are_near_duplicates(self) -> bool:
        """Tell whether they are one task, and also alike in each part, as a task and its rewrite are not."""
        return (
            _jaccard(self._first.question_set, self._second.question_set) >= _DUPLICATE
            and _jaccard(self._first.solution_set, self._second.solution_set) >= _DUPLICATE
            and self.are_one_task()
            and _jaccard(*_contents(self._first.tests, self._second.tests, by_line=True)) >= _DUPLICATE
            and _jaccard(*_contents(self._first.data, self._second.data, by_line=False)) >= _DUPLICATE
        )

    def are_identical(self) -> bool:
        return self._first.sentences == self._second.sentences and self._are_identical_but_for_the_question()

    def _are_identical_but_for_the_question(self) -> bool:
        return (
            self._first.setting_hash == self._second.setting_hash
            and self._first.solution_lines == self._second.solution_lines
            and self._first.data.identity == self._second.data.identity
        )

    # What speaks for their being one task.

    @cached_property
    def _particular_solutions(self) -> tuple[AbstractSet[int], AbstractSet[int]]:
        return self._first.solution_set - self._common, self._second.solution_set - self._common

    @cached_property
    def _shared_solution_shingles(self) -> int:
        return len((self._first.solution_set & self._second.solution_set) - self._common)

    def _differ_only_in_their_description(self) -> bool:
        """Tell whether all else is identical, in tasks where that cannot be two questions with one answer."""
        is_stock_question = not self._common.isdisjoint(
            (self._first.question_hash, self._second.question_hash)
        )
        return (is_stock_question or self._first.edits_files) and self._are_identical_but_for_the_question()

    def _have_same_patch(self) -> bool:
        first = self._first.solution_set
        second = self._second.solution_set
        return (
            self._first.is_patch
            and self._second.is_patch
            and len(first & second) >= _TELLING_PATCH_SHINGLES
            and _jaccard(first, second) >= _NEARLY_ALL
            and _jaccard(*self._particular_solutions) >= _NEARLY_ALL
        )

    @cached_property
    def _have_same_solution(self) -> bool:
        is_telling = self._shared_solution_shingles >= _TELLING_SOLUTION_SHINGLES
        return is_telling and _containment(*self._particular_solutions) >= _NEARLY_ALL

    @cached_property
    def _solutions_agree(self) -> bool:
        """Tell whether the solutions are alike enough to support a likeness of the questions."""
        is_supported = self._shared_solution_shingles >= _SUPPORTING_SHINGLES
        return is_supported and _containment(*self._particular_solutions) >= _HALF

    def _have_same_question(self) -> bool:
        first = _Coverage(self._first, self._second, self._common)
        second = _Coverage(self._second, self._first, self._common)
        best = max(first, second, key=lambda coverage: (coverage.share, coverage.shared))
        is_quoted_whole = _containment(self._first.question_set, self._second.question_set) == 1
        is_telling = best.shared >= _TELLING_QUESTION_WORDS or is_quoted_whole or self._solutions_agree
        if best.share < _MOST or not is_telling:
            return False
        if self._tests_agree:
            # Their answer may be the same by chance, so each must not ask something of its own.
            have_own_passages = first.has_passage_unlike(second) and second.has_passage_unlike(first)
            return not (have_own_passages or _each_has_its_own(_values(self._first), _values(self._second)))
        if self._solutions_agree:
            return True
        # Nothing but the words is the same, so one task must hold all of the other's.
        is_whole = best.share == 1
        return is_whole and (best.shared >= _QUESTION_WORDS_THAT_TELL_ALONE or not self._data_differs)

    def _combine_same_parts(self) -> bool:
        """Compare whole sentences and solutions, since a generated task may have no phrase of its own."""
        for one, other in self._both_ways:
            own = {sentence for sentence in one.sentences if hash(sentence) not in self._common}
            is_telling = len(words_in(" ".join(own))) >= _TELLING_QUESTION_WORDS
            if is_telling and own <= set(other.sentences) and not self._data_differs:
                return True
        return (
            len(self._first.solution_set) >= _TELLING_SOLUTION_SHINGLES
            and self._first.solution_hash == self._second.solution_hash
            and self._first.solution_hash not in self._common
            and _containment(set(self._first.question), set(self._second.question)) >= _MOST
        )

    # What speaks against it.

    def _are_variants(self) -> bool:
        """Tell whether one generator could have made both, from other values."""
        have_one_test_script = (
            _containment(self._first.test_script_shingles, self._second.test_script_shingles) >= _HALF
        )
        if not have_one_test_script:
            # They were packaged apart, so much differs. Only a change to data that they share tells.
            return not self._have_same_solution and self._data_differs and self._share_data()
        if self._questions_differ() and self._answers_differ():
            return True
        have_one_question = self._first.question == self._second.question
        is_told_by_data = have_one_question and self._first.data.identity != self._second.data.identity
        if is_told_by_data and self._answers_differ():
            return True
        is_told_by_image = self._first.image != self._second.image and not self._have_same_solution
        if is_told_by_image and (self._tests_agree or have_one_question):
            return True
        return self._data_differs

    def _questions_differ(self) -> bool:
        return _each_has_its_own(self._unnamed(self._first.sentences), self._unnamed(self._second.sentences))

    def _answers_differ(self) -> bool:
        first = self._unnamed(self._first.solution_lines)
        second = self._unnamed(self._second.solution_lines)
        if not (first and second):
            return not self._tests_agree
        if not _each_has_its_own(first, second):
            return not self._tests_agree and not self._have_same_solution and first != second
        first_tests, second_tests = self._tests
        if first_tests != second_tests:
            return True
        # The same tests may pass two questions whose answers happen to be equal.
        return all(self._solves_for_own_words(one, other) for one, other in self._both_ways)

    def _solves_for_own_words(self, one: Features, other: Features) -> bool:
        """Tell whether a value that only this task's question has is also in its solution alone."""

        def words(lines: Iterable[str]) -> set[str]:
            return set(words_in(" ".join(self._unnamed(lines))))

        asked_and_used = words(one.sentences) & words(one.solution_lines)
        return bool(asked_and_used - words(other.sentences) - words(other.solution_lines))

    @cached_property
    def _tests(self) -> tuple[set[str], set[str]]:
        first, second = _contents(self._first.tests, self._second.tests, by_line=True)
        return self._unnamed(first), self._unnamed(second)

    @property
    def _tests_agree(self) -> bool:
        """Tell whether they have the same tests, or one has all of the other's."""
        return not _each_has_its_own(*self._tests)

    @cached_property
    def _data_differs(self) -> bool:
        first, second = _contents(self._first.data, self._second.data, by_line=False)
        return _each_has_its_own(self._unnamed(first), self._unnamed(second))

    def _share_data(self) -> bool:
        return _containment(self._first.data.paths.keys(), self._second.data.paths.keys()) >= _HALF

    def _unnamed(self, texts: Iterable[str]) -> set[str]:
        """Return the texts with one blank for each file or function that has been renamed."""
        pattern = self._renamed
        return {pattern.sub("_", text) for text in texts} if pattern else set(texts)

    @cached_property
    def _renamed(self) -> re.Pattern[str] | None:
        """Match the names that only one of the instructions has, if the solutions share enough to go by."""
        if self._shared_solution_shingles < _TELLING_PATCH_SHINGLES:
            return None
        names = _own_names(self._first, self._second) | _own_names(self._second, self._first)
        choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        return re.compile(rf"(?<!\w)(?:{choices})(?!\w)", re.IGNORECASE) if names else None


class _Coverage:
    """How much of what is particular to one task's question is in another's."""

    def __init__(self, one: Features, other: Features, common: AbstractSet[int]) -> None:
        is_common = _covered(one, common)
        is_shared = _covered(one, other.question_set)
        self.shared = 0
        self._passages: list[list[str]] = [[]]
        for position, word in enumerate(one.question):
            if not (is_common[position] or is_shared[position]):
                self._passages[-1].append(word)
                continue
            self.shared += not is_common[position]
            if self._passages[-1]:
                self._passages.append([])
        own = sum(map(len, self._passages))
        self.share = self.shared / (self.shared + own) if self.shared else 0.0

    def has_passage_unlike(self, other: "_Coverage") -> bool:
        """Tell whether it has a passage that is new, and not the other's in a few other words."""
        theirs = {word for passage in other._passages for word in passage}
        return any(len(set(passage) - theirs) >= _NEW_PASSAGE_WORDS for passage in self._passages)


def _covered(task: Features, wanted: AbstractSet[int]) -> Sequence[int]:
    """Mark each word of a question that lies in one of these shingles."""
    marks = bytearray(len(task.question) + SHINGLE_WORDS)
    for start, shingle in enumerate(task.question_shingles):
        if shingle in wanted:
            marks[start : start + SHINGLE_WORDS] = b"\1" * SHINGLE_WORDS
    return marks


def _values(task: Features) -> set[str]:
    """Return the numbers, proper names and quoted words of an instruction, which rewording leaves alone."""
    return {value.lower() for value in _VALUE.findall(task.task.instruction)}


def _own_names(one: Features, other: Features) -> set[str]:
    theirs = " ".join([other.task.instruction, *other.solution_lines]).lower()
    names = set(_NAME.findall(one.task.instruction.lower()))
    return {name for name in names if not re.search(rf"(?<!\w){re.escape(name)}(?!\w)", theirs)}


def _contents(first: Files, second: Files, by_line: bool) -> tuple[set[str], set[str]]:
    """Return what each holds, to be compared as sets. Only files that the other lacks are read."""
    shared = first.paths.keys() & second.paths.keys()
    is_worth_reading = len(first.paths) + len(second.paths) - 2 * len(shared) <= _MOST_FILES_READ

    def contents(files: Files) -> set[str]:
        found = shared | files.settings
        for digest in files.paths.keys() - shared:
            path = files.paths[digest]
            text = text_of(path) if is_worth_reading else None
            if text is None:
                found.add(digest)
            elif by_line and path.suffix in _SCRIPTS:
                found.update(code_lines(text))
            else:
                found.add("\n".join(code_lines(text)))
        return found

    return contents(first), contents(second)


def _each_has_its_own(first: AbstractSet[str], second: AbstractSet[str]) -> bool:
    return not (first <= second or second <= first)


def _containment(first: AbstractSet[object], second: AbstractSet[object]) -> float:
    """Return the share of the smaller set that is in the larger."""
    return len(first & second) / min(len(first), len(second)) if first and second else 0.0


def _jaccard(first: AbstractSet[object], second: AbstractSet[object]) -> float:
    return len(first & second) / len(first | second) if first or second else 1.0
