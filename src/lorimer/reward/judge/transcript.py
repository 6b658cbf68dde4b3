"""This module writes an episode's messages for the judge, as data, within a limit on tokens.

Each message becomes one line of JSON. Its text therefore cannot start a line, or pose as another message.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lorimer.core.images import Image
from lorimer.core.wording import format_count, format_list
from lorimer.gateway.metered import estimate_image_tokens, estimate_tokens
from lorimer.reward.judge.images import choose_images, list_image_urls

_AGENT = "agent"
_KINDS_BY_ROLE = {"assistant": _AGENT, "system": "system", "tool": "tool result"}
# Servers turn text like <|im_end|>, <end_of_turn> or [/INST] into control tokens, even inside a message.
# JSON also leaves three kinds of line break as they are, and half of a surrogate pair cannot be sent.
# A text that names one of the judge's images would bring it in once more.
_NEEDS_ESCAPE = re.compile(
    r"<(?=[^\s<>]{1,80}>)|\[(?=/?[A-Z_]{4,40}\]|image [0-9a-f]{24}\.)|[\x85\u2028\u2029\ud800-\udfff]"
)
_MIN_MESSAGE_CHARACTERS = 200
# The task and the answer keep a character for every eight tokens that the whole transcript may have.
_TOKENS_PER_ESSENTIAL_CHARACTER = 8


@dataclass(frozen=True)
class FittedTranscript:
    """A FittedTranscript is what the judge reads, with counts of what it does not get to read."""

    text: str
    shortened_messages: int
    omitted_messages: int
    images: tuple[Image, ...] = ()  # The text refers to these by their numbers, from 1.
    image_count: int = 0  # how many different images the episode has

    @property
    def tokens(self) -> int:
        return estimate_tokens(self.text) + sum(map(estimate_image_tokens, self.images))

    @property
    def notice(self) -> str:
        """A sentence that says what was left out. It is empty if the transcript is whole."""
        changes = []
        if self.shortened_messages:
            changes.append(f"{format_count(self.shortened_messages, 'message')} shortened")
        if self.omitted_messages:
            changes.append(f"{format_count(self.omitted_messages, 'message')} left out")
        if not changes:
            return ""
        return f"The judge read this transcript with {format_list(changes)} (reward.judge.context_tokens)."


@dataclass(frozen=True)
class _Entry:
    kind: str
    text: str
    images: list[int | None] = field(default_factory=list)  # the number of each, or None if it is not shown


def fit_transcript(
    messages: Sequence[Mapping[str, Any]], max_tokens: int, max_images: int = 0
) -> FittedTranscript:
    """Write OpenAI-style messages in at most about this many tokens, of which images may take half.

    The agent's reasoning is left out.
    """
    urls = [url for message in messages for url in list_image_urls(message)]
    images = choose_images(urls, max_images, max_tokens // 2)
    image_numbers = {url: number for number, url in enumerate(images, 1)}
    entries = [entry for message in messages for entry in _split_message(message, image_numbers)]
    fitted = _fit_entries(entries, max_tokens - sum(map(estimate_image_tokens, images.values())))
    return replace(fitted, images=tuple(images.values()), image_count=len(set(urls)))


def _fit_entries(entries: Sequence[_Entry], max_tokens: int) -> FittedTranscript:
    """Write the entries in at most about this many tokens.

    The longest messages lose their middles first. If that is not enough, whole messages go, from the middle
    of the episode outwards. The task and the agent's last reply always stay.
    """
    essential = _find_essential(entries)
    essential_characters = max_tokens // _TOKENS_PER_ESSENTIAL_CHARACTER
    others = [index for index in range(len(entries)) if index not in essential]

    def write(max_characters: int, omitted_count: int = 0) -> FittedTranscript:
        first_omitted = (len(others) - omitted_count) // 2
        omitted = others[first_omitted : first_omitted + omitted_count]
        limits = [max_characters] * len(entries)
        for index in essential:
            limits[index] = max(max_characters, essential_characters)
        return _write_entries(entries, limits, omitted)

    def fits(transcript: FittedTranscript) -> bool:
        return estimate_tokens(transcript.text) <= max_tokens

    longest = max((len(entry.text) for entry in entries), default=0)
    whole = write(longest)
    if fits(whole):
        return whole

    shortest = min(_MIN_MESSAGE_CHARACTERS, essential_characters)
    lengths = range(longest, shortest - 1, -1)
    position = bisect_left(lengths, True, key=lambda length: fits(write(length)))
    if position < len(lengths):
        return write(lengths[position])

    counts = range(len(others))
    count = bisect_left(counts, True, key=lambda count: fits(write(shortest, count)))
    return write(shortest, count)


def _split_message(message: Mapping[str, Any], image_numbers: Mapping[str, int]) -> Iterator[_Entry]:
    calls = message.get("tool_calls", [])
    text = message["content"]
    if not isinstance(text, str):
        text = "".join(part.get("text", "[image]") for part in text)
    if text or not calls:
        images = [image_numbers.get(url) for url in list_image_urls(message)]
        yield _Entry(_KINDS_BY_ROLE.get(message["role"], "user"), text, images)
    for call in calls:
        yield _Entry("agent's tool call", f"{call['function']['name']} {call['function']['arguments']}")


def _find_essential(entries: Sequence[_Entry]) -> set[int]:
    """Return the positions of the last thing that the user said before the agent began, and of the answer."""
    replies = [index for index, entry in enumerate(entries) if entry.kind.startswith(_AGENT)]
    opening = entries[: replies[0]] if replies else entries
    requests = [index for index, entry in enumerate(opening) if entry.kind == "user"]
    return {*requests[-1:], *replies[-1:]}


def _write_entries(
    entries: Sequence[_Entry], limits: Sequence[int], omitted: Sequence[int]
) -> FittedTranscript:
    omitted_set = set(omitted)
    lines = []
    shortened_count = 0
    for index, (entry, limit) in enumerate(zip(entries, limits, strict=True)):
        if index in omitted_set:
            if index == omitted[0]:
                lines.append(_write_line({"messages_left_out": len(omitted)}))
        elif len(entry.text) > limit:
            shortened_count += 1
            lines.append(_write_line(_shorten(entry, limit) | _describe_images(entry)))
        else:
            lines.append(_write_line({"from": entry.kind, "text": entry.text} | _describe_images(entry)))
    return FittedTranscript("\n".join(lines), shortened_count, len(omitted))


def _describe_images(entry: _Entry) -> dict[str, object]:
    """Return the key that lists a message's images. A text therefore cannot pretend to have one."""
    return {"images": [number or "not shown" for number in entry.images]} if entry.images else {}


def _shorten(entry: _Entry, limit: int) -> dict[str, object]:
    """Keep a message's two ends. The gap has a key of its own, so that a text cannot pretend to have one."""
    half = limit // 2
    return {
        "from": entry.kind,
        "text_start": entry.text[:half],
        "characters_left_out": len(entry.text) - 2 * half,
        "text_end": entry.text[len(entry.text) - half :],
    }


def _write_line(values: Mapping[str, object]) -> str:
    line = json.dumps(values, ensure_ascii=False)
    return _NEEDS_ESCAPE.sub(lambda found: f"\\u{ord(found[0]):04x}", line)
