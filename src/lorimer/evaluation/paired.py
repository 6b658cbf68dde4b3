"""Whether two models differ, judged on the tasks and harnesses that both have played."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, TypeVar

import numpy as np

from lorimer.core.records import Record
from lorimer.evaluation.intervals import Estimate, estimate_mean_change, mean_by_task
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint

# Whether each episode passed, by a task's digest and a harness. So a task is known by its content.
Outcomes = Mapping[tuple[str, str], Sequence[bool]]
Verdict = Literal["better", "worse", "noise"]

_LEVEL = 0.05
_FLIPS = 9999
# A difference of this many standard errors is found four times in five.
_DETECTABLE = 2.8
# Fewer cannot reach that level, even if all change the same way.
_FEWEST_TASKS = 6


class PairedTest(Record):
    """`p` is already adjusted for the other tests beside it. `tasks_needed` would show a change this size."""

    tasks: int
    before: float
    after: float
    change: Estimate
    p: float
    verdict: Verdict
    tasks_needed: int | None


P = TypeVar("P", bound=PairedTest)


def collect_outcomes(scored: ScoredCheckpoint) -> Outcomes:
    digests = {task.name: task.digest for task in scored.tasks}
    outcomes: dict[tuple[str, str], list[bool]] = defaultdict(list)
    for episode in scored.sheet.episodes:
        outcomes[digests[episode.task], episode.harness].append(episode.passed)
    return dict(outcomes)


def run_paired_test(before: Outcomes, after: Outcomes, harnesses: Collection[str]) -> PairedTest | None:
    """None if they have no task in common under any of those harnesses."""
    wanted = set(harnesses)
    shared = [cell for cell in before if cell in after and cell[1] in wanted]
    if not shared:
        return None
    old, new = (
        mean_by_task((cell[0], sum(side[cell]) / len(side[cell])) for cell in shared)
        for side in (before, after)
    )
    changes = [new[task] - old[task] for task in sorted(old)]
    episodes = sum(min(len(before[cell]), len(after[cell])) for cell in shared)
    change, p = estimate_mean_change(changes, episodes), _sign_flip(changes)
    spread = statistics.stdev(changes) if len(changes) > 1 else 0
    has_moved = abs(change.value) > 1e-9
    needed = max(int((_DETECTABLE * spread / change.value) ** 2) + 1, _FEWEST_TASKS) if has_moved else 0
    return PairedTest(
        tasks=len(changes),
        before=statistics.fmean(old.values()),
        after=statistics.fmean(new.values()),
        change=change,
        p=p,
        verdict=_verdict(change, p),
        tasks_needed=needed if needed > len(changes) > 1 else None,  # one task shows no spread
    )


def apply_holm_correction(tests: Sequence[P]) -> list[P]:
    """Holm's correction: the chance that any of these calls noise a difference stays at 5%."""
    corrected, p = list(tests), 0.0
    for rank, at in enumerate(sorted(range(len(tests)), key=lambda at: tests[at].p)):
        p = min(max(p, tests[at].p * (len(tests) - rank)), 1)
        corrected[at] = tests[at].model_copy(update={"p": p, "verdict": _verdict(tests[at].change, p)})
    return corrected


def _verdict(change: Estimate, p: float) -> Verdict:
    if p > _LEVEL or change.low <= 0 <= change.high:
        return "noise"
    return "better" if change.value > 0 else "worse"


def _sign_flip(changes: Sequence[float]) -> float:
    """If the models are alike, each task's change could as well have had the other sign.

    Tasks whose changes have one size are flipped together, by a binomial draw, so many tasks cost little.
    """
    sizes, counts = np.unique(np.round(np.abs(changes), 9), return_counts=True)
    flipped = np.random.default_rng(0).binomial(counts, 0.5, (_FLIPS, len(counts)))
    as_large = np.abs((counts - 2 * flipped) @ sizes) >= abs(sum(changes)) - 1e-6
    return (int(as_large.sum()) + 1) / (_FLIPS + 1)
