"""The trainer sends each token to the experts that the engine chose."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from lorimer.core.errors import InputError
from lorimer.core.records.calls import ModelCall
from lorimer.core.records.episodes import Episode
from lorimer.model.policy import Policy
from lorimer.model.routers import RouterLayout
from lorimer.training.packing import build_chains
from lorimer.training.routing import pack_routing
from support.routing import (
    EXPERTS,
    LAYERS,
    batch_with_routing,
    follow_made_up_routing,
    made_up_routing,
    with_routing,
)
from support.training import (
    gradient_of,
    gradients_seen,
    load_trainer,
    made_up_batch,
    replies,
    sampled_tokens,
    save_model,
    scored,
)

LAYOUT = RouterLayout({}, LAYERS, EXPERTS, experts_per_token=2)
# A made-up routing is far from the one that gave the batch its logprobs.
SETTINGS = {"algorithm": "grpo", "importance": "none", "max_mismatch": 99, "micro_batch_tokens": 70}
REWARDS = ([1, 0, 0], [0, 1])
GPT_OSS = {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "head_dim": 16}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("experts"), "qwen3_moe")


@pytest.fixture(scope="module")
def batch():
    return batch_with_routing(made_up_batch(rewards=REWARDS))


@pytest.mark.parametrize(
    ("kind", "sizes", "is_checkpointed"),
    [("qwen3_moe", {}, True), ("qwen3_next", {}, False), ("gpt_oss", GPT_OSS, True)],
)
def test_the_gradient_is_that_of_a_model_which_uses_the_recorded_experts(
    tmp_path, batch, kind, sizes, is_checkpointed
):
    save_model(tmp_path, kind, **sizes)
    model = follow_made_up_routing(AutoModelForCausalLM.from_pretrained(tmp_path))
    loss = sum(-advantage * torch.cat(replies(model, one)).sum() for one, advantage in scored(batch))
    expected = gradient_of(model, loss / sampled_tokens(batch))

    trainer = load_trainer(tmp_path, activation_checkpointing=is_checkpointed, **SETTINGS)
    seen = gradients_seen(trainer)
    assert trainer.train_on_batch(batch, 1.0).replayed_rate == 1
    torch.testing.assert_close(seen[0], expected, atol=1e-5, rtol=1e-3)


def test_old_logprobs_are_computed_with_the_same_experts(folder, batch):
    """The weights hardly move, so any ratio but 1 would come from the routing."""
    settings = SETTINGS | {"minibatches": 2, "learning_rate": 1e-12, "clip_low": 1e-4, "clip_high": 1e-4}
    assert load_trainer(folder, **settings).train_on_batch(batch, 1.0).clip_rate == 0


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_kl_reference_chooses_its_own_experts(folder, batch, lora_rank):
    trainer = load_trainer(folder, kl=0.1, lora_rank=lora_rank, **SETTINGS)
    assert trainer.train_on_batch(batch, 1.0).kl > 1e-5


def test_a_setting_turns_replay_off(folder):
    batch = batch_with_routing(made_up_batch(folder, REWARDS))
    metrics = load_trainer(folder, replay_routing=False, **SETTINGS).train_on_batch(batch, 1.0)
    assert metrics.replayed_rate == 0
    assert metrics.mismatch < 1e-5


def test_a_routing_holds_for_its_own_tokens_and_its_own_call(folder):
    model = Policy(folder).model
    plain = AutoModelForCausalLM.from_pretrained(folder)
    tokens = list(range(2, 12))
    routing = torch.from_numpy(made_up_routing(tokens))
    routing[:6] = 0  # these tokens have no recording

    model.set_attn_implementation("sdpa")
    inputs = torch.tensor([tokens])
    expected = plain(inputs).logits[0]
    replayed = model(inputs, routing=routing).logits[0]
    torch.testing.assert_close(replayed[:6], expected[:6])
    assert (replayed[6:] - expected[6:]).abs().max() > 1e-3
    torch.testing.assert_close(model(inputs).logits[0], expected)


def test_a_router_that_picks_groups_first_is_replayed_and_dense_layers_are_passed_over(tmp_path):
    sizes = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 2}
    policy = Policy(save_model(tmp_path, "glm4_moe", moe_intermediate_size=16, head_dim=16, **sizes))
    policy.model.set_attn_implementation("sdpa")
    tokens = list(range(2, 12))
    seen = []
    experts = policy.model.model.layers[1].mlp.experts
    experts.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[1]))
    policy.model(torch.tensor([tokens]), routing=torch.from_numpy(made_up_routing(tokens)))
    assert seen[0].tolist() == made_up_routing(tokens)[:, 1].tolist()


def test_a_router_of_another_kind_is_left_alone(tmp_path, batch):
    save_model(tmp_path, "phimoe", num_local_experts=EXPERTS)
    trainer = load_trainer(tmp_path, **SETTINGS)
    assert trainer.expects_routing
    assert trainer.train_on_batch(batch, 1.0).replayed_rate == 0


def episode_of(prompt, reply):
    call = ModelCall(parent=None, added_token_ids=prompt, completion_token_ids=reply, logprobs=[])
    return Episode(task="t", harness="h", reward=0, ending="", calls=[call], transcript=[])


def routed_to(*experts):
    return lambda tokens: np.tile(np.uint8(experts), (len(tokens), LAYERS, 1))


def test_a_shared_prefix_takes_the_experts_of_its_first_chain():
    episodes = [
        with_routing(episode_of([5, 6], [7, 1]), routed_to(1, 2)),
        with_routing(episode_of([5, 6], [8, 8, 1]), routed_to(3, 4)),
        episode_of([5, 6], [9, 1]),
    ]
    routing = pack_routing(build_chains(episodes), LAYOUT)
    assert routing[:, 0].tolist() == [[1, 2]] * 3 + [[3, 4]] * 2 + [[0, 0]]


@pytest.mark.parametrize("experts", [(1, EXPERTS), (1, 2, 3)])
def test_the_routing_of_another_model_is_refused(experts):
    episode = with_routing(episode_of([5, 6], [7, 1]), routed_to(*experts))
    with pytest.raises(InputError, match="does not fit this model"):
        pack_routing(build_chains([episode]), LAYOUT)
