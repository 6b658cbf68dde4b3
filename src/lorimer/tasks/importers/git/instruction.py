"""A mined task's instruction: what to change, without the change itself."""

import html
import re
from collections.abc import Sequence

from lorimer.core.errors import TaskError
from lorimer.tasks.importers.git.fixes import Fix
from lorimer.tasks.importers.git.interface import interface_of

_FEWEST_WORDS = 3
_EMPTY_WORDS = {
    *("add", "and", "bug", "feat", "fix", "fixed", "fixes", "for", "in", "issue", "more", "of", "some"),
    *("test", "tests", "the", "to", "update"),
}
# Such a subject is about something other than the behaviour that changed.
_CHORE = re.compile(
    r"(merge (commit|branch|pull)|revert|bump|release|lint"
    r"|(chore|ci|docs?|tests?|style|build)[:(]|\w+\(tests?\))",
    re.I,
)
_WORDS_THAT_SUFFICE = 30
_MOST_TEST_NAMES = 8
_NUMBERED_CHARACTER = re.compile(r"&#\w+;")  # results.awk has read XML's named ones already.
_IDEOGRAPH = re.compile(r"[\u3040-\u9fff]")
# A shorter line of code, such as `return None`, gives nothing away.
_TELLING_LENGTH = 20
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
_COMMENT = ("#", "//", "/*", "*", '"""', "'''", ">>>")


def describe_from_message(fix: Fix) -> str:
    """Return the commit's message without its trailers, ticket numbers, and sentences that quote the fix."""
    message = _REFERENCE.sub("", _TRAILER.sub("", fix.message.replace("\r\n", "\n")))
    paragraphs = []
    for paragraph in re.split(r"\n\s*(?=\n)", message.strip()):
        sentences = re.split(r"(?<=[.!?])(?=\s+[A-Z])|(?=\n[-*] )", paragraph)
        kept = "".join(sentence for sentence in sentences if _belongs(sentence, fix))
        if kept.strip() and not find_leaked_line(kept, fix):
            paragraphs.append(kept.lstrip("\n").rstrip())
    # The list that a squashed merge leaves is a diary of the work, and does not say what is wanted.
    prose = " ".join(paragraph for paragraph in paragraphs if not paragraph.startswith("* "))
    words = set(re.findall(r"[^\W\d]{2,}", prose.lower())) - _EMPTY_WORDS
    is_short = len(words) < _FEWEST_WORDS and len(_IDEOGRAPH.findall(prose)) < 2 * _FEWEST_WORDS
    if is_short or _CHORE.match(prose):
        raise TaskError("its message says too little to be an instruction")
    return "\n\n".join(paragraphs).strip()


def _belongs(sentence: str, fix: Fix) -> bool:
    return not (_ABOUT_TESTS.match(sentence) or find_leaked_line(sentence, fix))


def find_leaked_line(text: str, fix: Fix) -> str | None:
    """Return a line of code that the fix adds and the text gives away, if there is one."""
    squeezed_text = "".join(text.split())
    for change in fix.code:
        for line in change.added_lines:
            is_code = re.search(r"[=(\[]", line) and not line.startswith(_COMMENT)
            is_telling = is_code and len(line) >= _TELLING_LENGTH and not _DEFINITION.match(line)
            if is_telling and "".join(line.rstrip(":;{").split()) in squeezed_text:
                return line
    return None


def build_instruction(fix: Fix, description: str, repository: str, fail_to_pass: Sequence[str]) -> str:
    parts = [f"The folder /app holds the {repository} repository. Make this change to its code:", description]
    if interface := interface_of(fix):
        parts.append("The tests rely on:\n" + "\n".join(f"- {line}" for line in interface))
    # A terse message often leaves out what the names of its tests tell.
    if len(description.split()) < _WORDS_THAT_SUFFICE and len(fail_to_pass) <= _MOST_TEST_NAMES:
        names = [
            _NUMBERED_CHARACTER.sub(lambda found: html.unescape(found[0]), name) for name in fail_to_pass
        ]
        parts.append("These tests must come to pass:\n" + "\n".join(f"- {name}" for name in names))
    parts.append(
        "Hidden tests will check your work. Leave the existing tests and their configuration as they are."
    )
    return "\n\n".join(parts) + "\n"
