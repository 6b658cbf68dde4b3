"""This module turns trials into tables. Arms are paired by seed, which gives them the same tasks."""

import math
import statistics
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from experiments.trials import Scores, Trial
from lorimer.evaluation.intervals import estimate_mean_change, t_quantile

# Each arm has one trial for each seed.
Arms = Mapping[str, Sequence[Trial]]
# Each point of a curve is a number of tokens, and the pass rate after that many.
Curve = Sequence[tuple[float, float]]


def mean_over_seeds(values: Sequence[float]) -> tuple[float, float]:
    """Return the mean, and the half-width of its 95% interval."""
    mean = statistics.fmean(values)
    if len(values) < 2:
        return mean, math.inf
    standard_error = statistics.stdev(values) / math.sqrt(len(values))
    return mean, t_quantile(len(values)) * standard_error


def tokens_to_reach(curve: Curve, score: float) -> float | None:
    """Return the tokens after which the curve stays at or above a score, so that luck does not count."""
    if _final_score(curve) < score:
        return None
    for (tokens_before, score_before), (tokens_after, score_after) in reversed(list(pairwise(curve))):
        if score_before < score:
            share_of_segment = (score - score_before) / (score_after - score_before)
            return tokens_before + share_of_segment * (tokens_after - tokens_before)
    first_tokens, _ = curve[0]
    return first_tokens


def mean_curve(trials: Sequence[Trial]) -> Curve:
    points = np.mean([trial.curve for trial in trials], axis=0).tolist()
    return [(tokens, score) for tokens, score in points]


def scores_table(arms: Arms, comparisons: Mapping[str, Sequence[str]]) -> str:
    """Return each arm's final scores, and its lead over each arm that `comparisons` names for it."""
    evaluations: dict[str, dict[str, list[Scores]]] = {}
    for arm, trials in arms.items():
        for evaluation in trials[0].finals:
            evaluations.setdefault(evaluation, {})[arm] = [trial.finals[evaluation] for trial in trials]

    rows = []
    for evaluation, scores_by_arm in evaluations.items():
        for arm, seeds_scores in scores_by_arm.items():
            passed = ", ".join(f"{statistics.fmean(scores.values()):.0%}" for scores in seeds_scores)
            other_arms = [other for other in comparisons.get(arm, ()) if other in scores_by_arm]
            if not other_arms:
                rows.append([evaluation, arm, passed, "", "", ""])
            for other in other_arms:
                rows.append([evaluation, arm, passed, other, *_compare(seeds_scores, scores_by_arm[other])])

    header = ["scored on", "arm", "passed, by seed", "against", "points, over seeds", "over tasks"]
    return _format_table(header, rows)


def tokens_table(arms: Arms) -> str:
    """Return what each arm spent, and what it scored at the smallest number of tokens that any arm spent."""
    curves = {arm: mean_curve(trials) for arm, trials in arms.items()}
    budget = min(_total_tokens(curve) for curve in curves.values())

    rows = []
    for arm, curve in curves.items():
        tokens, scores = zip(*curve, strict=True)
        shares = [
            statistics.fmean(trial.overhead for trial in arms[arm]),
            statistics.fmean(trial.mixed for trial in arms[arm]),
            scores[0],
            float(np.interp(budget, tokens, scores)),
            scores[-1],
        ]
        rows.append([arm, f"{tokens[-1]:,.0f}", *(f"{share:.0%}" for share in shares)])

    header = [
        "arm",
        "tokens",
        "on probes and the writer",
        "groups with mixed rewards",
        "passed before RL",
        f"at {budget:,.0f} tokens, interpolated",
        "at the end",
    ]
    return _format_table(header, rows)


def savings_table(arms: Arms, baselines: Sequence[str]) -> str:
    """Return the tokens that each arm saves on the best baseline. All must start from the same weights."""
    curves = {arm: mean_curve(trials) for arm, trials in arms.items()}
    best = max(baselines, key=lambda arm: _final_score(curves[arm]))

    rows = []
    for arm in arms:
        if arm == best:
            continue
        pairs = zip(arms[arm], arms[best], strict=True)
        by_seed = ", ".join(_format_saving(trial.curve, baseline.curve) for trial, baseline in pairs)
        rows.append([arm, _format_saving(curves[arm], curves[best]), by_seed])

    header = ["arm", f"tokens saved on the way to {best}'s {_final_score(curves[best]):.0%}", "by seed"]
    return _format_table(header, rows)


def _total_tokens(curve: Curve) -> float:
    tokens, _ = curve[-1]
    return tokens


def _final_score(curve: Curve) -> float:
    _, score = curve[-1]
    return score


def _format_saving(curve: Curve, baseline: Curve) -> str:
    _, starting_score = baseline[0]
    target = _final_score(baseline)
    baseline_tokens = tokens_to_reach(baseline, target)
    if not baseline_tokens or target <= starting_score:
        return "nothing to reach"
    tokens = tokens_to_reach(curve, target)
    if tokens is None:
        return "not reached"
    return f"{1 - tokens / baseline_tokens:+.0%}"


def _compare(seeds_scores: Sequence[Scores], other_seeds_scores: Sequence[Scores]) -> tuple[str, str]:
    """Return one arm's lead over another, first with an interval over seeds and then with one over tasks."""
    seed_leads = []
    task_leads = []
    for scores, other_scores in zip(seeds_scores, other_seeds_scores, strict=True):
        shared_tasks = sorted(scores.keys() & other_scores.keys())
        leads = [scores[task] - other_scores[task] for task in shared_tasks]
        seed_leads.append(statistics.fmean(leads))
        task_leads += leads

    mean, half_width = mean_over_seeds(seed_leads)
    over_tasks = estimate_mean_change(task_leads, len(task_leads))
    return (
        _format_points(mean, mean - half_width, mean + half_width),
        _format_points(over_tasks.value, over_tasks.low, over_tasks.high),
    )


def _format_points(value: float, low: float, high: float) -> str:
    low = max(low, -1)
    high = min(high, 1)
    return f"{round(100 * value):+} ({round(100 * low):+} to {round(100 * high):+})"


def _format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---"] * len(header)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))
