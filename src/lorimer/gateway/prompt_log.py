"""This module records each model call's prompt as text, so that people can read it without the tokenizer.

The chat template has already rendered that text, so nothing is decoded. A harness that rewrites its history
sends much the same text again and again. Text is therefore kept in pieces, and equal pieces are kept once.
"""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import orjson

from lorimer.core.records.texts import CutBy, LoggedCall, PromptLog, ToolDefinition
from lorimer.gateway.conversation import Reply, Request
from lorimer.gateway.history import HistoryMatch

# A piece ends with the line that makes it this long, or sooner, after one in so many lines.
_FULL_PIECE_CHARACTERS = 1000
_LINES_PER_PIECE = 16


@dataclass(frozen=True, slots=True)
class _Entry:
    parent: int | None
    purpose: str
    tools: bytes
    pieces: tuple[str, ...]
    reply_text: str
    prompt_tokens: int
    reply_tokens: int
    cut_by: CutBy | None


class PromptRecorder:
    """A PromptRecorder notes what the model was shown in each call of one conversation."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []
        self._pieces: dict[str, str] = {}
        self._tool_lists: dict[bytes, bytes] = {}

    def add(
        self,
        request: Request,
        match: HistoryMatch,
        reply: Reply,
        cut_by: CutBy | None,
        added_text: str = "",
        reply_text: str = "",
    ) -> None:
        """Note a call. `added_text` follows its parent's reply. An external model gives neither text."""
        if isinstance(match.origin, bytes):
            tools = self._tool_lists.setdefault(match.origin, match.origin)
        else:
            parent = self.entries[match.origin]
            tools = parent.tools
            added_text = parent.reply_text + added_text

        pieces = tuple(self._pieces.setdefault(piece, piece) for piece in split_into_pieces(added_text))
        self.entries.append(
            _Entry(
                parent=match.parent,
                purpose=request.purpose,
                tools=tools,
                pieces=pieces,
                reply_text=reply_text,
                prompt_tokens=reply.prompt_tokens,
                reply_tokens=reply.completion_tokens,
                cut_by=cut_by,
            )
        )


def build_prompt_log(recorders: Sequence[PromptRecorder]) -> PromptLog:
    """Join the conversations of a task's steps into the log that is stored with the episode."""
    piece_numbers: dict[str, int] = {}
    tool_list_numbers: dict[bytes, int] = {}
    calls: list[LoggedCall] = []
    for recorder in recorders:
        offset = len(calls)
        for entry in recorder.entries:
            calls.append(
                LoggedCall(
                    parent=None if entry.parent is None else entry.parent + offset,
                    purpose=entry.purpose,
                    tool_list=tool_list_numbers.setdefault(entry.tools, len(tool_list_numbers)),
                    pieces=[piece_numbers.setdefault(piece, len(piece_numbers)) for piece in entry.pieces],
                    prompt_tokens=entry.prompt_tokens,
                    reply_tokens=entry.reply_tokens,
                    cut_by=entry.cut_by,
                )
            )
    tool_lists = [_read_tools(tools) for tools in tool_list_numbers]
    return PromptLog(calls=calls, pieces=list(piece_numbers), tool_lists=tool_lists)


def split_into_pieces(text: str) -> Iterator[str]:
    """Split text after certain lines. Their content chooses most of them, so an edit changes few pieces."""
    start = 0
    position = 0
    for line in text.splitlines(keepends=True):
        position += len(line)
        if position - start >= _FULL_PIECE_CHARACTERS or _is_chosen(line):
            yield text[start:position]
            start = position
    if start < len(text):
        yield text[start:]


def _is_chosen(line: str) -> bool:
    return zlib.crc32(line.encode(errors="replace")) % _LINES_PER_PIECE == 0


def _read_tools(serialised: bytes) -> list[ToolDefinition]:
    """Read a list of tools in the form in which a `History` keeps it."""
    return [
        ToolDefinition(name=name, description=description, parameters=orjson.dumps(schema).decode())
        for name, description, schema in orjson.loads(serialised)
    ]
