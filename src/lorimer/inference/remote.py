"""This module samples tokens over HTTP, from an engine that is made of one or more model servers.

A replica that stops answering, or that has other weights than it should, is left out for as long as another
can take its calls. A failure reaches an episode only from the last one, or if several fail the same call.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
import orjson

from lorimer.core.concurrency import task_group
from lorimer.core.errors import InfrastructureError, InputError, LorimerError
from lorimer.inference.cache_size import CacheSize, parse_cache_size
from lorimer.inference.engine import Generation, Sampling
from lorimer.inference.remote_replica import MoveLimit, RemoteReplica, ReplicaLost
from lorimer.inference.weight_sync import make_headers, split_replica_urls

_WATCH_SECONDS = 2.0
_CARD_TIMEOUT_SECONDS = 30
_CONNECT_TIMEOUT_SECONDS = 10


class RemoteEngine:
    """A RemoteEngine shares episodes among replicas. An episode stays on the one that caches its prefix.

    `replicas` are those in use, of which there is always one. A reply is used only if it has the `mark`, and
    a weight version of at least `min_version`.
    """

    def __init__(
        self, http: aiohttp.ClientSession, model: str, stop_tokens: frozenset[int], mark: str | None
    ) -> None:
        self.http = http
        self.stop_tokens = stop_tokens
        self.mark = mark
        self.min_version = 0
        self.replicas: list[RemoteReplica] = []
        self._wanted_model = model

    @property
    def model(self) -> str:
        return self.replicas[0].model

    @property
    def longest_context(self) -> int | None:
        limits = [replica.longest_context for replica in self.replicas if replica.longest_context]
        return min(limits, default=None)

    @property
    def takes_images(self) -> bool:
        return all(replica.takes_images for replica in self.replicas)

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Generation:
        move_limit = MoveLimit()
        while True:
            replica = self.replicas[sampling.episode % len(self.replicas)]
            try:
                return await replica.generate(prompt, sampling)
            except ReplicaLost as loss:
                move_limit.note_loss(loss)

    def leave_out(self, replica: RemoteReplica) -> bool:
        """Stop using a replica unless it is the last, and return whether it is out."""
        others = [other for other in self.replicas if other is not replica]
        if others:
            self.replicas = others
            replica.abandon_requests()
        return bool(others)

    def raise_if_lost(self) -> None:
        """Raise the last error if every replica has stopped answering, and none has come back."""
        outages = [replica.outage for replica in self.replicas if replica.outage]
        if len(outages) == len(self.replicas):
            raise outages[0]

    async def connect(self, urls: Sequence[str], needs_all: bool) -> None:
        """Start to use the replicas that answer. Raise if none does, or with `needs_all` if any does not."""
        errors = []
        for url in urls:
            try:
                card = await _fetch_model_card(self.http, url, self._wanted_model)
            except InfrastructureError as error:
                errors.append(error)
            else:
                await self._add_replica(url, card)
        if errors and (needs_all or not self.replicas):
            raise errors[0]

    async def watch(self, find_urls: Callable[[], Sequence[str]]) -> None:
        """Keep leaving out the replicas that fall silent, and taking in those that have the right weights."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            with suppress(LorimerError, OSError):  # The store may be away for a moment.
                await self._check_replicas(await asyncio.to_thread(find_urls))

    async def _check_replicas(self, announced_urls: Sequence[str]) -> None:
        cards: dict[str, Any] = {}

        async def fetch_card(url: str) -> None:
            with suppress(LorimerError):
                cards[url] = await _fetch_model_card(self.http, url, self._wanted_model)

        min_version = self.min_version  # The trainer has checked this version, on the replicas that it kept.
        in_use = {replica.url: replica for replica in self.replicas}
        await asyncio.gather(*map(fetch_card, {*announced_urls, *in_use}))

        versions = {url: card.get("version") or 0 for url, card in cards.items()}
        unchecked = {url for url, card in cards.items() if card.get("awaits_check")}
        current_version = max([min_version, *(versions.get(url, 0) for url in in_use)])
        for url in cards.keys() - in_use.keys() - unchecked:
            has_mark = not self.mark or cards[url].get("mark", self.mark) == self.mark
            if has_mark and versions[url] >= current_version:
                await self._add_replica(url, cards[url])

        accepted_version = max([min_version, *(versions[url] for url in cards.keys() - unchecked)])
        for url, replica in in_use.items():
            # One that the trainer gave up before its check would hold its calls until the next update.
            was_given_up = url in unchecked and 0 < versions[url] <= accepted_version
            if url not in cards or was_given_up:
                self.leave_out(replica)

    async def _add_replica(self, url: str, card: Any) -> None:
        cache_size = await _fetch_cache_size(self.http, url, card)
        self.replicas = [*self.replicas, RemoteReplica(self, url, card, cache_size)]


@asynccontextmanager
async def connect_engine(
    url: str,
    key: str | None,
    model: str,
    stop_tokens: frozenset[int],
    mark: str | None = None,
    find_urls: Callable[[], Sequence[str]] | None = None,
) -> AsyncIterator[RemoteEngine]:
    """Yield an engine that samples from each replica's model of that name, or else from its only model.

    With a `mark`, no reply is used from a server that has another. A run gives `find_urls`, which says where
    the replicas are now that some may have been replaced. Without it, all of them must answer at the start.
    """
    urls = list(dict.fromkeys(split_replica_urls(url)))
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers=make_headers(key),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_SECONDS),
    ) as http:
        engine = RemoteEngine(http, model, stop_tokens, mark)
        await engine.connect(find_urls() if find_urls else urls, needs_all=find_urls is None)
        if len(urls) == 1 and find_urls is None:
            yield engine
            return
        async with task_group() as tasks:
            watcher = tasks.create_task(engine.watch(find_urls or urls.copy))
            yield engine
            watcher.cancel()


async def _fetch_model_card(http: aiohttp.ClientSession, url: str, model: str) -> Any:
    timeout = aiohttp.ClientTimeout(total=_CARD_TIMEOUT_SECONDS, sock_connect=_CONNECT_TIMEOUT_SECONDS)
    try:
        async with http.get(f"{url}/v1/models", timeout=timeout, raise_for_status=True) as response:
            cards = orjson.loads(await response.read())["data"]
        card = next((card for card in cards if card["id"] == model), cards[0])
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        cause = str(error) or "it timed out"
        raise InfrastructureError(f"no engine lists a model at {url}/v1/models: {cause}") from error

    if card["id"] != model and len(cards) > 1:
        names = ", ".join(str(other["id"]) for other in cards)
        raise InputError(
            f"the engine serves {names}; none is called {model} (`lorimer serve` takes --engine-model)"
        )
    return card


async def _fetch_cache_size(http: aiohttp.ClientSession, url: str, card: Any) -> CacheSize | None:
    """Return the size of a server's prefix cache. Ours has it in its card, and a plain vLLM in /metrics."""
    if "cache_size" in card:
        return CacheSize(**card["cache_size"]) if card["cache_size"] else None
    timeout = aiohttp.ClientTimeout(total=_CONNECT_TIMEOUT_SECONDS)
    with suppress(aiohttp.ClientError, TimeoutError):
        async with http.get(f"{url}/metrics", timeout=timeout) as response:
            return parse_cache_size(await response.text(errors="replace"), card.get("max_model_len"))
    return None
