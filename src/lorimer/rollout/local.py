"""Episodes on this machine, with the embedded engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from lorimer.config import EpisodeConfig, SandboxConfig
from lorimer.engine.embedded import EmbeddedEngine
from lorimer.gateway.budget import Budget
from lorimer.gateway.conversation import Message, Request
from lorimer.gateway.core import Gateway
from lorimer.gateway.template import ChatTemplate
from lorimer.harness import factors
from lorimer.harness.tools import Toolbox
from lorimer.model.policy import Policy
from lorimer.model.thread import run_beside_model
from lorimer.records import Batch
from lorimer.rollout.black_box import BlackBox
from lorimer.rollout.collect import collect
from lorimer.rollout.episode import Assignment, Demonstrator, Player
from lorimer.sandbox.bubblewrap import Bubblewrap
from lorimer.tasks.harbor import Task


@dataclass(frozen=True)
class LocalRollouts:
    policy: Policy
    episode: EpisodeConfig
    sandbox: SandboxConfig
    black_boxes: Mapping[str, BlackBox] = field(default_factory=dict)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.policy.tokenizer, self.policy.stop_tokens)

    @property
    def context_tokens(self) -> int:
        return min(self.episode.context_tokens, self.policy.longest_context or self.episode.context_tokens)

    def play(
        self,
        groups: Sequence[Sequence[Assignment]],
        on_each: Callable[[], None] = lambda: None,
        demonstrator: Demonstrator | None = None,
    ) -> Batch:
        """With the weights as they are now: no cached prefix outlives the call."""
        return run_beside_model(
            collect(self._player(demonstrator), groups, self.episode.concurrency, on_each)
        )

    def try_harnesses(self, task: Task) -> None:
        """Start each black-box harness once, so that one which cannot work says so before any training."""

        async def say_done(request: Request) -> Message:
            return Message("assistant", "Done")

        player = self._player(lambda assignment, manners: say_done)
        player = replace(player, gateway=replace(player.gateway, budget=Budget(calls=1)))

        async def try_each() -> None:
            for name in self.black_boxes:
                await player.play(Assignment("trial", task, name, 0, 0))

        run_beside_model(try_each())

    def why_too_long(self, task: Task) -> str | None:
        """Judged under the wordiest white-box harness."""
        system = Message("system", max(factors.SYSTEM_PROMPTS, key=len))
        length = len(self._template.opening([system, Message("user", task.instruction)], Toolbox(2, 0).tools))
        if length < self.context_tokens:
            return None
        return f"its prompt takes {length} tokens, but an episode's context holds {self.context_tokens}"

    def _player(self, demonstrator: Demonstrator | None) -> Player:
        limits = self.episode
        engine = EmbeddedEngine(self.policy.model, self.policy.stop_tokens, limits.cache_tokens)
        gateway = Gateway.within(limits, engine, self._template, self.policy.longest_context)
        sandboxes = Bubblewrap(self.sandbox)
        return Player(
            gateway, sandboxes, limits.max_turns, self.sandbox.command_seconds, self.black_boxes, demonstrator
        )
