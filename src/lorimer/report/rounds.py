"""What each round planned, rewrote and trained on."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from lorimer.core.records import PassRate, PoolTask, is_flat
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.runs import outputs
from lorimer.runs.run import Run

_BINS = 5
_MOST_REASONS = 8
_LONGEST_REASON = 160


@dataclass(frozen=True)
class Spread:
    """How many tasks have a pass rate in each fifth of the range."""

    title: str
    counts: list[int]


@dataclass(frozen=True)
class Forecast:
    """Means over one action's probed rewrites. `shift` is the effect that the plan had fitted."""

    action: str
    count: int
    shift: float | None
    before: float
    predicted: float
    measured: float


@dataclass(frozen=True)
class Round:
    number: int
    plan: outputs.Plan
    pool: outputs.Pool
    sheets: list[BatchScores]
    spreads: list[Spread]

    @property
    def rewards(self) -> list[float]:
        return [statistics.fmean(one.reward for one in sheet.episodes) for sheet in self.sheets]

    @property
    def accepted(self) -> int:
        return sum(one.child is not None for one in self.pool.rewrites)

    @property
    def attempts(self) -> int:
        return self.accepted + sum(len(one.failures) for one in self.pool.rewrites)

    @property
    def totals(self) -> Counter[str]:
        rewritten, totals = {task.name for task in self.pool.tasks if task.parent}, Counter[str]()
        for sheet in self.sheets:
            played, groups = sheet.episodes, sheet.groups
            totals.update(
                episodes=len(played),
                on_rewrites=sum(one.task in rewritten for one in played),
                groups=len(groups),
                flat=sum(is_flat([one.reward for one in group]) for group in groups),
                opened=sum(one.branches for one in played),
                extended=sum(one.turns - one.branches for one in played),
                dropped=len(sheet.lost),
                caught=sheet.caught,
            )
        return totals

    @property
    def forecasts(self) -> list[Forecast]:
        predicted = {choice.task: choice.predicted_pass_rate for choice in self.plan.choices}
        rates: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
        for made in self.pool.rewrites:
            if made.before.mean is not None and made.after.mean is not None:
                rates[str(made.action)].append((made.before.mean, predicted[made.parent], made.after.mean))
        return [
            Forecast(
                action, len(own), self.plan.shifts.get(action), *map(statistics.fmean, zip(*own, strict=True))
            )
            for action, own in sorted(rates.items())
        ]


def rounds_of(run: Run) -> list[Round]:
    numbers = range(1, run.graph.rounds + 1)
    return [_round(run, at) for at in numbers if run.ledger.is_done(run.graph.step("synthesis", at))]


def rejections(rounds: Iterable[Round]) -> list[tuple[str, int]]:
    """The commonest reasons, each with one example. Names and numbers do not set reasons apart."""
    kinds: dict[str, list[str]] = defaultdict(list)
    for failure in (text for one in rounds for made in one.pool.rewrites for text in made.failures):
        kinds[re.sub(r"\S*[\d/'\"]\S*", "", failure.partition(":")[0])[:60]].append(failure)
    commonest = sorted(kinds.values(), key=len, reverse=True)[:_MOST_REASONS]
    return [
        (own[0] if len(own[0]) <= _LONGEST_REASON else f"{own[0][:_LONGEST_REASON]}…", len(own))
        for own in commonest
    ]


def choice_rows(run: Run, rounds: Sequence[Round]) -> list[dict[str, object]]:
    """For the page's script. Rewrites and late rounds come first, so they stay if the list is cut."""
    rows: list[dict[str, object]] = []
    for one in reversed(rounds):
        diffs = run.load(run.graph.step("synthesis", one.number) / outputs.DIFFS, outputs.Diffs).texts
        rewrites = {made.parent: made for made in one.pool.rewrites}
        for choice in one.plan.choices:
            row = {
                "round": one.number,
                **choice.model_dump(include={"task", "action", "direction", "reason"}),
            }
            row |= {"before": choice.pass_rate, "predicted": round(choice.predicted_pass_rate, 3)}
            if made := rewrites.get(choice.task):
                row |= made.model_dump(include={"child", "technique", "failures"})
                row |= {"measured": made.after.mean, "diff": diffs.get(choice.task)}
            rows.append(row)
    return sorted(rows, key=lambda row: "failures" not in row)


def _round(run: Run, number: int) -> Round:
    plan = run.load(run.graph.step("curriculum", number) / outputs.PLAN, outputs.Plan)
    pool = run.load_synthesis(number)
    spreads = [
        _spread("before rewriting", run.candidates(number - 1), run.pass_rates(number - 1)),
        _spread("after rewriting", pool.tasks, pool.pass_rates),
    ]
    if run.ledger.is_done(run.graph.step("rollout", number)):
        spreads.append(_spread("after training", pool.tasks, run.pass_rates(number)))
    return Round(
        number, plan, pool, list(run.load_round_scores(number)), [one for one in spreads if any(one.counts)]
    )


def _spread(title: str, tasks: Sequence[PoolTask], rates: Mapping[str, PassRate]) -> Spread:
    means = [mean for task in tasks if (mean := rates.get(task.name, PassRate()).mean) is not None]
    counts = Counter(min(max(int(mean * _BINS), 0), _BINS - 1) for mean in means)
    return Spread(title, [counts[at] for at in range(_BINS)])
