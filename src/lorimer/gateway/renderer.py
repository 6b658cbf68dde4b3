"""This module runs a model's chat template, and finds out how it behaves.

A chat template is an arbitrary program, so Lorimer probes it: it renders short conversations that hold unique
markers, and looks at what surrounds the markers.
"""

import re
import uuid
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from lorimer.core.errors import InputError, first_line
from lorimer.gateway.conversation import Tool, ToolCall, make_text_schema
from lorimer.gateway.formats import harmony
from lorimer.gateway.formats.base import ToolFormat
from lorimer.gateway.formats.fenced import Fenced
from lorimer.gateway.formats.harmony import Harmony
from lorimer.gateway.formats.native import NATIVE_FORMATS
from lorimer.gateway.formats.replies import END_THINK, THINK, ReplyFormat
from lorimer.gateway.prompt_images import split_into_parts, write_images_inline

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from lorimer.model.images.processor import ImageProcessor

# These markers pass through a template unchanged. They are random, so no text holds one by chance or design.
MARKER = f"reply{uuid.uuid4().hex}"
OTHER_MARKER = f"other{uuid.uuid4().hex}"

_PROBE_QUESTION = {"role": "user", "content": "a"}
_PROBE_TOOL = Tool("look", f"tool{OTHER_MARKER}", make_text_schema("place"))
_PROBE_CALL = ToolCall("look", {"place": f"place{OTHER_MARKER}"})

# A conversation in the form that transformers' chat templates take.
Turn = dict[str, Any]
Turns = list[Turn]


class TemplateRefusal(InputError):
    """The chat template cannot render this conversation."""


class Renderer:
    """A Renderer turns conversations into text. A `thinking` of None keeps the template's own default."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", thinking: bool | None, images: "ImageProcessor | None"
    ) -> None:
        self._tokenizer = tokenizer
        self._options: dict[str, Any] = {} if thinking is None else {"enable_thinking": thinking}
        # This puts a turn's content in the form that the template takes.
        self._adapt_turn: Callable[[Turn], Turn] = dict
        if images:
            self._adapt_turn = self._choose_content_form(images)
        self.has_system_role = MARKER in self._probe([{"role": "system", "content": MARKER}, _PROBE_QUESTION])

    def render(self, turns: Turns, tools: list[Any] | None = None) -> str:
        turns = [self._adapt_turn(turn) for turn in turns]
        try:
            text = self._tokenizer.apply_chat_template(
                turns, tools, tokenize=False, add_generation_prompt=True, **self._options
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = first_line(error)
            raise TemplateRefusal(f"the model's chat template rejects this conversation: {cause}") from error
        return str(text)

    def render_question(self) -> str:
        """Return the prompt for a conversation of one short message."""
        return self._probe([_PROBE_QUESTION])

    def find_unreadable_call(self) -> str | None:
        """Return an excerpt of a call, if the template has a tool format that Lorimer does not know."""
        if self.detect_reply_format().tool_parser != Fenced.name:
            return None
        rendered = self._probe_tool_call()
        before, has_call, after = rendered.partition(_PROBE_CALL.arguments["place"])
        if not has_call or _PROBE_TOOL.description not in rendered:
            return None
        return f"{before[-50:]}here{after[:20]}"

    def _probe(self, turns: Turns, tools: list[Any] | None = None) -> str:
        """Render a conversation, or return an empty string if the template rejects it."""
        try:
            return self.render(turns, tools)
        except TemplateRefusal:
            return ""

    def _choose_content_form(self, images: "ImageProcessor") -> Callable[[Turn], Turn]:
        """Find out how a vision model's template takes a message with images.

        SmolVLM's drops any content that is not a list of parts. Some Qwen-VL tokenizers come with the
        template of a text model, which takes no list, so Lorimer writes what stands for an image itself.
        """
        if MARKER not in self._probe([{"role": "user", "content": MARKER}]):
            return partial(split_into_parts, always=True)
        if images.placeholder in self._probe([{"role": "user", "content": [{"type": "image"}]}]):
            return partial(split_into_parts, always=False)
        return partial(write_images_inline, markup=images.markup)

    def _probe_tool_call(self) -> str:
        """Render a conversation in which the model is offered a tool and calls it."""
        function = {"name": _PROBE_CALL.name, "arguments": _PROBE_CALL.arguments}
        # Mistral's templates insist on an id of nine characters.
        call = {"id": "call00000", "type": "function", "function": function}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        return self._probe([_PROBE_QUESTION, reply], [format_tool(_PROBE_TOOL)])

    def detect_reply_format(self) -> ReplyFormat | Harmony:
        if harmony.FINAL + MARKER in self._probe([_PROBE_QUESTION, {"role": "assistant", "content": MARKER}]):
            return Harmony()
        thinking = self._detect_reasoning_tags()
        starts_thinking = thinking is not None and not thinking[0].strip()
        return ReplyFormat(self._detect_native_format() or Fenced(), thinking, starts_thinking)

    def _detect_reasoning_tags(self) -> tuple[str, str] | None:
        """Return the exact text between the prompt and the reasoning, and between that and the answer."""
        prompt = self._probe([_PROBE_QUESTION])
        reply = {
            "role": "assistant",
            "content": OTHER_MARKER,
            "reasoning_content": MARKER,
            "thinking": MARKER,
        }
        rendered = self._probe([_PROBE_QUESTION, reply])
        tags = re.match(rf"{re.escape(prompt)}(.*?){MARKER}(.*?\S.*?){OTHER_MARKER}", rendered, re.DOTALL)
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
        if MARKER not in self._probe([_PROBE_QUESTION, reply, {"role": "tool", "content": MARKER}]):
            return None

        for tool_format in NATIVE_FORMATS:
            if tool_format.write(_PROBE_CALL, [_PROBE_TOOL]) in rendered:
                return tool_format
        return None


def format_tool(tool: Tool) -> dict[str, Any]:
    parameters = tool.schema or make_text_schema()
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}
