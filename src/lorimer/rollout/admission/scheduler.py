"""This module admits episodes to the replicas whose prefix caches have room for them.

An engine that has more episodes than its cache holds evicts each one's prefix just before it is needed, and
computes whole conversations again at every turn. So an episode waits until a replica has room for the length
that it is expected to reach. If the episodes on a replica outgrow the cache all the same, the youngest give
up their room, and their next calls are held until there is room again.

Episodes get room strictly in the order in which they began, and the oldest on a replica never loses it. So
none waits for ever.
"""

import asyncio
import math
from bisect import insort
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

from lorimer.inference.engine import Engine, Generation, Sampling
from lorimer.inference.remote import RemoteEngine
from lorimer.inference.remote_replica import MoveLimit, ReplicaLost
from lorimer.rollout.admission.forecast import forecast_lengths
from lorimer.rollout.admission.load import EpisodeState, ReplicaLoad, hash_blocks

_REMEMBERED_EPISODES = 256
# Prompts are compared in blocks, of which a whole context has this many.
_BLOCKS_PER_CONTEXT = 256
_MIN_BLOCK_TOKENS = 16
# An episode whose tool runs longer lends its room to others. Computing its prefix again then costs less
# than the replica would lose by waiting.
_AWAY_SECONDS = 20.0
# A replica that has an episode's group is preferred, unless it has this many more episodes than another.
_AFFINITY_EPISODES = 8
# Episodes are at different stages, so they do not all need their final lengths at once. Those that can be
# held if that goes wrong reserve only this share of their expected growth.
_GROWTH_SHARE = 0.5
_RECHECK_SECONDS = 1.0

_by_priority = attrgetter("priority")


class LengthHistory(defaultdict[str, deque[int]]):
    """A LengthHistory holds the final lengths of the latest episodes under each harness."""

    def __init__(self) -> None:
        super().__init__(lambda: deque(maxlen=_REMEMBERED_EPISODES))


class Admission:
    """An Admission shares an engine's replicas among the episodes of one process.

    `cache_share` is the part of each cache that is this process's, where several use the same replicas.
    """

    def __init__(
        self, engine: Engine, context_tokens: int, history: LengthHistory, cache_share: float = 1.0
    ) -> None:
        self._engine = engine
        self._context_tokens = context_tokens
        self._history = history
        self._cache_share = cache_share
        self._block_tokens = max(context_tokens // _BLOCKS_PER_CONTEXT, _MIN_BLOCK_TOKENS)
        self._priorities = count()
        self._replicas: list[ReplicaLoad] = []
        self._episodes: set[EpisodeState] = set()
        self._queue: list[EpisodeState] = []
        self._recheck: asyncio.TimerHandle | None = None

    def set_cache_share(self, share: float) -> None:
        """Change this process's part of each cache. Episodes gain or lose room at the next check."""
        self._cache_share = share
        for replica in self._replicas:
            replica.cache_share = share

    def take_priority(self) -> int:
        """Return the place in the order for an episode that is just beginning."""
        return next(self._priorities)

    @asynccontextmanager
    async def admit(self, episode: EpisodeState) -> AsyncIterator[Engine]:
        """Yield the engine for one episode's calls. The episode has its room until the block ends.

        An episode whose calls can be held for any time waits in its first call, when its prompt is known. Any
        other waits here, before its harness starts a clock of its own.
        """
        self._episodes.add(episode)
        try:
            if episode.hold_seconds < math.inf:
                self._enqueue(episode)
                self._place_waiting()
                await episode.is_placed.wait()
            yield _EpisodeEngine(self, episode)
            if episode.length:
                self._history[episode.harness].append(episode.length)
        finally:
            self._episodes.remove(episode)
            if episode in self._queue:
                self._queue.remove(episode)
            if episode.replica:
                episode.replica.discard(episode)
            self._place_waiting()

    async def generate(self, episode: EpisodeState, prompt: Sequence[int], sampling: Sampling) -> Generation:
        """Sample a reply on the episode's replica. If that replica is lost, the episode moves to another."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + episode.hold_seconds
        move_limit = MoveLimit()
        episode.calls_in_flight += 1
        try:
            self._note_prompt(episode, prompt)
            while True:
                replica = await self._wait_for_replica(episode, deadline)
                try:
                    generation = await replica.engine.generate(prompt, sampling)
                except ReplicaLost as loss:
                    self._place_waiting()
                    move_limit.note_loss(loss)
                else:
                    episode.length = max(episode.length, len(prompt) + len(generation.tokens))
                    return generation
        finally:
            episode.calls_in_flight -= 1
            episode.last_reply_time = loop.time()

    def _note_prompt(self, episode: EpisodeState, prompt: Sequence[int]) -> None:
        """Count a new call's tokens, and make room for them if its episode has a place."""
        self._follow_replicas()
        replica = episode.replica
        if replica:
            replica.discard(episode)
        if len(prompt) >= episode.length:
            episode.length = len(prompt)
            episode.blocks = hash_blocks(prompt, self._block_tokens)

        if replica and replica in self._replicas and episode.is_placed.is_set():
            replica.add(episode)  # An episode that was away has its room back.
            self._relieve(replica)
        else:
            self._enqueue(episode)
        self._place_waiting()

    async def _wait_for_replica(self, episode: EpisodeState, deadline: float) -> ReplicaLoad:
        """Return the replica for a call. At the deadline, the call goes ahead without room."""
        if not episode.is_placed.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline if deadline < math.inf else None):
                    while not episode.is_placed.is_set():
                        await episode.is_placed.wait()

        if episode.replica is None or episode.replica not in self._replicas:
            episode.replica = self._replicas[episode.priority % len(self._replicas)]
        return episode.replica

    def _relieve(self, replica: ReplicaLoad) -> None:
        """Take the youngest episodes off a replica until the others fit."""
        if not replica.is_overfull:
            return
        self._lend_room(replica)
        for episode in reversed(sorted(replica.episodes, key=_by_priority)[1:]):
            if not replica.is_overfull:
                return
            if episode.hold_seconds:
                replica.discard(episode)
                self._enqueue(episode)

    def _lend_room(self, replica: ReplicaLoad) -> None:
        """Stop counting the episodes that have been away in a tool for long."""
        cutoff = asyncio.get_running_loop().time() - _AWAY_SECONDS
        for episode in list(replica.episodes):
            if not episode.calls_in_flight and episode.last_reply_time < cutoff:
                replica.discard(episode)

    def _enqueue(self, episode: EpisodeState) -> None:
        episode.is_placed.clear()
        if episode not in self._queue:
            insort(self._queue, episode, key=_by_priority)

    def _place_waiting(self) -> None:
        """Give room to the waiting episodes, up to the first for which there is none."""
        if self._recheck:
            self._recheck.cancel()
        self._follow_replicas()
        if not self._queue:
            return

        for replica in self._replicas:
            self._lend_room(replica)
        self._update_reservations()
        while self._queue:
            episode = self._queue[0]
            chosen = self._choose_replica(episode)
            if chosen is None:
                # Time alone can make room, as episodes stay away and replicas rejoin.
                self._recheck = asyncio.get_running_loop().call_later(_RECHECK_SECONDS, self._place_waiting)
                return
            del self._queue[0]
            chosen.add(episode)
            episode.replica = chosen
            episode.is_placed.set()

    def _choose_replica(self, episode: EpisodeState) -> ReplicaLoad | None:
        def rank(replica: ReplicaLoad) -> int:
            return len(replica.episodes) - _AFFINITY_EPISODES * replica.is_familiar_with(episode)

        with_room = [replica for replica in self._replicas if replica.has_room_for(episode)]
        return min(with_room, key=rank, default=None)

    def _update_reservations(self) -> None:
        by_harness = defaultdict(list)
        for episode in self._episodes:
            by_harness[episode.harness].append(episode)

        for harness, episodes in by_harness.items():
            lengths = [episode.length for episode in episodes]
            finished = self._history[harness]
            hold_seconds = episodes[0].hold_seconds
            growth_share = _GROWTH_SHARE if hold_seconds else 1.0
            worst_case = self._context_tokens
            if hold_seconds == math.inf:  # Guessing too low then costs little.
                worst_case = min(2 * max([*lengths, *finished]), worst_case)

            forecasts = forecast_lengths(lengths, finished, worst_case)
            for episode in episodes:
                growth = forecasts[episode.length] - episode.length
                episode.reserved_tokens = episode.length + growth_share * growth

    def _follow_replicas(self) -> None:
        """Take up the replicas that have joined, and queue the episodes of those that have been lost."""
        engines = self._engine.replicas if isinstance(self._engine, RemoteEngine) else [self._engine]
        earlier = {id(replica.engine): replica for replica in self._replicas}
        self._replicas = []
        for engine in engines:
            if id(engine) in earlier:
                self._replicas.append(earlier.pop(id(engine)))
            else:
                self._replicas.append(ReplicaLoad(engine, self._cache_share, self._block_tokens))
        for lost in earlier.values():
            for episode in lost.episodes:
                self._enqueue(episode)


@dataclass(frozen=True)
class _EpisodeEngine:
    admission: Admission
    episode: EpisodeState

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Generation:
        return await self.admission.generate(self.episode, prompt, sampling)
