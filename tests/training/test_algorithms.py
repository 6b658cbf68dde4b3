"""Each algorithm and option against its formula, written out on an untouched model."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from lorimer.core.records.episodes import Batch
from lorimer.model.policy import Policy
from lorimer.training.algorithms.grpo import GRPO
from lorimer.training.algorithms.ppo import PPO
from lorimer.training.loss import compute_importance_weights
from lorimer.training.minibatch import compute_batch_advantages
from lorimer.training.settings import TrainConfig
from lorimer.training.trainer import Trainer
from support.models import save_tiny_model
from support.training import (
    changed,
    gradient_of,
    gradients_seen,
    made_up_batch,
    replies,
    sampled_tokens,
    save_model,
    scored,
)


@pytest.fixture(scope="module")
def batch(tiny_model):
    return made_up_batch(tiny_model)


@pytest.fixture
def plain(tiny_model):
    return AutoModelForCausalLM.from_pretrained(tiny_model)


def step(policy, batch, version=0, reference=None, **settings):
    trainer = Trainer(policy, TrainConfig(micro_batch_tokens=120, **settings), reference=reference)
    seen = gradients_seen(trainer)
    return trainer.train_on_batch(batch, 1.0, version), seen


def assert_same(gradient, expected):
    assert max(part.abs().max() for part in expected) > 1e-3
    torch.testing.assert_close(gradient, expected, atol=3e-6, rtol=1e-3)


def test_advantages_are_taken_within_groups_of_any_size():
    rewards = [[1, 0, 0, 1], [0.1, 0.1, 0.1], [0, 0, 0, 1]]
    groups = made_up_batch(rewards=rewards).groups

    def advantages(scale):
        return compute_batch_advantages(groups, GRPO(TrainConfig(advantage_scale=scale)))

    assert advantages("none") == [
        [0.5, -0.5, -0.5, 0.5],
        [0, 0, 0],
        [-0.25, -0.25, -0.25, 0.75],
    ]
    assert [own[0] for own in advantages("group")] == pytest.approx([0.866, 0, -0.5], abs=1e-3)
    assert [own[0] for own in advantages("batch")] == pytest.approx([1.107, 0, -0.554], abs=1e-3)


def test_ratios_are_clipped_further_above_than_below():
    log_ratios = torch.tensor([1.27, 1.29, 0.81, 0.79, 1.5]).log().requires_grad_()
    losses, is_clipped = GRPO(TrainConfig()).compute_policy_loss(log_ratios, torch.tensor([1, 1, -1, -1, -1]))
    losses.sum().backward()
    assert log_ratios.grad.tolist() == pytest.approx([-1.27, 0, 0.81, 0, 1.5])
    assert is_clipped.tolist() == [False, True, False, True, False]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("truncate", [0.4, 0.6, 1.9, 2]), ("mask", [0, 0.6, 1.9, 0]), ("none", [1, 1, 1, 1])],
)
def test_importance_weights(kind, expected):
    assert compute_importance_weights(torch.tensor([0.4, 0.6, 1.9, 3]).log(), kind, 2)[
        0
    ].tolist() == pytest.approx(expected)


def test_generalised_advantages():
    values = [0.2, 0.5, 0.1]
    (gamma, lam) = (0.9, 0.8)
    errors = [gamma * 0.5 - 0.2, gamma * 0.1 - 0.5, 1 - 0.1]
    expected = [sum((gamma * lam) ** gap * one for gap, one in enumerate(errors[at:])) for at in range(3)]
    ppo = PPO(TrainConfig(discount=gamma, gae_lambda=lam))
    assert ppo._compute_gae(torch.tensor(values), 1).tolist() == pytest.approx(expected)


def test_stale_tokens_are_weighted_and_those_too_stale_are_left_out(policy, plain, batch):
    """Each reply's first token is two steps old, and its second one step."""

    def aged(call):
        versions = [3, 4, 5, 5, 5][: len(call.logprobs)]
        return {
            "versions": versions,
            "logprobs": [one + (at == 1) * 0.5 for at, one in enumerate(call.logprobs)],
        }

    update, (gradient,) = step(policy, changed(batch, aged), 5, max_staleness=1, skip_flat=False)
    weights = torch.tensor([0, math.exp(-0.5), 1, 1, 1])
    loss = sum(
        -advantage * (reply * weights[: len(reply)]).sum()
        for episode, advantage in scored(batch)
        for reply in replies(plain, episode)
    )
    assert_same(gradient, gradient_of(plain, loss / sampled_tokens(batch)))
    assert update.stale_tokens == sum(len(episode.calls) for episode in batch.episodes)
    assert (
        update.mismatch < 1e-4
        and update.logprob_gap == pytest.approx(0.5, abs=1e-3)
        and update.staleness > 0.5
    )


def test_the_kl_term_and_the_entropy(policy, plain, batch, tmp_path):
    other = save_tiny_model(tmp_path, seed=1)
    update, (gradient,) = step(policy, batch, reference=Policy(other), kl=0.05, skip_flat=False)
    reference = AutoModelForCausalLM.from_pretrained(other)
    loss = 0
    total = 0
    for episode, advantage in scored(batch):
        ours = torch.cat(replies(plain, episode))
        theirs = torch.cat(replies(reference, episode)).detach()
        kl = ((theirs - ours).exp() - (theirs - ours) - 1).sum()
        loss = loss + 0.05 * kl - advantage * ours.sum()
        total = total + kl.item()
    assert_same(gradient, gradient_of(plain, loss / sampled_tokens(batch)))
    entropies = [
        torch.distributions.Categorical(logits=logits[0, len(prompt) - 1 : -1]).entropy()
        for episode in batch.episodes
        for prompt, call in zip(episode.prompts(), episode.calls, strict=True)
        for logits in [plain(torch.tensor([prompt + call.completion_token_ids])).logits.detach()]
    ]
    assert (update.kl, update.entropy) == pytest.approx(
        (total / sampled_tokens(batch), torch.cat(entropies).mean().item()), rel=1e-3
    )


def test_under_an_adapter_the_reference_is_the_model_without_it(policy, batch):
    trainer = Trainer(policy, TrainConfig(lora_rank=4, kl=0.1, learning_rate=1e-2, max_mismatch=9))
    first, second = (trainer.train_on_batch(batch, 1.0) for _ in range(2))
    assert first.kl < 1e-6 and second.kl > 1e-2


@pytest.mark.parametrize("algorithm", ["grpo", "gspo"])
def test_a_second_minibatch_is_clipped_against_the_weights_before_the_first(
    policy, plain, tiny_model, algorithm
):
    batch = made_up_batch(tiny_model, [[1, 0, 0], [0, 1, 1, 0, 0.5, 1]])
    after_first = {}
    settings = {"algorithm": algorithm, "minibatches": 2, "clip_low": 0.05, "clip_high": 0.1}
    trainer = Trainer(policy, TrainConfig(learning_rate=1e-3, micro_batch_tokens=80, **settings))
    trainer.optimizer.register_step_pre_hook(
        lambda *_: after_first.update({name: one.clone() for name, one in policy.model.state_dict().items()})
    )
    seen = gradients_seen(trainer)
    update = trainer.train_on_batch(batch, 1.0)
    plain.load_state_dict(after_first)
    second = Batch(groups=batch.groups[1:])
    loss = 0
    for episode, advantage in scored(second):
        length = sum(len(call.logprobs) for call in episode.calls)
        for reply, call in zip(replies(plain, episode), episode.calls, strict=True):
            moved = reply - torch.tensor(call.logprobs)
            ratio = moved.exp() if algorithm == "grpo" else moved.mean().exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.95, 1.1) * advantage).sum()
            share = (
                1 / sampled_tokens(second)
                if algorithm == "grpo"
                else len(reply) / length / len(second.episodes)
            )
            loss = loss - gain * share
    assert_same(seen[1], gradient_of(plain, loss))
    assert 0 < update.clip_rate < 1


def test_a_mixture_of_experts_gets_gspo_unless_told_otherwise(policy, tmp_path):
    experts = save_model(tmp_path, "qwen3_moe")
    pairs = [(policy, None), (Policy(experts), None), (Policy(experts), "grpo")]
    assert [Trainer(one, TrainConfig(algorithm=name)).algorithm.name for one, name in pairs] == [
        "grpo",
        "gspo",
        "grpo",
    ]


def test_ppo_needs_no_groups_and_its_value_head_learns_the_returns(policy, plain, tiny_model):
    batch = made_up_batch(tiny_model, [[1], [0], [1], [1]])
    settings = {"algorithm": "ppo", "group_size": 1, "value_learning_rate": 1e-2, "learning_rate": 1e-7}
    trainer = Trainer(policy, TrainConfig(**settings))
    seen = gradients_seen(trainer)
    updates = [trainer.train_on_batch(batch, 1.0) for _ in range(25)]
    # The head starts at 0, so at first each advantage is the reward, whitened over the tokens.
    logprobs = [torch.cat(replies(plain, episode)) for episode in batch.episodes]
    rewards = torch.cat(
        [torch.full_like(own, one.reward) for own, one in zip(logprobs, batch.episodes, strict=True)]
    )
    loss = -(torch.cat(logprobs) * (rewards - rewards.mean()) / rewards.std(correction=0)).mean()
    ours, expected = (
        torch.cat([part.flatten() for part in one]) for one in (seen[0], gradient_of(plain, loss))
    )
    torch.testing.assert_close(ours / ours.norm(), expected / expected.norm(), atol=1e-5, rtol=1e-3)
    assert updates[0].value_loss == pytest.approx(rewards.square().mean().item() / 2)
    assert updates[-1].value_loss < updates[0].value_loss / 4
