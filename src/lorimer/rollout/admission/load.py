"""This module counts how much of one replica's prefix cache its episodes take."""

import asyncio
import math
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from lorimer.inference.cache_size import CacheSize
from lorimer.inference.engine import Engine

# The rest is for replies in flight, and for what is left of episodes that have just ended.
_USABLE_SHARE = 0.9


@dataclass(eq=False)
class EpisodeState:
    """An EpisodeState is what admission knows of one episode. A lower `priority` goes first."""

    priority: int
    task: str
    harness: str
    hold_seconds: float
    """One of its calls may wait this long for room."""
    length: int = 0
    """This is the length of its longest call so far, with the reply."""
    blocks: frozenset[int] = frozenset()
    """These identify the blocks of its longest prompt. Episodes that start alike have some in common."""
    reserved_tokens: float = 0
    replica: "ReplicaLoad | None" = None
    """Its calls go to this replica. While it waits, this is where they went last."""
    is_placed: asyncio.Event = field(default_factory=asyncio.Event)
    calls_in_flight: int = 0
    last_reply_time: float = math.inf


class ReplicaLoad:
    """A ReplicaLoad holds the episodes that have room in one replica's cache.

    `cache_share` is the part of that cache which they may use. A cache of unknown size has room for all.
    """

    def __init__(self, engine: Engine, cache_share: float, block_tokens: int) -> None:
        reported_size = getattr(engine, "cache_size", None)  # This is no part of the Engine protocol.
        size = reported_size if isinstance(reported_size, CacheSize) else None
        self.engine = engine
        self.cache_share = cache_share
        self._size = size
        self.episodes: set[EpisodeState] = set()
        self._state_tokens = size.state_tokens if size else 0
        self._block_tokens = block_tokens
        self._block_users: Counter[int] = Counter()
        self._repeated_blocks = 0

    @property
    def capacity(self) -> float:
        """The number of tokens that the episodes may fill."""
        return self._size.tokens * self.cache_share * _USABLE_SHARE if self._size else math.inf

    @property
    def is_overfull(self) -> bool:
        """Whether the episodes, as long as they are now, no longer fit."""
        tokens = sum(episode.length + self._state_tokens for episode in self.episodes)
        return tokens - self._repeated_blocks * self._block_tokens > self.capacity

    def has_room_for(self, newcomer: EpisodeState) -> bool:
        """Tell whether one more episode fits beside what is reserved. An empty replica takes any."""
        if not self.episodes or self.capacity == math.inf:
            return True
        tokens = sum(episode.reserved_tokens + self._state_tokens for episode in [*self.episodes, newcomer])
        repeated_blocks = self._repeated_blocks + sum(block in self._block_users for block in newcomer.blocks)
        return tokens - repeated_blocks * self._block_tokens <= self.capacity

    def is_familiar_with(self, newcomer: EpisodeState) -> bool:
        """Tell whether the cache probably holds the start of an episode's prompt."""
        group = (newcomer.task, newcomer.harness)
        return newcomer.replica is self or any(
            (other.task, other.harness) == group for other in self.episodes
        )

    def add(self, episode: EpisodeState) -> None:
        self.episodes.add(episode)
        self._repeated_blocks += sum(block in self._block_users for block in episode.blocks)
        self._block_users.update(episode.blocks)

    def discard(self, episode: EpisodeState) -> None:
        if episode not in self.episodes:
            return
        self.episodes.remove(episode)
        for block in episode.blocks:
            self._block_users[block] -= 1
            if self._block_users[block]:
                self._repeated_blocks -= 1
            else:
                del self._block_users[block]


def hash_blocks(prompt: Sequence[int], block_tokens: int) -> frozenset[int]:
    """Return a hash for each whole block of a prompt, which also covers all that comes before the block."""
    tokens = array("i", prompt)
    hashes = [0]
    for end in range(block_tokens, len(tokens) + 1, block_tokens):
        hashes.append(hash((hashes[-1], tokens[end - block_tokens : end].tobytes())))
    return frozenset(hashes[1:])
