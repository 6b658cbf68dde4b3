"""Episodes on this machine, with the embedded engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from lorimer.config import EpisodeConfig, SandboxConfig
from lorimer.engine.embedded import EmbeddedEngine
from lorimer.gateway.conversation import Message
from lorimer.gateway.core import Gateway
from lorimer.gateway.template import ChatTemplate
from lorimer.harness import factors
from lorimer.harness.tools import Toolbox
from lorimer.model.policy import Policy
from lorimer.model.thread import run_beside_model
from lorimer.records import Batch
from lorimer.rollout.collect import collect
from lorimer.rollout.episode import Assignment, Player, SpeakerFactory, policy_speaker
from lorimer.sandbox.bubblewrap import Bubblewrap
from lorimer.tasks.harbor import Task


@dataclass(frozen=True)
class LocalRollouts:
    policy: Policy
    episode: EpisodeConfig
    sandbox: SandboxConfig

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
        speaker: SpeakerFactory = policy_speaker,
    ) -> Batch:
        """With the weights as they are now: no cached prefix outlives the call."""
        limits = self.episode
        engine = EmbeddedEngine(self.policy.model, self.policy.stop_tokens, limits.cache_tokens)
        gateway = Gateway(
            engine, self._template, limits.temperature, limits.reply_tokens, self.context_tokens
        )
        sandboxes = Bubblewrap(self.sandbox)
        player = Player(gateway, sandboxes, limits.max_turns, self.sandbox.command_seconds, speaker)
        return run_beside_model(collect(player, groups, limits.concurrency, on_each))

    def why_too_long(self, task: Task) -> str | None:
        """Judged under the wordiest harness."""
        system = Message("system", max(factors.SYSTEM_PROMPTS, key=len))
        length = len(self._template.opening([system, Message("user", task.instruction)], Toolbox(2, 0).tools))
        if length < self.context_tokens:
            return None
        return f"its prompt takes {length} tokens, but an episode's context holds {self.context_tokens}"
