"""One model across harnesses."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from lorimer.core.records import Record
from lorimer.evaluation.batch_scores import EpisodeScore, truncated_rate
from lorimer.evaluation.effects import Effect, estimate_factor_effects
from lorimer.evaluation.intervals import (
    TAIL,
    Estimate,
    MeanEstimate,
    estimate_mean,
    estimate_mean_change,
    estimate_rate,
    mean_by_task,
)
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint
from lorimer.evaluation.summary import SEEN, UNSEEN, split_seen_and_unseen


class EpisodeStatistics(Record):
    """Rates are None where nothing was scored. Turns and tokens are for one episode."""

    episodes: int
    passed: int
    dropped: int
    caught: int = 0
    truncated_rate: float = 0.0
    pass_at_1: Estimate | None = None
    pass_at_k: Estimate | None = None
    pass_all_k: Estimate | None = None
    turns: MeanEstimate | None = None
    input_tokens: MeanEstimate | None = None
    output_tokens: MeanEstimate | None = None


class HarnessFigures(EpisodeStatistics):
    harness: str
    seen: bool


class Worst(Record):
    harness: str
    pass_at_1: Estimate


class Analysis(Record):
    """`gap` is the pass rate under seen harnesses less that under unseen ones."""

    tasks: int
    k: int
    harnesses: list[HarnessFigures]
    mean: EpisodeStatistics
    worst: Worst | None
    gap: Estimate | None
    effects: list[Effect]


def analyse_checkpoint(scored: ScoredCheckpoint, k: int = 1) -> Analysis:
    sheet, episodes = scored.sheet, scored.sheet.episodes
    under: dict[str, list[EpisodeScore]] = {name: [] for name in sheet.harnesses}
    for episode in episodes:
        under[episode.harness].append(episode)
    harnesses = [
        HarnessFigures(
            harness=name,
            seen=name in scored.seen,
            **dict(_figures(own, sum(lost.harness == name for lost in sheet.lost), k)),
        )
        for name, own in under.items()
    ]
    return Analysis(
        tasks=len({episode.task for episode in episodes}),
        k=k,
        harnesses=sorted(harnesses, key=lambda one: not one.seen),
        mean=_figures(episodes, len(sheet.lost), k),
        worst=_worst({name: own for name, own in under.items() if own}),
        gap=_gap(episodes, scored.seen),
        effects=estimate_factor_effects(episodes, scored.space),
    )


def _figures(episodes: Sequence[EpisodeScore], dropped: int, k: int) -> EpisodeStatistics:
    """Each pair of a task and a harness counts once, however many of its attempts were dropped."""
    if not episodes:
        return EpisodeStatistics(episodes=0, passed=0, dropped=dropped)
    cells: dict[tuple[str, str], list[bool]] = defaultdict(list)
    for episode in episodes:
        cells[episode.task, episode.harness].append(episode.passed)

    def rate(tries: int, chance: Callable[[int, int], float]) -> Estimate | None:
        """Over all ways to pick that many of the attempts, which is unbiased."""
        full = [(task, own) for (task, _), own in cells.items() if len(own) >= tries]
        values = ((task, chance(len(own), sum(own))) for task, own in full)
        return estimate_rate(values, sum(len(own) // tries for _, own in full)) if full else None

    return EpisodeStatistics(
        episodes=len(episodes),
        passed=sum(episode.passed for episode in episodes),
        dropped=dropped,
        caught=sum(episode.is_caught for episode in episodes),
        truncated_rate=truncated_rate(episodes),
        pass_at_1=rate(1, lambda attempts, passes: passes / attempts),
        pass_at_k=rate(
            k, lambda attempts, passes: 1 - math.comb(attempts - passes, k) / math.comb(attempts, k)
        ),
        pass_all_k=rate(k, lambda attempts, passes: math.comb(passes, k) / math.comb(attempts, k)),
        turns=estimate_mean((one.task, one.turns) for one in episodes),
        input_tokens=estimate_mean((one.task, one.input_tokens) for one in episodes),
        output_tokens=estimate_mean((one.task, one.output_tokens) for one in episodes),
    )


def _worst(under: dict[str, list[EpisodeScore]]) -> Worst | None:
    """The lowest of many noisy rates is too low, so its upper end allows for all of them (Bonferroni)."""
    if len(under) < 2:
        return None

    def rate(name: str, tail: float) -> Estimate:
        return estimate_rate(
            mean_by_task((one.task, one.passed) for one in under[name]).items(), len(under[name]), tail
        )

    rates = {name: rate(name, TAIL) for name in under}
    name = min(rates, key=lambda name: rates[name].value)
    low = min(one.low for one in rates.values())
    high = min(rate(name, TAIL / len(under)).high for name in under)
    return Worst(harness=name, pass_at_1=Estimate(value=rates[name].value, low=low, high=high))


def _gap(episodes: Sequence[EpisodeScore], seen: Sequence[str]) -> Estimate | None:
    both = split_seen_and_unseen(episodes, set(seen))
    rates = {side: mean_by_task((one.task, one.passed) for one in own) for side, own in both.items()}
    known, new = rates.get(SEEN, {}), rates.get(UNSEEN, {})
    changes = [known[task] - new[task] for task in known if task in new]
    return estimate_mean_change(changes, min(map(len, both.values()))) if changes else None
