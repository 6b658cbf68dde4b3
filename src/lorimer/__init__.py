"""Lorimer trains open models by reinforcement learning to be good agents in any harness.

Its public API is the names below, `lorimer.seams` and `lorimer.verl`. See docs/reference/python.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from lorimer.core.errors import InputError, LorimerError

if TYPE_CHECKING:
    from lorimer.api.public import Result, Score, evaluate, run
    from lorimer.reward.episode import RewardEpisode

__all__ = ["InputError", "LorimerError", "Result", "RewardEpisode", "Score", "evaluate", "run"]


def __getattr__(name: str) -> object:
    """Import the API on first use, so that `lorimer --help` is instant."""
    if name == "seams":
        return import_module("lorimer.seams")
    if name == "RewardEpisode":  # A reward function's worker must not pay for the whole API.
        return import_module("lorimer.reward.episode").RewardEpisode
    if name not in __all__:
        raise AttributeError(f"module 'lorimer' has no attribute {name!r}")
    return getattr(import_module("lorimer.api.public"), name)
