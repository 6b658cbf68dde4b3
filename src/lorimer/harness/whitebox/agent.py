"""The agent loop. It runs beside the gateway and sends only commands into the sandbox."""

import json
from collections.abc import Callable, Sequence
from typing import Protocol
from xml.sax.saxutils import escape

from lorimer.gateway.conversation import Message, Purpose, Tool
from lorimer.harness.placeholders import fill_placeholders
from lorimer.harness.whitebox.options import AgentOptions
from lorimer.harness.whitebox.tools import Shell, ToolSet, write_command
from lorimer.sandbox.protocol import CommandResult

_ESCAPES: dict[str, Callable[[str], str]] = {
    "none": str,
    "xml": escape,
    "json": lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
}


def observe(traits: AgentOptions, tool: str, result: CommandResult, step: int) -> str:
    output, limit, escaped = result.output.rstrip(), traits.output_characters, _ESCAPES[traits.escape]
    if limit and len(output) > limit:
        output = f"{output[:limit]}\n({len(output) - limit} more characters)"
    failure = f"(exit {result.exit_code})" if result.exit_code else ""
    facts = {
        "result": escaped("\n".join(filter(None, [output, failure])) or "(no output)"),
        "output": escaped(output),
        "exit_code": result.exit_code,
        "tool": escape(tool, {'"': "&quot;"}) if traits.escape == "xml" else escaped(tool),
        "step": step,
        # A nominal pid and whole seconds: episodes that did the same must see the same, or share no prefix.
        "pid": step + 1,
        "seconds": int(result.seconds),
    }
    return "\n".join(filter(None, [fill_placeholders(traits.observation, facts), traits.reminder]))


_GO_ON = "Go on."
_NOT_RUN = "That was not run. Go on."


class Speaker(Protocol):
    """Gives the assistant's next turn."""

    async def __call__(
        self, messages: Sequence[Message], tools: Sequence[Tool], purpose: Purpose
    ) -> Message: ...


def build_opening_messages(
    traits: AgentOptions, instruction: str, notes: Sequence[str] = ()
) -> list[Message]:
    """`notes` tell of the task's skills and servers."""
    system = "\n".join(filter(None, [traits.system_prompt, traits.system_note, *notes]))
    return [Message("system", system), Message("user", fill_placeholders(traits.task, {"task": instruction}))]


class Agent:
    """One episode. Plans, checks and summaries are model calls too, but do not count as turns."""

    def __init__(self, traits: AgentOptions, toolbox: ToolSet, speaker: Speaker, shell: Shell) -> None:
        self.transcript: list[Message] = []
        self.compactions = 0
        self._toolbox = toolbox
        self._speaker = speaker
        self._shell = shell
        self._traits = traits
        self._opening: list[Message] = []
        self._summary: list[Message] = []
        self._turns: list[list[Message]] = []

    async def run(self, instruction: str, max_turns: int, notes: Sequence[str] = ()) -> str:
        """Work on the task, and say how that ended."""
        traits = self._traits
        self._add(self._opening, *build_opening_messages(traits, instruction, notes))
        if traits.plan_request:
            await self._ask(self._opening, traits.plan_request, "plan")
        for step in range(1, max_turns + 1):
            turn: list[Message] = []
            self._turns.append(turn)
            reply = await self._speak(turn, "act")
            if not reply.calls:
                return "finished"
            call = reply.calls[0]
            result = await self._toolbox.execute(call, self._shell)
            self._add(turn, Message("tool", observe(traits, call.name, result, step), answers=call.id))
            if step < max_turns:
                if traits.check_every and step % traits.check_every == 0:
                    await self._ask(turn, traits.check_request, "check")
                await self._compact()
        return "out of turns"

    async def _compact(self) -> None:
        kept = self._traits.kept_turns
        if kept is None or len(self._turns) < kept + self._traits.compact_every:
            return
        self._turns.append([])
        self._add(self._turns[-1], Message("user", self._traits.summary_request))
        summary = (await self._speak(self._turns[-1], "summary")).content.strip()
        if not summary:
            self._turns.pop()  # it is asked again after the next turn
            return
        if path := self._traits.summary_file:
            # Appended, because the model no longer sees its earlier summaries when it writes this one.
            await self._shell(write_command(path, summary, ">>" if self.compactions else ">"))
            note = f"Your notes on earlier turns are in {path}."
        else:
            note = f"Earlier turns: {summary}"
        self._turns = self._turns[-kept - 1 : -1]
        self._summary = []
        self._add(self._summary, Message("user", note))
        self.compactions += 1

    async def _ask(self, place: list[Message], request: str, purpose: Purpose) -> None:
        self._add(place, Message("user", request))
        reply = await self._speak(place, purpose)
        self._add(place, Message("user", _NOT_RUN if reply.calls else _GO_ON))

    async def _speak(self, place: list[Message], purpose: Purpose) -> Message:
        history = [*self._opening, *self._summary, *(message for turn in self._turns for message in turn)]
        reply = await self._speaker(history, self._toolbox.tools, purpose)
        self._add(place, reply)
        return reply

    def _add(self, place: list[Message], *messages: Message) -> None:
        place.extend(messages)
        self.transcript.extend(messages)
