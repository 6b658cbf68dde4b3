"""This module finds where a reply marks its answer, as in "\\boxed{7}", "#### 7" or "The answer is 7"."""

import re
from dataclasses import dataclass

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.IGNORECASE | re.DOTALL)
# "####" may also begin a heading in Markdown, but the answer's mark is on the last line.
_HASHES = re.compile(r"####[ \t]*(.+)\Z")
# The answer runs to the end of its sentence or line. It may stand on the line after these words.
_PHRASE = re.compile(
    r"(?:\banswer(?: is\b|[*_]{0,2} ?[:=])|^(?-i:A):)"
    r"(?=[\s:*_]*(?:(?:\$\$|\\\[)\s*)?(.+?)(?:[.!](?:\s|\Z)|$))",
    re.IGNORECASE | re.MULTILINE,
)


@dataclass(frozen=True)
class MarkedAnswer:
    """A MarkedAnswer is a range of a reply. It `is_enclosed` if the reply also marks its end."""

    start: int
    end: int
    is_enclosed: bool


def find_marked_answers(text: str) -> list[MarkedAnswer]:
    """Return the reply's marked answers with the enclosed ones first, and each kind from last to first."""
    enclosed = [_find_box_content(text, box.end()) for box in _BOX.finditer(text)]
    enclosed += [match.span(1) for pattern in (_TAG, _HASHES) for match in pattern.finditer(text)]
    phrases = [match.span(1) for match in _PHRASE.finditer(text)]
    return [
        *(MarkedAnswer(start, end, is_enclosed=True) for start, end in sorted(enclosed, reverse=True)),
        *(MarkedAnswer(start, end, is_enclosed=False) for start, end in reversed(phrases)),
    ]


def _find_box_content(text: str, start: int) -> tuple[int, int]:
    depth = 1
    for brace in re.finditer("[{}]", text[start:]):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return start, start + brace.start()
    return start, len(text)
