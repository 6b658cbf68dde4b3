"""From trials to tables. Arms are paired by seed: the same tasks, scored with the same random numbers."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, product

import numpy as np

from experiments.trials import Trial
from lorimer.evaluation.intervals import estimate_mean_change, t_quantile

Arms = Mapping[str, Sequence[Trial]]  # a trial for each seed
Curve = Sequence[tuple[float, float]]


def over_seeds(values: Sequence[float]) -> tuple[float, float]:
    """The mean, and how far its 95% interval reaches."""
    seeds = len(values)
    reach = t_quantile(seeds) * statistics.stdev(values) / math.sqrt(seeds) if seeds > 1 else math.inf
    return statistics.fmean(values), reach


def tokens_to_reach(curve: Curve, score: float) -> float | None:
    """From where it stays at or above that score: one lucky checkpoint is not enough."""
    if curve[-1][1] < score:
        return None
    for (tokens, low), (more, high) in reversed(list(pairwise(curve))):
        if low < score:
            return tokens + (more - tokens) * (score - low) / (high - low)
    return curve[0][0]


def mean_curve(trials: Sequence[Trial]) -> Curve:
    return [(tokens, score) for tokens, score in np.mean([one.curve for one in trials], axis=0).tolist()]


def scores_table(arms: Arms, against: Mapping[str, Sequence[str]]) -> str:
    """`against` has the arms that each arm is compared with."""
    head = ("scored on", "arm", "passed, by seed", "against", "points, over seeds", "over tasks")
    return _table(head, list(_score_rows(arms, against)))


def tokens_table(arms: Arms) -> str:
    curves = {name: mean_curve(trials) for name, trials in arms.items()}
    budget = min(curve[-1][0] for curve in curves.values())
    rows = []
    for name, curve in curves.items():
        shares = (
            statistics.fmean(one.overhead for one in arms[name]),
            statistics.fmean(one.mixed for one in arms[name]),
            curve[0][1],
            float(np.interp(budget, [tokens for tokens, _ in curve], [score for _, score in curve])),
            curve[-1][1],
        )
        rows.append((name, f"{curve[-1][0]:,.0f}", *(f"{share:.0%}" for share in shares)))
    spent = ("tokens", "on probes and the writer", "groups with mixed rewards")
    passed = ("passed before RL", f"at {budget:,.0f} tokens, interpolated", "at the end")
    return _table(("arm", *spent, *passed), rows)


def savings_table(arms: Arms, baselines: Sequence[str]) -> str:
    """For arms that start from the same weights."""
    curves = {name: mean_curve(trials) for name, trials in arms.items()}
    best = max(baselines, key=lambda name: curves[name][-1][1])
    rows = []
    for name in (one for one in arms if one != best):
        pairs = zip(arms[name], arms[best], strict=True)
        by_seed = ", ".join(_saving(own.curve, theirs.curve) for own, theirs in pairs)
        rows.append((name, _saving(curves[name], curves[best]), by_seed))
    return _table(("arm", f"tokens saved on the way to {best}'s {curves[best][-1][1]:.0%}", "by seed"), rows)


def _saving(curve: Curve, baseline: Curve) -> str:
    own, theirs = (tokens_to_reach(one, baseline[-1][1]) for one in (curve, baseline))
    if not theirs or baseline[-1][1] <= baseline[0][1]:
        return "nothing to reach"
    return "not reached" if own is None else f"{1 - own / theirs:+.0%}"


def _score_rows(arms: Arms, against: Mapping[str, Sequence[str]]) -> Iterator[Sequence[str]]:
    exams = dict.fromkeys(exam for trials in arms.values() for exam in trials[0].finals)
    for exam, name in product(exams, arms):
        sat = {arm: [one.finals[exam] for one in own] for arm, own in arms.items() if exam in own[0].finals}
        if name not in sat:
            continue
        passed = ", ".join(f"{statistics.fmean(scores.values()):.0%}" for scores in sat[name])
        if not (others := [one for one in against.get(name, ()) if one in sat]):
            yield exam, name, passed, "", "", ""
        for other in others:
            changes = [
                [own[task] - theirs[task] for task in sorted(own.keys() & theirs.keys())]
                for own, theirs in zip(sat[name], sat[other], strict=True)
            ]
            mean, reach = over_seeds(list(map(statistics.fmean, changes)))
            pooled = estimate_mean_change(every := [one for own in changes for one in own], len(every))
            intervals = (
                _points(mean, mean - reach, mean + reach),
                _points(pooled.value, pooled.low, pooled.high),
            )
            yield exam, name, passed, other, *intervals


def _points(value: float, low: float, high: float) -> str:
    return "{:+} ({:+} to {:+})".format(*(round(100 * one) for one in (value, max(low, -1), min(high, 1))))


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))
