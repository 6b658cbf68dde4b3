"""This module defines samplers. A sampler pairs a model's chat template with a way to open an engine."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from lorimer.core.errors import BatchLostError, InfrastructureError, InputError, LorimerError
from lorimer.core.memory import release_freed_memory
from lorimer.gateway.settings import EpisodeConfig
from lorimer.gateway.template import ChatTemplate, build_template, load_template
from lorimer.inference.engine import Engine, Generation, Sampling
from lorimer.inference.remote import RemoteEngine, connect_engine
from lorimer.model.rope_scaling import find_longest_scaled_context
from lorimer.model.tokenizer import load_model_config

if TYPE_CHECKING:
    from lorimer.model.policy import Policy

_TOKENIZER_TEST_TEXT = "Run `ls -la /tmp`, then say:\n\tDone, 1234 naïve 数据 files!"


class Sampler(Protocol):
    """A Sampler is a model as rollouts see it. `longest_context` is the model's own limit, if it has one."""

    template: ChatTemplate
    longest_context: int | None

    def open_engine(self, config: EpisodeConfig) -> AbstractAsyncContextManager[Engine]:
        """Open an engine with the weights as they are now. No cached prefix outlives the block."""


class EmbeddedSampler:
    """An EmbeddedSampler samples from a policy in this process, and labels tokens with a weight version."""

    def __init__(self, policy: "Policy", version: int | None = None) -> None:
        self.template = build_template(policy)
        self.longest_context = policy.longest_context
        self._policy = policy
        self._version = version

    @asynccontextmanager
    async def open_engine(self, config: EpisodeConfig) -> AsyncIterator[Engine]:
        from lorimer.inference.embedded.engine import EmbeddedEngine

        # Memory is released before and after, or what sampling and training have freed would add up.
        release_freed_memory()
        engine = EmbeddedEngine(self._policy, config.cache_tokens, self._version)
        try:
            yield engine
        finally:
            engine.drop_cache()
            release_freed_memory()


class TokenizerOnlySampler:
    """This sampler loads no weights. The replies come from a demonstrator, or from the user's `engine`."""

    def __init__(self, folder: Path, engine: Engine | None = None) -> None:
        self.template = load_template(folder)
        self.longest_context = find_longest_scaled_context(load_model_config(folder))
        self._engine = engine or _MissingEngine()

    def open_engine(self, config: EpisodeConfig) -> AbstractAsyncContextManager[Engine]:
        return nullcontext(self._engine)


class _MissingEngine:
    takes_images = True  # Demonstrations are for a model that will be given them.

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Generation:
        raise LorimerError("no model is loaded")


@dataclass(frozen=True)
class ServerEndpoint:
    """A ServerEndpoint says how to reach model servers. `url` lists the replicas, separated by commas.

    `mark` is the value that a server returns with each reply while it still has the weights that we gave it.
    A run may replace some of its replicas, and `find_urls` returns their present addresses. `logs` is the
    folder with the logs of a run's own servers.
    """

    url: str
    key: str | None
    model: str
    mark: str | None = None
    find_urls: Callable[[], Sequence[str]] | None = None
    logs: str | None = None


class RemoteSampler:
    """A RemoteSampler samples from model servers, with the chat template of the sampler `tokenizer`."""

    def __init__(self, endpoint: ServerEndpoint, tokenizer: Sampler) -> None:
        self.endpoint = endpoint
        self.template = tokenizer.template
        self.longest_context = tokenizer.longest_context

    @asynccontextmanager
    async def open_engine(self, config: EpisodeConfig) -> AsyncIterator[Engine]:
        endpoint = self.endpoint
        stop_tokens = self.template.stop_tokens
        async with connect_engine(
            endpoint.url, endpoint.key, endpoint.model, stop_tokens, endpoint.mark, endpoint.find_urls
        ) as engine:
            await self._check_compatibility(engine, config)
            try:
                yield engine
            except (BatchLostError, InfrastructureError):
                self._raise_if_lost(engine)  # If the engine is gone, that is the better explanation.
                raise
            # A batch that lost its engine part-way holds only the episodes that were quick.
            self._raise_if_lost(engine)

    def _raise_if_lost(self, engine: RemoteEngine) -> None:
        try:
            engine.raise_if_lost()
        except InfrastructureError as error:
            if self.endpoint.logs is None:
                raise
            raise InfrastructureError(
                f"{error}; the model servers' logs are in {self.endpoint.logs}"
            ) from error

    async def _check_compatibility(self, engine: RemoteEngine, config: EpisodeConfig) -> None:
        """Raise InputError if a server's context is too short, or if it has another tokenizer."""
        url = self.endpoint.url
        if engine.longest_context and engine.longest_context < config.clamp_context(self.longest_context):
            raise InputError(f"{url} takes {engine.longest_context} tokens; lower episode.context_tokens")

        expected_tokens = self.template.encode_text(_TOKENIZER_TEST_TEXT)
        for replica in engine.replicas:
            tokens = await replica.tokenize(_TOKENIZER_TEST_TEXT)
            if tokens is not None and tokens != expected_tokens:
                raise InputError(f"the engine at {url} has another tokenizer than {self.endpoint.model}")
