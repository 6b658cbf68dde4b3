"""This module measures pass rates from episodes, and ages them as the policy changes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from lorimer.core.records.tasks import PassRate
from lorimer.evaluation.batch_scores import EpisodeScore


def measure_pass_rates(episodes: Iterable[EpisodeScore]) -> dict[str, PassRate]:
    """Return the pass rate of each task that these episodes attempted."""
    rewards_by_task: dict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        rewards_by_task[episode.task].append(episode.reward)
    return {
        task: PassRate(attempts=len(rewards), reward_sum=sum(rewards))
        for task, rewards in rewards_by_task.items()
    }


def merge_pass_rates(*tables: Mapping[str, PassRate]) -> dict[str, PassRate]:
    """Add up each task's attempts and rewards over several tables."""
    total: dict[str, PassRate] = {}
    for table in tables:
        for task, rate in table.items():
            total[task] = total.get(task, PassRate()) + rate
    return total


def decay_pass_rates(
    before: Mapping[str, PassRate], batches: Sequence[Mapping[str, PassRate]], half_life: float
) -> dict[str, PassRate]:
    """Return the pass rates after training, from those before it and those of each training batch.

    An optimizer step follows each batch. An episode that is `age` steps old has the weight
    0.5 ** (age / half_life), because it was sampled from a policy that has changed since.
    """
    steps = len(batches)
    ages = [steps, *range(steps, 0, -1)]
    weighted_tables = []
    for table, age in zip([before, *batches], ages, strict=True):
        weight = 0.5 ** (age / half_life)
        weighted_tables.append({task: rate * weight for task, rate in table.items()})
    return merge_pass_rates(*weighted_tables)
