"""Pass rates, measured from episodes."""

from collections import defaultdict
from collections.abc import Iterable

from lorimer.records import Episode, PassRate


def measure(episodes: Iterable[Episode]) -> dict[str, PassRate]:
    rewards: dict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        rewards[episode.task].append(episode.reward)
    return {task: PassRate(attempts=len(own), reward_sum=sum(own)) for task, own in rewards.items()}
