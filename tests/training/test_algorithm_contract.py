"""What every registered algorithm must do. A new algorithm is tested here without any change to this file."""

import math
import random
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from lorimer.config.loading import load_config
from lorimer.training.algorithms.base import Algorithm
from lorimer.training.algorithms.registry import ALGORITHMS
from lorimer.training.minibatch import compute_batch_advantages
from lorimer.training.settings import TrainConfig
from support.training import gradients_seen, load_trainer, made_up_batch, replies

for_each_algorithm = pytest.mark.parametrize("name", ALGORITHMS)


def test_loading_the_settings_imports_no_numerical_library():
    script = "import sys, lorimer.training.settings; print(*{'torch', 'numpy', 'scipy'} & sys.modules.keys())"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert not imported.stdout.split(), "an algorithm's file must import these only inside its methods"


@for_each_algorithm
def test_each_of_its_public_names_overrides_one_that_the_trainer_uses(name):
    unused = {member for member in dir(ALGORITHMS[name]) if not member.startswith("_")}
    unused -= {*dir(Algorithm), *Algorithm.__annotations__}
    assert not unused, "the trainer never uses these: correct their names, or start them with an underscore"


@for_each_algorithm
def test_a_config_selects_it_by_name(name, tiny_config, tiny_model):
    settings = load_config(tiny_config, [f"train.algorithm={name}"]).config.train
    trainer = load_trainer(tiny_model, algorithm=settings.algorithm)
    assert type(trainer.algorithm) is ALGORITHMS[name]
    assert (trainer.scorer.value_head is not None) == trainer.algorithm.needs_value_head
    assert trainer.describe().startswith(name.upper())


@for_each_algorithm
def test_groups_of_one_episode_are_refused_exactly_if_it_compares_within_groups(name):
    if ALGORITHMS[name].compares_within_groups:
        with pytest.raises(ValueError, match="group_size must be 2 or more"):
            TrainConfig(algorithm=name, group_size=1)
    else:
        assert TrainConfig(algorithm=name, group_size=1).group_size == 1


@for_each_algorithm
def test_each_episode_gets_a_finite_advantage_that_rises_with_its_reward(name):
    rewards = [[0, 0.25, 1], [0.1, 0.1, 0.1], [1], [0, 1]]
    algorithm = ALGORITHMS[name](TrainConfig(algorithm=name))
    advantages = compute_batch_advantages(made_up_batch(rewards=rewards).groups, algorithm)
    assert list(map(len, advantages)) == list(map(len, rewards))
    for of_group in advantages:
        assert all(map(math.isfinite, of_group))
        assert of_group == sorted(of_group)


@for_each_algorithm
def test_a_step_favours_the_episode_with_the_higher_reward(name, tiny_model):
    batch = made_up_batch(tiny_model, [[1, 0]])
    trainer = load_trainer(tiny_model, algorithm=name, learning_rate=1e-4)
    metrics = trainer.train_on_batch(batch, 1.0)
    assert not metrics.skipped and metrics.gradient_norm > 0

    trained = AutoModelForCausalLM.from_pretrained(tiny_model)
    trained.load_state_dict(trainer.policy.model.state_dict())
    gains = []
    for episode in batch.episodes:
        before = torch.tensor([logprob for call in episode.calls for logprob in call.logprobs])
        gains.append((torch.cat(replies(trained, episode)) - before).mean().item())
    assert gains[0] > gains[1]


@for_each_algorithm
def test_the_gradient_depends_neither_on_the_size_of_a_pass_nor_on_skipping_flat_groups(name, tiny_model):
    """Ranks divide a batch by its passes, so this also makes the update independent of their number."""
    batch = made_up_batch(tiny_model)

    def compute_gradient(**settings):
        trainer = load_trainer(tiny_model, algorithm=name, **settings)
        gradients = gradients_seen(trainer)
        trainer.train_on_batch(batch, 1.0)
        return gradients[0]

    expected = compute_gradient(micro_batch_tokens=9999, skip_flat=False)
    assert any(part.any() for part in expected)
    actual = compute_gradient(micro_batch_tokens=50, skip_flat=True)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)


@for_each_algorithm
def test_it_works_with_minibatches_a_kl_term_and_shuffled_advantages(name, tiny_model):
    trainer = load_trainer(tiny_model, algorithm=name, minibatches=2, kl=0.1, learning_rate=1e-3)
    metrics = trainer.train_on_batch(made_up_batch(tiny_model), 1.0, shuffle=random.Random(0))
    assert not metrics.skipped and metrics.gradient_norm > 0 and math.isfinite(metrics.loss)
