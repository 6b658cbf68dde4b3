"""This module builds the reward that episodes are regraded under, and says how it differs from their own."""

from collections.abc import Sequence
from pathlib import Path

from lorimer.api.argument_names import ArgumentNames
from lorimer.api.settings import build_settings
from lorimer.config.loading import flatten_settings, read_config_values
from lorimer.core.errors import InputError
from lorimer.core.wording import format_list
from lorimer.reward.settings import RewardConfig

_SECTION = "reward"


def build_reward(
    own: RewardConfig, config_file: Path | None, overrides: Sequence[str], names: ArgumentNames
) -> RewardConfig:
    """Apply the overrides to the file's [reward] section, or without a file to the episodes' own reward."""
    if config_file is None:
        return build_settings(overrides, names, [_SECTION], {_SECTION: own.model_dump()}).reward

    values = read_config_values(config_file)
    if _SECTION not in values:
        raise InputError(f"{config_file} has no [reward] section; an empty one stands for the tests alone")
    section = {_SECTION: values[_SECTION]}
    return build_settings(overrides, names, [_SECTION], section, source=str(config_file)).reward


def describe_reward(own: RewardConfig, new: RewardConfig) -> str:
    """Name the settings in which the new reward differs."""
    old_settings = flatten_settings({_SECTION: own.model_dump()})
    new_settings = flatten_settings({_SECTION: new.model_dump()})
    changed = [key for key, value in new_settings.items() if value != old_settings[key]]
    description = f"with another {format_list(changed)}" if changed else "under their own reward"
    if new.function and new.function == own.function:
        description += f". The function is the stored copy, {new.function}"
    return f"scoring the episodes {description}"
