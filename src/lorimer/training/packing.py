"""This module packs episodes into prefix trees, so that a forward pass computes each shared token once.

`build_chains` turns episodes into plain sequences. `assign_passes` divides those into forward passes and
deals the passes to the ranks. `pack_chains` merges the sequences of one pass into a tree.
"""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lorimer.core.images import ImagePlace
from lorimer.core.routing import Routing
from lorimer.core.tokens import EpisodeTokens

if TYPE_CHECKING:
    from lorimer.model.images.inputs import PassImages

Integers = NDArray[np.int64]
# Chains hold a whole minibatch at once, so they use half the bytes that torch wants for a pack.
SmallIntegers = NDArray[np.int32]
# This maps an image's name and largest edge to its key.
_ImageKeys = dict[tuple[str, int | None], int]

# One more forward pass costs about as much as computing this many shared tokens a second time.
_PASS_COST = 100


@dataclass(frozen=True)
class Chain:
    """A Chain is one branch of an episode, as a plain sequence. Its targets are the tokens to train on."""

    tokens: SmallIntegers  # [length]
    predicting_positions: SmallIntegers  # [targets]: the position before each target
    token_indices: SmallIntegers  # [targets]: each target's index among the minibatch's sampled tokens
    episode: EpisodeTokens | None = None
    calls: Sequence[int] = ()  # the indices of the episode's calls that make up the chain, from its root
    images: Sequence[ImagePlace] = ()
    image_keys: Sequence[int] = ()  # for each image, a negative number that only the same image has

    @property
    def inputs(self) -> SmallIntegers:
        return self.tokens[:-1]

    @property
    def keys(self) -> SmallIntegers:
        """The inputs, with each image's key in place of its tokens. Chains are compared by these."""
        if not self.images:
            return self.inputs
        keys = self.inputs.copy()
        for place, key in zip(self.images, self.image_keys, strict=True):
            keys[place.indices] = key
        return keys


@dataclass(frozen=True)
class Pack:
    """A Pack is the input of one forward pass: a prefix tree, with its nodes in depth-first order."""

    tokens: Integers  # [nodes]
    positions: Integers  # [nodes]: each node's depth, which is its position in its own sequence
    ends: Integers  # [nodes]: node k and its descendants are the nodes from k up to, but not, ends[k]
    predicting_nodes: Integers  # [targets]: the node whose output predicts each target
    targets: Integers  # [targets]: token ids
    token_indices: Integers  # [targets]: each target's index among the minibatch's sampled tokens
    routing: Routing | None = None  # [nodes, layers, experts per token]: the experts to replay
    images: "PassImages | None" = None


# A rank with less to do than the others must still take part in each pass. It computes this pack.
FILLER = Pack(
    tokens=np.zeros(1, np.int64),
    positions=np.zeros(1, np.int64),
    ends=np.ones(1, np.int64),
    predicting_nodes=np.zeros(1, np.int64),
    targets=np.zeros(1, np.int64),
    token_indices=np.zeros(0, np.int64),
)


class _Pass(NamedTuple):
    nodes: int
    chains: list[Chain]


def build_chains(episodes: Sequence[EpisodeTokens]) -> list[Chain]:
    """Return every branch of these episodes. A model call that branches share is trained in the first."""
    chains: list[Chain] = []
    image_keys: _ImageKeys = {}
    sampled_so_far = 0
    for episode in episodes:
        first_indices = []
        for call in episode.calls:
            first_indices.append(sampled_so_far)
            sampled_so_far += len(call.completion_token_ids)
        chains += _build_branches(episode, first_indices, image_keys)
    return chains


def _build_branches(
    episode: EpisodeTokens, first_indices: Sequence[int], image_keys: _ImageKeys
) -> Iterator[Chain]:
    """Yield an episode's chains, and add its images to `image_keys`.

    `first_indices` has the index of each call's first sampled token.
    """
    calls = episode.calls
    leaves = set(range(len(calls))) - {call.parent for call in calls}
    trained_calls: set[int] = set()
    for leaf in sorted(leaves):
        path_to_root = [leaf]
        while (parent := calls[path_to_root[-1]].parent) is not None:
            path_to_root.append(parent)

        path = path_to_root[::-1]
        tokens = []
        predicting_positions = []
        token_indices = []
        images: list[ImagePlace] = []
        length = 0
        for index in path:
            call = calls[index]
            images += [place.move(length) for place in call.images]
            tokens.append(np.asarray(call.added_token_ids, np.int32))
            tokens.append(np.asarray(call.completion_token_ids, np.int32))
            length += len(call.added_token_ids)
            if index not in trained_calls:
                offsets = np.arange(len(call.completion_token_ids), dtype=np.int32)
                predicting_positions.append(length - 1 + offsets)
                token_indices.append(first_indices[index] + offsets)
            length += len(call.completion_token_ids)

        trained_calls.update(path)
        keys = [image_keys.setdefault((place.name, place.max_edge), -1 - len(image_keys)) for place in images]
        yield Chain(
            tokens=np.concatenate(tokens),
            predicting_positions=np.concatenate(predicting_positions),
            token_indices=np.concatenate(token_indices),
            episode=episode,
            calls=path,
            images=images,
            image_keys=keys,
        )


def assign_passes(
    chains: Sequence[Chain], max_tokens: int, ranks: int, as_trees: bool = True
) -> list[list[list[Chain]]]:
    """Return the chains of each forward pass of each rank. All ranks get equally many passes.

    A pass holds at most `max_tokens` nodes, or one longer chain. Ranks wait for each other at every pass,
    so passes of similar size run side by side. Ranks that share their passes count as one here.
    """
    # In lexicographic order, chains that share a prefix are neighbours. Big-endian bytes sort in that order.
    chains = sorted(chains, key=lambda chain: chain.keys.astype(">u4").tobytes())
    if as_trees:
        passes = _PassPlanner(chains).plan(max_tokens, ranks)
    else:
        passes = [_Pass(len(chain.inputs), [chain]) for chain in chains]
    passes.sort(key=lambda forward_pass: -forward_pass.nodes)
    passes += [_Pass(0, [])] * (-len(passes) % ranks)

    passes_by_rank: list[list[list[Chain]]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for start in range(0, len(passes), ranks):
        lightest_first = sorted(range(ranks), key=loads.__getitem__)
        for rank, forward_pass in zip(lightest_first, passes[start : start + ranks], strict=True):
            passes_by_rank[rank].append(forward_pass.chains)
            loads[rank] += forward_pass.nodes
    return passes_by_rank


def pack_chains(chains: Sequence[Chain]) -> Pack:
    """Merge the chains of one pass, in the order that `assign_passes` gave them, into a prefix tree."""
    if not chains:
        return FILLER

    tokens = []
    positions = []
    predicting_nodes = []
    ends = np.zeros(sum(len(chain.inputs) for chain in chains), np.int64)
    path = np.zeros(0, np.int64)  # the nodes of the latest chain
    node_count = 0
    for chain, shared_length in zip(chains, measure_shared_prefixes(chains), strict=True):
        new_tokens = chain.inputs[shared_length:]
        tokens.append(new_tokens)
        positions.append(np.arange(shared_length, len(chain.inputs)))
        path = np.concatenate([path[:shared_length], node_count + np.arange(len(new_tokens))])
        node_count += len(new_tokens)
        ends[path] = node_count
        predicting_nodes.append(path[chain.predicting_positions])

    targets = [chain.tokens[chain.predicting_positions + 1] for chain in chains]
    return Pack(
        tokens=np.concatenate(tokens, dtype=np.int64),
        positions=np.concatenate(positions),
        ends=ends[:node_count],
        predicting_nodes=np.concatenate(predicting_nodes),
        targets=np.concatenate(targets, dtype=np.int64),
        token_indices=np.concatenate([chain.token_indices for chain in chains], dtype=np.int64),
    )


def measure_shared_prefixes(chains: Sequence[Chain]) -> list[int]:
    """Return how many tokens each chain shares with the one before it."""
    lengths = [0] if chains else []
    for previous, current in pairwise(chain.keys for chain in chains):
        length = min(len(previous), len(current))
        differences = np.flatnonzero(previous[:length] != current[:length])
        lengths.append(int(differences[0]) if len(differences) else length)
    return lengths


class _PassPlanner:
    """A _PassPlanner cuts a sorted list of chains into passes, at the places where they share least."""

    def __init__(self, chains: list[Chain]) -> None:
        self._chains = chains
        self._shared_lengths = measure_shared_prefixes(chains)
        new_nodes = [
            len(chain.inputs) - shared for chain, shared in zip(chains, self._shared_lengths, strict=True)
        ]
        self._nodes_before = list(accumulate(new_nodes, initial=0))

    def plan(self, max_tokens: int, ranks: int) -> list[_Pass]:
        if ranks == 1:
            cuts = self._find_cheapest_cuts(max_tokens, _PASS_COST)
        else:
            cuts = self._find_even_cuts(max_tokens, ranks)
        return [
            _Pass(self._count_nodes(start, stop), self._chains[start:stop]) for start, stop in pairwise(cuts)
        ]

    def _count_nodes(self, start: int, stop: int) -> int:
        return self._shared_lengths[start] + self._nodes_before[stop] - self._nodes_before[start]

    def _find_even_cuts(self, max_tokens: int, ranks: int) -> list[int]:
        """Return cuts that give each rank as few passes as possible, and make the largest pass smallest."""
        prohibitive_cost = sum(self._shared_lengths) + 1

        def count_passes(token_limit: int) -> int:
            return len(self._find_cheapest_cuts(token_limit, prohibitive_cost)) - 1

        allowed_passes = math.ceil(count_passes(max_tokens) / ranks) * ranks
        lowest_limit = bisect_left(
            range(max_tokens), True, key=lambda token_limit: count_passes(token_limit) <= allowed_passes
        )
        return self._find_cheapest_cuts(lowest_limit, prohibitive_cost)

    def _find_cheapest_cuts(self, max_tokens: int, pass_cost: int) -> list[int]:
        """Return the index at which each pass starts, and then the number of chains.

        A cut costs `pass_cost`, plus the shared prefix that must then be computed again. This is dynamic
        programming, with a sliding-window minimum over the places where the last pass could start.
        """
        cheapest_cost = 0
        start_of_last_pass = [0]  # in the cheapest plan for each number of chains
        # Each candidate is a start, and the cost of a plan whose last pass starts there. From the front of
        # the queue to its back, both the starts and the costs increase.
        candidates: deque[tuple[int, int]] = deque()
        for stop in range(1, len(self._chains) + 1):
            newest = stop - 1
            cost_of_new_pass = cheapest_cost + self._shared_lengths[newest] + pass_cost
            while candidates and candidates[-1][1] > cost_of_new_pass:
                candidates.pop()
            candidates.append((newest, cost_of_new_pass))

            capacity = max(max_tokens, len(self._chains[newest].inputs))
            while self._count_nodes(candidates[0][0], stop) > capacity:
                candidates.popleft()
            start, cheapest_cost = candidates[0]
            start_of_last_pass.append(start)

        cuts = [len(self._chains)]
        while cuts[-1]:
            cuts.append(start_of_last_pass[cuts[-1]])
        return cuts[::-1]
