"""Prefix trees for tests of attention."""

import numpy as np
import torch

from lorimer.training.packing import Chain, assign_passes, pack_chains


def visible(ends):
    nodes = np.arange(len(ends))
    return torch.from_numpy((nodes <= nodes[:, None]) & (nodes[:, None] < ends))


def random_tree(seed, longest):
    rng = np.random.default_rng(seed)
    sequences = [[1]]
    for _ in range(12):
        earlier = sequences[rng.integers(len(sequences))]
        sequences.append(
            earlier[: rng.integers(len(earlier) + 1)] + rng.integers(0, 9, rng.integers(2, longest)).tolist()
        )
    ((chains,),) = assign_passes(
        [Chain(np.array(one), *np.zeros((2, 1), int)) for one in sequences[1:]], 10**6, 1
    )
    return pack_chains(chains)
