"""The engine that runs a transformers model in this process."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from lorimer.core.errors import LorimerError
from lorimer.core.memory import explain_out_of_memory
from lorimer.inference.embedded.sampling import SamplingRequest
from lorimer.inference.embedded.scheduler import ChainScheduler, Scheduler
from lorimer.inference.engine import Generation, Sampling
from lorimer.model.policy import Policy
from lorimer.model.thread import call_on_model_thread

_TOO_MUCH = "lower episode.cache_tokens"


class EmbeddedEngine:
    """Make a new one whenever the weights change: its cached prefixes belong to the old weights."""

    def __init__(
        self,
        policy: Policy,
        cache_tokens: int,
        version: int | None = None,
        stop_tokens: frozenset[int] | None = None,
    ) -> None:
        kind = ChainScheduler if policy.no_tree_reason else Scheduler
        stop_tokens = policy.stop_tokens if stop_tokens is None else stop_tokens
        self._new_scheduler: Callable[[], Scheduler | ChainScheduler] = partial(
            kind, policy.model, stop_tokens, cache_tokens
        )
        self._version, self._is_interrupted = version, False
        self._scheduler = self._new_scheduler()
        self._cache_tokens = cache_tokens
        self._replies: dict[SamplingRequest, asyncio.Future[Generation]] = {}
        self._pump: asyncio.Task[None] | None = None

    @property
    def tokens_computed(self) -> int:
        return self._scheduler.tokens_computed

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Generation:
        if not prompt or sampling.max_tokens < 1 or len(prompt) + sampling.max_tokens > self._cache_tokens:
            raise ValueError(f"prompt and reply must be non-empty and fit in {self._cache_tokens} tokens")
        request = SamplingRequest(list(prompt), sampling)
        reply: asyncio.Future[Generation] = asyncio.get_running_loop().create_future()
        self._replies[request] = reply
        self._scheduler.waiting.append(request)
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._serve())
        try:
            return await reply
        except asyncio.CancelledError:
            request.is_abandoned = True
            raise

    def drop_cache(self) -> None:
        """Finished episodes refer to the engine until they are collected, which may be after training."""
        self._replies.clear()
        self._scheduler = self._new_scheduler()

    def interrupt(self) -> None:
        """Replies in flight end after this pass, with what they have."""
        self._is_interrupted = bool(self._replies)

    async def _serve(self) -> None:
        while self._replies:
            try:
                with explain_out_of_memory(_TOO_MUCH):
                    finished = await call_on_model_thread(self._scheduler.step)
            except Exception as error:
                failure = (
                    error
                    if isinstance(error, LorimerError)
                    else LorimerError(f"the engine failed: {error!r}")
                )
                for reply in self._replies.values():
                    if not reply.done():
                        reply.set_exception(failure)
                self._replies.clear()
                self._scheduler = self._new_scheduler()  # the failed pass left its cache half written
                return
            if self._is_interrupted:
                finished, self._scheduler, self._is_interrupted = (
                    list(self._replies),
                    self._new_scheduler(),
                    False,
                )
            for request in filter(self._replies.__contains__, finished):
                said, reply = request.generation, self._replies.pop(request)
                said.versions.extend([] if self._version is None else [self._version] * len(said.tokens))
                if not reply.done():
                    reply.set_result(said)
