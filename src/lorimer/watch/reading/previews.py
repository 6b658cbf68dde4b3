"""This module picks the two lines by which a list shows what an episode was about."""

from collections.abc import Mapping
from typing import NamedTuple

from lorimer.core.records import EpisodeTexts, TranscriptMessage
from lorimer.core.redaction import mask_secrets
from lorimer.core.terminal import escape_unprintable
from lorimer.watch.reading.words import list_values

_MAX_CHARACTERS = 200


class Preview(NamedTuple):
    """A Preview has the start of what the model was asked, and of its last reply."""

    prompt: str
    reply: str


def make_preview(texts: EpisodeTexts, secrets: Mapping[str, str]) -> Preview:
    prompt = ""
    for message in texts.transcript:
        if message.role == "assistant":
            break
        if message.role == "user":  # A harness may put messages of its own before the task's.
            prompt = message.text

    replies = [message for message in texts.transcript if message.role == "assistant"]
    reply = _describe_reply(replies[-1]) if replies else ""
    return Preview(_shorten(prompt, secrets), _shorten(reply, secrets))


def _describe_reply(reply: TranscriptMessage) -> str:
    calls = [f"{call.name}: {' '.join(list_values(call.arguments))}" for call in reply.tool_calls]
    return " ".join([reply.text, *calls])


def _shorten(text: str, secrets: Mapping[str, str]) -> str:
    """Mask the text first, since a secret that has been cut may not be recognised."""
    masked = mask_secrets(text, secrets)
    return escape_unprintable(" ".join(masked.split())[:_MAX_CHARACTERS])
