"""A reply's text, to and from its reasoning, words and tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lorimer.gateway.conversation import Message, Tool, ToolCall, find_tool
from lorimer.gateway.formats.base import Found, ToolFormat
from lorimer.gateway.formats.fenced import Fenced
from lorimer.gateway.formats.native import OPEN_CALL, Llama

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class ReplyFormat:
    """`thinking` is what goes before and after the reasoning, for a model that reasons.

    With `starts_thinking`, the prompt itself ends in the tag that opens it.
    """

    tool_format: ToolFormat
    thinking: tuple[str, str] | None = None
    starts_thinking: bool = False

    @property
    def start_of_reasoning(self) -> str:
        return (self.thinking[0].strip() if self.thinking else "") or THINK

    @property
    def end_of_reasoning(self) -> str:
        return self.thinking[1].strip() if self.thinking else END_THINK

    @property
    def tool_parser(self) -> str:
        """vLLM's name for its parser of these calls, or "fenced"."""
        return self.tool_format.name

    @property
    def reasoning_parser(self) -> str | None:
        """vLLM's name for its parser of this reasoning."""
        if self.thinking is None:
            return None
        return "glm45" if self.tool_parser.startswith("glm") else "qwen3"

    def read(
        self, text: str, tools: Sequence[Tool], max_calls: int | None = None, truncated: bool = False
    ) -> Message:
        reasoning, said = self._split(text, tools if max_calls != 0 else (), truncated)
        calls: list[ToolCall] = []
        words: list[str] = []
        position = 0
        for (start, end), call in self._calls_in(said, tools)[:max_calls]:
            words.append(said[position:start].strip())
            calls.append(call)
            position = end
        content = "\n".join(filter(None, [*words, said[position:].strip()])) if calls else said
        return Message(
            "assistant", content, tuple(calls), reasoning.strip(), written=text, truncated=truncated
        )

    def write(self, message: Message, tools: Sequence[Tool]) -> str:
        """What the model would have sampled to say this."""
        if isinstance(self.tool_format, Fenced) and tools:
            message = replace(message, content=self.tool_format.as_prose(message.content))
        said = self.write_without_reasoning(message, tools)
        return said if self.thinking is None else message.reasoning.join(self.thinking) + said

    def write_without_reasoning(self, message: Message, tools: Sequence[Tool]) -> str:
        calls = [self.tool_format.write(call, tools) for call in message.calls]
        calls_stand_alone = calls and isinstance(self.tool_format, Llama)
        return "\n".join(calls if calls_stand_alone else filter(None, [message.content, *calls]))

    def _split(self, text: str, tools: Sequence[Tool], truncated: bool) -> tuple[str, str]:
        """Separate the reasoning from the rest.

        A call within closed reasoning is only a draft. But models also go from a thought straight to
        their call, and close the reasoning late or never.
        """
        if not self.starts_thinking and not text.lstrip().startswith(self.start_of_reasoning):
            return "", text
        text = text.lstrip().removeprefix(self.start_of_reasoning)
        reasoning, is_closed, said = text.partition(self.end_of_reasoning)
        said = said.lstrip()
        if said and not self._is_in_the_last_call(len(reasoning), text, tools):
            return reasoning, said

        thought = text if said else reasoning
        start, end = self._last_calls(thought, tools)
        after_calls = thought[end:].strip()
        # A thought that went on after its calls, until it was closed or cut, had only drafted them.
        went_on = bool(after_calls) and not after_calls.startswith(OPEN_CALL)
        if went_on and (truncated or (is_closed and not said)):
            return thought, ""
        return thought[:start], thought[start:]

    def _is_in_the_last_call(self, position: int, text: str, tools: Sequence[Tool]) -> bool:
        """Say whether the tag at `position` is only part of an argument, such as a file that is written."""
        start, end = self._last_calls(text, tools)
        return start < position < end and not self._calls_in(text[position:], tools)

    def _last_calls(self, thought: str, tools: Sequence[Tool]) -> tuple[int, int]:
        """Return the span of the last calls that only whitespace separates, or an empty span at the end."""
        found = self._calls_in(thought, tools)
        if isinstance(self.tool_format, Fenced):
            # Any labelled block would be a call, and thoughts often hold code samples.
            found = [(span, call) for span, call in found if find_tool(call.name, tools)]
        if not found:
            return len(thought), len(thought)
        start, end = found[-1][0]
        for (earlier_start, earlier_end), _ in reversed(found[:-1]):
            if thought[earlier_end:start].strip():
                break
            start = earlier_start
        return start, end

    def _calls_in(self, text: str, tools: Sequence[Tool]) -> list[Found]:
        """Find the calls, but not one that is quoted inside another's argument."""
        calls: list[Found] = []
        position = 0
        for (start, end), call in self.tool_format.find(text, tools) if tools else ():
            if start >= position:
                calls.append(((start, end), call))
                position = end
        return calls
