"""This module converts conversations to token ids through the model's own chat template."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorimer.core.errors import InputError, first_line
from lorimer.gateway.conversation import Message, Tool, ToolCall
from lorimer.gateway.escaping import SPLIT, compile_any_of, escape, escape_json, escape_message
from lorimer.gateway.formats import harmony
from lorimer.gateway.formats.fenced import Fenced
from lorimer.gateway.formats.harmony import Harmony
from lorimer.gateway.formats.native import CONTROL_TAGS
from lorimer.gateway.prompt_images import ImageExpander, Rendered, list_images, mark_images, omit_images
from lorimer.gateway.renderer import MARKER, OTHER_MARKER, Renderer, TemplateRefusal, Turns, format_tool
from lorimer.gateway.settings import EpisodeConfig

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from lorimer.model.images.processor import ImageProcessor
    from lorimer.model.policy import Policy


class ChatTemplate:
    """A ChatTemplate encodes prompts and decodes replies for one model. `replies` parses a reply's text.

    Without an `image_processor`, a prompt has a note in place of each image.

    The constructor raises InputError for a template whose replies Lorimer cannot read.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        stop_tokens: frozenset[int],
        thinking: bool | None = None,
        image_processor: "ImageProcessor | None" = None,
    ) -> None:
        self.stop_tokens = stop_tokens
        self._image_processor = image_processor
        self._expander = ImageExpander(image_processor) if image_processor else None
        self._renderer = Renderer(tokenizer, thinking, image_processor)
        self._tokenizer = tokenizer
        self._encode_piece = _choose_encoder(tokenizer)
        self.replies = self._renderer.detect_reply_format()

        added_tokens = tokenizer.added_tokens_decoder.values()
        special_tokens = {token.content for token in added_tokens if token.special}
        if image_processor:
            special_tokens.add(image_processor.placeholder)
        tag_tokens = {token.content for token in added_tokens if token.content in CONTROL_TAGS}
        self._reserved_in_prompts = compile_any_of(special_tokens | tag_tokens)
        self._reserved_in_replies = compile_any_of(special_tokens - set(CONTROL_TAGS))

        self._check_replies_are_readable()
        self._tool_result_frame = self._detect_tool_result_frame()

    @property
    def takes_images(self) -> bool:
        return self._expander is not None

    def configure(self, config: EpisodeConfig) -> "ChatTemplate":
        """Return this template with the episode settings applied.

        Raise InputError if the model has a tool format that Lorimer cannot read, unless the config allows it.
        """
        template = self.with_thinking(config.thinking)
        unreadable_call = None if config.fenced_fallback else template._renderer.find_unreadable_call()
        if unreadable_call:
            raise InputError(
                "Lorimer cannot read the tool calls of this model's chat template, "
                f"such as {unreadable_call!r}. "
                "Set episode.fenced_fallback = true to ask the model for fenced blocks instead, "
                "a format that it was not trained on"
            )
        if not (template._expander and config.max_images):
            return template.without_images()
        return template._with_expander(replace(template._expander, max_edge=config.image_edge))

    def without_images(self) -> "ChatTemplate":
        return self._with_expander(None) if self._expander else self

    def with_thinking(self, thinking: bool | None) -> "ChatTemplate":
        """Return this template with reasoning turned on or off. None keeps the template's own default."""
        if thinking is None:
            return self
        wanted = ChatTemplate(self._tokenizer, self.stop_tokens, thinking, self._image_processor)
        opposite = ChatTemplate(self._tokenizer, self.stop_tokens, not thinking, self._image_processor)
        if wanted._renderer.render_question() == opposite._renderer.render_question():
            raise InputError(
                "episode.thinking: this model's chat template has no switch for it; leave it out"
            )
        return wanted._with_expander(self._expander)

    def encode_text(self, text: str) -> list[int]:
        """Tokenise text as it stands, without the chat template or any added special token."""
        return [token for piece in text.split(SPLIT) for token in self._encode_piece(piece)]

    def encode_prompt(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        return self.render_prompt(messages, tools).tokens

    def render_prompt(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Rendered:
        """Return the whole prompt for a conversation that extends no earlier call."""
        messages = self._omit_unseen_images(messages)
        other_indices = (index for index, message in enumerate(messages) if message.role != "system")
        system_count = next(other_indices, len(messages))
        system_texts = [message.content for message in messages[:system_count]]

        tool_schemas = None
        if tools and self._is_fenced:
            system_texts.append(Fenced().describe(tools))
        elif tools:
            tool_schemas = [escape_json(format_tool(tool), self._reserved_in_prompts) for tool in tools]

        preamble = [Message("system", "\n".join(system_texts))] if any(system_texts) else []
        turns = self._build_turns([*preamble, *messages[system_count:]], tools)
        return self._tokenise_with_images(self._renderer.render(turns, tool_schemas), messages)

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
        messages = self._omit_unseen_images(messages)
        if isinstance(self.replies, Harmony):
            return self._tokenise(self._render_after_harmony_reply(messages, last_sampled, calls))

        is_one_tool_result = len(messages) == 1 and messages[0].role == "tool" and messages[0].content
        if is_one_tool_result and self._tool_result_frame and not messages[0].images:
            before, after = self._tool_result_frame
            text = before + escape(messages[0].content, self._reserved_in_prompts) + after
        else:
            text = self._render_after_reply(messages, tools)
        text, tokens, images = self._tokenise_with_images(text, messages)

        # The template closes the reply's turn, which the model has already done unless it was truncated.
        closes_twice = last_sampled in self.stop_tokens and tokens and tokens[0] in self.stop_tokens
        if closes_twice:
            text = text.removeprefix(self.spell_stop_token(tokens[0]))
            return Rendered(text, tokens[1:], [image.move(-1) for image in images])
        return Rendered(text, tokens, images)

    def encode_reply(self, message: Message, tools: Sequence[Tool]) -> list[int]:
        """Return the tokens that the model would have sampled for a message.

        They end in a stop token, unless the message was truncated.
        """
        escaped = escape_message(message, self._reserved_in_replies)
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
        return Rendered(text.replace(SPLIT, ""), self.encode_text(text))

    def _tokenise_with_images(self, text: str, messages: Sequence[Message]) -> Rendered:
        """Tokenise the text that these messages were rendered as."""
        images = list_images(messages)
        if not (images and self._expander):
            return self._tokenise(text)
        if text.count(self._expander.processor.placeholder) != len(images):
            raise TemplateRefusal("the model's chat template does not write one placeholder for each image")
        return self._expander.expand(text, images, self._tokenise)

    def _omit_unseen_images(self, messages: Sequence[Message]) -> Sequence[Message]:
        return messages if self._expander else [omit_images(message) for message in messages]

    def _with_expander(self, expander: ImageExpander | None) -> "ChatTemplate":
        template = copy(self)
        template._expander = expander
        return template

    @property
    def _is_fenced(self) -> bool:
        return self.replies.tool_parser == Fenced.name

    def _render_after_reply(
        self, messages: Sequence[Message], tools: Sequence[Tool], placeholder: Message | None = None
    ) -> str:
        """Render the messages after a placeholder reply, and return the text that follows its marker."""
        history = [Message("user", "a"), placeholder or Message("assistant", MARKER)]
        text = self._renderer.render(self._build_turns([*history, *messages], tools))
        _, has_marker, after_reply = text.partition(MARKER)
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
            placeholder = Message("assistant", "", (ToolCall(calls[0].name, {MARKER: 0}), *calls[1:]))
            ending = harmony.CALL
        else:
            placeholder = Message("assistant", MARKER)
            ending = harmony.END

        _, _, after_ending = self._render_after_reply(messages, (), placeholder).partition(ending)
        has_ended = last_sampled in self.stop_tokens or [last_sampled] == self.encode_text(harmony.END)
        return after_ending if has_ended else ending + after_ending

    def _build_turns(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turns:
        """Convert messages to turns that the template accepts, with reserved tokens escaped.

        Many templates reject a late system message, and insist that the speakers alternate. So such a message
        becomes the user's, and neighbouring messages of one speaker are joined.
        """
        if isinstance(self.replies, Harmony):
            escaped = [escape_message(message, self._reserved_in_prompts) for message in messages]
            return harmony.build_turns(escaped)

        turns: Turns = []
        for message in messages:
            if message.role == "assistant":
                text = escape(self.replies.write_without_reasoning(message, tools), self._reserved_in_replies)
            else:
                text = escape(mark_images(message), self._reserved_in_prompts)

            role = self._choose_role(message, is_first=not turns)
            if turns and turns[-1]["role"] == role and role != "tool":
                turns[-1]["content"] += "\n" + text
            else:
                turns.append({"role": role, "content": text})
        return turns

    def _choose_role(self, message: Message, is_first: bool) -> str:
        if message.role == "tool" and self._is_fenced:
            return "user"
        if message.role == "system" and not (is_first and self._renderer.has_system_role):
            return "user"
        return message.role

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

    def _check_replies_are_readable(self) -> None:
        """Parse an answer as the template writes it. Any markup that is left would reach the harness."""
        question = {"role": "user", "content": OTHER_MARKER}
        prompt = self._renderer.render([question])
        rendered = self._renderer.render([question, {"role": "assistant", "content": MARKER}, question])
        before, has_answer, after = rendered.partition(MARKER)
        if OTHER_MARKER not in prompt or not has_answer or OTHER_MARKER not in after:
            raise InputError("this model's chat template leaves out the text of messages; give it another")

        # Some templates open a past turn differently from a new one, and then the prompt tells us nothing.
        opening = before.removeprefix(prompt) if before.startswith(prompt) else ""
        between_turns = self.encode_text(after.partition(OTHER_MARKER)[0])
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
    from lorimer.model.images.processor import load_image_processor
    from lorimer.model.tokenizer import find_stop_tokens, load_generation_config, load_tokenizer

    try:
        tokenizer = load_tokenizer(folder)
        generation_config = load_generation_config(folder)
    except Exception as error:  # Each file format raises errors of its own.
        raise InputError(f"{folder} holds no usable tokenizer: {first_line(error)}") from error
    stop_tokens = find_stop_tokens(tokenizer, generation_config)
    return ChatTemplate(tokenizer, stop_tokens, image_processor=load_image_processor(folder, tokenizer))


def build_template(policy: "Policy") -> ChatTemplate:
    """Return the chat template of a model that is loaded."""
    return ChatTemplate(policy.tokenizer, policy.stop_tokens, image_processor=policy.image_processor)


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
