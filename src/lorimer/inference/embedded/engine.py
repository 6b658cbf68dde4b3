"""This module holds the engine that runs a transformers model in this process."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lorimer.core.errors import LorimerError
from lorimer.core.memory import explain_out_of_memory
from lorimer.inference.cache_size import CacheSize
from lorimer.inference.embedded.sampling import SamplingRequest
from lorimer.inference.embedded.scheduler import ChainScheduler, TreeScheduler
from lorimer.inference.engine import Generation, Sampling
from lorimer.metrics import engine as metrics
from lorimer.model.policy import Policy
from lorimer.model.thread import call_on_model_thread

_OUT_OF_MEMORY_REMEDY = "lower episode.cache_tokens"


class EmbeddedEngine:
    """An EmbeddedEngine batches concurrent requests, and runs their forward passes on the model's thread.

    Make a new one whenever the weights change, because its cached prefixes belong to the old weights. It
    labels each sampled token with the weight version `version`, if that is given.
    """

    def __init__(
        self,
        policy: Policy,
        cache_tokens: int,
        version: int | None = None,
        stop_tokens: frozenset[int] | None = None,
    ) -> None:
        self.takes_images = policy.image_encoder is not None
        self._policy = policy
        self._supports_trees = not policy.no_tree_reason
        self._stop_tokens = policy.stop_tokens if stop_tokens is None else stop_tokens
        self._cache_tokens = cache_tokens
        self.cache_size = CacheSize(cache_tokens) if self._supports_trees else None
        self._version = version
        self._is_interrupted = False
        self._scheduler = self._create_scheduler()
        self._pending: dict[SamplingRequest, asyncio.Future[Generation]] = {}
        self._worker: asyncio.Task[None] | None = None

    @property
    def tokens_computed(self) -> int:
        return self._scheduler.tokens_computed

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Generation:
        if not prompt or sampling.max_tokens < 1 or len(prompt) + sampling.max_tokens > self._cache_tokens:
            raise ValueError(f"prompt and reply must be non-empty and fit in {self._cache_tokens} tokens")
        if sampling.images and not self.takes_images:
            raise ValueError("this model reads text only")

        request = SamplingRequest(list(prompt), sampling)
        future: asyncio.Future[Generation] = asyncio.get_running_loop().create_future()
        self._pending[request] = future
        self._scheduler.waiting.append(request)
        self._report_load()
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._run_passes())

        try:
            return await future
        except asyncio.CancelledError:
            request.is_abandoned = True
            raise

    def drop_cache(self) -> None:
        """Free the cache now. Finished episodes may keep the engine itself alive until after training."""
        self._pending.clear()
        self._scheduler = self._create_scheduler()
        self._report_load()

    def interrupt(self) -> None:
        """Make the replies in flight end after the current pass, with the tokens that they have."""
        self._is_interrupted = bool(self._pending)

    def _create_scheduler(self) -> TreeScheduler | ChainScheduler:
        if self._supports_trees:
            return TreeScheduler(self._policy, self._stop_tokens, self._cache_tokens)
        return ChainScheduler(self._policy, self._stop_tokens)

    async def _run_passes(self) -> None:
        """Run forward passes until no request is pending."""
        while self._pending:
            try:
                with explain_out_of_memory(_OUT_OF_MEMORY_REMEDY):
                    finished = await call_on_model_thread(self._scheduler.step)
            except Exception as error:
                self._fail_pending(error)
                return

            if self._is_interrupted:
                finished = list(self._pending)
                self._scheduler = self._create_scheduler()
                self._is_interrupted = False
            for request in finished:
                self._deliver(request)
            self._report_load()

    def _report_load(self) -> None:
        waiting = len(self._scheduler.waiting)
        if waiting and not self._supports_trees:
            waiting -= 1  # A ChainScheduler samples the first of its queue.
        metrics.STATE.set(
            requests_running=len(self._pending) - waiting,
            requests_waiting=waiting,
            cache_usage_ratio=self._scheduler.cached_tokens / self._cache_tokens,
        )

    def _deliver(self, request: SamplingRequest) -> None:
        future = self._pending.pop(request, None)
        if future is None or future.done():
            return
        generation = request.generation
        if self._version is not None:
            generation.versions.extend([self._version] * len(generation.tokens))
        if generation.tokens:
            prompt_tokens = len(request.tokens) - len(generation.tokens)
            cache_hits = prompt_tokens - request.prefill_tokens
            generation = replace(generation, cache_queries=prompt_tokens, cache_hits=cache_hits)
            metrics.count_generation(prompt_tokens, cache_hits, len(generation.tokens))
        if request.routing_parts and request.sampling.routing_start is not None:
            generation = replace(generation, routing=np.concatenate(request.routing_parts))
        future.set_result(generation)

    def _fail_pending(self, error: Exception) -> None:
        if not isinstance(error, LorimerError):
            error = LorimerError(f"the engine failed: {error!r}")
        for future in self._pending.values():
            if not future.done():
                future.set_exception(error)
        self.drop_cache()  # The failed pass left the cache half written.
