"""This module says what a search looks in, and splits texts and queries into words in the same way.

The index finds the episodes that have all of a query's words. Only their transcripts are then read, to check
that the query stands there as it was typed.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from lorimer.core.images import split_at_images
from lorimer.core.records.texts import EpisodeTexts, TranscriptMessage
from lorimer.core.redaction import mask_secrets

# A search can be limited to one of these sections of an episode's texts.
SECTIONS = {
    "model": "the model's replies",
    "tools": "tool results",
    "prompts": "system and user messages",
    "reward": "the reward's evidence",
}
_SECTION_OF_ROLE = {"assistant": "model", "tool": "tools"}

# Thai, Chinese, Japanese and Korean have few spaces, so each of their characters counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u2e80-\ud7ff"
_WORD = re.compile(rf"[^\W_{_UNSPACED}]+|[{_UNSPACED}]")
# So many words begin with fewer letters than this that the index would be slow, and rule out nothing.
_MIN_PREFIX_LENGTH = 3


def split_into_sections(texts: EpisodeTexts, secrets: Mapping[str, str]) -> dict[str, str]:
    """Return the text of each section, with secrets masked, so that a search cannot find or test for one."""
    pieces: dict[str, list[str]] = {section: [] for section in SECTIONS}
    for message in texts.transcript:
        section = pieces[_SECTION_OF_ROLE.get(message.role, "prompts")]
        section += [message.reasoning, replace_images(message, "\n")]
        for call in message.tool_calls:
            section += [call.name, *list_values(call.arguments)]
        if message.written and message.written != message.text:
            section.append(message.written)

    evidence = texts.evidence
    if evidence:
        explanations = [score.explanation for score in evidence.scores.values()]
        pieces["reward"] += [evidence.problem, evidence.output, evidence.diff, *evidence.tests]
        pieces["reward"] += [*explanations, *evidence.task.values(), evidence.harness_output]

    return {section: mask_secrets("\n".join(filter(None, pieces[section])), secrets) for section in SECTIONS}


def replace_images(message: TranscriptMessage, replacement: str) -> str:
    """Return a message's text without its images' names, which are not words that anyone wrote."""
    if not message.images:
        return message.text
    return replacement.join(text for text, _ in split_at_images(message.text, message.images))


def list_values(value: Any) -> Iterator[str]:
    """Yield the values within a tool call's arguments, without the escapes that JSON would add."""
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from list_values(inner)
    else:
        yield str(value)


def list_distinct_words(text: str) -> str:
    """Return a text's words for the index. Dropping repeats first makes this several times faster."""
    return " ".join(_WORD.findall(" ".join(set(text.split())).lower()))


def build_word_query(query: str) -> str | None:
    """Return an FTS5 query for the words of what was typed, or None if the index cannot narrow it down.

    Words are only letters and digits, and they are quoted, so nothing that was typed acts as an operator.
    """
    lowered = query.lower()
    words = _WORD.findall(lowered)
    terms = [f'"{word}"' for word in words]
    if words and lowered.endswith(words[-1]) and not re.match(f"[{_UNSPACED}]", words[-1]):
        unfinished = terms.pop()
        if len(words[-1]) >= _MIN_PREFIX_LENGTH:
            terms.append(f"{unfinished}*")
    return " ".join(terms) or None


def compile_pattern(query: str) -> re.Pattern[str]:
    """Return a pattern for the query in any case, with any white space between its pieces."""
    return re.compile(r"\s+".join(map(re.escape, query.split())), re.IGNORECASE)
