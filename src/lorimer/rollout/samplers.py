"""Where an episode's tokens come from."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from lorimer.core.errors import BatchLostError, InputError, LorimerError
from lorimer.core.memory import release_freed_memory
from lorimer.gateway.settings import EpisodeConfig
from lorimer.gateway.template import ChatTemplate, load_template
from lorimer.inference.engine import Engine, Generation, Sampling
from lorimer.inference.remote import connect_engine
from lorimer.model.tokenizer import load_longest_context

if TYPE_CHECKING:
    from lorimer.model.policy import Policy

_SAMPLE = "Run `ls -la /tmp`, then say:\n\tDone, 1234 naïve 数据 files!"


class Sampler(Protocol):
    template: ChatTemplate
    longest_context: int | None

    def engine(self, limits: EpisodeConfig) -> AbstractAsyncContextManager[Engine]:
        """With the weights as they are now: no cached prefix outlives the block."""


class EmbeddedSampler:
    def __init__(self, policy: "Policy", version: int | None = None) -> None:
        self._policy, self._version = policy, version
        self.template = ChatTemplate(policy.tokenizer, policy.stop_tokens)
        self.longest_context = policy.longest_context

    @asynccontextmanager
    async def engine(self, limits: EpisodeConfig) -> AsyncIterator[Engine]:
        from lorimer.inference.embedded.engine import EmbeddedEngine

        release_freed_memory()
        engine = EmbeddedEngine(self._policy, limits.cache_tokens, self._version)
        try:
            yield engine
        finally:
            engine.drop_cache()
            release_freed_memory()  # or what sampling and training have freed would add up


class TokenizerOnlySampler:
    """For episodes whose replies someone else writes, or samples."""

    def __init__(self, folder: Path, engine: Engine | None = None) -> None:
        self.template, self._engine = load_template(folder), engine
        self.longest_context = load_longest_context(folder)

    def engine(self, limits: EpisodeConfig) -> AbstractAsyncContextManager[Engine]:
        return nullcontext(self._engine or self)

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Generation:
        raise LorimerError("no model is loaded")


@dataclass(frozen=True)
class ServerEndpoint:
    """`url` names each replica, with commas between."""

    url: str
    key: str | None
    model: str
    mark: str | None = None


class RemoteSampler:
    def __init__(self, endpoint: ServerEndpoint, tokenizer: Sampler) -> None:
        self.endpoint = endpoint
        self.template, self.longest_context = tokenizer.template, tokenizer.longest_context

    @asynccontextmanager
    async def engine(self, limits: EpisodeConfig) -> AsyncIterator[Engine]:
        url, key, model = self.endpoint.url, self.endpoint.key, self.endpoint.model
        wanted = limits.clamp_context(self.longest_context)
        async with connect_engine(url, key, model, self.template.stop_tokens, self.endpoint.mark) as engine:
            if (engine.longest_context or wanted) < wanted:
                raise InputError(f"{url} takes {engine.longest_context} tokens; lower episode.context_tokens")
            for replica in engine.replicas:
                if await replica.tokenize(_SAMPLE) not in (None, self.template.encode_text(_SAMPLE)):
                    raise InputError(f"the engine at {url} has another tokenizer than {model}")
            try:
                yield engine
            except BatchLostError:
                engine.raise_if_lost()
                raise
            # A batch that lost its engine part-way holds only the episodes that were quick.
            engine.raise_if_lost()
