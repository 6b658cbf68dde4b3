"""This module splits a reply's text into reasoning, content and tool calls, and writes such text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lorimer.gateway.conversation import Message, Tool, find_tool
from lorimer.gateway.formats.base import CallMatch, ToolFormat
from lorimer.gateway.formats.fenced import Fenced
from lorimer.gateway.formats.native import OPEN_CALL, Llama

THINK = "<think>"
END_THINK = "</think>"


@dataclass(frozen=True)
class ReplyFormat:
    """A ReplyFormat describes how one model lays out its replies.

    For a model that reasons, `thinking` holds the text that goes before and after the reasoning.
    `starts_thinking` is true if the prompt itself ends in the tag that opens the reasoning.
    """

    tool_format: ToolFormat
    thinking: tuple[str, str] | None = None
    starts_thinking: bool = False

    @property
    def start_of_reasoning(self) -> str:
        opening_tag = self.thinking[0].strip() if self.thinking else ""
        return opening_tag or THINK

    @property
    def end_of_reasoning(self) -> str:
        return self.thinking[1].strip() if self.thinking else END_THINK

    @property
    def tool_parser(self) -> str:
        """The name of vLLM's parser for these calls, or "fenced"."""
        return self.tool_format.name

    @property
    def reasoning_parser(self) -> str | None:
        """The name of vLLM's parser for this reasoning."""
        if self.thinking is None:
            return None
        return "glm45" if self.tool_parser.startswith("glm") else "qwen3"

    def read(
        self, text: str, tools: Sequence[Tool], max_calls: int | None = None, truncated: bool = False
    ) -> Message:
        """Parse a sampled reply. Any calls beyond `max_calls` stay in its content as text."""
        callable_tools = () if max_calls == 0 else tools
        reasoning, answer = self._split_reasoning(text, callable_tools, truncated)
        matches = self._find_calls(answer, tools)[:max_calls]

        content = _remove_calls(answer, matches) if matches else answer
        calls = tuple(match.call for match in matches)
        return Message("assistant", content, calls, reasoning.strip(), written=text, truncated=truncated)

    def write(self, message: Message, tools: Sequence[Tool]) -> str:
        """Return the text that the model would have sampled for a message."""
        if isinstance(self.tool_format, Fenced) and tools:
            message = replace(message, content=self.tool_format.remove_labels(message.content))
        answer = self.write_without_reasoning(message, tools)
        if self.thinking is None:
            return answer
        opening, closing = self.thinking
        return opening + message.reasoning + closing + answer

    def write_without_reasoning(self, message: Message, tools: Sequence[Tool]) -> str:
        calls = [self.tool_format.write(call, tools) for call in message.calls]
        if calls and isinstance(self.tool_format, Llama):
            return "\n".join(calls)  # Llama's calls count only at the start of a reply.
        return "\n".join(filter(None, [message.content, *calls]))

    def _split_reasoning(self, text: str, tools: Sequence[Tool], truncated: bool) -> tuple[str, str]:
        """Return the reasoning, and the answer that follows it.

        A call within closed reasoning is only a draft. But models also go from a thought straight to their
        call, and close the reasoning late or never.
        """
        if not self.starts_thinking and not text.lstrip().startswith(self.start_of_reasoning):
            return "", text
        text = text.lstrip().removeprefix(self.start_of_reasoning)
        reasoning, is_closed, answer = text.partition(self.end_of_reasoning)
        answer = answer.lstrip()
        if answer and not self._is_inside_last_call(len(reasoning), text, tools):
            return reasoning, answer

        thought = text if answer else reasoning
        calls_start, calls_end = self._locate_last_calls(thought, tools)
        after_calls = thought[calls_end:].strip()
        # A thought that went on after its calls, until it was closed or cut, had only drafted them.
        went_on = bool(after_calls) and not after_calls.startswith(OPEN_CALL)
        is_closed_without_answer = bool(is_closed) and not answer
        if went_on and (truncated or is_closed_without_answer):
            return thought, ""
        return thought[:calls_start], thought[calls_start:]

    def _is_inside_last_call(self, position: int, text: str, tools: Sequence[Tool]) -> bool:
        """Say whether the tag at `position` is only part of an argument, such as a file that is written."""
        start, end = self._locate_last_calls(text, tools)
        return start < position < end and not self._find_calls(text[position:], tools)

    def _locate_last_calls(self, thought: str, tools: Sequence[Tool]) -> tuple[int, int]:
        """Return the span of the last calls that only whitespace separates, or an empty span at the end."""
        matches = self._find_calls(thought, tools)
        if isinstance(self.tool_format, Fenced):
            # Any labelled block would be a call, and thoughts often hold code samples.
            matches = [match for match in matches if find_tool(match.call.name, tools)]
        if not matches:
            return len(thought), len(thought)

        start = matches[-1].start
        for earlier in reversed(matches[:-1]):
            if thought[earlier.end : start].strip():
                break
            start = earlier.start
        return start, matches[-1].end

    def _find_calls(self, text: str, tools: Sequence[Tool]) -> list[CallMatch]:
        """Find the calls in a text, except those that are quoted inside another call's argument."""
        if not tools:
            return []
        matches: list[CallMatch] = []
        for match in self.tool_format.find(text, tools):
            if not matches or match.start >= matches[-1].end:
                matches.append(match)
        return matches


def _remove_calls(text: str, matches: Sequence[CallMatch]) -> str:
    """Return the text around the calls, with each stretch of it on a line of its own."""
    pieces = []
    position = 0
    for match in matches:
        pieces.append(text[position : match.start].strip())
        position = match.end
    pieces.append(text[position:].strip())
    return "\n".join(filter(None, pieces))
