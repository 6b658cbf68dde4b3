"""This module builds the reward that episodes are regraded under, and says how it differs from their own."""

from collections.abc import Sequence
from pathlib import Path

from lorimer.api.argument_names import ArgumentNames
from lorimer.api.regrade.stored import StoredWork
from lorimer.api.settings import build_settings
from lorimer.config.loading import read_config_values
from lorimer.core.errors import InputError
from lorimer.core.progress import Progress
from lorimer.reward.function.code import RewardCode
from lorimer.reward.identity import describe_reward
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


def announce_reward(work: StoredWork, new: RewardConfig, code: RewardCode | None, progress: Progress) -> None:
    """Name both rewards, or say that they are the same. `code` is that of the new reward's function."""
    description = describe_reward(new, code.fingerprint if code else None)
    if description == work.reward_description:
        progress.say(f"the reward is the episodes' own: {description}")
    else:
        progress.say(f"the episodes' own reward: {work.reward_description}")
        progress.say(f"the new reward: {description}")
    if new.function and new.function == work.reward.function:
        progress.say("the function is the stored copy; to try an edited one, name it with reward.function")
