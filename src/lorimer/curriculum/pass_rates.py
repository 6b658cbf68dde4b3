"""Pass rates, measured from episodes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from lorimer.core.records import PassRate
from lorimer.evaluation.batch_scores import EpisodeScore


def measure_pass_rates(episodes: Iterable[EpisodeScore]) -> dict[str, PassRate]:
    rewards: dict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        rewards[episode.task].append(episode.reward)
    return {task: PassRate(attempts=len(own), reward_sum=sum(own)) for task, own in rewards.items()}


def merge_pass_rates(*tables: Mapping[str, PassRate]) -> dict[str, PassRate]:
    total: dict[str, PassRate] = {}
    for table in tables:
        total |= {task: total.get(task, PassRate()) + rate for task, rate in table.items()}
    return total


def decay_pass_rates(
    known: Mapping[str, PassRate], batches: Sequence[Mapping[str, PassRate]], half_life: float
) -> dict[str, PassRate]:
    """Each batch is followed by an optimizer step, and an episode counts half after `half_life` of them."""
    ages = [len(batches), *range(len(batches), 0, -1)]
    weighted = zip([known, *batches], ages, strict=True)
    return merge_pass_rates(
        *({task: rate * 0.5 ** (age / half_life) for task, rate in table.items()} for table, age in weighted)
    )
