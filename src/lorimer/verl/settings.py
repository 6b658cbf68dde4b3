"""This module reads an episode's limits and chat template from veRL's config and the agent loop's entry."""

import logging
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
from lorimer.reward.settings import RewardConfig
from lorimer.sandbox.settings import SandboxConfig

_log = logging.getLogger(__name__)

# veRL decides these episode settings. Each has the keys of veRL's config to set instead.
_SET_BY_VERL = {
    "temperature": "actor_rollout_ref.rollout.temperature",
    "context_tokens": "data.max_prompt_length and data.max_response_length",
    "cache_tokens": "actor_rollout_ref.rollout.gpu_memory_utilization",
}


@dataclass(frozen=True)
class LoopSettings:
    """Loop settings hold all that the agent loop needs to run episodes."""

    episode: EpisodeConfig
    sandbox: SandboxConfig
    template: ChatTemplate
    reward: RewardConfig


def read_settings(config: DictConfig, sections: Mapping[str, Any]) -> LoopSettings:
    """Combine veRL's config with the sections of the agent loop's entry.

    This reads the model's files, but not its weights.
    """
    rollout = config.actor_rollout_ref.rollout
    if not config.trainer.use_v1:
        raise InputError("set trainer.use_v1=true: veRL's older trainer takes only one sequence per episode")
    if rollout.enable_rollout_routing_replay:
        raise InputError("turn off rollout.enable_rollout_routing_replay: episodes do not record experts")

    source = rollout.agent.agent_loop_config_path
    values = OmegaConf.to_container(OmegaConf.create(dict(sections)), resolve=True)
    episode = values["episode"]
    if not isinstance(episode, dict):
        raise InputError(f"{source}: episode: this is a section, with its keys below it")
    conflicts = sorted(episode.keys() & _SET_BY_VERL)
    if conflicts:
        key = conflicts[0]
        raise InputError(f"{source}: episode.{key}: veRL decides this; set {_SET_BY_VERL[key]}")

    model = omega_conf_to_dataclass(config.actor_rollout_ref.model)
    server_context = rollout.max_model_len or get_max_position_embeddings(model.hf_config)
    # SGLang keeps the last position for itself.
    context = min(rollout.prompt_length + rollout.response_length, server_context - 1)
    if server_context < rollout.prompt_length + rollout.response_length:
        _log.warning(
            "an episode's context is only %d tokens, which is all that the model is served with; to have "
            "data.max_prompt_length plus data.max_response_length, raise rollout.max_model_len",
            context,
        )
    episode |= {"context_tokens": context, "cache_tokens": context}

    settings = build_config({"model": model.path, **values}, source).config
    if settings.episode.reply_tokens > rollout.response_length:
        raise InputError(
            f"{source}: episode.reply_tokens: {settings.episode.reply_tokens} is more than "
            f"data.max_response_length, {rollout.response_length}"
        )
    return LoopSettings(
        settings.episode, settings.sandbox, _build_template(model, config.data), settings.reward
    )


def _build_template(model: Any, data: DictConfig) -> ChatTemplate:
    tokenizer = model.tokenizer
    tokenizer.chat_template = model.custom_chat_template or tokenizer.chat_template
    if not tokenizer.chat_template:
        raise InputError(
            f"{model.path} has no chat template; set actor_rollout_ref.model.custom_chat_template"
        )

    tokenizer.apply_chat_template = partial(tokenizer.apply_chat_template, **data.apply_chat_template_kwargs)
    return ChatTemplate(tokenizer, find_stop_tokens(tokenizer, model.generation_config or GenerationConfig()))
