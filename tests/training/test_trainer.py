import random
import statistics

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoModelForCausalLM

from lorimer.config import EpisodeConfig, SandboxConfig
from lorimer.model.policy import Policy
from lorimer.records import Batch
from lorimer.rollout.episode import Assignment
from lorimer.rollout.rollouts import Rollouts
from lorimer.rollout.samplers import InProcess
from lorimer.tasks.harbor import load_task
from lorimer.training.advantages import group_advantages
from lorimer.training.losses import clipped_loss
from lorimer.training.packing import Pack, pack, samples_of
from lorimer.training.trainer import Trainer
from support.models import plain_logprobs
from support.tasks import make_task

REWARDS = ([1, 0, 0, 1], [1, 1, 1], [0, 0.5, 0, 0])


def play(policy, folder, temperature=1.0, rewards=REWARDS):
    """Real episodes of several calls each, given rewards that differ."""
    task, harnesses = load_task(make_task(folder)), ["S0T0O0C0W1", "S0T1O2C0W2", "S1T2O1C0W1"]
    limits = EpisodeConfig(max_turns=2, reply_tokens=6, temperature=temperature)
    groups = [
        [Assignment("task", task, harness, 0, seed) for seed in range(len(own))]
        for harness, own in zip(harnesses, rewards, strict=False)
    ]
    played = Rollouts(InProcess(policy), limits, SandboxConfig()).play(groups).groups
    return Batch(
        groups=[
            [episode.model_copy(update={"reward": reward}) for episode, reward in zip(*pair, strict=True)]
            for pair in zip(played, rewards, strict=True)
        ]
    )


def calls(episode):
    return zip(episode.prompts(), episode.calls, strict=True)


def gradient_of_a_step(policy, batch, micro_batch_tokens, **options):
    """The gradient that DeepSpeed hands to the optimizer."""
    seen = []
    hook = register_optimizer_step_pre_hook(
        lambda *_: seen.append([parameter.grad.clone() for parameter in policy.model.parameters()])
    )
    update = Trainer(policy.model, 1e-3, micro_batch_tokens).reinforce(batch, 1.0, **options)
    hook.remove()
    (gradient,) = seen
    return gradient, update


def test_advantages_are_never_pooled_across_harnesses(policy, tmp_path):
    """One task, always passed under one harness and never under another, teaches nothing."""
    before = [parameter.clone() for parameter in policy.model.parameters()]
    batch = play(policy, tmp_path, rewards=([1, 1], [0, 0]))
    gradient, update = gradient_of_a_step(policy, batch, 10_000, skip_flat=False)
    assert update.tokens_computed and not any(part.any() for part in gradient)
    assert all(map(torch.equal, before, policy.model.parameters()))


def unpacked_gradient(folder, batch):
    """GRPO as in a textbook: one sequence for each call, on an untouched model."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    total = sum(len(call.completion_token_ids) for episode in batch.episodes for call in episode.calls)
    for group in batch.groups:
        rewards = [episode.reward for episode in group]
        for episode in group:
            advantage = (episode.reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)
            for prompt, call in calls(episode):
                logprobs = plain_logprobs.__wrapped__(model, prompt, call.completion_token_ids)
                (-advantage * logprobs.sum() / total).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize(
    ("micro_batch_tokens", "skip_flat"), [(10_000, True), (10_000, False), (150, True), (1, False)]
)
def test_packed_and_unpacked_batches_give_the_same_gradient(
    policy, tiny_model, tmp_path, micro_batch_tokens, skip_flat
):
    batch = play(policy, tmp_path)
    gradient, update = gradient_of_a_step(policy, batch, micro_batch_tokens, skip_flat=skip_flat)
    expected = unpacked_gradient(tiny_model, batch)
    assert all(part.abs().max() > 1e-4 for part in expected)
    torch.testing.assert_close(gradient, expected, atol=2e-6, rtol=1e-3)
    assert update.flat_groups == 1
    assert update.tokens_computed < update.tokens_unpacked / (3 if micro_batch_tokens > 1000 else 1)


@pytest.mark.parametrize("temperature", [1.0, 0.6])
@pytest.mark.parametrize("model", ["tiny_model", "real_model"])
def test_logprobs_recorded_at_sampling_equal_the_trainers(request, tmp_path, model, temperature):
    policy = Policy(request.getfixturevalue(model))
    batch = play(policy, tmp_path, temperature, rewards=[[1, 0, 0]])
    trainer = Trainer(policy.model, 1e-3, 1024)
    assert all(len(episode.calls) > 1 for episode in batch.episodes)
    assert trainer.reinforce(batch, temperature).logprob_gap < 1e-3
    assert trainer.reinforce(batch, temperature).logprob_gap > 1e-2  # the weights have moved


def test_a_step_favours_the_episodes_that_did_better(policy, tmp_path):
    batch = play(policy, tmp_path, rewards=[[1, 0]])
    Trainer(policy.model, 1e-4, 1024).reinforce(batch, 1.0)
    policy.save(tmp_path / "after")
    after = AutoModelForCausalLM.from_pretrained(tmp_path / "after")
    winner, loser = (
        sum(
            plain_logprobs(after, at, call.completion_token_ids).sum() - sum(call.logprobs)
            for at, call in calls(one)
        )
        for one in batch.episodes
    )
    assert winner > 0 > loser


def test_shuffled_advantages_give_another_gradient(tiny_model, tmp_path):
    batch = play(Policy(tiny_model), tmp_path)
    true, _ = gradient_of_a_step(Policy(tiny_model), batch, 1024)
    control, _ = gradient_of_a_step(Policy(tiny_model), batch, 1024, shuffle=random.Random(0))
    assert not torch.allclose(true[0], control[0], atol=1e-4)


def test_a_batch_of_flat_groups_leaves_the_weights_alone(policy, tmp_path):
    before = [parameter.clone() for parameter in policy.model.parameters()]
    update = Trainer(policy.model, 1e-2, 1024).reinforce(play(policy, tmp_path, rewards=[[1, 1], [0]]), 1.0)
    assert (update.flat_groups, update.tokens_computed) == (2, 0)
    assert all(map(torch.equal, before, policy.model.parameters()))


def test_every_sampled_token_is_a_target_once(policy, tmp_path):
    episodes = play(policy, tmp_path).episodes
    packs = pack([sample for episode in episodes for sample in samples_of(episode, 1)], 200)
    sampled = [token for episode in episodes for call in episode.calls for token in call.completion_token_ids]
    assert sorted(token for one in packs for token in one.targets) == sorted(sampled)


def test_advantages_are_standardised_within_a_group():
    assert group_advantages([1, 0]) == pytest.approx([0.7071, -0.7071], abs=1e-4)
    assert group_advantages([0.1, 0.1, 0.1]) == [0, 0, 0]


def test_ratios_are_clipped_at_minus_20_and_plus_28_percent():
    logprobs = torch.tensor([1.27, 1.29, 0.81, 0.79]).log().requires_grad_()
    clipped_loss(logprobs, Pack(sampled_logprobs=[0.0] * 4, advantages=[1, 1, -1, -1])).backward()
    assert logprobs.grad.tolist() == pytest.approx([-1.27, 0, 0.81, 0])
