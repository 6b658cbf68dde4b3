import math
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from lorimer.core.errors import InputError, NonRetryableError
from lorimer.core.records.episodes import Batch
from lorimer.gateway.settings import EpisodeConfig
from lorimer.model.policy import Policy
from lorimer.rollout.episode import Assignment
from lorimer.rollout.rollouts import Rollouts
from lorimer.rollout.samplers import EmbeddedSampler
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.reader import load_task
from lorimer.training.lm_head import LOGITS_PER_CHUNK
from lorimer.training.settings import TrainConfig
from lorimer.training.trainer import Trainer
from support.tasks import make_task
from support.training import (
    REWARDS,
    gradients_seen,
    made_up_batch,
    replies,
    save_model,
    textbook_gradient,
)


def sample_batch(policy, folder, temperature=1.0, rewards=REWARDS):
    """Real episodes of several calls each, given rewards that differ."""
    task = load_task(make_task(folder))
    harnesses = ["S0T0O0C0W1", "S0T1O2C0W2", "S1T2O1C0W1"]
    limits = EpisodeConfig(max_turns=2, reply_tokens=6, temperature=temperature)
    groups = [
        [Assignment("task", task, harness, 0, seed) for seed in range(len(own))]
        for harness, own in zip(harnesses, rewards, strict=False)
    ]
    sampled = Rollouts(EmbeddedSampler(policy), limits, SandboxConfig()).run(groups).groups
    return Batch(
        groups=[
            [episode.model_copy(update={"reward": reward}) for episode, reward in zip(*pair, strict=True)]
            for pair in zip(sampled, rewards, strict=True)
        ]
    )


def gradient_of_a_step(policy, batch, shuffle=None, **settings):
    trainer = Trainer(policy, TrainConfig(learning_rate=1e-3, **settings))
    seen = gradients_seen(trainer)
    update = trainer.train_on_batch(batch, 1.0, shuffle=shuffle)
    (gradient,) = seen
    return gradient, update


def weights_of(policy):
    return [parameter.clone() for parameter in policy.model.parameters()]


def test_advantages_are_never_pooled_across_harnesses(policy, tmp_path):
    """One task, always passed under one harness and never under another, teaches nothing."""
    before = weights_of(policy)
    batch = sample_batch(policy, tmp_path, rewards=([1, 1], [0, 0]))
    gradient, update = gradient_of_a_step(policy, batch, skip_flat=False)
    assert update.tokens_computed and not any(part.any() for part in gradient)
    assert all(map(torch.equal, before, policy.model.parameters()))


@pytest.mark.parametrize(
    ("micro_batch_tokens", "skip_flat"), [(10_000, True), (10_000, False), (150, True), (1, False)]
)
def test_packed_and_unpacked_batches_give_the_same_gradient(
    policy, tiny_model, tmp_path, micro_batch_tokens, skip_flat
):
    batch = sample_batch(policy, tmp_path)
    gradient, update = gradient_of_a_step(
        policy, batch, micro_batch_tokens=micro_batch_tokens, skip_flat=skip_flat
    )
    expected = textbook_gradient(tiny_model, batch)
    assert all(part.abs().max() > 1e-4 for part in expected)
    torch.testing.assert_close(gradient, expected, atol=2e-6, rtol=1e-3)
    assert update.flat_groups == 1
    assert update.tokens_computed < update.tokens_unpacked / (3 if micro_batch_tokens > 1000 else 1)


@pytest.mark.parametrize("is_thrifty", [False, True])
@pytest.mark.parametrize(
    ("kind", "why_chains"),
    [
        *((kind, "") for kind in ("llama", "qwen3", "qwen3_moe", "granite", "cohere", "mistral", "gpt_oss")),
        ("qwen3_next", "linear-attention"),
        ("starcoder2", "a window of 16"),
        ("gemma2", "of its own"),
    ],
)
def test_each_architecture_gives_the_same_gradient_packed_and_unpacked(
    tmp_path, monkeypatch, kind, why_chains, is_thrifty
):
    if is_thrifty:
        monkeypatch.setitem(LOGITS_PER_CHUNK, "cpu", 2000)
    policy = Policy(save_model(tmp_path, kind))
    batch = made_up_batch(tmp_path)
    assert why_chains in (policy.no_tree_reason or "") and bool(why_chains) == bool(policy.no_tree_reason)
    gradient, update = gradient_of_a_step(
        policy, batch, algorithm="grpo", activation_checkpointing=is_thrifty
    )
    torch.testing.assert_close(gradient, textbook_gradient(tmp_path, batch), atol=3e-6, rtol=1e-3)
    assert update.logprob_gap < 1e-4 and update.gradient_norm > 0.05


def test_a_window_that_holds_the_whole_context_is_no_hindrance(tmp_path):
    assert Policy(save_model(tmp_path, "starcoder2"), context_tokens=16).no_tree_reason is None


def test_checkpointing_keeps_few_activations_and_no_dropout(tmp_path):
    batch = made_up_batch(save_model(tmp_path, "llama", num_hidden_layers=8, attention_dropout=0.5))
    kept = []
    for checkpoints in (False, True):
        sizes = []
        trainer = Trainer(Policy(tmp_path), TrainConfig(activation_checkpointing=checkpoints))
        trainer.scorer.register_forward_hook(lambda *_, sizes=sizes: kept.append(sum(sizes)))
        with torch.autograd.graph.saved_tensors_hooks(
            lambda one, sizes=sizes: sizes.append(one.numel()) or one, lambda one: one
        ):
            assert trainer.train_on_batch(batch, 1.0).logprob_gap < 1e-4
    assert kept[1] < kept[0] / 4


def test_a_winner_with_three_branches_and_a_loser_with_one_have_the_baseline_one_half(policy, tiny_model):
    ((winner, loser),) = made_up_batch(tiny_model, [[1, 0]]).groups
    first = winner.calls[0]
    batch = Batch(
        groups=[
            [one.model_copy(update={"calls": [first] * count}) for one, count in ((winner, 3), (loser, 1))]
        ]
    )
    _, update = gradient_of_a_step(policy, batch, advantage_scale="none")
    assert update.loss == pytest.approx(-(3 * 0.5 - 0.5) / 4, abs=1e-4)


@pytest.mark.parametrize(
    ("model", "temperature"), [("tiny_model", 1.0), ("tiny_model", 0.6), ("real_model", 0.6)]
)
def test_logprobs_recorded_at_sampling_equal_the_trainers(request, tmp_path, model, temperature):
    policy = Policy(request.getfixturevalue(model))
    batch = sample_batch(policy, tmp_path, temperature, rewards=[[1, 0, 0]])
    trainer = Trainer(policy, TrainConfig(learning_rate=1e-3, max_mismatch=99))
    assert all(len(episode.calls) > 1 for episode in batch.episodes)
    assert trainer.train_on_batch(batch, temperature).logprob_gap < 1e-3
    assert trainer.train_on_batch(batch, temperature).logprob_gap > 1e-2  # the weights have moved


def test_a_step_favours_the_episodes_that_did_better(policy, tiny_model, tmp_path):
    batch = sample_batch(policy, tmp_path, rewards=[[1, 0]])
    after = AutoModelForCausalLM.from_pretrained(tiny_model)
    Trainer(policy, TrainConfig(learning_rate=1e-4)).train_on_batch(batch, 1.0)
    after.load_state_dict(policy.model.state_dict())
    winner, loser = (
        torch.cat(replies(after, one)).sum() - sum(sum(call.logprobs) for call in one.calls)
        for one in batch.episodes
    )
    assert winner > 0 > loser


def test_shuffled_advantages_give_another_gradient(tiny_model):
    batch = made_up_batch(tiny_model)
    true, control = (
        gradient_of_a_step(Policy(tiny_model), batch, one)[0] for one in (None, random.Random(0))
    )
    assert not torch.allclose(true[0], control[0], atol=1e-4)


def test_a_batch_of_flat_groups_leaves_the_weights_alone(policy, tiny_model):
    before = weights_of(policy)
    update = Trainer(policy, TrainConfig()).train_on_batch(made_up_batch(tiny_model, [[1, 1], [0]]), 1.0)
    assert (update.flat_groups, update.tokens_computed) == (2, 0)
    assert all(map(torch.equal, before, policy.model.parameters()))


def test_an_engine_that_ignores_the_temperature_is_caught_before_the_step(policy, tiny_model):
    before = weights_of(policy)
    with pytest.raises(InputError, match="logprobs after temperature"):
        Trainer(policy, TrainConfig()).train_on_batch(made_up_batch(tiny_model), 0.6)
    assert all(map(torch.equal, before, policy.model.parameters()))


@pytest.mark.parametrize("settings", [{}, {"zero_stage": 1}, {"precision": "bfloat16"}], ids=str)
def test_a_step_that_is_not_finite_is_skipped_and_leaves_no_trace(tiny_model, settings):
    settings = TrainConfig(learning_rate=1e-3, micro_batch_tokens=80, **settings)
    batch = made_up_batch(tiny_model)
    (hit, spared) = (Policy(tiny_model, None, settings.precision) for _ in "ab")
    trainer = Trainer(hit, settings)
    factors = iter([1, math.inf])
    hit.model.model.norm.register_forward_hook(lambda module, inputs, output: output * next(factors, 1))
    assert trainer.train_on_batch(batch, 1.0).skipped and not trainer.train_on_batch(batch, 1.0).skipped
    Trainer(spared, settings).train_on_batch(batch, 1.0)
    assert all(map(torch.equal, hit.model.parameters(), spared.model.parameters()))


def test_running_out_of_memory_names_the_setting_to_lower(policy, tiny_model):
    policy.model.model.norm.register_forward_hook(lambda *_: torch.empty(1 << 55))
    with pytest.raises(NonRetryableError, match=r"out of memory; lower train\.micro_batch_tokens"):
        Trainer(policy, TrainConfig()).train_on_batch(made_up_batch(tiny_model), 1.0)
