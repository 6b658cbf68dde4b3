"""This module picks the few words by which a list shows what an episode was about."""

import re
from collections.abc import Mapping
from itertools import takewhile
from typing import NamedTuple

from lorimer.core.records.texts import EpisodeTexts
from lorimer.core.redaction import mask_secrets
from lorimer.core.terminal import escape_unprintable
from lorimer.watch.reading.words import list_values, replace_images

_MAX_CHARACTERS = 160
# Harnesses such as Claude Code put tagged notes of their own before the task's instruction.
_LEADING_NOTES = re.compile(r"\A(\s*<([\w-]+)>.*?</\2>)+", re.DOTALL)


class Preview(NamedTuple):
    """A Preview has the start of what the model was asked, of its last tool call, and of its answer."""

    prompt: str = ""
    call: str = ""
    answer: str = ""


def make_preview(texts: EpisodeTexts, secrets: Mapping[str, str]) -> Preview:
    opening = takewhile(lambda message: message.role != "assistant", texts.transcript)
    requests = [replace_images(message, " [image] ") for message in opening if message.role == "user"]
    prompt = " ".join(_LEADING_NOTES.sub("", request) for request in requests)

    replies = [message for message in texts.transcript if message.role == "assistant"]
    calls = [call for reply in replies for call in reply.tool_calls]
    call = " ".join([f"{calls[-1].name}:", *list_values(calls[-1].arguments)]) if calls else ""
    answer = replies[-1].text if replies else ""
    return Preview(*(_shorten(text, secrets) for text in (prompt, call, answer)))


def _shorten(text: str, secrets: Mapping[str, str]) -> str:
    """Mask the text first, since a secret that has been cut may not be recognised."""
    masked = mask_secrets(text, secrets)
    return escape_unprintable(" ".join(masked.split())[:_MAX_CHARACTERS])
