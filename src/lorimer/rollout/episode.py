"""This module runs one episode: a task under a harness, recorded by the gateway and then scored."""

import math
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

from lorimer.core.records.calls import ModelCall, ModelUsage
from lorimer.core.records.episodes import CAUGHT, REPLY_TRUNCATED, Episode
from lorimer.core.records.texts import ToolUse, TranscriptMessage
from lorimer.core.seeds import derive_seed
from lorimer.gateway.conversation import Message
from lorimer.gateway.gateway import Gateway
from lorimer.gateway.prompt_log import build_prompt_log
from lorimer.gateway.recording import Recording, ReplyWriter
from lorimer.gateway.relay import Relay
from lorimer.harness.extensions import TaskExtensions
from lorimer.harness.recipes.recipe import TextReplies
from lorimer.harness.whitebox.screen import adapt_to_screen
from lorimer.harness.whitebox.space import HarnessSpace
from lorimer.harness.whitebox.tools import ToolSet
from lorimer.metrics.gateway import count_episodes
from lorimer.reward.forgery.baseline import BaselineCache
from lorimer.reward.scoring import Scoring
from lorimer.reward.source import Grade, RewardSource
from lorimer.reward.task_fields import describe_task_fields
from lorimer.reward.verifier import VerifierReward
from lorimer.rollout.admission.load import EpisodeState
from lorimer.rollout.admission.scheduler import Admission
from lorimer.rollout.black_box import BlackBox
from lorimer.rollout.resources import ResourceLimiter
from lorimer.rollout.white_box import TimedShell, run_white_box
from lorimer.sandbox.protocol import Sandbox, Sandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.task import Step, Task


@dataclass(frozen=True)
class Assignment:
    """An Assignment describes an episode to run.

    `name` is the task's name in the pool. `tool_variant` chooses the names of a white-box harness's tools.
    """

    name: str
    task: Task
    harness: str
    tool_variant: int
    seed: int


@dataclass(frozen=True)
class ShellConventions:
    """ShellConventions say how a reply runs a command in a harness, and how it makes that harness end."""

    shell_tool: str | None
    finish_command: str | None = None
    text_replies: TextReplies | None = None
    screen_tools: Mapping[str, str] = field(default_factory=dict)
    """A white-box harness's name for each tool of the task's screen."""


# A Demonstrator returns the function that writes one episode's replies in the policy's place.
Demonstrator = Callable[[Assignment, ShellConventions], ReplyWriter]


@dataclass(frozen=True)
class _HarnessResult:
    """This is what a harness did in one step of a task, before the verifier ran."""

    ending: str
    transcript: list[Message]
    recording: Recording
    compactions: int = 0
    admission_seconds: float = 0.0  # how long it waited to start
    crash_output: str = ""


@dataclass(frozen=True)
class EpisodeRunner:
    """An EpisodeRunner holds what episodes share, and runs any number of them concurrently."""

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
    admission: Admission | None = None
    scoring: Scoring | None = None
    """Without this, an episode gets only its tests' reward, or 0 if it has none. That suits a trial."""

    @cached_property
    def _reward_source(self) -> RewardSource:
        return VerifierReward(self.sandboxes, self.baselines, self.resources.commands)

    @count_episodes
    async def run(self, assignment: Assignment) -> Episode:
        """Run an episode and score it.

        Whatever the policy does gets a score. A failure of the infrastructure is raised instead.
        """
        started = time.monotonic()
        black_box = self.black_boxes.get(assignment.harness)
        hold_seconds = black_box.recipe.hold_seconds if black_box else math.inf
        priority = self.admission.take_priority() if self.admission else 0
        results: list[_HarnessResult] = []

        # The reward source opens the sandbox, and calls this for each step of the task. Most tasks have one.
        async def run_step(sandbox: Sandbox, step: Step) -> None:
            is_first_step = not results
            seed = assignment.seed if is_first_step else derive_seed(assignment.seed, step.name)
            step_assignment = replace(assignment, task=replace(assignment.task, steps=(step,)), seed=seed)
            extensions = TaskExtensions.for_step(
                assignment.task, self.sandbox_config, is_first_step=is_first_step
            )

            # Only the harness needs room in the cache. The sandbox's start and the tests do not.
            ready = time.monotonic()
            state = EpisodeState(priority, assignment.name, assignment.harness, hold_seconds)
            async with self._admit(state) as gateway:
                admission_seconds = time.monotonic() - ready
                if black_box:
                    result = await self._run_black_box(
                        black_box, gateway, step_assignment, sandbox, extensions
                    )
                else:
                    result = await self._run_white_box(gateway, step_assignment, sandbox, extensions)
            results.append(replace(result, admission_seconds=admission_seconds))

        recipe = black_box.recipe if black_box else None
        grade = await self._reward_source.grade(assignment.task, run_step, recipe)
        episode = _build_episode(assignment, results, grade, started)
        if self.scoring is None:
            return episode

        # The sandbox has closed by now, so a slow scorer holds neither it nor any of the engine's cache.
        reward = await self.scoring.score(assignment.task, episode, episode.texts)
        return reward.apply_to(episode)

    @asynccontextmanager
    async def _admit(self, state: EpisodeState) -> AsyncIterator[Gateway | Relay]:
        """Yield a gateway to the replica that has room for this episode."""
        if self.admission is None or isinstance(self.gateway, Relay):
            yield self.gateway
            return
        async with self.admission.admit(state) as engine:
            yield replace(self.gateway, engine=engine)

    async def _run_white_box(
        self, gateway: Gateway | Relay, assignment: Assignment, sandbox: Sandbox, extensions: TaskExtensions
    ) -> _HarnessResult:
        task = assignment.task
        options = adapt_to_screen(self.space.build_options(assignment.harness), task.screen)
        tools = ToolSet(options, assignment.tool_variant, task.screen)
        conventions = ShellConventions(tools.shell_name, screen_tools=tools.screen_names)
        reply_writer = self._get_reply_writer(assignment, conventions)

        # The time budget counts only the time in tools, so the shell enforces it, and not the gateway.
        total_seconds = gateway.budget.seconds or task.steps[0].agent.seconds
        shell = TimedShell(sandbox, self.resources.commands, self.command_seconds, total_seconds)
        budget = replace(gateway.budget, seconds=None)

        recording = gateway.open_episode(assignment.seed, budget, reply_writer)
        try:
            ending, agent = await run_white_box(
                options, tools, recording, shell, task.instruction, extensions, self.max_turns
            )
        finally:
            recording.end()
        return _HarnessResult(ending, agent.transcript, recording, agent.compactions)

    async def _run_black_box(
        self,
        black_box: BlackBox,
        gateway: Gateway | Relay,
        assignment: Assignment,
        sandbox: Sandbox,
        extensions: TaskExtensions,
    ) -> _HarnessResult:
        task = assignment.task
        recipe = black_box.recipe
        budget = replace(
            gateway.budget,
            # Its turns cannot be told from its other model calls, so `max_turns` counts them all.
            calls=gateway.budget.calls or self.max_turns,
            seconds=gateway.budget.seconds or task.steps[0].agent.seconds,
        )
        limits = {
            "CONTEXT_TOKENS": gateway.context_tokens,
            "COMPACTION_TOKENS": gateway.context_tokens * 3 // 4,
            "REPLY_TOKENS": gateway.reply_tokens,
            "COMMAND_MS": round(self.command_seconds * 1000),
        }
        conventions = ShellConventions(recipe.shell_tool, recipe.finish_command, recipe.text_replies)

        recording = gateway.open_episode(
            assignment.seed, budget, self._get_reply_writer(assignment, conventions)
        )
        async with self.resources.reserve_for_harness(recipe.memory_mb) as mark_started:
            harness_exit = await black_box.run(
                sandbox, recording, task.instruction, extensions, limits, mark_started
            )
        # Side calls are known by their tools. Without tools, a policy's own call could pose as the main one.
        transcript = recording.transcript if recipe.text_replies else recording.mark_side_calls()
        return _HarnessResult(
            harness_exit.ending,
            transcript,
            recording,
            crash_output=harness_exit.crash_output,
        )

    def _get_reply_writer(self, assignment: Assignment, conventions: ShellConventions) -> ReplyWriter | None:
        return self.demonstrator(assignment, conventions) if self.demonstrator else None


def _build_episode(
    assignment: Assignment, results: Sequence[_HarnessResult], grade: Grade, started: float
) -> Episode:
    """Combine what the harness did in each step, and the grade, into the record that is stored."""
    calls, transcript = _join_steps(results)
    usages = [result.recording.relayed for result in results if result.recording.relayed]
    crash_output = "\n".join(result.crash_output for result in results if result.crash_output)
    return Episode(
        task=assignment.name,
        harness=assignment.harness,
        # The gate saw this verifier work on the untouched task. If it gave no reward, the agent broke it.
        reward=grade.reward or 0.0,
        ending=_describe_ending(grade, results[-1].ending, transcript),
        compactions=sum(result.compactions for result in results),
        calls=calls,
        transcript=[_convert_message(message) for message in transcript],
        relayed=sum(usages, ModelUsage()) if usages else None,
        seconds=time.monotonic() - started,
        sampling_seconds=sum(
            result.admission_seconds + result.recording.meter.waited_seconds for result in results
        ),
        cache_queries=sum(result.recording.meter.cache_queries for result in results),
        cache_hits=sum(result.recording.meter.cache_hits for result in results),
        evidence=grade.evidence().model_copy(
            update={"harness_output": crash_output, "task": describe_task_fields(assignment.task)}
        ),
        prompt_log=build_prompt_log([result.recording.prompt_recorder for result in results]),
        images={image.name: image for message in transcript for image in message.images},
        unseen_images=sum(len(result.recording.unseen_images) for result in results),
    )


def _join_steps(results: Sequence[_HarnessResult]) -> tuple[list[ModelCall], list[Message]]:
    """Concatenate the steps' calls and transcripts, and renumber the references to calls.

    Each step is a conversation of its own, so its calls become a separate branch of the episode.
    """
    calls: list[ModelCall] = []
    transcript: list[Message] = []
    for result in results:
        offset = len(calls)
        if not calls:  # An external model leaves no calls, so its replies are counted instead.
            offset = sum(message.call_index is not None for message in transcript)
        for call in result.recording.calls:
            if offset and call.parent is not None:
                call = call.model_copy(update={"parent": call.parent + offset})
            calls.append(call)
        for message in result.transcript:
            if offset and message.call_index is not None:
                message = replace(message, call_index=message.call_index + offset)
            transcript.append(message)
    return calls, transcript


def _describe_ending(grade: Grade, harness_ending: str, transcript: Sequence[Message]) -> str:
    if grade.is_caught:
        return CAUGHT
    if grade.problem:
        return "broke the tests"

    # If a reply is cut off before its tool call, the harness mistakes it for the model's final answer.
    replies = [message for message in transcript if message.role == "assistant" and not message.is_side]
    ends_in_truncated_reply = bool(replies) and replies[-1].truncated and not replies[-1].calls
    if harness_ending == "finished" and ends_in_truncated_reply:
        return REPLY_TRUNCATED
    return harness_ending


def _convert_message(message: Message) -> TranscriptMessage:
    return TranscriptMessage(
        role=message.role,
        text=message.content,
        reasoning=message.reasoning,
        tool_calls=[
            ToolUse(id=call.id, name=call.name, arguments=dict(call.arguments)) for call in message.calls
        ],
        answers=message.answers,
        written=message.written,
        call=message.call_index,
        truncated=message.truncated if message.role == "assistant" else None,
        is_side=message.is_side,
        images=list(dict.fromkeys(image.name for image in message.images)),
    )
