"""Episodes with one model: its sampler, the gateway and the sandboxes, put together."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TypeVar

from lorimer.core.records import Batch
from lorimer.gateway.conversation import Message, Request
from lorimer.gateway.gateway import Gateway
from lorimer.gateway.recording import Budget
from lorimer.gateway.relay import AskModel, Relay
from lorimer.gateway.settings import EpisodeConfig
from lorimer.harness.whitebox.agent import build_opening_messages
from lorimer.harness.whitebox.options import AgentOptions
from lorimer.harness.whitebox.space import HarnessSpace, format_harness_name
from lorimer.harness.whitebox.tools import ToolSet
from lorimer.model.thread import run_beside_model
from lorimer.reward.forgery.baseline import BaselineCache
from lorimer.rollout.black_box import BlackBox
from lorimer.rollout.collect import Collector, Journal, require_enough_episodes
from lorimer.rollout.episode import Assignment, Demonstrator, EpisodeRunner
from lorimer.rollout.resources import ResourceLimiter
from lorimer.rollout.samplers import Sampler
from lorimer.sandbox.local import LocalSandboxes
from lorimer.sandbox.protocol import Sandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.task import Task

T = TypeVar("T")


@dataclass(frozen=True)
class ExternalSampler:
    """A model behind a chat API, whose tokenizer we do not have."""

    ask: AskModel
    longest_context: None = None


@dataclass(frozen=True)
class Rollouts:
    """`elsewhere` makes sandboxes that are not on this machine."""

    sampler: Sampler | ExternalSampler
    episode: EpisodeConfig
    sandbox: SandboxConfig
    black_boxes: Mapping[str, BlackBox] = field(default_factory=dict)
    create_sandboxes: Callable[[], Sandboxes] | None = None
    space: HarnessSpace = field(default_factory=HarnessSpace)
    baselines: BaselineCache = field(default_factory=BaselineCache)

    @property
    def context_tokens(self) -> int:
        return self.episode.clamp_context(self.sampler.longest_context)

    def run(
        self,
        groups: Sequence[Sequence[Assignment]],
        on_each: Callable[[], None] = lambda: None,
        demonstrator: Demonstrator | None = None,
        journal: Journal | None = None,
    ) -> Batch:
        async def play_all(collector: Collector) -> Batch:
            return require_enough_episodes(await collector.collect(groups, journal))

        return self.run_with_collector(play_all, on_each, demonstrator)

    def run_with_collector(
        self,
        work: Callable[[Collector], Awaitable[T]],
        on_each: Callable[[], None],
        demonstrator: Demonstrator | None = None,
    ) -> T:
        """For groups that are not all known at the start."""

        async def play_all() -> T:
            async with self._player(demonstrator) as player, player.sandboxes.running():
                return await work(Collector(player, self.episode.concurrency, on_each))

        return run_beside_model(play_all())

    def check_harnesses(self, task: Task) -> None:
        """Start each black-box harness once, so that one which cannot work says so before any training."""

        async def say_done(request: Request) -> Message:
            return Message("assistant", "Done")

        async def try_each() -> None:
            async with (
                self._player(lambda assignment, manners: say_done) as player,
                player.sandboxes.running(),
            ):
                player = replace(player, gateway=replace(player.gateway, budget=Budget(calls=1)))
                for name in self.black_boxes:
                    await player.run(Assignment("trial", task, name, 0, 0))

        if self.black_boxes:
            run_beside_model(try_each())

    def caveats(self, tasks: Collection[Task]) -> list[str]:
        """Return a warning for each black-box harness that goes without something that the tasks give."""
        return list(filter(None, (box.caveat(tasks) for box in self.black_boxes.values())))

    def find_length_problem(self, task: Task) -> str | None:
        if isinstance(self.sampler, ExternalSampler):
            return None
        traits = self._wordiest
        length = len(
            self.sampler.template.encode_prompt(
                build_opening_messages(traits, task.instruction), ToolSet(traits, 0).tools
            )
        )
        if length < self.context_tokens:
            return None
        return f"its prompt takes {length} tokens, but an episode's context holds {self.context_tokens}"

    @cached_property
    def _wordiest(self) -> AgentOptions:
        def length(factor: str, level: int) -> int:
            traits = self.space.build_options(format_harness_name({factor: level}))
            return len(str((build_opening_messages(traits, ""), ToolSet(traits, 0).tools)))

        longest = {one: max(own, key=partial(length, one)) for one, own in self.space.factors.items()}
        return self.space.build_options(format_harness_name(longest))

    @asynccontextmanager
    async def _player(self, demonstrator: Demonstrator | None) -> AsyncIterator[EpisodeRunner]:
        async with self._gateway() as gateway:
            yield EpisodeRunner(
                gateway,
                self.create_sandboxes() if self.create_sandboxes else LocalSandboxes(self.sandbox),
                self.episode.max_turns,
                self.sandbox.command_seconds,
                self.black_boxes,
                demonstrator,
                ResourceLimiter(is_elsewhere=bool(self.create_sandboxes)),
                self.space,
                sandbox_config=self.sandbox,
                baselines=self.baselines,
            )

    @asynccontextmanager
    async def _gateway(self) -> AsyncIterator[Gateway | Relay]:
        limits, sampler = self.episode, self.sampler
        if isinstance(sampler, ExternalSampler):
            yield Relay(sampler.ask, limits.reply_tokens, limits.context_tokens, Budget.from_config(limits))
        else:
            async with sampler.engine(limits) as engine:
                yield Gateway.from_config(limits, engine, sampler.template, sampler.longest_context)
