"""This module compares several models, each against the first."""

from collections.abc import Iterator, Mapping

from lorimer.core.errors import InputError
from lorimer.evaluation.paired import Outcomes, PairedModels, PairedTest, apply_holm_correction
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint
from lorimer.evaluation.summary import group_harnesses
from lorimer.harness.whitebox.space import parse_levels

ALL_HARNESSES = "all harnesses"
# These episode settings are not limits, so a difference in them gets no warning.
_IGNORED_SETTINGS = {"concurrency", "cache_tokens", "fenced_fallback"}


class NothingInCommon(InputError):
    """Two models' scores cannot be compared, because they share no task under any harness."""


class Comparison(PairedTest):
    """A comparison is the paired test of one candidate against the baseline, under a group of harnesses."""

    baseline: str
    candidate: str
    harnesses: str
    """The title of the group of harnesses."""
    dropped: int


def compare_models(models: Mapping[str, ScoredCheckpoint]) -> list[Comparison]:
    """Test each model against the first, over all harnesses and under each group of them."""
    (baseline_name, baseline), *candidates = models.items()

    comparisons = []
    for candidate_name, candidate in candidates:
        pair = PairedModels(baseline, candidate)
        _check_overlap(baseline_name, pair.before, candidate_name, pair.after)
        shared_harnesses = {harness for _, harness in pair.before.keys() & pair.after.keys()}
        for title, harnesses in _group_shared_harnesses(shared_harnesses, baseline, candidate).items():
            test = pair.test(harnesses)
            if test is None:
                continue
            dropped = [*baseline.scores.lost, *candidate.scores.lost]
            if title != ALL_HARNESSES:
                dropped = [episode for episode in dropped if episode.harness in harnesses]
            comparisons.append(
                Comparison(
                    **dict(test),
                    baseline=baseline_name,
                    candidate=candidate_name,
                    harnesses=title,
                    dropped=len(dropped),
                )
            )
    return _correct_for_many_tests(comparisons)


def list_caveats(models: Mapping[str, ScoredCheckpoint]) -> list[str]:
    """Describe each difference in conditions that keeps the comparison from being like for like."""
    (baseline_name, baseline), *candidates = models.items()
    caveats = []
    for candidate_name, candidate in candidates:
        attempted = {*baseline.scores.harnesses, *candidate.scores.harnesses}
        left_out = attempted - (_list_scored_harnesses(baseline) & _list_scored_harnesses(candidate))
        if left_out:
            names = ", ".join(sorted(left_out))
            caveats.append(f"{baseline_name} and {candidate_name} were not both scored under {names}")

        for subject, first, second in _find_differences(baseline, candidate):
            caveats.append(f"{subject} was {first} for {baseline_name}, but {second} for {candidate_name}")
    return caveats


def _list_scored_harnesses(model: ScoredCheckpoint) -> set[str]:
    return {episode.harness for episode in model.scores.episodes}


def _find_differences(
    baseline: ScoredCheckpoint, candidate: ScoredCheckpoint
) -> Iterator[tuple[str, object, object]]:
    """Yield each condition that differs, with its version or value on either side."""
    if baseline.reward != candidate.reward:
        yield "the reward", baseline.reward, candidate.reward

    for harness, build in baseline.builds.items():
        candidate_build = candidate.builds.get(harness, build)
        if candidate_build != build and not parse_levels(harness):
            yield harness, build.version, candidate_build.version

    candidate_limits = candidate.episode.model_dump()
    for key, value in baseline.episode.model_dump(exclude=_IGNORED_SETTINGS).items():
        if value != candidate_limits[key]:
            yield f"episode.{key}", value, candidate_limits[key]


def _correct_for_many_tests(comparisons: list[Comparison]) -> list[Comparison]:
    """Apply Holm's correction, because among many tests one would stand out by chance.

    The tests over all harnesses are corrected as one family, and the other tests as another.
    """
    overall = [index for index, row in enumerate(comparisons) if row.harnesses == ALL_HARNESSES]
    by_group = [index for index, row in enumerate(comparisons) if row.harnesses != ALL_HARNESSES]
    corrected = list(comparisons)
    for family in (overall, by_group):
        rows = apply_holm_correction([comparisons[index] for index in family])
        for index, row in zip(family, rows, strict=True):
            corrected[index] = row
    return corrected


def _group_shared_harnesses(
    shared: set[str], baseline: ScoredCheckpoint, candidate: ScoredCheckpoint
) -> dict[str, list[str]]:
    """Return the groups of harnesses to test under, by title.

    A harness that only one of the two models was trained under counts as neither seen nor unseen.
    """
    seen_by_one = shared & (set(baseline.seen) ^ set(candidate.seen))
    groups = group_harnesses(shared - seen_by_one, baseline.seen)
    for harness in sorted(seen_by_one):
        title = "harnesses seen by one" if parse_levels(harness) else f"{harness} (seen by one)"
        groups.setdefault(title, []).append(harness)

    overall = {ALL_HARNESSES: sorted(shared)}
    return overall | groups if len(groups) > 1 else overall


def _check_overlap(baseline: str, before: Outcomes, candidate: str, after: Outcomes) -> None:
    if {task for task, _ in before}.isdisjoint(task for task, _ in after):
        raise NothingInCommon(f"{baseline} and {candidate} have no task in common")
    if before.keys().isdisjoint(after):
        raise NothingInCommon(f"{baseline} and {candidate} never ran a task under the same harness")
