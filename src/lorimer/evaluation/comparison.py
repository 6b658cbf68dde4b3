"""Several models side by side, each against the first."""

from collections.abc import Mapping

from lorimer.core.errors import InputError
from lorimer.evaluation.paired import Cells, Paired, adjusted, cells_of, paired
from lorimer.evaluation.scored import Scored
from lorimer.evaluation.scores import panels
from lorimer.harness.whitebox.space import levels_of

ALL = "all harnesses"
_NOT_LIMITS = {"concurrency", "cache_tokens", "fenced_fallback"}


class Comparison(Paired):
    baseline: str
    candidate: str
    harnesses: str
    dropped: int


def compare(models: Mapping[str, Scored]) -> list[Comparison]:
    """Among many tests one would stand out by chance: those over all harnesses are corrected together,
    and so are the rest.
    """
    (baseline, first), *others = models.items()
    before = cells_of(first)
    rows: list[Comparison] = []
    for candidate, scored in others:
        after = cells_of(scored)
        _check_overlap(baseline, before, candidate, after)
        for title, names in _scopes(
            {harness for _, harness in before.keys() & after.keys()}, first, scored
        ).items():
            if test := paired(before, after, names):
                sheets = (one.sheet if title == ALL else one.sheet.under(names) for one in (first, scored))
                dropped = sum(len(sheet.lost) for sheet in sheets)
                about = {"baseline": baseline, "candidate": candidate, "harnesses": title, "dropped": dropped}
                rows.append(Comparison(**dict(test), **about))
    for is_overall in (True, False):
        places = [at for at, row in enumerate(rows) if (row.harnesses == ALL) == is_overall]
        for at, row in zip(places, adjusted([rows[at] for at in places]), strict=True):
            rows[at] = row
    return rows


def caveats(models: Mapping[str, Scored]) -> list[str]:
    """What keeps a comparison from being of like with like."""
    (baseline, first), *others = models.items()
    found = []
    for candidate, scored in others:
        played = [{harness for _, harness in cells_of(one)} for one in (first, scored)]
        if left_out := sorted({*first.sheet.harnesses, *scored.sheet.harnesses} - (played[0] & played[1])):
            found.append(f"{baseline} and {candidate} were not both scored under {', '.join(left_out)}")
        found += [
            f"{name} was {build.version} for {baseline}, but {scored.builds[name].version} for {candidate}"
            for name, build in first.builds.items()
            if not levels_of(name) and scored.builds.get(name, build) != build
        ]
        limits = [one.episode.model_dump(exclude=_NOT_LIMITS) for one in (first, scored)]
        found += [
            f"episode.{key} was {value} for {baseline}, but {limits[1][key]} for {candidate}"
            for key, value in limits[0].items()
            if value != limits[1][key]
        ]
    return found


def _scopes(shared: set[str], first: Scored, second: Scored) -> dict[str, list[str]]:
    """A harness that only one of the two trained under is neither seen nor unseen."""
    uneven = shared & (set(first.seen) ^ set(second.seen))
    parts = panels(shared - uneven, first.seen)
    for name in sorted(uneven):
        parts.setdefault("harnesses seen by one" if levels_of(name) else f"{name} (seen by one)", []).append(
            name
        )
    return {ALL: sorted(shared)} | (parts if len(parts) > 1 else {})


def _check_overlap(baseline: str, before: Cells, candidate: str, after: Cells) -> None:
    remedy = "give --tasks and --harness to score both afresh on the same ones"
    if {task for task, _ in before}.isdisjoint(task for task, _ in after):
        raise InputError(f"{baseline} and {candidate} have no task in common; {remedy}")
    if before.keys().isdisjoint(after):
        raise InputError(f"{baseline} and {candidate} never played a task under the same harness; {remedy}")
