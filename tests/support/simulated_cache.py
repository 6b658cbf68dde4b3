"""Episodes and replicas in simulated time, so that hours of scheduling take a moment.

One token here stands for twenty of a real episode. `make bench NAME=cache` has the real engines.
"""

import asyncio
import random
import selectors
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

from lorimer.inference.cache_size import CacheSize
from lorimer.inference.engine import Generation, Sampling
from lorimer.inference.remote import RemoteEngine
from lorimer.inference.remote_replica import ReplicaLost
from lorimer.rollout.admission.load import EpisodeState
from lorimer.rollout.admission.scheduler import Admission, LengthHistory

CONTEXT_TOKENS = 6400
BLOCK_TOKENS = 75
# These are rough figures for an 8B model on an H100, and replies of 500 tokens.
PREFILL_TOKENS_PER_SECOND = 750
DECODING_READS_TOKENS_PER_SECOND = 2000
REPLY_SECONDS = 3


class SkippingSelector(selectors.DefaultSelector):
    """Where its event loop would sleep, it moves a clock on."""

    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None and self.now < 1e5, "the episodes wait for each other"
        self.now += timeout
        return []


class SimulatedTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = SkippingSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


def simulate(coroutine):
    with asyncio.Runner(loop_factory=SimulatedTimeLoop) as runner:
        return runner.run(coroutine)


class Replica:
    """Like vLLM, it reads one prompt at a time, and evicts the least recently used from their ends."""

    reply = Generation([0], [0.0])

    def __init__(self, cache_tokens, state_tokens=0):
        self.cache_size = CacheSize(cache_tokens, state_tokens)
        self.prefill_tokens = 0
        self.episodes = set()
        self.is_lost = False
        self._blocks = OrderedDict()
        self._reading = asyncio.Lock()

    async def generate(self, prompt, sampling):
        if self.is_lost:
            raise ReplicaLost
        self.episodes.add(sampling.episode)
        blocks = [(end, prompt[end - 1]) for end in range(BLOCK_TOKENS, len(prompt) + 1, BLOCK_TOKENS)]
        async with self._reading:
            missing_tokens = BLOCK_TOKENS * sum(block not in self._blocks for block in blocks)
            self.prefill_tokens += missing_tokens
            self._touch(blocks)
            await asyncio.sleep(missing_tokens / PREFILL_TOKENS_PER_SECOND)
            await asyncio.sleep(len(prompt) / DECODING_READS_TOKENS_PER_SECOND)
        await asyncio.sleep(REPLY_SECONDS)
        self._touch(blocks)
        return self.reply

    def _touch(self, blocks):
        for block in reversed(blocks):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) * BLOCK_TOKENS > self.cache_size.tokens:
            self._blocks.popitem(last=False)


@dataclass
class Episode:
    """It starts with its group's prompt, and each turn adds tokens of its own."""

    group: int
    turns: int
    prompt_tokens: int = 450
    turn_tokens: int = 150
    tool_seconds: float = 3
    started: float | None = None
    ended: float | None = None
    call_seconds: list[float] = field(default_factory=list)

    @property
    def own_tokens(self):
        return (self.turns - 1) * self.turn_tokens

    async def run(self, engine, number):
        clock = asyncio.get_running_loop().time
        rng = random.Random(number)
        prompt = array("i", [-1 - self.group] * self.prompt_tokens)
        for _ in range(self.turns):
            asked = clock()
            await engine.generate(prompt, Sampling(1, 1.0, 0, episode=number))
            self.call_seconds.append(clock() - asked)
            self.started = self.started or clock()
            await asyncio.sleep(self.tool_seconds * rng.uniform(0.2, 1.8))
            prompt = prompt + array("i", [number] * self.turn_tokens)
        self.ended = clock()


def plan_episodes(count=64, seed=0, turns=(4, 32), **sizes):
    """The episodes of a group are somewhat alike in length, as those of one task are."""
    rng = random.Random(seed)
    typical_turns = [rng.randint(*turns) for _ in range(count // 8)]
    return [
        Episode(group, max(round(typical * rng.uniform(0.7, 1.2)), 1), **sizes)
        for group, typical in enumerate(typical_turns)
        for _ in range(8)
    ]


def count_least_prefill(episodes):
    prompts = {episode.group: episode.prompt_tokens for episode in episodes}
    return sum(prompts.values()) + sum(episode.own_tokens for episode in episodes)


def join_replicas(replicas):
    engine = RemoteEngine(None, "m", frozenset(), None)
    engine.replicas = list(replicas)
    return engine


async def run_admitted(episodes, engine, hold_seconds, cache_share=1.0):
    admission = Admission(engine, CONTEXT_TOKENS, LengthHistory(), cache_share)

    async def run(episode, number):
        state = EpisodeState(admission.take_priority(), str(episode.group), "harness", hold_seconds)
        async with admission.admit(state) as admitted:
            await episode.run(admitted, number)

    await asyncio.gather(*(run(episode, number) for number, episode in enumerate(episodes)))


async def run_all_at_once(episodes, engine):
    await asyncio.gather(*(episode.run(engine, number) for number, episode in enumerate(episodes)))


def find_last_end(episodes):
    return max(episode.ended for episode in episodes)
