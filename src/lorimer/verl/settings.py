"""An episode's limits and chat template, from veRL's config and the agent loop's entry in it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from omegaconf import DictConfig, OmegaConf
from transformers import GenerationConfig
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.utils import get_max_position_embeddings

from lorimer.config.loading import build_config
from lorimer.core.errors import InputError
from lorimer.gateway.settings import EpisodeConfig
from lorimer.gateway.template import ChatTemplate
from lorimer.model.tokenizer import find_stop_tokens
from lorimer.sandbox.settings import SandboxConfig

_SET_BY_VERL = {
    "temperature": "actor_rollout_ref.rollout.temperature",
    "context_tokens": "data.max_prompt_length and data.max_response_length",
    "cache_tokens": "actor_rollout_ref.rollout.gpu_memory_utilization",
}


@dataclass(frozen=True)
class Settings:
    episode: EpisodeConfig
    sandbox: SandboxConfig
    template: ChatTemplate


def read_settings(config: DictConfig, sections: Mapping[str, Any]) -> Settings:
    """`sections` are episode and sandbox, as in a run's config. Reads the model's files, but no weights."""
    rollout = config.actor_rollout_ref.rollout
    if not config.trainer.use_v1:
        raise InputError("set trainer.use_v1=true: veRL's older trainer takes only one sequence per episode")
    if rollout.enable_rollout_routing_replay:
        raise InputError("turn off rollout.enable_rollout_routing_replay: episodes do not record experts")
    source = rollout.agent.agent_loop_config_path
    values = OmegaConf.to_container(OmegaConf.create(dict(sections)), resolve=True)
    asked = values["episode"]
    if not isinstance(asked, dict):
        raise InputError(f"{source}: episode: this is a section, with its keys below it")
    for key in sorted(asked.keys() & _SET_BY_VERL):
        raise InputError(f"{source}: episode.{key}: veRL decides this; set {_SET_BY_VERL[key]}")

    model = omega_conf_to_dataclass(config.actor_rollout_ref.model)
    served = rollout.max_model_len or get_max_position_embeddings(model.hf_config)
    # SGLang keeps the last position for itself.
    context = min(rollout.prompt_length + rollout.response_length, served - 1)
    asked |= {"context_tokens": context, "cache_tokens": context}
    ours = build_config({"model": model.path, **values}, source).config
    if ours.episode.reply_tokens > rollout.response_length:
        raise InputError(
            f"{source}: episode.reply_tokens: {ours.episode.reply_tokens} is more than "
            f"data.max_response_length, {rollout.response_length}"
        )
    return Settings(ours.episode, ours.sandbox, _template(model, config.data))


def _template(model: Any, data: DictConfig) -> ChatTemplate:
    tokenizer = model.tokenizer
    tokenizer.chat_template = model.custom_chat_template or tokenizer.chat_template
    if not tokenizer.chat_template:
        raise InputError(
            f"{model.path} has no chat template; set actor_rollout_ref.model.custom_chat_template"
        )
    tokenizer.apply_chat_template = partial(tokenizer.apply_chat_template, **data.apply_chat_template_kwargs)
    return ChatTemplate(tokenizer, find_stop_tokens(tokenizer, model.generation_config or GenerationConfig()))
