"""Reading the reward that a task's tests left behind."""

import json
import math
from pathlib import Path

from lorimer.text import decode

_LONGEST_REWARD_FILE = 1 << 16


def read_reward(folder: Path) -> float:
    """As in Harbor, reward.json wins over reward.txt. Raises ValueError when there is no usable reward."""
    for name in ("reward.json", "reward.txt"):
        path = folder / name
        # A link would be followed on the host, outside the sandbox.
        if path.is_file() and path.resolve() == path:
            with path.open("rb") as file:
                text = decode(file.read(_LONGEST_REWARD_FILE)).strip()
            try:
                reward = _from_json(text) if name == "reward.json" else float(text)
            except (ValueError, TypeError, OverflowError, RecursionError):
                reward = math.nan
            if not math.isfinite(reward):
                raise ValueError(f"{name} holds {text[:60]!r}, not one finite reward")
            return reward
    raise ValueError("the tests wrote neither /logs/verifier/reward.txt nor reward.json")


def _from_json(text: str) -> float:
    rewards = json.loads(text)
    if isinstance(rewards, dict):
        rewards = next(iter(rewards.values())) if len(rewards) == 1 else rewards.get("reward")
    return float(rewards)
