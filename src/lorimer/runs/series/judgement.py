"""This module decides whether a run's model is promoted, kept to train on, or set aside."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lorimer.core.records import Document
from lorimer.core.wording import format_list
from lorimer.evaluation.formatting import format_change, format_value
from lorimer.evaluation.paired import PairedModels, PairedTest, apply_holm_correction
from lorimer.evaluation.rewards import PASS_RATE
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint

# "set-aside" discards the model. "go-back" does too, and the next run then starts from the champion.
Ruling = Literal["promote", "keep", "set-aside", "go-back"]
# Lost episodes are seldom a fair sample, because long ones are lost first.
_MAX_LOST_SHARE = 0.1


class Judgement(Document):
    """A Judgement is the ruling on a run's model, with the paired tests behind it.

    `champion` names the run that the model was compared with. It is None for the series' original model.
    """

    champion: str | None
    ruling: Ruling
    reason: str
    against_start: PairedTest | None
    against_champion: PairedTest | None
    targets: dict[str, PairedTest | None]


@dataclass(frozen=True)
class _Comparison:
    """A _Comparison tests the candidate against another model. A test is None if it has no episodes."""

    overall: PairedTest | None
    targets: dict[str, PairedTest | None]


def judge_candidate(
    candidate: ScoredCheckpoint,
    start: ScoredCheckpoint,
    champion: ScoredCheckpoint,
    champion_name: str | None,
    targets: Sequence[str],
    tolerance: float,
) -> Judgement:
    """Compare a run's model with the one that the run started from, and with the champion.

    All three must have been scored on the same episodes.
    """
    against_start = _compare(candidate, start, targets)
    against_champion = _compare(candidate, champion, targets)
    lost_share = max(_compute_lost_share(candidate), _compute_lost_share(champion))
    ruling, reason = _decide(against_start, against_champion, lost_share, tolerance)
    return Judgement(
        champion=champion_name,
        ruling=ruling,
        reason=reason,
        against_start=against_start.overall,
        against_champion=against_champion.overall,
        targets=against_champion.targets,
    )


def _decide(
    against_start: _Comparison, against_champion: _Comparison, lost_share: float, tolerance: float
) -> tuple[Ruling, str]:
    regression = _describe_regression("the model that it began with", against_start)
    if regression:
        return "set-aside", regression
    regression = _describe_regression("the champion", against_champion)
    if regression:
        return "go-back", f"{regression}, so training goes back to that"

    overall = against_champion.overall
    if overall is None or lost_share > _MAX_LOST_SHARE:
        episodes = "the episodes that would compare it with the champion"
        return "keep", f"the infrastructure lost {lost_share:.0%} of {episodes}"
    if overall.verdict != "better":
        return "keep", f"its change from the champion, {_describe_change(overall)}, is within noise"

    improvement = f"it is better than the champion, with a change of {_describe_change(overall)}"
    untested = [name for name, test in against_champion.targets.items() if test is None]
    if untested:
        return "keep", f"{improvement}, but was not compared under {format_list(untested)}"

    drops = [
        f"{name} fell from {format_value(test.before, test.measure)} "
        f"to {format_value(test.after, test.measure)}"
        for name, test in against_champion.targets.items()
        if test and test.before - test.after > tolerance + 1e-9
    ]
    if drops:
        return "keep", f"{improvement}, but {format_list(drops)}"
    return "promote", improvement


def _compare(candidate: ScoredCheckpoint, other: ScoredCheckpoint, targets: Sequence[str]) -> _Comparison:
    """Run a paired test over all harnesses, and one for each target, corrected for the number of targets."""
    pair = PairedModels(other, candidate)
    tests = {name: test for name in targets if (test := pair.test([name]))}
    corrected = dict(zip(tests, apply_holm_correction(list(tests.values())), strict=True))
    return _Comparison(
        overall=pair.test(candidate.scores.harnesses),
        targets={name: corrected.get(name) for name in targets},
    )


def _describe_regression(other_model: str, comparison: _Comparison) -> str | None:
    """Say where the candidate is worse beyond noise, if it is anywhere."""
    overall = comparison.overall
    if overall and overall.verdict == "worse":
        return f"it is worse than {other_model}, with a change of {_describe_change(overall)}"
    for name, test in comparison.targets.items():
        if test and test.verdict == "worse":
            change = _describe_change(test)
            return f"it is worse than {other_model} under {name}, with a change of {change}"
    return None


def _describe_change(test: PairedTest) -> str:
    change = format_change(test.change, test.measure)
    return change if test.measure == PASS_RATE else f"{change} in {test.measure}"


def _compute_lost_share(checkpoint: ScoredCheckpoint) -> float:
    lost = len(checkpoint.scores.lost)
    return lost / (lost + len(checkpoint.scores.episodes))
