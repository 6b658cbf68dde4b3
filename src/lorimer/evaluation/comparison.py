"""Several models side by side, each against the first."""

from collections.abc import Mapping

from lorimer.core.errors import InputError
from lorimer.evaluation.paired import (
    Outcomes,
    PairedTest,
    apply_holm_correction,
    collect_outcomes,
    run_paired_test,
)
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint
from lorimer.evaluation.summary import group_harnesses
from lorimer.harness.whitebox.space import parse_levels

ALL_HARNESSES = "all harnesses"
_NOT_LIMITS = {"concurrency", "cache_tokens", "fenced_fallback"}


class Comparison(PairedTest):
    baseline: str
    candidate: str
    harnesses: str
    dropped: int


def compare_models(models: Mapping[str, ScoredCheckpoint]) -> list[Comparison]:
    """Among many tests one would stand out by chance: those over all harnesses are corrected together,
    and so are the rest.
    """
    (baseline, first), *others = models.items()
    before = collect_outcomes(first)
    rows: list[Comparison] = []
    for candidate, scored in others:
        after = collect_outcomes(scored)
        _check_overlap(baseline, before, candidate, after)
        for title, names in _scopes(
            {harness for _, harness in before.keys() & after.keys()}, first, scored
        ).items():
            if test := run_paired_test(before, after, names):
                sheets = (
                    one.sheet if title == ALL_HARNESSES else one.sheet.for_harnesses(names)
                    for one in (first, scored)
                )
                dropped = sum(len(sheet.lost) for sheet in sheets)
                about = {"baseline": baseline, "candidate": candidate, "harnesses": title, "dropped": dropped}
                rows.append(Comparison(**dict(test), **about))
    for is_overall in (True, False):
        places = [at for at, row in enumerate(rows) if (row.harnesses == ALL_HARNESSES) == is_overall]
        for at, row in zip(places, apply_holm_correction([rows[at] for at in places]), strict=True):
            rows[at] = row
    return rows


def list_caveats(models: Mapping[str, ScoredCheckpoint]) -> list[str]:
    """What keeps a comparison from being of like with like."""
    (baseline, first), *others = models.items()
    found = []
    for candidate, scored in others:
        played = [{harness for _, harness in collect_outcomes(one)} for one in (first, scored)]
        if left_out := sorted({*first.sheet.harnesses, *scored.sheet.harnesses} - (played[0] & played[1])):
            found.append(f"{baseline} and {candidate} were not both scored under {', '.join(left_out)}")
        found += [
            f"{name} was {build.version} for {baseline}, but {scored.builds[name].version} for {candidate}"
            for name, build in first.builds.items()
            if not parse_levels(name) and scored.builds.get(name, build) != build
        ]
        limits = [one.episode.model_dump(exclude=_NOT_LIMITS) for one in (first, scored)]
        found += [
            f"episode.{key} was {value} for {baseline}, but {limits[1][key]} for {candidate}"
            for key, value in limits[0].items()
            if value != limits[1][key]
        ]
    return found


def _scopes(shared: set[str], first: ScoredCheckpoint, second: ScoredCheckpoint) -> dict[str, list[str]]:
    """A harness that only one of the two trained under is neither seen nor unseen."""
    uneven = shared & (set(first.seen) ^ set(second.seen))
    parts = group_harnesses(shared - uneven, first.seen)
    for name in sorted(uneven):
        parts.setdefault(
            "harnesses seen by one" if parse_levels(name) else f"{name} (seen by one)", []
        ).append(name)
    return {ALL_HARNESSES: sorted(shared)} | (parts if len(parts) > 1 else {})


def _check_overlap(baseline: str, before: Outcomes, candidate: str, after: Outcomes) -> None:
    remedy = "give --tasks and --harness to score both afresh on the same ones"
    if {task for task, _ in before}.isdisjoint(task for task, _ in after):
        raise InputError(f"{baseline} and {candidate} have no task in common; {remedy}")
    if before.keys().isdisjoint(after):
        raise InputError(f"{baseline} and {candidate} never played a task under the same harness; {remedy}")
