"""One episode: a task, under a harness, in a sandbox, recorded by the gateway and scored by the tests."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from lorimer.core.records import CAUGHT, REPLY_TRUNCATED, Episode, ModelUsage
from lorimer.core.seeds import derive_seed
from lorimer.gateway.gateway import Gateway
from lorimer.gateway.recording import Recording, ReplyWriter
from lorimer.gateway.relay import Relay
from lorimer.harness.extensions import TaskExtensions
from lorimer.harness.whitebox.space import HarnessSpace
from lorimer.harness.whitebox.tools import ToolSet
from lorimer.reward.forgery.baseline import BaselineCache
from lorimer.reward.source import Grade
from lorimer.reward.verifier import VerifierReward
from lorimer.rollout.black_box import BlackBox
from lorimer.rollout.outcome import HarnessResult, joined
from lorimer.rollout.resources import ResourceLimiter
from lorimer.rollout.white_box import TimedShell, play_white_box
from lorimer.sandbox.protocol import Sandbox, Sandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.task import Step, Task


@dataclass(frozen=True)
class Assignment:
    name: str
    task: Task
    harness: str
    tool_variant: int
    seed: int


@dataclass(frozen=True)
class ShellConventions:
    """How a harness wants a command run, and whether it takes one to finish."""

    shell_tool: str | None
    finish_command: str | None = None


# Gives whoever demonstrates an episode in the policy's place.
Demonstrator = Callable[[Assignment, ShellConventions], ReplyWriter]


@dataclass(frozen=True)
class EpisodeRunner:
    gateway: Gateway | Relay
    sandboxes: Sandboxes
    max_turns: int
    command_seconds: float
    black_boxes: Mapping[str, BlackBox] = field(default_factory=dict)
    demonstrator: Demonstrator | None = None
    resources: ResourceLimiter = field(default_factory=ResourceLimiter)
    space: HarnessSpace = field(default_factory=HarnessSpace)
    sandbox_config: SandboxConfig = field(default_factory=SandboxConfig)
    baselines: BaselineCache = field(default_factory=BaselineCache)

    @cached_property
    def _grader(self) -> VerifierReward:
        return VerifierReward(self.sandboxes, self.baselines, self.resources.commands)

    async def run(self, assignment: Assignment) -> Episode:
        """Whatever the policy does is scored. Only InfrastructureError leaves an episode without a score."""
        started, box = time.monotonic(), self.black_boxes.get(assignment.harness)
        play = self._black_box if box else self._white_box
        played: list[tuple[HarnessResult, Recording]] = []

        async def act(sandbox: Sandbox, step: Step) -> None:
            seed = derive_seed(assignment.seed, step.name) if played else assignment.seed
            part = replace(assignment, task=replace(assignment.task, steps=(step,)), seed=seed)
            extensions = TaskExtensions.for_step(
                assignment.task, self.sandbox_config, is_first_step=not played
            )
            played.append(await play(part, sandbox, extensions))

        grade = await self._grader.grade(assignment.task, act, box.recipe if box else None)
        outcome, calls = joined([(outcome, recording.calls) for outcome, recording in played])
        counts = [recording.relayed for _, recording in played if recording.relayed]
        return Episode(
            task=assignment.name,
            harness=assignment.harness,
            # The gate saw these tests work on the untouched task, so the agent is what broke them.
            reward=grade.reward or 0.0,
            ending=_ending(grade, outcome),
            compactions=outcome.compactions,
            calls=calls,
            transcript=outcome.utterances(),
            relayed=sum(counts, ModelUsage()) if counts else None,
            seconds=time.monotonic() - started,
            sampling_seconds=sum(recording.meter.waited_seconds for _, recording in played),
            evidence=grade.evidence(),
        )

    async def _white_box(
        self, assignment: Assignment, sandbox: Sandbox, extensions: TaskExtensions
    ) -> tuple[HarnessResult, Recording]:
        task, traits, budget = (
            assignment.task,
            self.space.build_options(assignment.harness),
            self.gateway.budget,
        )
        toolbox = ToolSet(traits, assignment.tool_variant)
        author = self._author(assignment, ShellConventions(toolbox.shell_name))
        recording = self.gateway.open_episode(assignment.seed, replace(budget, seconds=None), author)
        shell = TimedShell(
            sandbox,
            self.resources.commands,
            self.command_seconds,
            budget.seconds or task.steps[0].agent.seconds,
        )
        try:
            outcome = await play_white_box(
                traits, toolbox, recording, shell, task.instruction, extensions, self.max_turns
            )
        finally:
            recording.end()
        return outcome, recording

    async def _black_box(
        self, assignment: Assignment, sandbox: Sandbox, extensions: TaskExtensions
    ) -> tuple[HarnessResult, Recording]:
        """Its turns cannot be told from its other calls, so `max_turns` counts them all."""
        task, box, gateway = assignment.task, self.black_boxes[assignment.harness], self.gateway
        budget = replace(
            gateway.budget,
            calls=gateway.budget.calls or self.max_turns,
            seconds=gateway.budget.seconds or task.steps[0].agent.seconds,
        )
        author = self._author(assignment, ShellConventions(box.recipe.shell_tool, box.recipe.finish_command))
        recording = gateway.open_episode(assignment.seed, budget, author)
        limits = {
            "CONTEXT_TOKENS": gateway.context_tokens,
            "REPLY_TOKENS": gateway.reply_tokens,
            "COMMAND_MS": round(self.command_seconds * 1000),
        }
        async with self.resources.for_harness(box.recipe.memory_mb) as has_started:
            outcome = await box.play(sandbox, recording, task.instruction, extensions, limits, has_started)
        return outcome, recording

    def _author(self, assignment: Assignment, manners: ShellConventions) -> ReplyWriter | None:
        return self.demonstrator(assignment, manners) if self.demonstrator else None


def _ending(grade: Grade, outcome: HarnessResult) -> str:
    if grade.is_caught:
        return CAUGHT
    if grade.problem:
        return "broke the tests"
    if outcome.ending == "finished" and outcome.ends_in_truncated_reply:
        return REPLY_TRUNCATED
    return outcome.ending
