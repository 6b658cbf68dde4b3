from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from lorimer.core.records.calls import ModelCall
from lorimer.core.records.episodes import Batch
from lorimer.model.attention.cpu import plan_cpu_segments
from lorimer.model.attention.cuda import plan_cuda_segments
from lorimer.model.attention.cuda_kernels import FlashKernel
from lorimer.model.attention.flex import FlexPlan
from lorimer.model.attention.segments import SegmentPlan
from lorimer.model.policy import Policy
from lorimer.training.packing import assign_passes, build_chains, pack_chains
from lorimer.training.settings import TrainConfig
from lorimer.training.trainer import Trainer
from support.training import made_up_batch, save_model
from support.trees import random_tree, visible


@given(st.integers(0, 999), st.sampled_from([1, 60, 150, 10_000]), st.integers(1, 4), st.booleans())
def test_each_sampled_token_is_a_target_once_in_its_own_context(seed, most, ranks, as_trees):
    episodes = made_up_batch(seed=seed).episodes
    found = {}
    hands = assign_passes(build_chains(episodes), most, ranks, as_trees)
    assert len({len(hand) for hand in hands}) == 1
    for pack in (pack_chains(chains) for hand in hands for chains in hand):
        assert len(pack.tokens) <= max(most, pack.positions.max() + 1)
        for row, target, place in zip(pack.predicting_nodes, pack.targets, pack.token_indices, strict=False):
            seen = visible(pack.ends)[row].numpy()
            assert place not in found and pack.positions[seen].tolist() == list(range(seen.sum()))
            found[place] = [*pack.tokens[seen], target]
    assert [found[place] for place in range(len(found))] == [
        prompt + call.completion_token_ids[: at + 1]
        for episode in episodes
        for prompt, call in zip(episode.prompts(), episode.calls, strict=True)
        for at in range(len(call.completion_token_ids))
    ]


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("most", [300, 100_000])
def test_ranks_get_about_equally_many_unique_tokens(ranks, most):
    rewards = [[0] * size for size in (2, 30, 4, 16, 3, 40, 8, 8, 25)]
    hands = assign_passes(build_chains(made_up_batch(rewards=rewards).episodes), most, ranks)
    loads = [sum(len(pack_chains(chains).tokens) for chains in hand) for hand in hands]
    assert max(loads) < 1.1 * np.mean(loads)


@given(st.integers(0, 999), st.sampled_from([4, 30, 150]))
def test_attention_by_segments_is_attention_under_the_trees_mask(seed, longest):
    ends = random_tree(seed, longest).ends
    torch.manual_seed(seed)
    inputs = [torch.randn(1, heads, len(ends), 8, requires_grad=True) for heads in (4, 2, 2)]
    ours = SegmentPlan(plan_cpu_segments(ends, torch.float32)).attend(0, *inputs, 0.4)
    plain = scaled_dot_product_attention(*inputs, visible(ends), scale=0.4, enable_gqa=True).transpose(1, 2)
    weights = torch.randn_like(plain)
    torch.testing.assert_close(
        *([one, *torch.autograd.grad(one, inputs, weights)] for one in (ours, plain)), atol=3e-5, rtol=1e-4
    )


@given(st.integers(0, 999), st.sampled_from([4, 1500]), st.booleans())
@settings(max_examples=8)
def test_the_segments_for_cuda_cover_each_visible_pair_once(seed, longest, uses_cudnn):
    ends = random_tree(seed, longest).ends
    covered = torch.zeros(len(ends), len(ends), dtype=torch.int8)
    for segment in plan_cuda_segments(ends, uses_cudnn):
        pairs = torch.ones_like(covered[segment.queries, segment.keys])
        if segment.kernel == FlashKernel(is_causal=True):
            assert segment.queries == segment.keys
        covered[segment.queries, segment.keys] += (
            pairs if segment.kernel == FlashKernel(is_causal=False) else pairs.tril()
        )
    assert torch.equal(covered, visible(ends).to(torch.int8))


@pytest.mark.parametrize(("layers_that_fit", "calls"), [(0, 6), (2, 4), (9, 3)])
def test_spare_memory_saves_checkpointed_layers_from_attending_twice(layers_that_fit, calls):
    ends = random_tree(0, 30).ends
    first, *others = plan_cpu_segments(ends, torch.float32)
    counted = replace(first, kernel=Mock(wraps=first.kernel))
    hidden = torch.randn(1, 2, len(ends), 8, requires_grad=True)
    bytes_of_a_layer = hidden.nbytes + hidden[..., 0].nbytes

    def gradient(plan, run_layer):
        output = hidden
        for number in range(3):
            output = run_layer(
                lambda x, number=number: plan.attend(number, x, x, x, None).transpose(1, 2), output
            )
        output.square().sum().backward()
        result = hidden.grad
        hidden.grad = None
        return result

    expected = gradient(SegmentPlan([first, *others]), lambda layer, inputs: layer(inputs))
    keeping = SegmentPlan([counted, *others], layers_that_fit * bytes_of_a_layer)
    torch.testing.assert_close(gradient(keeping, partial(checkpoint, use_reentrant=True)), expected)
    assert counted.kernel.forward.call_count == calls


@pytest.mark.parametrize("seed", range(4))
def test_the_block_mask_for_cuda_is_the_one_that_torch_would_make(seed):
    ends = random_tree(seed, 700).ends
    ours = FlexPlan(ends, torch.device("cpu")).mask
    nodes = torch.arange(len(ends))
    theirs = create_block_mask(ours.mask_mod, None, None, len(ends), len(ends), "cpu")
    assert torch.equal(ours.mask_mod(0, 0, nodes[:, None], nodes), visible(ends))
    assert torch.equal(ours.to_dense(), theirs.to_dense()) and ours.full_kv_num_blocks.any()
    # The last row of blocks is cut short, so torch never counts it as full.
    assert torch.equal(ours.full_kv_num_blocks[..., :-1], theirs.full_kv_num_blocks[..., :-1])


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = (one.numel() for one in tree_leaves(result) if isinstance(one, torch.Tensor))
        self.elements = max(self.elements, *sizes, 0)
        return result


def test_a_long_group_makes_no_square_mask_and_never_holds_all_its_logits(tmp_path):
    policy = Policy(save_model(tmp_path, "llama", vocab_size=8192, max_position_embeddings=32768))
    rng = np.random.default_rng(0)
    (group,) = made_up_batch(rewards=[[0, 1]]).groups

    def long(episode):
        said = rng.integers(2, 8192, 4000).tolist()
        call = ModelCall(
            parent=None, added_token_ids=[7] * 4000, completion_token_ids=said, logprobs=[-9] * 4000
        )
        return episode.model_copy(update={"calls": [call]})

    trainer = Trainer(policy, TrainConfig(micro_batch_tokens=16384, max_mismatch=9))
    with Largest() as largest:
        update = trainer.train_on_batch(Batch(groups=[list(map(long, group))]), 1.0)
    assert update.tokens_computed == 11_998 and update.gradient_norm > 0
    assert largest.elements <= 1 << 24 < 8000 * 8192 / 3  # a mask would have 144 million
