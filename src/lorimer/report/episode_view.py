"""This module turns a stored episode into the data that `scripts/episode.js` draws.

The report and `lorimer watch` both show an episode this way. A view is plain JSON, without secrets, and of a
bounded size. Each of its texts is a list of pieces, in which `{"left_out": N}` stands for N characters,
and `{"image": NAME}` for an image.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import orjson

from lorimer.core.images import split_at_images
from lorimer.core.records.episodes import EpisodeSummary
from lorimer.core.records.texts import (
    CutBy,
    EpisodeTexts,
    Evidence,
    LoggedCall,
    PromptLog,
    ToolDefinition,
    TranscriptMessage,
)
from lorimer.core.redaction import collect_episode_secrets, mask_secrets
from lorimer.core.wording import format_count
from lorimer.evaluation.batch_scores import EpisodeScore
from lorimer.gateway.prompt_log import split_into_pieces
from lorimer.reward.conversation import find_final_answer

Json = dict[str, Any]
Piece = str | dict[str, int] | dict[str, str]

_MAX_NAME_CHARACTERS = 200
_MAX_TOOL_CALLS = 50
_MAX_ARGUMENTS = 30
_MAX_CACHED_CHARACTERS = 10_000
_MIN_CHARACTERS_BETWEEN_IMAGES = 200

_CUT_REASONS: Mapping[CutBy, str] = {
    "reply_tokens": "it reached the limit for one reply, episode.reply_tokens",
    "context_tokens": "the conversation filled the context, episode.context_tokens",
    "max_tokens": "the episode used up its budget of tokens, episode.max_tokens",
    "harness": "the harness asked for no more than that in its request",
    "server": "the model's server stopped it, before it reached any limit of Lorimer's",
}
_UNKNOWN_CUT_REASON = "it reached a limit on tokens. This run did not record which one"


@dataclass(frozen=True)
class ViewLimits:
    """These limits bound a view's size. The defaults suit a page that loads one episode at a time.

    The opening is what a harness sends first: the system prompt, the tools and the first rendered prompt.
    """

    messages: int = 2000
    tests: int = 1000
    text_characters: int = 200_000
    transcript_characters: int = 2_000_000
    opening_characters: int = 1_000_000
    later_prompt_characters: int = 3_000_000


_DEFAULT_LIMITS = ViewLimits()


def build_episode_view(
    summary: EpisodeScore | EpisodeSummary, texts: EpisodeTexts, limits: ViewLimits = _DEFAULT_LIMITS
) -> Json:
    """Return the data of an episode's view, with the fields of its score at the top level."""
    builder = _ViewBuilder(texts, limits)
    return {
        **summary.model_dump(include=set(EpisodeScore.model_fields)),
        "evidence": builder.describe_evidence(texts.evidence, summary.ending) if texts.evidence else None,
        "images": texts.list_image_names(),
        "messages": builder.describe_transcript(),
        "prompts": builder.describe_prompts(texts.prompt_log) if texts.prompt_log else None,
    }


class _ViewBuilder:
    def __init__(self, texts: EpisodeTexts, limits: ViewLimits) -> None:
        self._transcript = texts.transcript
        self._calls = texts.prompt_log.calls if texts.prompt_log else []
        self._images = set(texts.list_image_names())
        self._limits = limits
        self._secrets = tuple(collect_episode_secrets().items())  # The first release stored them unmasked.

    def describe_evidence(self, evidence: Evidence, ending: str) -> Json:
        tests = list(evidence.tests.items())[: self._limits.tests]
        limit = self._limits.text_characters
        sources = [
            {
                "name": name,
                "value": score.value,
                "weight": score.weight,
                "parts": self._list_parts(score.parts),
                "explanation": self._shorten(score.explanation, limit),
            }
            for name, score in evidence.scores.items()
        ]
        final_answer = find_final_answer(self._transcript, ending)
        fields = evidence.task.items() if sources else ()  # The tests never see them.
        return {
            "problem": self._mask(evidence.problem),
            "sources": sources,
            "test_parts": self._list_parts(evidence.parts),
            "final_answer": self._shorten(final_answer, limit) if sources else None,
            "task_fields": [[self._mask(name), self._shorten(value, limit)] for name, value in fields],
            "tests": [[self._mask(name), result] for name, result in tests],
            "tests_left_out": evidence.tests_left_out + len(evidence.tests) - len(tests),
            "output": self._shorten(evidence.output, self._limits.transcript_characters),
            "harness_output": self._shorten(evidence.harness_output, limit),
            "diff": self._shorten(evidence.diff, self._limits.transcript_characters),
        }

    def describe_transcript(self) -> list[Json]:
        """Describe each message, leaving out the middle of whatever is too long."""
        transcript = self._transcript
        half = self._limits.messages // 2
        left_out = range(half, len(transcript) - half)
        shown = [message for index, message in enumerate(transcript) if index not in left_out]
        limit = self._choose_text_limit(shown[1:] if shown and shown[0].role == "system" else shown)

        described: list[Json] = []
        tool_names: dict[str, str] = {}
        replies = 0
        for index, message in enumerate(transcript):
            tool_names |= {call.id: call.name for call in message.tool_calls}
            replies += message.role == "assistant"
            if index in left_out:
                if index == left_out.start:
                    described.append({"role": "gap", "count": len(left_out)})
            elif message.role == "assistant":
                described.append(self._describe_reply(message, replies, limit))
            elif index == 0 and message.role == "system":
                described.append({"role": "system", "text": self._split_opening(message.text)})
            else:
                text = self._shorten_around_images(message.text, message.images, limit)
                tool = self._mask_name(tool_names.get(message.answers, "")) if message.answers else ""
                described.append({"role": message.role, "text": text, "tool": tool})
        return described

    def describe_prompts(self, log: PromptLog) -> Json:
        """Describe the log of prompts. Its pieces are whole until a limit is reached, and then left out.

        A piece that has images becomes a list of pieces.
        """
        limits = self._limits
        opening = set(log.calls[0].pieces) if log.calls else set()
        room = {True: limits.opening_characters, False: limits.later_prompt_characters}
        pieces: list[Piece | list[Piece]] = []
        for number, piece in enumerate(log.pieces):
            is_opening = number in opening
            room[is_opening] -= len(piece)
            if room[is_opening] < 0:
                pieces.append({"left_out": len(piece)})
            elif self._has_image(piece):
                pieces.append(self._shorten_around_images(piece, self._images, len(piece)))
            else:
                pieces.append(self._mask(piece))

        return {
            "pieces": pieces,
            "calls": [call.model_dump(exclude={"cut_by"}) for call in log.calls],
            "tool_lists": self._describe_tool_lists(log.tool_lists),
        }

    def _describe_tool_lists(self, tool_lists: Sequence[Sequence[ToolDefinition]]) -> list[list[Json]]:
        room = self._limits.opening_characters
        described: list[list[Json]] = []
        for tools in tool_lists:
            described.append([])
            for tool in tools:
                description = self._shorten(tool.description, max(room, 0))
                room -= len(tool.description)
                parameters = self._shorten(_indent_json(tool.parameters), max(room, 0))
                room -= len(tool.parameters)
                name = self._mask_name(tool.name)
                described[-1].append({"name": name, "description": description, "parameters": parameters})
        return described

    def _describe_reply(self, message: TranscriptMessage, number: int, limit: int) -> Json:
        tool_calls = [
            {
                "name": self._mask_name(call.name),
                "arguments": [
                    [self._mask_name(name), self._shorten(text, limit)]
                    for name, text in _list_arguments(call.arguments)
                ],
            }
            for call in message.tool_calls[:_MAX_TOOL_CALLS]
        ]
        is_logged = message.call is not None and message.call < len(self._calls)
        logged_call = self._calls[message.call] if message.call is not None and is_logged else None
        return {
            "role": "assistant",
            "number": number,
            "is_side": message.is_side,
            "call": message.call if is_logged else None,
            "reasoning": self._shorten(message.reasoning, limit),
            "text": self._shorten(message.text, limit),
            "tool_calls": tool_calls,
            "tool_calls_left_out": len(message.tool_calls) - len(tool_calls),
            "written": self._shorten(_get_raw_reply(message), limit),
            "cut": _explain_cut(logged_call) if message.truncated else "",
        }

    def _choose_text_limit(self, messages: Sequence[TranscriptMessage]) -> int:
        """Return a length to which texts can be cut so that together they fit in the transcript's limit."""
        lengths = [len(text) for message in messages for text in _list_texts(message)]
        limit = self._limits.text_characters
        while sum(min(length, limit) for length in lengths) > self._limits.transcript_characters:
            limit = limit * 3 // 4
        return limit

    def _split_opening(self, text: str) -> list[Piece]:
        """Return a system prompt in pieces, so that the episodes of a report can share most of them."""
        if len(text) > self._limits.opening_characters:
            return self._shorten(text, self._limits.opening_characters)
        return list(split_into_pieces(self._mask(text)))

    def _has_image(self, text: str) -> bool:
        return bool(self._images) and any(name for _, name in split_at_images(text, self._images))

    def _shorten_around_images(self, text: str, names: Collection[str], limit: int) -> list[Piece]:
        """Return a text with all its images. The stretches between them share the limit."""
        stretches = list(split_at_images(text, names))
        if len(text) > limit:
            limit = max(limit // len(stretches), min(limit, _MIN_CHARACTERS_BETWEEN_IMAGES))
        pieces: list[Piece] = []
        for stretch, name in stretches:
            pieces += self._shorten(stretch, limit)
            if name:
                pieces.append({"image": name})
        return pieces

    def _shorten(self, text: str, limit: int) -> list[Piece]:
        text = self._mask(text)
        if len(text) <= limit:
            return [text] if text else []
        half = limit // 2
        return [text[:half], {"left_out": len(text) - 2 * half}, text[len(text) - half :]]

    def _list_parts(self, parts: Mapping[str, float]) -> list[tuple[str, float]]:
        return [(self._mask_name(name), value) for name, value in parts.items()]

    def _mask_name(self, name: str) -> str:
        name = self._mask(name)
        return name if len(name) <= _MAX_NAME_CHARACTERS else f"{name[:_MAX_NAME_CHARACTERS]}…"

    def _mask(self, text: str) -> str:
        if len(text) > _MAX_CACHED_CHARACTERS:
            return mask_secrets(text, dict(self._secrets))
        return _mask_with_cache(text, self._secrets)


@lru_cache(maxsize=2048)
def _mask_with_cache(text: str, secrets: tuple[tuple[str, str], ...]) -> str:
    """Mask a text. The episodes of one harness share most of their prompts, so the result is remembered."""
    return mask_secrets(text, dict(secrets))


def _explain_cut(call: LoggedCall | None) -> str:
    if call is None or call.cut_by is None:
        return f"This reply was cut off, because {_UNKNOWN_CUT_REASON}."
    length = format_count(call.reply_tokens, "token")
    return f"This reply was cut off after {length}, because {_CUT_REASONS[call.cut_by]}."


def _get_raw_reply(message: TranscriptMessage) -> str:
    """Return what the model wrote, or nothing if that is just the reply's text."""
    written = message.written or ""
    return "" if written.strip() == message.text.strip() else written


def _list_texts(message: TranscriptMessage) -> Iterator[str]:
    yield from (message.text, message.reasoning, _get_raw_reply(message))
    for call in message.tool_calls[:_MAX_TOOL_CALLS]:
        yield from (text for _, text in _list_arguments(call.arguments))


def _list_arguments(arguments: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return each argument's name and text. A string is not quoted, so a command or a file reads as it is."""
    if len(arguments) > _MAX_ARGUMENTS:
        return [("all arguments", json.dumps(arguments, ensure_ascii=False))]
    return [
        (name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for name, value in arguments.items()
    ]


@lru_cache(maxsize=256)
def _indent_json(text: str) -> str:
    return orjson.dumps(orjson.loads(text), option=orjson.OPT_INDENT_2).decode()
