"""This module scores an episode by whether its final answer matches the task's own answer."""

import re
import reprlib
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lorimer.core.errors import InputError
from lorimer.core.records.texts import SourceScore
from lorimer.core.redaction import redact
from lorimer.core.wording import suggest
from lorimer.reward.episode import RewardEpisode
from lorimer.reward.matching.markers import find_marked_answers
from lorimer.reward.matching.numbers import Number, has_unmarked_numbers, read_answer
from lorimer.reward.settings import RewardConfig

# An answer is looked for only at the end of a reply. That bounds the time that a match takes.
_TAIL_CHARACTERS = 2000
_SHOWN_CHARACTERS = 200
_WRAPPERS = " *`\"'\u201c\u201d\u2018\u2019"
_LATEX_TEXT = re.compile(r"\\text(?:bf)?\{([^{}]*)\}")


@dataclass(frozen=True)
class MatchScorer:
    """A MatchScorer is the `Scorer` of `reward.match`."""

    config: RewardConfig

    async def score(self, episode: RewardEpisode) -> SourceScore:
        problem = find_answer_problem(self.config, episode.task)
        if problem:
            raise InputError(f"a task cannot be scored, because {problem}")

        expected = _list_expected(episode.task[self.config.answer_field])
        compare = _compare_numbers if self.config.match == "numeric" else _compare_texts
        given, is_match = compare(episode.final_answer, expected)

        wanted = " or ".join(text[-_SHOWN_CHARACTERS:] for text in expected)
        if not episode.final_answer:
            finding = "The agent gave no final answer"
        elif given is None:
            finding = "The final answer gives no single number"
        else:
            finding = f"The final answer was read as {given[-_SHOWN_CHARACTERS:]}"
        explanation = redact(f"{finding}, and the task expects {wanted}")
        return SourceScore(value=float(is_match), explanation=explanation)


def find_answer_problem(config: RewardConfig, metadata: Mapping[str, Any]) -> str | None:
    """Return why `reward.match` cannot score a task with this row or metadata, if it cannot."""
    field = config.answer_field
    if not config.match:
        return None
    if field not in metadata:
        hint = f"; {suggest(field, list(metadata))}" if metadata else ""
        return f"it has no field {field!r}, which reward.answer_field names{hint}"

    expected = _list_expected(metadata[field])
    if not expected or not all(map(_normalize, expected)):
        return f"its {field!r} is {reprlib.repr(metadata[field])}, but reward.match needs a text or a number"
    if config.match == "numeric" and not all(map(_read_expected, expected)):
        return (
            f"its {field!r} is {reprlib.repr(metadata[field])}, but a numeric reward.match needs one number"
        )
    return None


def _list_expected(answer: object) -> list[str]:
    """Return each right answer as text. A list holds several, of which any one will do."""
    answers = answer if isinstance(answer, list) else [answer]
    if not all(isinstance(item, str | int | float) for item in answers):
        return []
    # A table's column of whole numbers is often stored as floats.
    return [str(item).removesuffix(".0") if isinstance(item, float) else str(item) for item in answers]


def _compare_numbers(reply: str, expected: list[str]) -> tuple[str | None, bool]:
    """Return the answer as it was read, and whether it is right."""
    answer = read_answer(reply[-_TAIL_CHARACTERS:])
    if answer is None:
        return None, False
    number, written = answer
    return written, any(right and number.equals(right) for right in map(_read_expected, expected))


def _read_expected(text: str) -> Number | None:
    """Read a task's answer. It may be a worked solution, of which only a last line "#### 72" need be read."""
    last_line = text.rstrip().rpartition("\n")[2]
    tail = last_line if last_line.startswith("####") else text[-_TAIL_CHARACTERS:]
    if has_unmarked_numbers(tail):  # To take "2x + 3" for 3 would reward a wrong answer.
        return None
    answer = read_answer(tail)
    return answer[0] if answer else None


def _compare_texts(reply: str, expected: list[str]) -> tuple[str | None, bool]:
    """Compare the whole reply, and then the answer that it marks."""
    right_answers = set(map(_normalize, expected))
    if _normalize(reply) in right_answers:
        return reply, True

    tail = reply[-_TAIL_CHARACTERS:]
    marked = find_marked_answers(tail)
    if not marked:
        return reply, False
    given = tail[marked[0].start : marked[0].end]
    # A full stop may be part of the answer, as in "St. Louis", so the rest of the line counts too.
    rest_of_line = tail[marked[0].start :].partition("\n")[0]
    return given, not right_answers.isdisjoint(map(_normalize, (given, rest_of_line)))


def _normalize(text: str) -> str:
    """Remove the differences of case, spacing, surrounding quotes or emphasis, and a final full stop."""
    text = _LATEX_TEXT.sub(r"\1", unicodedata.normalize("NFKC", text))
    text = " ".join(text.casefold().split())
    return text.strip(_WRAPPERS).removesuffix(".").strip(_WRAPPERS) or text
