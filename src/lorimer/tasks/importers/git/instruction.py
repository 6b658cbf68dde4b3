"""This module writes the instruction of a task that is made from a commit, without giving away the fix."""

import html
import re
from collections.abc import Sequence

from lorimer.core.errors import TaskError
from lorimer.tasks.importers.git.fixes import Fix
from lorimer.tasks.importers.git.interface import describe_interface

_MIN_MEANINGFUL_WORDS = 3
_FILLER_WORDS = {
    *("add", "and", "bug", "feat", "fix", "fixed", "fixes", "for", "in", "issue", "more", "of", "some"),
    *("test", "tests", "the", "to", "update"),
}
# Such a subject is about something other than the behaviour that changed.
_CHORE = re.compile(
    r"(merge (commit|branch|pull)|revert|bump|release|lint"
    r"|(chore|ci|docs?|tests?|style|build)[:(]|\w+\(tests?\))",
    re.I,
)
# A shorter description is followed by the names of the failing tests, if there are few of them.
_MIN_WORDS_WITHOUT_TEST_NAMES = 30
_MAX_TEST_NAMES = 8
_CHARACTER_REFERENCE = re.compile(r"&#\w+;")  # results.awk has already decoded XML's named entities.
_IDEOGRAPH = re.compile(r"[\u3040-\u9fff]")
# A shorter line of code, such as `return None`, gives nothing away.
_MIN_LEAKED_LINE_LENGTH = 20
_TRAILER = re.compile(r"^([A-Z]\w*(-\w+)+: .*|\(cherry picked from .*|-{3,}|.*Generated with \[.*)$", re.M)
_TICKET = r"(?:[\w./-]*#\d+|https?://\S+/(?:issues|pull)/\d+\S*)"
_REFERENCE = re.compile(
    rf"\s*\((?:\w+:? )?{_TICKET}\)|^(?:fix(?:es|ed)?|close[sd]?|resolve[sd]?|refs?|see):? +{_TICKET}\.?$",
    re.I | re.M,
)
# The agent is not asked for tests. Only a sentence that follows another matches, so a subject line stays.
_ABOUT_TESTS = re.compile(
    r"\s+([-*] )?(also )?"
    r"((add(s|ed)?|includes?|pinned by) ([\w-]+ ){0,3}(doc)?test|(regression )?tests? (add|cover))",
    re.I,
)
_DEFINITION = re.compile(r"(async |export )*(def|class|function|func|fn) ")
_COMMENT_STARTS = ("#", "//", "/*", "*", '"""', "'''", ">>>")


def describe_from_message(fix: Fix) -> str:
    """Return the commit's message without its trailers, ticket numbers, and sentences that quote the fix.

    Raise TaskError if what remains does not say what is wanted.
    """
    message = _REFERENCE.sub("", _TRAILER.sub("", fix.message.replace("\r\n", "\n")))
    paragraphs = []
    for paragraph in re.split(r"\n\s*(?=\n)", message.strip()):
        sentences = re.split(r"(?<=[.!?])(?=\s+[A-Z])|(?=\n[-*] )", paragraph)
        kept = "".join(sentence for sentence in sentences if _may_be_shown(sentence, fix))
        if kept.strip() and not find_leaked_line(kept, fix):
            paragraphs.append(kept.lstrip("\n").rstrip())

    # The list that a squashed merge leaves is a diary of the work, and does not say what is wanted.
    prose = " ".join(paragraph for paragraph in paragraphs if not paragraph.startswith("* "))
    words = set(re.findall(r"[^\W\d]{2,}", prose.lower())) - _FILLER_WORDS
    has_enough_words = len(words) >= _MIN_MEANINGFUL_WORDS
    has_enough_ideographs = len(_IDEOGRAPH.findall(prose)) >= 2 * _MIN_MEANINGFUL_WORDS
    if not (has_enough_words or has_enough_ideographs) or _CHORE.match(prose):
        raise TaskError("its message says too little to be an instruction")
    return "\n\n".join(paragraphs).strip()


def _may_be_shown(sentence: str, fix: Fix) -> bool:
    return not (_ABOUT_TESTS.match(sentence) or find_leaked_line(sentence, fix))


def find_leaked_line(text: str, fix: Fix) -> str | None:
    """Return a line of code that the fix adds and the text gives away, if there is one."""
    text_without_spaces = "".join(text.split())
    for change in fix.code:
        for line in change.added_lines:
            is_code = re.search(r"[=(\[]", line) and not line.startswith(_COMMENT_STARTS)
            is_revealing = is_code and len(line) >= _MIN_LEAKED_LINE_LENGTH and not _DEFINITION.match(line)
            if is_revealing and "".join(line.rstrip(":;{").split()) in text_without_spaces:
                return line
    return None


def build_instruction(fix: Fix, description: str, repository: str, fail_to_pass: Sequence[str]) -> str:
    """Return the whole instruction: the description, and the names that the hidden tests rely on."""
    parts = [f"The folder /app holds the {repository} repository. Make this change to its code:", description]
    interface = describe_interface(fix)
    if interface:
        parts.append("The tests rely on:\n" + "\n".join(f"- {line}" for line in interface))

    # A terse message often leaves out what the names of its tests tell.
    if len(description.split()) < _MIN_WORDS_WITHOUT_TEST_NAMES and len(fail_to_pass) <= _MAX_TEST_NAMES:
        names = [
            _CHARACTER_REFERENCE.sub(lambda match: html.unescape(match[0]), name) for name in fail_to_pass
        ]
        parts.append("These tests must come to pass:\n" + "\n".join(f"- {name}" for name in names))

    parts.append(
        "Hidden tests will check your work. Leave the existing tests and their configuration as they are."
    )
    return "\n\n".join(parts) + "\n"
