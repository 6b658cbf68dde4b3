"""The agent loop. It runs beside the gateway and sends only commands into the sandbox."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from lorimer.gateway.conversation import Message, Purpose, Tool
from lorimer.harness import factors
from lorimer.harness.space import Harness
from lorimer.harness.tools import Shell, Toolbox, write_command


class Speaker(Protocol):
    """Gives the assistant's next turn."""

    async def __call__(
        self, messages: Sequence[Message], tools: Sequence[Tool], purpose: Purpose
    ) -> Message: ...


class Agent:
    """One episode. Plans, checks and summaries are model calls too, but do not count as turns."""

    def __init__(self, harness: Harness, toolbox: Toolbox, speaker: Speaker, shell: Shell) -> None:
        self.transcript: list[Message] = []
        self.compactions = 0
        self._toolbox = toolbox
        self._speaker = speaker
        self._shell = shell
        self._observe = factors.OBSERVATIONS[harness.observation]
        self._context = factors.CONTEXT_RULES[harness.context]
        self._workflow = factors.WORKFLOWS[harness.workflow]
        self._system = f"{factors.SYSTEM_PROMPTS[harness.system_prompt]} {self._context.notice}".strip()
        self._opening: list[Message] = []
        self._summary: list[Message] = []
        self._turns: list[list[Message]] = []

    async def run(self, instruction: str, max_turns: int) -> str:
        """Work on the task, and say how that ended."""
        self._add(self._opening, Message("system", self._system), Message("user", instruction))
        if self._workflow.plans:
            await self._ask(self._opening, factors.PLAN_REQUEST, "plan")
        for step in range(1, max_turns + 1):
            turn: list[Message] = []
            self._turns.append(turn)
            reply = await self._speak(turn, "act")
            if not reply.calls:
                return "finished"
            call = reply.calls[0]
            result = await self._toolbox.execute(call, self._shell)
            observation = self._observe(call.name, replace(result, output=result.output.rstrip()), step)
            self._add(turn, Message("tool", observation, answers=call.id))
            if step < max_turns:
                if self._workflow.check_every and step % self._workflow.check_every == 0:
                    await self._ask(turn, factors.CHECK_REQUEST, "check")
                await self._compact()
        return "out of turns"

    async def _compact(self) -> None:
        kept = self._context.kept_turns
        if kept is None or len(self._turns) < kept + factors.COMPACT_EVERY:
            return
        self._turns.append([])
        self._add(self._turns[-1], Message("user", factors.SUMMARY_REQUEST))
        summary = (await self._speak(self._turns[-1], "summary")).content
        if path := self._context.summary_file:
            await self._shell(write_command(path, summary))
            note = f"Your notes on earlier turns are in {path}."
        else:
            note = f"Earlier turns: {summary}"
        self._turns = self._turns[-kept - 1 : -1]
        self._summary = []
        self._add(self._summary, Message("user", note))
        self.compactions += 1

    async def _ask(self, place: list[Message], request: str, purpose: Purpose) -> None:
        self._add(place, Message("user", request))
        await self._speak(place, purpose)
        self._add(place, Message("user", factors.GO_ON))

    async def _speak(self, place: list[Message], purpose: Purpose) -> Message:
        history = [*self._opening, *self._summary, *(message for turn in self._turns for message in turn)]
        reply = await self._speaker(history, self._toolbox.tools, purpose)
        self._add(place, reply)
        return reply

    def _add(self, place: list[Message], *messages: Message) -> None:
        place.extend(messages)
        self.transcript.extend(messages)
