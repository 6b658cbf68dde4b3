"""Conversations to token ids, through the model's own chat template."""

import re
import uuid
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import orjson

from lorimer.errors import InputError, first_line
from lorimer.gateway.conversation import Message, Tool, ToolCall, text_schema
from lorimer.gateway.encoding import encoder_of
from lorimer.gateway.formats.base import ToolFormat
from lorimer.gateway.formats.fenced import Fenced
from lorimer.gateway.formats.native import MARKERS, NATIVE_FORMATS
from lorimer.gateway.replies import END_THINK, THINK, ReplyFormat

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Markers that pass through a template unchanged and that no text can contain by chance or design.
_REPLY = f"reply{uuid.uuid4().hex}"
_CUT = f"cut{uuid.uuid4().hex}"
_QUESTION = {"role": "user", "content": "a"}
_STAND_INS = (Message("user", "a"), Message("assistant", _REPLY))

_Turns = list[dict[str, Any]]


class TemplateRefusal(InputError):
    """The chat template cannot render this conversation."""


class ChatTemplate:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", stop_tokens: frozenset[int], thinking: bool | None = None
    ) -> None:
        self.stop_tokens = stop_tokens
        self._options: dict[str, Any] = {} if thinking is None else {"enable_thinking": thinking}
        self._tokenizer = tokenizer
        self._encode_piece = encoder_of(tokenizer)
        added = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special}
        self._not_for_text = _any_of(special | {token.content for token in added if token.content in MARKERS})
        self._not_for_replies = _any_of(special - set(MARKERS))
        self._has_system_role = _REPLY in self._probe([{"role": "system", "content": _REPLY}, _QUESTION])
        prompt = self._probe([_QUESTION])
        self.replies = ReplyFormat(
            self._native_format() or Fenced(), self._thinking(prompt), prompt.rstrip().endswith(THINK)
        )
        self._result_frame = self._frame_of_a_result()

    def with_thinking(self, thinking: bool | None) -> "ChatTemplate":
        """None leaves it to the template."""
        if thinking is None:
            return self
        wanted, other = (
            ChatTemplate(self._tokenizer, self.stop_tokens, one) for one in (thinking, not thinking)
        )
        if wanted._probe([_QUESTION]) == other._probe([_QUESTION]):
            raise InputError(
                "episode.thinking: this model's chat template has no switch for it; leave it out"
            )
        return wanted

    def plain_tokens(self, text: str) -> list[int]:
        return self._encode(text)

    def opening(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        """The prompt for a conversation that extends no earlier call."""
        leading = next((at for at, one in enumerate(messages) if one.role != "system"), len(messages))
        system = [message.content for message in messages[:leading]]
        tool_format = self.replies.tool_format
        if tools and isinstance(tool_format, Fenced):
            system.append(tool_format.describe(tools))
        preamble = [Message("system", "\n".join(system))] if any(system) else []
        schemas = None if isinstance(tool_format, Fenced) else self._schemas(tools)
        return self._encode(self._apply(self._turns([*preamble, *messages[leading:]], tools), schemas))

    def continuation(
        self, messages: Sequence[Message], tools: Sequence[Tool], last_sampled: int
    ) -> list[int]:
        """The tokens from the end of a sampled reply, over the `messages` after it, to the next reply.

        Stand-ins take the place of the history, so the work does not grow with the episode.
        """
        if self._result_frame and len(messages) == 1 and messages[0].role == "tool" and messages[0].content:
            tokens = self._encode(_defuse(messages[0].content, self._not_for_text).join(self._result_frame))
        else:
            tokens = self._encode(self._after_reply(messages, tools))
        closes_twice = last_sampled in self.stop_tokens and tokens and tokens[0] in self.stop_tokens
        return tokens[1:] if closes_twice else tokens

    def reply_tokens(self, message: Message, tools: Sequence[Tool]) -> list[int]:
        """What a model would have sampled to say this and stop. Some stop otherwise before a tool's turn."""
        after_reply = self.continuation([Message("tool" if message.calls else "user", "b")], (), -1)
        stop = next((token for token in after_reply if token in self.stop_tokens), min(self.stop_tokens))
        return [*self._encode(_defuse(self.replies.write(message, tools), self._not_for_replies)), stop]

    def reply_text(self, tokens: Sequence[int]) -> str:
        spoken = tokens[:-1] if tokens[-1] in self.stop_tokens else tokens
        return str(self._tokenizer.decode(list(spoken), clean_up_tokenization_spaces=False))

    def _after_reply(self, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        _, found, rest = self._apply(self._turns([*_STAND_INS, *messages], tools)).partition(_REPLY)
        if not found:
            raise TemplateRefusal("the model's chat template leaves out earlier replies")
        return rest

    def _frame_of_a_result(self) -> tuple[str, str] | None:
        """What surrounds a lone tool result, the usual call. None if the template trims or escapes one."""
        awkward = ' \n"a" <b> \\ é\n\n c\n '
        try:
            before, found, after = self._after_reply([Message("tool", awkward)], ()).partition(awkward)
            is_constant = self._after_reply([Message("tool", "{}")], ()) == f"{before}{{}}{after}"
        except TemplateRefusal:
            return None
        return (before, after) if found and is_constant else None

    def _turns(self, messages: Sequence[Message], tools: Sequence[Tool]) -> _Turns:
        """Many templates refuse a late system message, and insist that the speakers alternate."""
        has_tool_role = not isinstance(self.replies.tool_format, Fenced)
        turns: _Turns = []
        for message in messages:
            role = message.role
            if role == "assistant":
                text = _defuse(self.replies.write_without_reasoning(message, tools), self._not_for_replies)
            else:
                text = _defuse(message.content, self._not_for_text)
                keeps_role = has_tool_role if role == "tool" else self._has_system_role and not turns
                role = role if keeps_role else "user"
            if turns and turns[-1]["role"] == role != "tool":
                turns[-1]["content"] += "\n" + text
            else:
                turns.append({"role": role, "content": text})
        return turns

    def _schemas(self, tools: Sequence[Tool]) -> list[Any] | None:
        text = orjson.dumps([_schema(tool) for tool in tools]).decode()
        return orjson.loads(_defuse(text, self._not_for_text)) or None

    def _apply(self, turns: _Turns, tools: list[Any] | None = None) -> str:
        try:
            apply = self._tokenizer.apply_chat_template
            return str(apply(turns, tools, tokenize=False, add_generation_prompt=True, **self._options))
        except Exception as error:  # a template is a program, and can fail in any way
            cause = first_line(error)
            raise TemplateRefusal(f"the model's chat template rejects this conversation: {cause}") from error

    def _probe(self, turns: _Turns, tools: list[Any] | None = None) -> str:
        try:
            return self._apply(turns, tools)
        except TemplateRefusal:
            return ""

    def _thinking(self, prompt: str) -> tuple[str, str] | None:
        """How the template wraps reasoning, to the very whitespace, from where the prompt leaves off."""
        shown = self._probe([_QUESTION, {"role": "assistant", "content": _CUT, "reasoning_content": _REPLY}])
        wrapped = re.match(rf"{re.escape(prompt)}(.*){_REPLY}(\s*{END_THINK}\s*){_CUT}", shown, re.S)
        if wrapped:
            return wrapped[1], wrapped[2]
        return ("", f"\n{END_THINK}\n\n") if prompt.rstrip().endswith(THINK) else None

    def _native_format(self) -> ToolFormat | None:
        """The format in which the template writes a call, provided that it also shows tools and results."""
        tool = Tool("look", f"tool{_CUT}", text_schema("place"))
        call = ToolCall("look", {"place": "here"})
        function = {"name": call.name, "arguments": call.arguments}
        calling = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": function}],
        }
        shown = self._probe([_QUESTION, calling], [_schema(tool)])
        result = [_QUESTION, {"role": "assistant", "content": "b"}, {"role": "tool", "content": _REPLY}]
        if tool.description not in shown or _REPLY not in self._probe(result):
            return None
        return next((one for one in NATIVE_FORMATS if one.write(call, [tool]) in shown), None)

    def _encode(self, text: str) -> list[int]:
        return [token for piece in text.split(_CUT) for token in self._encode_piece(piece)]


def _schema(tool: Tool) -> dict[str, Any]:
    parameters = tool.schema or text_schema()
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens))) or "(?!)")


def _defuse(text: str, tokens: re.Pattern[str]) -> str:
    """Mark a cut inside each control token, so that a file which holds one cannot forge a turn."""
    return tokens.sub(lambda token: token[0][0] + _CUT + token[0][1:], text)
