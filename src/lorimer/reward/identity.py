"""This module names a reward by all that decides its scores, so that two rewards can be told apart."""

import hashlib
import posixpath

from lorimer.reward.judge.settings import OPERATING_KEYS
from lorimer.reward.settings import TESTS, RewardConfig

TESTS_ALONE = "the tests alone"


def describe_reward(config: RewardConfig, function_fingerprint: str | None) -> str:
    """Return a short text that is the same for two rewards only if they score episodes alike."""
    if not config.sources:
        return TESTS_ALONE

    sources = []
    if config.function:
        sources.append(f"{posixpath.basename(config.function)} ({function_fingerprint})")
    if config.match:
        sources.append(f"the {config.match} match of {config.answer_field!r}")
    if config.judge.url:
        settings = config.judge.model_dump_json(exclude=set(OPERATING_KEYS), exclude_defaults=True)
        sources.append(
            f"the judge {config.judge.model} ({hashlib.sha256(settings.encode()).hexdigest()[:8]})"
        )

    weights = {name: getattr(config.weights, name) for name in [TESTS, *config.sources]}
    changed = [f"{name} weighted {weight:g}" for name, weight in weights.items() if weight != 1]
    return ", ".join([*sources, *changed])
