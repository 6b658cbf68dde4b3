"""This module converts conversations to token ids through the model's own chat template.

A chat template is an arbitrary program, so Lorimer learns how one behaves by probing it: it renders short
conversations that hold unique markers, and looks at what surrounds the markers.
"""

import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lorimer.core.errors import InputError, first_line
from lorimer.gateway.conversation import Message, Tool, ToolCall, make_text_schema, map_strings
from lorimer.gateway.formats import harmony
from lorimer.gateway.formats.base import ToolFormat
from lorimer.gateway.formats.fenced import Fenced
from lorimer.gateway.formats.harmony import Harmony
from lorimer.gateway.formats.native import CONTROL_TAGS, NATIVE_FORMATS
from lorimer.gateway.formats.replies import END_THINK, THINK, ReplyFormat
from lorimer.gateway.settings import EpisodeConfig

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# These markers pass through a template unchanged. They are random, so no text holds one by chance or design.
_MARKER = f"reply{uuid.uuid4().hex}"
_OTHER_MARKER = f"other{uuid.uuid4().hex}"
# Text is tokenised in separate pieces on each side of this marker, which itself is dropped.
_SPLIT = f"cut{uuid.uuid4().hex}"

_PROBE_QUESTION = {"role": "user", "content": "a"}
_PROBE_TOOL = Tool("look", f"tool{_OTHER_MARKER}", make_text_schema("place"))
_PROBE_CALL = ToolCall("look", {"place": f"place{_OTHER_MARKER}"})

# A conversation in the form that transformers' chat templates take.
_Turns = list[dict[str, Any]]


class Rendered(NamedTuple):
    """This is some of a prompt, both as the text that the chat template rendered and as token ids."""

    text: str
    tokens: list[int]


class TemplateRefusal(InputError):
    """The chat template cannot render this conversation."""


class ChatTemplate:
    """A ChatTemplate encodes prompts and decodes replies for one model. `replies` parses a reply's text.

    The constructor raises InputError for a template whose replies Lorimer cannot read.
    """

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", stop_tokens: frozenset[int], thinking: bool | None = None
    ) -> None:
        self.stop_tokens = stop_tokens
        self._render_options: dict[str, Any] = {} if thinking is None else {"enable_thinking": thinking}
        self._tokenizer = tokenizer
        self._encode_piece = _choose_encoder(tokenizer)
        system_turn = {"role": "system", "content": _MARKER}
        self._has_system_role = _MARKER in self._probe([system_turn, _PROBE_QUESTION])
        self.replies = self._detect_reply_format()

        added_tokens = tokenizer.added_tokens_decoder.values()
        special_tokens = {token.content for token in added_tokens if token.special}
        tag_tokens = {token.content for token in added_tokens if token.content in CONTROL_TAGS}
        self._reserved_in_prompts = _compile_any_of(special_tokens | tag_tokens)
        self._reserved_in_replies = _compile_any_of(special_tokens - set(CONTROL_TAGS))

        self._check_replies_are_readable()
        self._tool_result_frame = self._detect_tool_result_frame()

    def configure(self, config: EpisodeConfig) -> "ChatTemplate":
        """Return this template with the episode settings applied.

        Raise InputError if the model has a tool format that Lorimer cannot read, unless the config allows it.
        """
        template = self.with_thinking(config.thinking)
        unreadable_call = None if config.fenced_fallback else template._find_unreadable_call()
        if unreadable_call:
            raise InputError(
                "Lorimer cannot read the tool calls of this model's chat template, "
                f"such as {unreadable_call!r}. "
                "Set episode.fenced_fallback = true to ask the model for fenced blocks instead, "
                "a format that it was not trained on"
            )
        return template

    def with_thinking(self, thinking: bool | None) -> "ChatTemplate":
        """Return this template with reasoning turned on or off. None keeps the template's own default."""
        if thinking is None:
            return self
        wanted = ChatTemplate(self._tokenizer, self.stop_tokens, thinking)
        opposite = ChatTemplate(self._tokenizer, self.stop_tokens, not thinking)
        if wanted._probe([_PROBE_QUESTION]) == opposite._probe([_PROBE_QUESTION]):
            raise InputError(
                "episode.thinking: this model's chat template has no switch for it; leave it out"
            )
        return wanted

    def encode_text(self, text: str) -> list[int]:
        """Tokenise text as it stands, without the chat template or any added special token."""
        return [token for piece in text.split(_SPLIT) for token in self._encode_piece(piece)]

    def encode_prompt(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        return self.render_prompt(messages, tools).tokens

    def render_prompt(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Rendered:
        """Return the whole prompt for a conversation that extends no earlier call."""
        other_indices = (index for index, message in enumerate(messages) if message.role != "system")
        system_count = next(other_indices, len(messages))
        system_texts = [message.content for message in messages[:system_count]]

        tool_schemas = None
        if tools and self._is_fenced:
            system_texts.append(Fenced().describe(tools))
        elif tools:
            tool_schemas = [_escape_json(_format_tool(tool), self._reserved_in_prompts) for tool in tools]

        preamble = [Message("system", "\n".join(system_texts))] if any(system_texts) else []
        turns = self._build_turns([*preamble, *messages[system_count:]], tools)
        return self._tokenise(self._render(turns, tool_schemas))

    def encode_continuation(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        last_sampled: int,
        calls: Sequence[ToolCall] = (),
    ) -> list[int]:
        return self.render_continuation(messages, tools, last_sampled, calls).tokens

    def render_continuation(
        self, messages: Sequence[Message], tools: Sequence[Tool], last_sampled: int, calls: Sequence[ToolCall]
    ) -> Rendered:
        """Return what leads from a sampled reply, through the `messages` after it, to the next.

        `last_sampled` is that reply's last token, and `calls` are its tool calls. Placeholders are rendered
        instead of the history, so the work does not grow with the episode.
        """
        if isinstance(self.replies, Harmony):
            return self._tokenise(self._render_after_harmony_reply(messages, last_sampled, calls))

        is_one_tool_result = len(messages) == 1 and messages[0].role == "tool" and messages[0].content
        if is_one_tool_result and self._tool_result_frame:
            before, after = self._tool_result_frame
            text = before + _escape(messages[0].content, self._reserved_in_prompts) + after
        else:
            text = self._render_after_reply(messages, tools)
        text, tokens = self._tokenise(text)

        # The template closes the reply's turn, which the model has already done unless it was truncated.
        closes_twice = last_sampled in self.stop_tokens and tokens and tokens[0] in self.stop_tokens
        if closes_twice:
            return Rendered(text.removeprefix(self.spell_stop_token(tokens[0])), tokens[1:])
        return Rendered(text, tokens)

    def encode_reply(self, message: Message, tools: Sequence[Tool]) -> list[int]:
        """Return the tokens that the model would have sampled for a message.

        They end in a stop token, unless the message was truncated.
        """
        escaped = _escape_message(message, self._reserved_in_replies)
        tokens = self.encode_text(self.replies.write(escaped, tools))
        if message.truncated and tokens:
            return tokens

        # Some models use one stop token before a tool's turn, and another before the user's.
        if isinstance(self.replies, Harmony):
            following = self.encode_text(harmony.CALL if message.calls else harmony.RETURN)
        else:
            next_message = Message("tool" if message.calls else "user", "b")
            following = self.encode_continuation([next_message], (), last_sampled=-1)
        stop_token = next((token for token in following if token in self.stop_tokens), min(self.stop_tokens))
        return [*tokens, stop_token]

    def decode_reply(self, tokens: Sequence[int]) -> str:
        """Return the text of sampled tokens, without their final stop token."""
        if tokens[-1] in self.stop_tokens:
            tokens = tokens[:-1]
        return str(self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def spell_stop_token(self, token: int) -> str:
        """Return the text of a stop token, which `decode_reply` leaves out, or nothing for another token."""
        return str(self._tokenizer.decode([token])) if token in self.stop_tokens else ""

    def _tokenise(self, text: str) -> Rendered:
        return Rendered(text.replace(_SPLIT, ""), self.encode_text(text))

    @property
    def _is_fenced(self) -> bool:
        return self.replies.tool_parser == Fenced.name

    def _render(self, turns: _Turns, tools: list[Any] | None = None) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                turns, tools, tokenize=False, add_generation_prompt=True, **self._render_options
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = first_line(error)
            raise TemplateRefusal(f"the model's chat template rejects this conversation: {cause}") from error
        return str(text)

    def _render_after_reply(
        self, messages: Sequence[Message], tools: Sequence[Tool], placeholder: Message | None = None
    ) -> str:
        """Render the messages after a placeholder reply, and return the text that follows its marker."""
        history = [Message("user", "a"), placeholder or Message("assistant", _MARKER)]
        text = self._render(self._build_turns([*history, *messages], tools))
        _, has_marker, after_reply = text.partition(_MARKER)
        if not has_marker:
            raise TemplateRefusal("the model's chat template leaves out earlier replies")
        return after_reply

    def _render_after_harmony_reply(
        self, messages: Sequence[Message], last_sampled: int, calls: Sequence[ToolCall]
    ) -> str:
        """Render what follows a reply of gpt-oss.

        A sampled <|return|> stays in the prompt, although the template would write <|end|> in its place.
        """
        if calls:
            # A result is labelled with its call's name, so the placeholder has to make the same calls.
            placeholder = Message("assistant", "", (ToolCall(calls[0].name, {_MARKER: 0}), *calls[1:]))
            ending = harmony.CALL
        else:
            placeholder = Message("assistant", _MARKER)
            ending = harmony.END

        _, _, after_ending = self._render_after_reply(messages, (), placeholder).partition(ending)
        has_ended = last_sampled in self.stop_tokens or [last_sampled] == self.encode_text(harmony.END)
        return after_ending if has_ended else ending + after_ending

    def _build_turns(self, messages: Sequence[Message], tools: Sequence[Tool]) -> _Turns:
        """Convert messages to turns that the template accepts, with reserved tokens escaped.

        Many templates reject a late system message, and insist that the speakers alternate. So such a message
        becomes the user's, and neighbouring messages of one speaker are joined.
        """
        if isinstance(self.replies, Harmony):
            escaped = [_escape_message(message, self._reserved_in_prompts) for message in messages]
            return harmony.build_turns(escaped)

        turns: _Turns = []
        for message in messages:
            if message.role == "assistant":
                text = _escape(
                    self.replies.write_without_reasoning(message, tools), self._reserved_in_replies
                )
            else:
                text = _escape(message.content, self._reserved_in_prompts)

            role = self._choose_role(message, is_first=not turns)
            if turns and turns[-1]["role"] == role and role != "tool":
                turns[-1]["content"] += "\n" + text
            else:
                turns.append({"role": role, "content": text})
        return turns

    def _choose_role(self, message: Message, is_first: bool) -> str:
        if message.role == "tool" and self._is_fenced:
            return "user"
        if message.role == "system" and not (is_first and self._has_system_role):
            return "user"
        return message.role

    def _probe(self, turns: _Turns, tools: list[Any] | None = None) -> str:
        """Render a conversation, or return an empty string if the template rejects it."""
        try:
            return self._render(turns, tools)
        except TemplateRefusal:
            return ""

    def _probe_tool_call(self) -> str:
        """Render a conversation in which the model is offered a tool and calls it."""
        function = {"name": _PROBE_CALL.name, "arguments": _PROBE_CALL.arguments}
        # Mistral's templates insist on an id of nine characters.
        call = {"id": "call00000", "type": "function", "function": function}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        return self._probe([_PROBE_QUESTION, reply], [_format_tool(_PROBE_TOOL)])

    def _detect_reply_format(self) -> ReplyFormat | Harmony:
        if harmony.FINAL + _MARKER in self._probe(
            [_PROBE_QUESTION, {"role": "assistant", "content": _MARKER}]
        ):
            return Harmony()
        thinking = self._detect_reasoning_tags()
        starts_thinking = thinking is not None and not thinking[0].strip()
        return ReplyFormat(self._detect_native_format() or Fenced(), thinking, starts_thinking)

    def _detect_reasoning_tags(self) -> tuple[str, str] | None:
        """Return the exact text between the prompt and the reasoning, and between that and the answer."""
        prompt = self._probe([_PROBE_QUESTION])
        reply = {
            "role": "assistant",
            "content": _OTHER_MARKER,
            "reasoning_content": _MARKER,
            "thinking": _MARKER,
        }
        rendered = self._probe([_PROBE_QUESTION, reply])
        tags = re.match(rf"{re.escape(prompt)}(.*?){_MARKER}(.*?\S.*?){_OTHER_MARKER}", rendered, re.DOTALL)
        if tags:
            return tags[1], tags[2]
        if prompt.rstrip().endswith(THINK):
            return "", f"\n{END_THINK}\n\n"
        return None

    def _detect_native_format(self) -> ToolFormat | None:
        """Return the format in which the template writes a call, if it also shows tools and results."""
        rendered = self._probe_tool_call()
        if _PROBE_TOOL.description not in rendered:
            return None
        reply = {"role": "assistant", "content": "b"}
        if _MARKER not in self._probe([_PROBE_QUESTION, reply, {"role": "tool", "content": _MARKER}]):
            return None

        for tool_format in NATIVE_FORMATS:
            if tool_format.write(_PROBE_CALL, [_PROBE_TOOL]) in rendered:
                return tool_format
        return None

    def _detect_tool_result_frame(self) -> tuple[str, str] | None:
        """Return the text before and after a lone tool result, so that the usual call needs no rendering.

        Return None if the template trims or escapes results.
        """
        awkward_text = ' \n"a" <b> \\ é\n\n c\n '
        try:
            rendered_text = self._render_after_reply([Message("tool", awkward_text)], ())
            rendered_json = self._render_after_reply([Message("tool", "{}")], ())
        except TemplateRefusal:
            return None

        before, is_unchanged, after = rendered_text.partition(awkward_text)
        has_same_frame = rendered_json == before + "{}" + after
        return (before, after) if is_unchanged and has_same_frame else None

    def _find_unreadable_call(self) -> str | None:
        """Return an excerpt of a call, if the template has a tool format that Lorimer does not know."""
        if not self._is_fenced:
            return None
        rendered = self._probe_tool_call()
        before, has_call, after = rendered.partition(_PROBE_CALL.arguments["place"])
        if not has_call or _PROBE_TOOL.description not in rendered:
            return None
        return f"{before[-50:]}here{after[:20]}"

    def _check_replies_are_readable(self) -> None:
        """Parse an answer as the template writes it. Any markup that is left would reach the harness."""
        question = {"role": "user", "content": _OTHER_MARKER}
        prompt = self._render([question])
        rendered = self._render([question, {"role": "assistant", "content": _MARKER}, question])
        before, has_answer, after = rendered.partition(_MARKER)
        if _OTHER_MARKER not in prompt or not has_answer or _OTHER_MARKER not in after:
            raise InputError("this model's chat template leaves out the text of messages; give it another")

        # Some templates open a past turn differently from a new one, and then the prompt tells us nothing.
        opening = before.removeprefix(prompt) if before.startswith(prompt) else ""
        between_turns = self.encode_text(after.partition(_OTHER_MARKER)[0])
        stop_index = next(
            (index for index, token in enumerate(between_turns) if token in self.stop_tokens), 0
        )
        closing = self.decode_reply(between_turns[: stop_index + 1]) if stop_index else ""

        answer = f"{opening}ANSWER{closing}"
        parsed = self.replies.read(answer, ())
        if (parsed.content or parsed.reasoning).strip() != "ANSWER":
            raise InputError(
                f"Lorimer cannot read the replies of this model's chat template, which look like {answer!r}; "
                "docs/reference/gateway.md lists the formats that it reads"
            )


def load_template(folder: Path) -> ChatTemplate:
    """Load a model's chat template without its weights."""
    # transformers is slow to import.
    from lorimer.model.tokenizer import find_stop_tokens, load_generation_config, load_tokenizer

    try:
        tokenizer = load_tokenizer(folder)
        generation_config = load_generation_config(folder)
    except Exception as error:  # Each file format raises errors of its own.
        raise InputError(f"{folder} holds no usable tokenizer: {first_line(error)}") from error
    return ChatTemplate(tokenizer, find_stop_tokens(tokenizer, generation_config))


def _choose_encoder(tokenizer: "PreTrainedTokenizerBase") -> Callable[[str], list[int]]:
    """Return the fastest function that gives the same token ids as the tokenizer's `encode`."""
    backend: Any = getattr(tokenizer, "backend_tokenizer", None)

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def encode_without_offsets(text: str) -> list[int]:
        return list(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    sample = f" Some\n\ntext, é 12 {tokenizer.eos_token} more"
    # `encode` goes first, because it also turns off any truncation that the backend was saved with.
    if hasattr(backend, "encode_batch_fast") and encode(sample) == encode_without_offsets(sample):
        return encode_without_offsets
    return encode


def _format_tool(tool: Tool) -> dict[str, Any]:
    parameters = tool.schema or make_text_schema()
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _compile_any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of the tokens, and nothing at all if there are none."""
    return re.compile("|".join(map(re.escape, sorted(tokens))) or "(?!)")


def _escape(text: str, reserved: re.Pattern[str]) -> str:
    """Split each reserved token after its first character, so that it is tokenised as plain text.

    Otherwise a file that holds a control token could forge a turn.
    """
    return reserved.sub(lambda match: match[0][0] + _SPLIT + match[0][1:], text)


def _escape_json(value: Any, reserved: re.Pattern[str]) -> Any:
    return map_strings(value, partial(_escape, reserved=reserved), keys=True)


def _escape_message(message: Message, reserved: re.Pattern[str]) -> Message:
    """Escape each part of a message, so that the format's own control tokens can be put around the parts."""
    calls = tuple(
        ToolCall(_escape(call.name, reserved), _escape_json(call.arguments, reserved), call.id)
        for call in message.calls
    )
    content = _escape(message.content, reserved)
    return replace(message, content=content, calls=calls, reasoning=_escape(message.reasoning, reserved))
