"""The engine that runs a transformers model in this process."""

import asyncio
from collections.abc import Sequence
from functools import partial

from transformers import PreTrainedModel

from lorimer.engine.base import Generation, Sampling
from lorimer.engine.scheduler import Request, Scheduler
from lorimer.errors import LorimerError
from lorimer.model.thread import on_model_thread


class EmbeddedEngine:
    """Make a new one whenever the weights change: its cached prefixes belong to the old weights."""

    def __init__(self, model: PreTrainedModel, stop_tokens: frozenset[int], cache_tokens: int) -> None:
        self._new_scheduler = partial(Scheduler, model, stop_tokens, cache_tokens)
        self._scheduler = self._new_scheduler()
        self._cache_tokens = cache_tokens
        self._replies: dict[Request, asyncio.Future[Generation]] = {}
        self._pump: asyncio.Task[None] | None = None

    @property
    def tokens_computed(self) -> int:
        return self._scheduler.tokens_computed

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Generation:
        if not prompt or sampling.max_tokens < 1 or len(prompt) + sampling.max_tokens > self._cache_tokens:
            raise ValueError(f"prompt and reply must be non-empty and fit in {self._cache_tokens} tokens")
        request = Request(list(prompt), sampling)
        reply: asyncio.Future[Generation] = asyncio.get_running_loop().create_future()
        self._replies[request] = reply
        self._scheduler.waiting.append(request)
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._serve())
        return await reply

    async def _serve(self) -> None:
        while self._replies:
            try:
                finished = await on_model_thread(self._scheduler.step)
            except Exception as error:
                for reply in self._replies.values():
                    if not reply.done():
                        reply.set_exception(LorimerError(f"the engine failed: {error!r}"))
                self._replies.clear()
                self._scheduler = self._new_scheduler()  # the failed pass left its cache half written
                return
            for request in finished:
                reply = self._replies.pop(request)
                if not reply.done():
                    reply.set_result(request.generation)
