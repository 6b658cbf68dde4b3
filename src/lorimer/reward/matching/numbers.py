"""This module reads the one number that a reply gives as its answer.

The number is chosen without a look at the right answer, so a reply gains nothing by mentioning many. If the
chosen number is one of a list of guesses, or a term of an unfinished calculation, the reply gives none.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

from lorimer.reward.matching.markers import MarkedAnswer, find_marked_answers

_TOLERANCE = Fraction(1, 100_000)
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

# Each of these rewrites one way to write a number, most of them LaTeX's, into the plain way.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u2009\u202f])(?=\d{3})", ","),
        (r"(?<=\d)(?=[¼-¾⅐-⅞])", " "),
        (r"(?<=\d)(?=[²³])", "^"),
        (r"[\u2212\u2013]", "-"),
        (r"\\([$%])", r"\1"),
        (r"\\[,;! ]", " "),
        (r"(?<=\d) ?(?=\\[dt]?frac)", " "),
        (r"\\[dt]?frac\s*\{\s*(-?[\d.,]+)\s*\}\s*\{\s*([\d.,]+)\s*\}", r"\1/\2"),
        (r"\\[dt]?frac ?(\d)(\d)", r"\1/\2"),
        (r"(?<=\d) ?(?:\\times|\\cdot|[x\u00d7*]) ?10\^\{?(-?\d+)\}?", r"e\1"),
        (r"\^\{?\\circ\}?|(?:(?<=[a-z]{2})|(?<=[a-z]\})|(?<= m))\^\{?[23]\}?", ""),
    ]
]
_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_NUMBER = re.compile(
    rf"""
    (?P<minus>(?<![\w)%-])-[$€£¥₹]?)?
    (?<![A-Za-z\d])
    (?:(?P<whole>\d+)[ ](?=\d+/\d))?
    (?P<digits>{_DECIMAL}(?:e[-+]?\d{{1,3}}(?!\d))?)
    (?:[ ]?/[ ]?(?P<denominator>{_DECIMAL}))?
    (?:[ ]?(?P<percent>%|percent\b)|[ ](?P<scale>{"|".join(_SCALES)})\b)?
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_BOLD = re.compile(r"\*\*[^*\n]+\*\*")
_SENTENCE_END = re.compile(r"[.!?]\s|\n")

# These describe the text between two numbers, once its markup has been removed.
_MARKUP = re.compile(r"\\boxed|\\text|\\[()\[\]]|</?answer>|####|\*\*|[$€£{}\[\]()\"'`]")
_ALTERNATIVE = re.compile(r"[ ,]*(?:\w+[ ,]+){0,2}(?:or|maybe|perhaps|possibly)(?:[ ,]+\w+){0,3}[ ,]*", re.I)
_OPERATOR = re.compile(r" ?(?:[-+*/^x\u00d7÷:]|\\times|\\cdot|\\div) ?")
_SEPARATOR = re.compile(r"[ ,;|]*(?:and )?")
_LINE_BREAK = re.compile(r"[ ,;]*\n\s*(?:[-*] )?")

# These make a number part of an expression. Other letters than these variables are often units, as in "5m".
_VARIABLE = r"(?<![A-Za-z])[inxyz](?![A-Za-z]|\.e\.)"
_EXPRESSION_BEFORE = re.compile(rf"(?:\\sqrt|√|\^|\\[dt]?frac|\}}\{{|{_VARIABLE} ?[-+*/])[{{( ]*\Z")
_EXPRESSION_AFTER = re.compile(rf" ?(?:\\pi|π|\\sqrt|√|\^)|(?: ?[-+*/] ?)?{_VARIABLE}")


@dataclass(frozen=True)
class Number:
    """A Number is a range of a text, with each value that it may stand for: "25%" is 25, or 0.25."""

    start: int
    end: int
    values: tuple[Fraction, ...]

    def equals(self, other: "Number") -> bool:
        """Tell whether the two agree to five decimals, or to five significant digits if they are below 1."""
        # "25%" is not "0.25%", although each of them may stand for 0.25.
        if len(self.values) == len(other.values):
            return _are_close(self.values[-1], other.values[-1])
        return any(_are_close(value, wanted) for value in self.values for wanted in other.values)


def read_answer(reply: str) -> tuple[Number, str] | None:
    """Return the number that a reply answers with and how it is written, or None if there is none."""
    text = _normalize(reply)
    numbers = _list_numbers(text)
    chosen = _choose(text, numbers)
    if chosen is None or _is_one_of_several(text, numbers, chosen):
        return None
    if _EXPRESSION_BEFORE.search(text[: chosen.start]) or _EXPRESSION_AFTER.match(text, chosen.end):
        return None
    return chosen, text[chosen.start : chosen.end]


def has_unmarked_numbers(text: str) -> bool:
    """Tell whether a text has several different numbers, and marks none of them as its answer."""
    text = _normalize(text)
    numbers = _list_numbers(text)
    return not find_marked_answers(text) and not all(numbers[0].equals(number) for number in numbers)


def _list_numbers(text: str) -> list[Number]:
    return [number for number in map(_read_number, _NUMBER.finditer(text)) if number]


def _are_close(value: Fraction, wanted: Fraction) -> bool:
    return abs(value - wanted) <= _TOLERANCE * min(abs(wanted), Fraction(1))


def _normalize(text: str) -> str:
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return unicodedata.normalize("NFKC", text).replace("\u2044", "/").strip()


def _read_number(match: re.Match[str]) -> Number | None:
    try:
        value = Fraction(match["digits"].replace(",", ""))
        value /= Fraction((match["denominator"] or "1").replace(",", ""))
        value += int(match["whole"] or 0)
    except (ZeroDivisionError, ValueError):  # Python refuses to read thousands of digits.
        return None
    if match["minus"]:
        value = -value

    values = [value]
    if match["percent"]:
        values.append(value / 100)
    elif match["scale"]:
        values.append(value * _SCALES[match["scale"].lower()])
    return Number(match.start(), match.end(), tuple(values))


def _choose(text: str, numbers: Sequence[Number]) -> Number | None:
    """Choose the number that the reply marks as its answer, or else the result in its last sentence."""
    for marked in find_marked_answers(text):
        inside = _select(numbers, marked.start, marked.end)
        if inside or marked.is_enclosed:
            return _choose_marked(text, inside, marked)
    if not numbers:
        return None

    last = numbers[-1]
    sentence_start = max((end.end() for end in _SENTENCE_END.finditer(text, 0, last.start)), default=0)
    for bold in reversed(list(_BOLD.finditer(text, sentence_start))):
        inside = _select(numbers, *bold.span())
        if len(inside) == 1 and not bold[0].endswith(":**"):
            return inside[0]
    equals_sign = text.rfind("=", sentence_start, last.start)
    return last if equals_sign < 0 else _select(numbers, equals_sign, last.end)[0]


def _choose_marked(text: str, inside: Sequence[Number], marked: MarkedAnswer) -> Number | None:
    results = _select(inside, text.rfind("=", marked.start, marked.end), marked.end)
    if not results or (marked.is_enclosed and not all(map(results[0].equals, results))):
        return None
    return results[0]


def _select(numbers: Sequence[Number], start: int, end: int) -> list[Number]:
    return [number for number in numbers if start <= number.start < end]


def _is_one_of_several(text: str, numbers: Sequence[Number], chosen: Number) -> bool:
    """Tell whether a number is joined to the one before or after it, in a list or in a calculation."""
    position = numbers.index(chosen)
    pairs_before = list(pairwise(numbers[max(position - 2, 0) : position + 1]))
    pairs_after = list(pairwise(numbers[position : position + 3]))
    for pairs in (pairs_before, pairs_after):
        if len(pairs) == 2 and all(_are_listed(text, first, second) for first, second in pairs):
            return True

    neighbours = numbers[max(position - 1, 0) : position + 2]
    return any(_are_joined(text, first, second) for first, second in pairwise(neighbours))


def _are_joined(text: str, first: Number, second: Number) -> bool:
    between = _MARKUP.sub("", text[first.end : second.start])
    if _OPERATOR.fullmatch(between):
        return True
    if first.equals(second):
        return False
    if _ALTERNATIVE.fullmatch(between):
        return True
    if _LINE_BREAK.fullmatch(between):
        line_before_first = text[: first.start].rpartition("\n")[2]
        return not _MARKUP.sub("", line_before_first).strip(" -*")
    # A word after the second number makes a sentence of it, as in "After day 3, 12 apples are left".
    is_followed_by_word = re.match(r" (?!and |or )[A-Za-z]", text[second.end :])
    return _are_listed(text, first, second) and not is_followed_by_word


def _are_listed(text: str, first: Number, second: Number) -> bool:
    between = _MARKUP.sub("", text[first.end : second.start])
    return bool(_SEPARATOR.fullmatch(between)) and not first.equals(second)
