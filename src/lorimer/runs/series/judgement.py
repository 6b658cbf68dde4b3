"""What becomes of a run's model: it is promoted, kept to train on, or set aside."""

from collections.abc import Mapping, Sequence
from typing import Literal

from lorimer.core.records import Document
from lorimer.core.wording import format_list
from lorimer.evaluation.formatting import format_change
from lorimer.evaluation.paired import PairedTest, apply_holm_correction, collect_outcomes, run_paired_test
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint

Ruling = Literal["promote", "keep", "set-aside", "go-back"]
# What the infrastructure loses is seldom a fair sample: long episodes go first.
_MOST_LOST = 0.1


class Judgement(Document):
    """`champion` is the run that was beaten or not, and None for the model that the series began with."""

    champion: str | None
    ruling: Ruling
    reason: str
    against_start: PairedTest | None
    against_champion: PairedTest | None
    targets: dict[str, PairedTest | None]


def judge_candidate(
    candidate: ScoredCheckpoint,
    start: ScoredCheckpoint,
    champion: ScoredCheckpoint,
    name: str | None,
    targets: Sequence[str],
    tolerance: float,
) -> Judgement:
    """All three have played the same episodes. `start` is the model that the run began with."""

    def tests(rival: ScoredCheckpoint) -> tuple[PairedTest | None, dict[str, PairedTest | None]]:
        before, after = collect_outcomes(rival), collect_outcomes(candidate)
        each = {one: test for one in targets if (test := run_paired_test(before, after, [one]))}
        corrected = dict(zip(each, apply_holm_correction(list(each.values())), strict=True))
        return run_paired_test(before, after, candidate.sheet.harnesses), {
            one: corrected.get(one) for one in targets
        }

    since, versus = tests(start), tests(champion)
    ruling: Ruling
    if reason := _regression("the model that it began with", *since):
        ruling = "set-aside"
    elif reason := _regression("the champion", *versus):
        ruling, reason = "go-back", f"{reason}, so training goes back to that"
    else:
        reason = _doubt(candidate, champion, *versus, tolerance)
        ruling = "keep" if reason else "promote"
    if not reason and versus[0]:
        reason = f"it is better than the champion, by {format_change(versus[0].change)}"
    return Judgement(
        champion=name,
        ruling=ruling,
        reason=reason,
        against_start=since[0],
        against_champion=versus[0],
        targets=versus[1],
    )


def _regression(rival: str, overall: PairedTest | None, targets: Mapping[str, PairedTest | None]) -> str:
    for where, test in {"": overall, **{f" under {name}": test for name, test in targets.items()}}.items():
        if test and test.verdict == "worse":
            return f"it is worse than {rival}{where}, by {format_change(test.change)}"
    return ""


def _doubt(
    candidate: ScoredCheckpoint,
    champion: ScoredCheckpoint,
    overall: PairedTest | None,
    targets: Mapping[str, PairedTest | None],
    tolerance: float,
) -> str:
    lost = max(
        len(one.sheet.lost) / (len(one.sheet.lost) + len(one.sheet.episodes)) for one in (candidate, champion)
    )
    if overall is None or lost > _MOST_LOST:
        return f"the infrastructure lost {lost:.0%} of the episodes that would compare it with the champion"
    if overall.verdict != "better":
        return f"its change from the champion, {format_change(overall.change)}, is within noise"
    better = f"it is better than the champion, by {format_change(overall.change)}"
    if unscored := [name for name, test in targets.items() if test is None]:
        return f"{better}, but was not compared under {format_list(unscored)}"
    fallen = [
        f"{name} fell from {test.before:.0%} to {test.after:.0%}"
        for name, test in targets.items()
        if test and test.before - test.after > tolerance + 1e-9
    ]
    return f"{better}, but {format_list(fallen)}" if fallen else ""
