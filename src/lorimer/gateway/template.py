"""Conversations to token ids, through the model's own chat template."""

import re
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jinja2 import TemplateError

from lorimer.errors import InputError
from lorimer.gateway.conversation import Message, Tool
from lorimer.gateway.fenced import describe_tools

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Markers that pass through a template unchanged and that no text can contain by chance or design.
_REPLY = f"reply{uuid.uuid4().hex}"
_CUT = f"cut{uuid.uuid4().hex}"


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stop_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._stop_tokens = stop_tokens
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self._has_system_role = self._shows_system_messages()

    def opening(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        """The prompt for a conversation that extends no earlier call."""
        return self._encode(self._render(messages, tools))

    def continuation(
        self, messages: Sequence[Message], tools: Sequence[Tool], reply_at: int, last_sampled: int
    ) -> list[int]:
        """The tokens that follow the sampled reply `messages[reply_at]`, up to the next reply."""
        marked = [*messages[:reply_at], Message("assistant", _REPLY), *messages[reply_at + 1 :]]
        _, found, rest = self._render(marked, tools).partition(_REPLY)
        if not found:
            raise InputError("the model's chat template leaves out earlier replies")
        tokens = self._encode(rest)
        closes_twice = last_sampled in self._stop_tokens and tokens and tokens[0] in self._stop_tokens
        return tokens[1:] if closes_twice else tokens

    def reply_tokens(self, text: str) -> list[int]:
        """What a model would have sampled to say `text` and stop."""
        probe = [Message("user", "a"), Message("assistant", _REPLY), Message("user", "b")]
        after_reply = self._encode(self._render(probe, ()).partition(_REPLY)[2])
        stop = next((token for token in after_reply if token in self._stop_tokens), min(self._stop_tokens))
        return [*self._encode(self._defuse(text)), stop]

    def reply_text(self, tokens: Sequence[int]) -> str:
        spoken = tokens[:-1] if tokens[-1] in self._stop_tokens else tokens
        return str(self._tokenizer.decode(list(spoken), clean_up_tokenization_spaces=False))

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        system = [message.content for message in messages if message.role == "system"]
        preamble = "\n".join([*system, describe_tools(tools)] if tools else system)
        said: list[tuple[str, str]] = [
            (message.role, message.content) for message in messages if message.role != "system"
        ]
        if preamble:
            said.insert(0, ("system" if self._has_system_role else "user", preamble))
        turns: list[dict[str, str]] = []
        for role, content in said:
            speaker = "user" if role == "tool" else role
            if turns and turns[-1]["role"] == speaker == "user":  # many templates insist on alternation
                turns[-1]["content"] += "\n" + self._defuse(content)
            else:
                turns.append({"role": speaker, "content": self._defuse(content)})
        try:
            return self._apply(turns)
        except TemplateError as error:
            raise InputError(f"the model's chat template rejects a plain conversation: {error}") from error

    def _apply(self, turns: list[dict[str, str]]) -> str:
        return str(self._tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True))

    def _shows_system_messages(self) -> bool:
        try:
            return _REPLY in self._apply(
                [{"role": "system", "content": _REPLY}, {"role": "user", "content": "a"}]
            )
        except TemplateError:
            return False

    def _defuse(self, text: str) -> str:
        """Mark a cut inside each special token, so that a file which holds one cannot forge a turn."""
        return self._special.sub(lambda token: token[0][0] + _CUT + token[0][1:], text)

    def _encode(self, text: str) -> list[int]:
        pieces = text.split(_CUT)
        return [
            token
            for piece in pieces
            for token in self._tokenizer.encode(piece, add_special_tokens=False, verbose=False)
        ]
