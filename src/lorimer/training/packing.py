"""Episodes packed as prefix trees, so that a step computes each shared token once."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from lorimer.core.records import Episode

Integers = NDArray[np.int64]

# A further pass costs about as much as computing this many tokens twice.
_PASS_COST = 100


@dataclass(frozen=True)
class Chain:
    """One branch of an episode. The token after each of `positions` is trained on.

    `places` number those among all sampled tokens, in the order of the episodes and their calls.
    """

    tokens: Integers
    positions: Integers
    places: Integers

    @property
    def inputs(self) -> Integers:
        return self.tokens[:-1]


@dataclass(frozen=True)
class Pack:
    """A tree, depth first: nodes k up to `ends[k]` descend from k. Node `rows[i]` predicts `targets[i]`."""

    tokens: Integers
    positions: Integers
    ends: Integers
    rows: Integers
    targets: Integers
    places: Integers


# For a rank with less to do than the others, which must still take part in each pass.
FILLER = Pack(*(np.array(one, np.int64) for one in ([0], [0], [1], [0], [0], [])))


def build_chains(episodes: Sequence[Episode]) -> list[Chain]:
    """A call that several branches hold is trained in the first."""
    starts = accumulate((len(call.completion_token_ids) for one in episodes for call in one.calls), initial=0)
    return [chain for one in episodes for chain in _branches(one, [next(starts) for _ in one.calls])]


def _branches(episode: Episode, starts: Sequence[int]) -> Iterator[Chain]:
    calls, trained = episode.calls, set[int]()
    for leaf in sorted(set(range(len(calls))) - {call.parent for call in calls}):
        path = [leaf]
        while (parent := calls[path[-1]].parent) is not None:
            path.append(parent)
        tokens: list[int] = []
        positions, places = [], []
        for at in reversed(path):
            tokens += calls[at].added_token_ids
            if at not in trained:
                steps = np.arange(len(calls[at].completion_token_ids))
                positions.append(len(tokens) - 1 + steps)
                places.append(starts[at] + steps)
            tokens += calls[at].completion_token_ids
        trained.update(path)
        yield Chain(np.array(tokens), np.concatenate(positions), np.concatenate(places))


def assign_passes(
    chains: Sequence[Chain], most_tokens: int, ranks: int, as_trees: bool = True
) -> list[list[list[Chain]]]:
    """For each rank, equally many passes. A pass holds at most `most_tokens` nodes, or one longer chain.

    Ranks wait for each other at every pass, so passes of like size go side by side.
    """
    chains = sorted(chains, key=lambda chain: chain.inputs.astype(">u4").tobytes())
    if as_trees:
        passes = _Cutter(chains).passes(most_tokens, ranks)
    else:
        passes = [(len(chain.inputs), [chain]) for chain in chains]
    passes.sort(key=lambda one: -one[0])
    passes += [(0, [])] * (-len(passes) % ranks)
    hands: list[list[list[Chain]]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for start in range(0, len(passes), ranks):
        lightest_first = sorted(range(ranks), key=loads.__getitem__)
        for rank, (size, own) in zip(lightest_first, passes[start : start + ranks], strict=True):
            hands[rank].append(own)
            loads[rank] += size
    return hands


def pack_chains(chains: Sequence[Chain]) -> Pack:
    """Of one pass that `assign_passes` gave."""
    if not chains:
        return FILLER
    ends = np.zeros(sum(len(chain.inputs) for chain in chains), np.int64)
    tokens, positions, rows = [], [], []
    path, nodes = np.zeros(0, np.int64), 0
    for chain, shared in zip(chains, _shared_lengths(chains), strict=True):
        tokens.append(chain.inputs[shared:])
        positions.append(np.arange(shared, len(chain.inputs)))
        path = np.concatenate([path[:shared], nodes + np.arange(len(tokens[-1]))])
        nodes += len(tokens[-1])
        ends[path] = nodes
        rows.append(path[chain.positions])
    targets = np.concatenate([chain.tokens[chain.positions + 1] for chain in chains])
    places = np.concatenate([chain.places for chain in chains])
    return Pack(
        np.concatenate(tokens), np.concatenate(positions), ends[:nodes], np.concatenate(rows), targets, places
    )


def _shared_lengths(chains: Sequence[Chain]) -> list[int]:
    """How much of each chain the one before it holds."""
    lengths = [0] if chains else []
    for one, other in pairwise(chain.inputs for chain in chains):
        length = min(len(one), len(other))
        differences = np.flatnonzero(one[:length] != other[:length])
        lengths.append(int(differences[0]) if len(differences) else length)
    return lengths


class _Cutter:
    """Cuts sorted chains into passes, where they share least."""

    def __init__(self, chains: list[Chain]) -> None:
        self._chains, self._shared = chains, _shared_lengths(chains)
        fresh = (len(chain.inputs) - shared for chain, shared in zip(chains, self._shared, strict=True))
        self._nodes_before = list(accumulate(fresh, initial=0))

    def passes(self, most_tokens: int, ranks: int) -> list[tuple[int, list[Chain]]]:
        cuts = self._cuts(most_tokens, _PASS_COST if ranks == 1 else sum(self._shared) + 1)
        if ranks > 1:
            wanted, costly = math.ceil((len(cuts) - 1) / ranks) * ranks, sum(self._shared) + 1
            evenest = bisect_left(
                range(most_tokens), True, key=lambda most: len(self._cuts(most, costly)) <= wanted + 1
            )
            cuts = self._cuts(evenest, costly)
        return [(self._size(start, stop), self._chains[start:stop]) for start, stop in pairwise(cuts)]

    def _size(self, start: int, stop: int) -> int:
        return self._shared[start] + self._nodes_before[stop] - self._nodes_before[start]

    def _cuts(self, most_tokens: int, pass_cost: int) -> list[int]:
        cost, starts = 0, [0]
        # Where the last pass could start, and the cost up to there. Both rise along it.
        choices: deque[tuple[int, int]] = deque()
        for stop in range(1, len(self._chains) + 1):
            alone = cost + self._shared[stop - 1] + pass_cost
            while choices and choices[-1][1] > alone:
                choices.pop()
            choices.append((stop - 1, alone))
            room = max(most_tokens, len(self._chains[stop - 1].inputs))
            while self._size(choices[0][0], stop) > room:
                choices.popleft()
            start, cost = choices[0]
            starts.append(start)
        cuts = [len(self._chains)]
        while cuts[-1]:
            cuts.append(starts[cuts[-1]])
        return cuts[::-1]
