import asyncio
import threading

import pytest
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import validate_config
from verl_loop.example import EXAMPLE, example_config

from lorimer.core.errors import InputError, LorimerError
from lorimer.gateway.conversation import Message
from lorimer.verl.settings import read_settings
from lorimer.verl.worker import Worker
from support.models import CHATML, tiny_tokenizer


def settings(model, *overrides, **episode):
    config = example_config(f"actor_rollout_ref.model.path={model}", *overrides)
    return read_settings(config, {"episode": episode, "sandbox": {}})


def test_verl_accepts_the_example_and_its_context_fits_a_micro_batch(tiny_model):
    config = example_config(f"actor_rollout_ref.model.path={tiny_model}")
    validate_config(config, need_reference_policy(config), need_critic(config))
    (entry,) = OmegaConf.load(EXAMPLE / "agent_loop.yaml")
    limits = read_settings(config, {"episode": entry.episode, "sandbox": entry.sandbox}).episode
    assert limits.context_tokens == config.actor_rollout_ref.actor.ppo_max_token_len_per_gpu
    assert limits.reply_tokens == entry.episode.reply_tokens


def test_the_example_sets_only_keys_that_verl_has():
    with initialize_config_module("verl.trainer.config", version_base=None):
        stock = compose("ppo_trainer")
    changes = OmegaConf.load(EXAMPLE / "grpo.yaml")
    del changes.hydra, changes.defaults
    assert OmegaConf.merge(stock, changes) == example_config()  # merging an unknown key raises


def test_the_context_is_no_longer_than_the_model_serves(tiny_model):
    assert settings(tiny_model, "actor_rollout_ref.rollout.max_model_len=null").episode.context_tokens == 2047


def test_verls_template_and_its_arguments_apply(tiny_model):
    config = example_config(
        f"actor_rollout_ref.model.path={tiny_model}", "+data.apply_chat_template_kwargs.mood=calm"
    )
    config.actor_rollout_ref.model.custom_chat_template = "{{ mood }}" + CHATML
    template = read_settings(config, {"episode": {}, "sandbox": {}}).template
    assert (
        tiny_tokenizer()
        .decode(template.encode_prompt([Message("user", "a")], ()))
        .startswith("calm<|im_start|>")
    )


@pytest.mark.parametrize(
    ("overrides", "episode", "message"),
    [
        (["trainer.use_v1=false"], {}, "use_v1=true"),
        (["actor_rollout_ref.rollout.enable_rollout_routing_replay=true"], {}, "routing_replay"),
        (["data.max_response_length=100"], {}, "256 is more than data.max_response_length"),
        ([], {"temperature": 0.5}, "veRL decides this"),
        ([], {"max_turn": 3}, r"agent_loop.yaml: episode.max_turn: unknown key.*max_turns"),
    ],
)
def test_a_mistake_is_named(tiny_model, overrides, episode, message):
    with pytest.raises(InputError, match=message):
        settings(tiny_model, *overrides, **episode)


def test_a_recipe_is_installed_once_beside_the_loop_and_again_after_a_failure(monkeypatch, tmp_path):
    threads = []

    def ensure_installed(wanted, say):
        threads.append(threading.current_thread())
        if len(threads) == 1:
            raise LorimerError("the registry is down")
        return tmp_path

    async def ask_twice():
        worker = Worker()
        with pytest.raises(LorimerError, match="registry"):
            await worker.install_harness("codex:compact")
        return await asyncio.gather(*(worker.install_harness("codex:compact") for _ in range(5)))

    monkeypatch.setattr("lorimer.rollout.black_box.ensure_installed", ensure_installed)
    assert [boxes["codex:compact"].programs for boxes in asyncio.run(ask_twice())] == [tmp_path] * 5
    assert len(threads) == 2
    assert threading.main_thread() not in threads
