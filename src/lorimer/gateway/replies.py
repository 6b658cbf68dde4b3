"""A reply's text, to and from its reasoning, words and tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lorimer.gateway.conversation import Message, Tool, ToolCall
from lorimer.gateway.formats.base import ToolFormat
from lorimer.gateway.formats.fenced import Fenced
from lorimer.gateway.formats.native import Llama

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class ReplyFormat:
    """`thinking` is what goes before and after the reasoning, for a model that reasons.

    With `starts_thinking`, the prompt itself ends in the tag that opens it.
    """

    tool_format: ToolFormat
    thinking: tuple[str, str] | None = None
    starts_thinking: bool = False

    def read(self, text: str, tools: Sequence[Tool], max_calls: int | None = None) -> Message:
        reasoning, said = "", text
        if self.starts_thinking or text.lstrip().startswith(THINK):
            reasoning, _, said = text.lstrip().removeprefix(THINK).partition(END_THINK)
            said = said.lstrip()
        calls: list[ToolCall] = []
        words, position = [], 0
        for (start, end), call in self.tool_format.find(said, tools) if tools else ():
            if start >= position and len(calls) != max_calls:
                words.append(said[position:start].strip())
                calls.append(call)
                position = end
        content = "\n".join(filter(None, [*words, said[position:].strip()])) if calls else said
        return Message("assistant", content, tuple(calls), reasoning.strip(), written=text)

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
