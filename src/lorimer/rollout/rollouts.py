"""This module connects a model to the gateway and the sandboxes, so that stages can run episodes with it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TypeVar

from lorimer.core.records.episodes import Batch
from lorimer.gateway.conversation import Message, Request, Tool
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
from lorimer.reward.scoring import Scoring
from lorimer.rollout.admission.scheduler import Admission, LengthHistory
from lorimer.rollout.black_box import BlackBox
from lorimer.rollout.collect import Collector, require_enough_episodes
from lorimer.rollout.episode import Assignment, Demonstrator, EpisodeRunner
from lorimer.rollout.journal import Journal
from lorimer.rollout.resources import ResourceLimiter
from lorimer.rollout.samplers import Sampler
from lorimer.sandbox.local import LocalSandboxes
from lorimer.sandbox.protocol import Sandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.store.batches.index import BatchIndex
from lorimer.tasks.task import Task

T = TypeVar("T")
# A tokenizer may cut the text around an instruction differently once the instruction is there.
_MARGIN_TOKENS = 16


@dataclass(frozen=True)
class ExternalSampler:
    """An ExternalSampler takes the place of a `Sampler` for a model behind a chat API, with no tokenizer."""

    ask: AskModel
    longest_context: None = None


@dataclass(frozen=True)
class Rollouts:
    """Rollouts runs episodes with one model, from synchronous code.

    `create_sandboxes` makes sandboxes that are not on this machine, such as pods. Without it they are local.
    `cache_share` is the part of each replica's prefix cache that this process's episodes may fill.
    """

    sampler: Sampler | ExternalSampler
    episode: EpisodeConfig
    sandbox: SandboxConfig
    black_boxes: Mapping[str, BlackBox] = field(default_factory=dict)
    create_sandboxes: Callable[[], Sandboxes] | None = None
    space: HarnessSpace = field(default_factory=HarnessSpace)
    baselines: BaselineCache = field(default_factory=BaselineCache)
    records_routing: bool = False
    cache_share: float = 1.0
    lengths: LengthHistory = field(default_factory=LengthHistory)
    has_white_boxes: bool = True
    create_collector: Callable[[EpisodeRunner, int, Callable[[], None]], Collector] = Collector
    open_scoring: Callable[[], AbstractAsyncContextManager[Scoring | None]] = nullcontext
    """This starts the reward's scorers. By default, episodes get only their tests' reward."""

    @property
    def context_tokens(self) -> int:
        return self.episode.clamp_context(self.sampler.longest_context)

    def run(
        self,
        groups: Sequence[Sequence[Assignment]],
        on_each: Callable[[], None] = lambda: None,
        demonstrator: Demonstrator | None = None,
    ) -> Batch:
        """Run a few groups of episodes, and return them whole. Raise BatchLostError if most are lost."""

        async def collect_batch(collector: Collector) -> Batch:
            return require_enough_episodes(await collector.collect(groups))

        return self.run_with_collector(collect_batch, on_each, demonstrator)

    def run_into(
        self,
        journal: Journal,
        groups: Sequence[Sequence[Assignment]],
        on_each: Callable[[], None] = lambda: None,
        demonstrator: Demonstrator | None = None,
    ) -> BatchIndex:
        """Do as `run` does for any number of episodes, which are kept in the journal and not in memory."""

        async def collect_batch(collector: Collector) -> BatchIndex:
            return require_enough_episodes(await collector.collect_into(journal, groups))

        return self.run_with_collector(collect_batch, on_each, demonstrator)

    def run_with_collector(
        self,
        work: Callable[[Collector], Awaitable[T]],
        on_each: Callable[[], None],
        demonstrator: Demonstrator | None = None,
    ) -> T:
        """Start the engine and the sandboxes, and run `work`, which can choose its groups as it goes."""

        async def run_work() -> T:
            async with self._open_runner(demonstrator) as runner, self.open_scoring() as scoring:
                runner = replace(runner, scoring=scoring)
                return await work(self.create_collector(runner, self.episode.concurrency, on_each))

        return run_beside_model(run_work())

    def check_harnesses(self, task: Task) -> None:
        """Start each black-box harness once, so that one which cannot work says so before any training."""

        async def reply_done(request: Request) -> Message:
            return Message("assistant", "Done")

        async def run_each_harness() -> None:
            async with self._open_runner(lambda assignment, conventions: reply_done) as runner:
                one_call_runner = replace(runner, gateway=replace(runner.gateway, budget=Budget(calls=1)))
                for name in self.black_boxes:
                    await one_call_runner.run(Assignment("trial", task, name, tool_variant=0, seed=0))

        if self.black_boxes:
            run_beside_model(run_each_harness())

    def caveats(self, tasks: Collection[Task]) -> list[str]:
        """Return a warning for each black-box harness that goes without something that the tasks give."""
        caveats = [black_box.find_caveat(tasks) for black_box in self.black_boxes.values()]
        return [caveat for caveat in caveats if caveat]

    def find_length_problem(self, task: Task) -> str | None:
        """Return why a task's first prompt would not fit in the context under some white-box harness.

        If there is none, the task's own text is all that is known of the prompt.
        """
        if isinstance(self.sampler, ExternalSampler):
            return None
        # No token is shorter than a byte, so most of a large set of rows need not be tokenized.
        messages, tools = self._build_first_prompt(task.instruction)
        task_bytes = len(messages[-1].content.encode(errors="replace"))
        if self._shortest_prompt_tokens + task_bytes + _MARGIN_TOKENS < self.context_tokens:
            return None

        length = len(self.sampler.template.encode_prompt(messages, tools))
        if length < self.context_tokens:
            return None
        return f"its prompt takes {length} tokens, but an episode's context holds {self.context_tokens}"

    def _build_first_prompt(self, instruction: str) -> tuple[list[Message], Sequence[Tool]]:
        if not self.has_white_boxes:
            return [Message("user", instruction)], ()
        options = self._longest_prompt_options
        return build_opening_messages(options, instruction), ToolSet(options, 0).tools

    @cached_property
    def _shortest_prompt_tokens(self) -> int:
        """The length of the first prompt of a task whose instruction is one character."""
        assert not isinstance(self.sampler, ExternalSampler)
        return len(self.sampler.template.encode_prompt(*self._build_first_prompt(".")))

    @cached_property
    def _longest_prompt_options(self) -> AgentOptions:
        """The white-box harness that takes, for each factor, the level with the longest prompt."""

        def measure_prompt(factor: str, level: int) -> int:
            options = self.space.build_options(format_harness_name({factor: level}))
            return len(str((build_opening_messages(options, ""), ToolSet(options, 0).tools)))

        longest_levels = {
            factor: max(levels, key=partial(measure_prompt, factor))
            for factor, levels in self.space.factors.items()
        }
        return self.space.build_options(format_harness_name(longest_levels))

    @asynccontextmanager
    async def _open_runner(self, demonstrator: Demonstrator | None) -> AsyncIterator[EpisodeRunner]:
        """Yield a runner whose engine and sandboxes are running."""
        async with self._open_gateway() as gateway:
            sandboxes = self.create_sandboxes() if self.create_sandboxes else LocalSandboxes(self.sandbox)
            admission = None
            if isinstance(gateway, Gateway) and demonstrator is None:
                admission = Admission(gateway.engine, gateway.context_tokens, self.lengths, self.cache_share)
            runner = EpisodeRunner(
                gateway=gateway,
                sandboxes=sandboxes,
                max_turns=self.episode.max_turns,
                command_seconds=self.sandbox.command_seconds,
                black_boxes=self.black_boxes,
                demonstrator=demonstrator,
                resources=ResourceLimiter(has_remote_sandboxes=bool(self.create_sandboxes)),
                space=self.space,
                sandbox_config=self.sandbox,
                baselines=self.baselines,
                admission=admission,
            )
            async with sandboxes.running():
                yield runner

    @asynccontextmanager
    async def _open_gateway(self) -> AsyncIterator[Gateway | Relay]:
        config = self.episode
        sampler = self.sampler
        if isinstance(sampler, ExternalSampler):
            yield Relay(sampler.ask, config.reply_tokens, config.context_tokens, Budget.from_config(config))
            return
        async with sampler.open_engine(config) as engine:
            gateway = Gateway.from_config(config, engine, sampler.template, sampler.longest_context)
            yield replace(gateway, records_routing=self.records_routing)
