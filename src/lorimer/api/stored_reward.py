"""This module keeps a stored reward from acting on this machine unless the user has said that it may.

A run may come from anyone. Its function runs outside any sandbox, and its judge's settings say which of this
machine's environment variables is sent to which address.
"""

from collections.abc import Sequence

from lorimer.api.argument_names import ArgumentNames
from lorimer.config.loading import flatten_settings, parse_overrides
from lorimer.core.errors import InputError
from lorimer.reward.settings import RewardConfig


def refuse_untrusted_reward(
    reward: RewardConfig, overrides: Sequence[str], names: ArgumentNames, asks_judge: bool = True
) -> None:
    """Raise InputError if a stored reward, after these overrides, has a function or a judge of its own."""
    given = flatten_settings(parse_overrides(overrides, names.settings))
    actions = []
    if reward.function and "reward.function" not in given:
        actions.append(f"run {reward.function} outside any sandbox")
    if asks_judge and reward.judge.url and "reward.judge.url" not in given:
        key = f" and the value of {reward.judge.api_key_env}" if reward.judge.api_key_env else ""
        actions.append(f"send transcripts{key} to {reward.judge.url}")
    if actions:
        raise InputError(
            f"the stored reward would {', and '.join(actions)}. If you trust whoever made it, "
            f"add {names.trust_reward}; or else name your own with {names.settings}"
        )
