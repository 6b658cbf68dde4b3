from itertools import combinations, pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lorimer.training.packing import _PASS_COST, Chain, assign_passes, pack_chains

# So few tokens that chains repeat, and are each other's starts.
SEQUENCES = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=5), min_size=1, max_size=7)
STRETCH = 60


def chains_from(sequences):
    return [
        Chain(np.array([*one, 9]), np.array([len(one) - 1]), np.array([at]))
        for at, one in enumerate(sequences)
    ]


def nodes_in(sequences):
    return len({tuple(one[: end + 1]) for one in sequences for end in range(len(one))})


@given(SEQUENCES, st.integers(1, 12), st.integers(1, 3))
def test_a_pass_holds_each_prefix_once_and_each_chain_is_in_one_pass(sequences, most, ranks):
    packs = [
        pack_chains(own) for hand in assign_passes(chains_from(sequences), most, ranks) for own in hand if own
    ]
    assert sorted(place for pack in packs for place in pack.token_indices) == list(range(len(sequences)))
    for pack in packs:
        own = [sequences[place] for place in pack.token_indices]
        assert len(pack.tokens) == nodes_in(own) <= max(most, *map(len, own))
        for row, sequence in zip(pack.predicting_nodes, own, strict=True):
            assert [pack.tokens[node] for node in range(row + 1) if row < pack.ends[node]] == sequence


@given(SEQUENCES, st.integers(1, 12))
def test_no_other_cuts_of_the_sorted_chains_cost_less(sequences, most):
    def cost(passes):
        return sum(nodes_in(own) * STRETCH + _PASS_COST for own in passes)

    (hand,) = assign_passes(chains_from([np.repeat(one, STRETCH) for one in sequences]), most * STRETCH, 1)
    ordered = sorted(sequences)
    count = len(sequences)
    ways = [
        [ordered[start:stop] for start, stop in pairwise([0, *cuts, count])]
        for size in range(count)
        for cuts in combinations(range(1, count), size)
    ]
    allowed = [way for way in ways if all(nodes_in(own) <= max(most, len(own[-1])) for own in way)]
    assert cost([[sequences[chain.token_indices[0]] for chain in own] for own in hand]) == min(
        map(cost, allowed)
    )


def test_a_great_many_equal_chains_share_one_pass():
    ((own,),) = assign_passes(chains_from([[1, 2, 3]] * 30_000), 100, 1)
    assert len(own) == 30_000
