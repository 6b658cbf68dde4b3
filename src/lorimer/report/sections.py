"""The report's tables, from a run's stored outputs."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from lorimer.records import Batch, Episode, PoolTask, Spending, branches_opened
from lorimer.report.results import Score
from lorimer.stages import outputs
from lorimer.stages.run import Run
from lorimer.training.advantages import is_flat

_EXAMPLES = 3


@dataclass(frozen=True)
class Slice:
    name: str
    note: str
    scores: list[Score | None]  # one for each checkpoint


@dataclass(frozen=True)
class StepFacts:
    reward: float
    episodes: int
    groups: int
    flat_groups: int
    dropped: int
    compactions: int
    calls: int
    branches: int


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
    steps: list[StepFacts]
    plan: outputs.Plan
    rewrites: dict[str, outputs.Rewrite]  # by parent
    forecasts: list[Forecast]
    spending: Spending
    episodes_on_synthesized: int


@dataclass(frozen=True)
class Example:
    before: Episode
    after: Episode


def by_family(scores: Mapping[str, Batch], held_out: Sequence[PoolTask]) -> list[Slice]:
    """A task of no family stands for itself."""
    members: dict[tuple[str, bool], set[str]] = defaultdict(set)
    for task in held_out:
        members[task.family or task.name, task.look_first].add(task.name)
    return [
        _slice(name, "needs a look first" if look_first else "", scores, "task", names)
        for (name, look_first), names in members.items()
    ]


def by_harness(scores: Mapping[str, Batch], seen: Collection[str]) -> list[Slice]:
    names = {episode.harness for batch in scores.values() for episode in batch.episodes}
    return [
        _slice(name, "seen" if name in seen else "unseen", scores, "harness", {name})
        for name in sorted(names, key=lambda name: (name not in seen, name))
    ]


def _slice(name: str, note: str, scores: Mapping[str, Batch], field: str, wanted: Collection[str]) -> Slice:
    parts = [[one for one in batch.episodes if getattr(one, field) in wanted] for batch in scores.values()]
    return Slice(name, note, [Score.of(part) if part else None for part in parts])


def rounds(run: Run) -> list[Round]:
    numbers = range(1, run.graph.rounds + 1)
    return [_round(run, at) for at in numbers if run.ledger.is_done(run.graph.step("synthesis", at))]


def _round(run: Run, number: int) -> Round:
    plan = run.load(run.graph.step("curriculum", number) / outputs.PLAN, outputs.Plan)
    pool = run.synthesized(number)
    synthesized, steps, played = {task.name for task in pool.tasks if task.parent}, [], 0
    for batch in run.batches(number):
        steps.append(_facts(batch))
        played += sum(episode.task in synthesized for episode in batch.episodes)
    rewrites = {one.parent: one for one in pool.rewrites}
    return Round(number, steps, plan, rewrites, _forecasts(plan, rewrites), pool.spending, played)


def _forecasts(plan: outputs.Plan, rewrites: Mapping[str, outputs.Rewrite]) -> list[Forecast]:
    rates: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
    for choice in plan.choices:
        if (
            (made := rewrites.get(choice.task))
            and made.before.mean is not None
            and made.after.mean is not None
        ):
            rates[str(made.action)].append((made.before.mean, choice.predicted_pass_rate, made.after.mean))
    return [
        Forecast(action, len(own), plan.shifts.get(action), *map(statistics.fmean, zip(*own, strict=True)))
        for action, own in sorted(rates.items())
    ]


def _facts(batch: Batch) -> StepFacts:
    return StepFacts(
        reward=statistics.fmean(episode.reward for episode in batch.episodes),
        episodes=len(batch.episodes),
        groups=len(batch.groups),
        flat_groups=sum(is_flat([episode.reward for episode in group]) for group in batch.groups),
        dropped=batch.dropped,
        compactions=sum(episode.compactions for episode in batch.episodes),
        calls=sum(len(episode.calls) for episode in batch.episodes),
        branches=sum(branches_opened(episode.calls) for episode in batch.episodes),
    )


def examples(scores: Mapping[str, Batch], start: str, held_out: Sequence[PoolTask]) -> list[Example]:
    """Episodes that RL turned from failing to passing, look-first ones first, then one that still fails."""
    last = [start, *scores][-1]
    if last == start:
        return []
    tasks = {task.name: task for task in held_out}
    before = {(episode.task, episode.harness): episode for episode in scores[start].episodes}
    after = {(episode.task, episode.harness): episode for episode in scores[last].episodes}
    pairs = [Example(before[key], after[key]) for key in after if key in before]
    pairs.sort(key=lambda pair: not tasks[pair.after.task].look_first)
    mended = {tasks[one.after.task].family: one for one in pairs if one.after.passed > one.before.passed}
    return [*list(mended.values())[: _EXAMPLES - 1], *[one for one in pairs if not one.after.passed][-1:]]
