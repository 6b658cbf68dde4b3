"""One episode: a task, under a harness, in a sandbox, recorded by the gateway and scored by the tests."""

import asyncio
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lorimer.gateway.conversation import Message, Tool
from lorimer.gateway.core import ContextFull, Gateway, Recording
from lorimer.harness.agent import Agent, Purpose, Speaker
from lorimer.harness.space import Harness
from lorimer.harness.tools import Toolbox
from lorimer.records import Episode, Utterance
from lorimer.sandbox.base import CommandResult, Sandbox, Sandboxes
from lorimer.tasks.harbor import Task


@dataclass(frozen=True)
class Assignment:
    name: str
    task: Task
    harness: str
    tool_variant: int
    seed: int


SpeakerFactory = Callable[[Assignment, Recording, Toolbox], Speaker]


def policy_speaker(assignment: Assignment, recording: Recording, toolbox: Toolbox) -> Speaker:
    async def speak(messages: Sequence[Message], tools: Sequence[Tool], purpose: Purpose) -> Message:
        return await recording.complete(messages, tools)

    return speak


@dataclass(frozen=True)
class Player:
    gateway: Gateway
    sandboxes: Sandboxes
    max_turns: int
    command_seconds: float
    speaker: SpeakerFactory = policy_speaker
    # A batch's replies end together; run all at once, their commands would time out on each other.
    _slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(4 * (os.cpu_count() or 1)))

    async def play(self, assignment: Assignment) -> Episode:
        """Whatever the policy does is scored. Only InfrastructureError leaves an episode without a score."""
        task, harness = assignment.task, Harness.parse(assignment.harness)
        toolbox = Toolbox(harness.tools, assignment.tool_variant)
        recording = self.gateway.open_episode(assignment.seed)
        async with self.sandboxes.open(task) as sandbox:
            shell = _TimedShell(sandbox, self._slots, self.command_seconds, task.agent_seconds)
            agent = Agent(harness, toolbox, self.speaker(assignment, recording, toolbox), shell)
            try:
                ending = await agent.run(task.instruction, self.max_turns)
            except ContextFull:
                ending = "context full"
            except _OutOfTime:
                ending = "out of time"
            async with self._slots:
                verdict = await sandbox.verify()
        return Episode(
            task=assignment.name,
            harness=harness.name,
            # The gate saw these tests work on the untouched task, so the agent is what broke them.
            reward=0.0 if verdict.reward is None else verdict.reward,
            ending="broke the tests" if verdict.reward is None else ending,
            compactions=agent.compactions,
            calls=recording.calls,
            transcript=[Utterance(role=message.role, text=message.content) for message in agent.transcript],
        )


class _OutOfTime(Exception):
    pass


class _TimedShell:
    """Only commands spend the task's time. Waiting for the engine depends on its load, not on the policy."""

    def __init__(
        self, sandbox: Sandbox, slots: asyncio.Semaphore, command_seconds: float, total_seconds: float
    ) -> None:
        self._sandbox = sandbox
        self._slots = slots
        self._command_seconds = command_seconds
        self._seconds_left = total_seconds

    async def __call__(self, command: str) -> CommandResult:
        async with self._slots:
            result = await self._sandbox.run(command, min(self._command_seconds, self._seconds_left))
        self._seconds_left -= result.seconds
        if self._seconds_left <= 0:
            raise _OutOfTime
        return result
