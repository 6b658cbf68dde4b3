"""This module is the agent loop. It runs beside the gateway, and sends only commands into the sandbox."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol
from xml.sax.saxutils import escape

from lorimer.core.images import Image
from lorimer.gateway.conversation import Message, Purpose, Tool
from lorimer.harness.placeholders import fill_placeholders
from lorimer.harness.tool_result import cut_around_images, get_attached_images
from lorimer.harness.whitebox.options import AgentOptions
from lorimer.harness.whitebox.tools import Shell, ToolSet, build_write_command
from lorimer.sandbox.protocol import CommandResult

_GO_ON = "Go on."
_NOT_RUN = "That was not run. Go on."
_ESCAPES: dict[str, Callable[[str], str]] = {
    "none": str,
    "xml": escape,
    "json": lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
}


class CallModel(Protocol):
    """This function returns the model's next reply."""

    async def __call__(
        self, messages: Sequence[Message], tools: Sequence[Tool], purpose: Purpose
    ) -> Message: ...


class Agent:
    """An agent runs one episode. In each turn the model calls one tool, and is shown the result.

    The model's context has three parts: the opening messages, a summary of the turns that compaction has
    dropped, and the remaining turns. `transcript` keeps every message. Plans, progress checks and summaries
    are model calls too, but they do not count as turns.
    """

    def __init__(self, options: AgentOptions, tools: ToolSet, call_model: CallModel, shell: Shell) -> None:
        self.transcript: list[Message] = []
        self.compactions = 0
        self._options = options
        self._tools = tools
        self._call_model = call_model
        self._shell = shell
        self._opening: list[Message] = []
        self._summary: list[Message] = []
        self._turns: list[list[Message]] = []

    async def run(
        self, instruction: str, max_turns: int, notes: Sequence[str] = (), screenshot: Image | None = None
    ) -> str:
        """Work on the task, and return how that ended: "finished" or "out of turns"."""
        options = self._options
        self._append(self._opening, *build_opening_messages(options, instruction, notes, screenshot))
        if options.plan_request:
            await self._ask_for_text(self._opening, options.plan_request, "plan")

        for number in range(1, max_turns + 1):
            turn = self._begin_turn()
            reply = await self._get_reply(turn, "act")
            if not reply.calls:
                return "finished"

            call = reply.calls[0]
            result = await self._tools.execute(call, self._shell)
            observation = _format_observation(options, call.name, result, number)
            self._append(
                turn, Message("tool", observation, answers=call.id, images=get_attached_images(result))
            )

            if number < max_turns:
                if options.check_every and number % options.check_every == 0:
                    await self._ask_for_text(turn, options.check_request, "check")
                await self._compact_if_due()
        return "out of turns"

    async def _compact_if_due(self) -> None:
        """Once enough turns have gathered, replace all but the latest with the model's summary of them."""
        options = self._options
        if options.kept_turns is None or len(self._turns) < options.kept_turns + options.compact_every:
            return

        exchange = self._begin_turn()
        self._append(exchange, Message("user", options.summary_request))
        reply = await self._get_reply(exchange, "summary")
        self._turns.pop()  # The request for a summary does not stay in the context.
        summary = reply.content.strip()
        if not summary:
            return  # Nothing is dropped, and the model is asked again after the next turn.

        if options.summary_file:
            # The file is appended to, because the model no longer sees its earlier summaries.
            redirect = ">>" if self.compactions else ">"
            await self._shell(build_write_command(options.summary_file, summary, redirect))
            note = f"Your notes on earlier turns are in {options.summary_file}."
        else:
            note = f"Earlier turns: {summary}"
        self._turns = self._turns[-options.kept_turns :]
        self._opening = list(map(_drop_screenshot, self._opening))
        self._summary = []
        self._append(self._summary, Message("user", note))
        self.compactions += 1

    async def _ask_for_text(self, part: list[Message], request: str, purpose: Purpose) -> None:
        """Ask for a plan or a progress check. A tool call in the reply is not run."""
        self._append(part, Message("user", request))
        reply = await self._get_reply(part, purpose)
        self._append(part, Message("user", _NOT_RUN if reply.calls else _GO_ON))

    async def _get_reply(self, part: list[Message], purpose: Purpose) -> Message:
        """Call the model on the whole context, and append its reply to one part of that context."""
        turn_messages = [message for turn in self._turns for message in turn]
        context = [*self._opening, *self._summary, *turn_messages]
        reply = await self._call_model(context, self._tools.tools, purpose)
        self._append(part, reply)
        return reply

    def _begin_turn(self) -> list[Message]:
        self._turns.append([])
        return self._turns[-1]

    def _append(self, part: list[Message], *messages: Message) -> None:
        part.extend(messages)
        self.transcript.extend(messages)


def build_opening_messages(
    options: AgentOptions, instruction: str, notes: Sequence[str] = (), screenshot: Image | None = None
) -> list[Message]:
    """Return the system prompt and the task. `notes` describe the task's skills and MCP servers."""
    system_prompt = _join_lines(options.system_prompt, options.system_note, *notes)
    task = fill_placeholders(options.task, {"task": instruction})
    if screenshot is None:
        return [Message("system", system_prompt), Message("user", task)]
    task_message = Message("user", f"{task}\n{screenshot.reference}", images=(screenshot,))
    return [Message("system", system_prompt), task_message]


def _drop_screenshot(message: Message) -> Message:
    """Return an opening message without the first screenshot, which is older than any dropped turn."""
    if not message.images:
        return message
    return Message(message.role, message.content.removesuffix(f"\n{message.images[0].reference}"))


def _cut_output(output: str, limit: int | None) -> str:
    if limit and len(output) > limit:
        return f"{output[:limit]}\n({len(output) - limit} more characters)"
    return output


def _format_observation(options: AgentOptions, tool: str, result: CommandResult, turn_number: int) -> str:
    """Return a tool's result as the model is shown it."""
    cut = partial(_cut_output, limit=options.output_characters)
    output = cut_around_images(result.output.rstrip(), get_attached_images(result), cut)
    exit_notice = f"(exit {result.exit_code})" if result.exit_code else ""

    escape_text = _ESCAPES[options.escape]
    variables = {
        "result": escape_text(_join_lines(output, exit_notice) or "(no output)"),
        "output": escape_text(output),
        "exit_code": result.exit_code,
        # In XML, the tool's name stands in an attribute.
        "tool": escape(tool, {'"': "&quot;"}) if options.escape == "xml" else escape_text(tool),
        "step": turn_number,
        # The pid is nominal and the seconds are whole, so that episodes which did the same share a prefix.
        "pid": turn_number + 1,
        "seconds": int(result.seconds),
    }
    return _join_lines(fill_placeholders(options.observation, variables), options.reminder)


def _join_lines(*texts: str) -> str:
    return "\n".join(text for text in texts if text)
