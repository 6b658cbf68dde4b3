"""Conversations to token ids, through the model's own chat template."""

import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorimer.core.errors import InputError, first_line
from lorimer.gateway.conversation import Message, Tool, ToolCall, make_text_schema, map_strings
from lorimer.gateway.formats.base import ToolFormat
from lorimer.gateway.formats.fenced import Fenced
from lorimer.gateway.formats.harmony import CALL, END, FINAL, RETURN, Harmony, harmony_turns
from lorimer.gateway.formats.native import MARKERS, NATIVE_FORMATS
from lorimer.gateway.formats.replies import END_THINK, THINK, ReplyFormat
from lorimer.gateway.settings import EpisodeConfig

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def encoder_of(tokenizer: "PreTrainedTokenizerBase") -> Callable[[str], list[int]]:
    def plain(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def without_offsets(text: str) -> list[int]:
        return list(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    backend: Any = getattr(tokenizer, "backend_tokenizer", None)
    probe = f" Some\n\ntext, é 12 {tokenizer.eos_token} more"
    # `plain` goes first: it also turns off any truncation that the backend was saved with.
    if hasattr(backend, "encode_batch_fast") and plain(probe) == without_offsets(probe):
        return without_offsets
    return plain


if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Markers that pass through a template unchanged and that no text can contain by chance or design.
_REPLY = f"reply{uuid.uuid4().hex}"
_CUT = f"cut{uuid.uuid4().hex}"
_QUESTION = {"role": "user", "content": "a"}
_TOOL = Tool("look", f"tool{_CUT}", make_text_schema("place"))
_TOOL_CALL = ToolCall("look", {"place": f"place{_CUT}"})

_Turns = list[dict[str, Any]]


class TemplateRefusal(InputError):
    """The chat template cannot render this conversation."""


class ChatTemplate:
    """Raises InputError for a template whose replies cannot be read."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", stop_tokens: frozenset[int], thinking: bool | None = None
    ) -> None:
        self.stop_tokens = stop_tokens
        self._options: dict[str, Any] = {} if thinking is None else {"enable_thinking": thinking}
        self._tokenizer = tokenizer
        self._encode_piece = encoder_of(tokenizer)
        self._has_system_role = _REPLY in self._probe([{"role": "system", "content": _REPLY}, _QUESTION])
        self.replies = self._reply_format()

        added = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special}
        self._not_for_text = _any_of(special | {token.content for token in added if token.content in MARKERS})
        self._not_for_replies = _any_of(special - set(MARKERS))
        self._check_that_replies_are_read()
        self._result_frame = self._frame_of_a_result()

    def configure(self, limits: EpisodeConfig) -> "ChatTemplate":
        """Apply the episodes' settings, and refuse a model whose own tool calls would go unread."""
        template = self.with_thinking(limits.thinking)
        call = None if limits.fenced_fallback else template._unreadable_call()
        if call:
            raise InputError(
                f"Lorimer cannot read the tool calls of this model's chat template, such as {call!r}. "
                "Set episode.fenced_fallback = true to ask the model for fenced blocks instead, "
                "a format that it was not trained on"
            )
        return template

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

    def encode_text(self, text: str) -> list[int]:
        return self._encode(text)

    def encode_prompt(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        """The prompt for a conversation that extends no earlier call."""
        leading = next((at for at, one in enumerate(messages) if one.role != "system"), len(messages))
        system = [message.content for message in messages[:leading]]
        if tools and self._is_fenced:
            system.append(Fenced().describe(tools))
        preamble = [Message("system", "\n".join(system))] if any(system) else []
        schemas = None if self._is_fenced else self._schemas(tools)
        return self._encode(self._apply(self._turns([*preamble, *messages[leading:]], tools), schemas))

    def encode_continuation(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        last_sampled: int,
        calls: Sequence[ToolCall] = (),
    ) -> list[int]:
        """The tokens from the end of a sampled reply, over the `messages` after it, to the next reply.

        `calls` are those that the reply made. Stand-ins take the place of the history, so the work does
        not grow with the episode.
        """
        if isinstance(self.replies, Harmony):
            return self._encode(self._after_harmony_reply(messages, last_sampled, calls))
        if self._result_frame and len(messages) == 1 and messages[0].role == "tool" and messages[0].content:
            tokens = self._encode(_defuse(messages[0].content, self._not_for_text).join(self._result_frame))
        else:
            tokens = self._encode(self._after_reply(messages, tools))
        closes_twice = last_sampled in self.stop_tokens and tokens and tokens[0] in self.stop_tokens
        return tokens[1:] if closes_twice else tokens

    def encode_reply(self, message: Message, tools: Sequence[Tool]) -> list[int]:
        """What a model would have sampled to say this, and then to stop unless the reply was truncated."""
        tokens = self._encode(self.replies.write(_defused(message, self._not_for_replies), tools))
        if message.truncated and tokens:
            return tokens
        # Some models stop otherwise before a tool's turn than before the user's.
        if isinstance(self.replies, Harmony):
            after_reply = self._encode(CALL if message.calls else RETURN)
        else:
            after_reply = self.encode_continuation(
                [Message("tool" if message.calls else "user", "b")], (), -1
            )
        stop = next((token for token in after_reply if token in self.stop_tokens), min(self.stop_tokens))
        return [*tokens, stop]

    def decode_reply(self, tokens: Sequence[int]) -> str:
        spoken = tokens[:-1] if tokens[-1] in self.stop_tokens else tokens
        return str(self._tokenizer.decode(list(spoken), clean_up_tokenization_spaces=False))

    @property
    def _is_fenced(self) -> bool:
        return self.replies.tool_parser == Fenced.name

    def _after_harmony_reply(
        self, messages: Sequence[Message], last_sampled: int, calls: Sequence[ToolCall]
    ) -> str:
        """A sampled <|return|> stays, although the template writes <|end|> for it in a history."""
        # A result is labelled with its call's name, so the stand-in has to make the same call.
        stand_ins = (ToolCall(calls[0].name, {_REPLY: 0}), *calls[1:]) if calls else ()
        reply = Message("assistant", "" if calls else _REPLY, stand_ins)
        ending = CALL if calls else END
        rest = self._after_reply(messages, (), reply).partition(ending)[2]
        has_ended = last_sampled in self.stop_tokens or [last_sampled] == self._encode(END)
        return rest if has_ended else ending + rest

    def _after_reply(
        self, messages: Sequence[Message], tools: Sequence[Tool], reply: Message | None = None
    ) -> str:
        stand_ins = [Message("user", "a"), reply or Message("assistant", _REPLY)]
        _, found, rest = self._apply(self._turns([*stand_ins, *messages], tools)).partition(_REPLY)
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
        if isinstance(self.replies, Harmony):
            return harmony_turns([_defused(message, self._not_for_text) for message in messages])
        has_tool_role = not self._is_fenced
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
        return [_defuse_json(_schema(tool), self._not_for_text) for tool in tools] or None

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

    def _reply_format(self) -> ReplyFormat | Harmony:
        if FINAL + _CUT in self._probe([_QUESTION, {"role": "assistant", "content": _CUT}]):
            return Harmony()
        prompt = self._probe([_QUESTION])
        thinking = self._thinking(prompt)
        starts_thinking = thinking is not None and not thinking[0].strip()
        return ReplyFormat(self._native_format() or Fenced(), thinking, starts_thinking)

    def _thinking(self, prompt: str) -> tuple[str, str] | None:
        """How the template wraps reasoning, to the very whitespace, from where the prompt leaves off."""
        reply = {"role": "assistant", "content": _CUT, "reasoning_content": _REPLY, "thinking": _REPLY}
        shown = self._probe([_QUESTION, reply])
        wrapped = re.match(rf"{re.escape(prompt)}(.*?){_REPLY}(.*?\S.*?){_CUT}", shown, re.S)
        if wrapped:
            return wrapped[1], wrapped[2]
        return ("", f"\n{END_THINK}\n\n") if prompt.rstrip().endswith(THINK) else None

    def _native_format(self) -> ToolFormat | None:
        """The format in which the template writes a call, provided that it also shows tools and results."""
        shown = self._shown_with_a_call()
        result = [_QUESTION, {"role": "assistant", "content": "b"}, {"role": "tool", "content": _REPLY}]
        if _TOOL.description not in shown or _REPLY not in self._probe(result):
            return None
        return next((one for one in NATIVE_FORMATS if one.write(_TOOL_CALL, [_TOOL]) in shown), None)

    def _shown_with_a_call(self) -> str:
        function = {"name": _TOOL_CALL.name, "arguments": _TOOL_CALL.arguments}
        # Mistral's templates insist on an id of nine characters.
        call = {"id": "call00000", "type": "function", "function": function}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        return self._probe([_QUESTION, calling], [_schema(_TOOL)])

    def _unreadable_call(self) -> str | None:
        """Return an excerpt of a call, if the template has a tool format and it is none of ours."""
        shown = self._shown_with_a_call() if self._is_fenced else ""
        before, has_call, after = shown.partition(_TOOL_CALL.arguments["place"])
        if not has_call or _TOOL.description not in shown:
            return None
        return f"{before[-50:]}here{after[:20]}"

    def _check_that_replies_are_read(self) -> None:
        """Read back an answer that the template wrote. Any markup that is left would reach the harness."""
        question = {"role": "user", "content": _CUT}
        prompt = self._apply([question])
        shown = self._apply([question, {"role": "assistant", "content": _REPLY}, question])
        before, has_answer, after = shown.partition(_REPLY)
        if _CUT not in prompt or not has_answer or _CUT not in after:
            raise InputError("this model's chat template leaves out the text of messages; give it another")

        # Some templates open a turn in a history otherwise than in a prompt, which then tells us nothing.
        opening = before.removeprefix(prompt) if before.startswith(prompt) else ""
        between_turns = self._encode(after.partition(_CUT)[0])
        stop = next((at for at, token in enumerate(between_turns) if token in self.stop_tokens), 0)
        answer = f"{opening}ANSWER{self.decode_reply(between_turns[: stop + 1]) if stop else ''}"
        read = self.replies.read(answer, ())
        if (read.content or read.reasoning).strip() != "ANSWER":
            raise InputError(
                f"Lorimer cannot read the replies of this model's chat template, which look like {answer!r}; "
                "docs/reference/gateway.md lists the formats that it reads"
            )

    def _encode(self, text: str) -> list[int]:
        return [token for piece in text.split(_CUT) for token in self._encode_piece(piece)]


def _schema(tool: Tool) -> dict[str, Any]:
    parameters = tool.schema or make_text_schema()
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens))) or "(?!)")


def _defused(message: Message, tokens: re.Pattern[str]) -> Message:
    """Defuse each part of a message, so that the format's own control tokens can be put around them."""
    calls = [
        ToolCall(_defuse(call.name, tokens), _defuse_json(call.arguments, tokens), call.id)
        for call in message.calls
    ]
    content = _defuse(message.content, tokens)
    return replace(message, content=content, calls=tuple(calls), reasoning=_defuse(message.reasoning, tokens))


def _defuse_json(value: Any, tokens: re.Pattern[str]) -> Any:
    return map_strings(value, partial(_defuse, tokens=tokens), keys=True)


def _defuse(text: str, tokens: re.Pattern[str]) -> str:
    """Mark a cut inside each control token, so that a file which holds one cannot forge a turn."""
    return tokens.sub(lambda token: token[0][0] + _CUT + token[0][1:], text)


def load_template(folder: Path) -> ChatTemplate:
    """For a model whose weights are elsewhere."""
    # transformers is slow to import.
    from lorimer.model.tokenizer import find_stop_tokens, load_generation_config, load_tokenizer

    try:
        tokenizer = load_tokenizer(folder)
        generation = load_generation_config(folder)
    except Exception as error:  # each file format raises errors of its own
        raise InputError(f"{folder} holds no usable tokenizer: {first_line(error)}") from error
    return ChatTemplate(tokenizer, find_stop_tokens(tokenizer, generation))
