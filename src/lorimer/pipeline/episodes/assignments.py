"""A run's episodes, laid out from its seed so that a resumed run plays the same ones."""

import math
import statistics
from collections.abc import Iterator, Sequence
from itertools import islice, product

from lorimer.core.records import PoolTask
from lorimer.core.seeds import derive_seed
from lorimer.harness.whitebox.space import parse_levels
from lorimer.rollout.episode import Assignment
from lorimer.rollout.schedule import HarnessSchedule, cycle_pairs, cycle_shuffled, cycle_tasks, estimate_needs
from lorimer.runs.run import Run

WARM_START = "warm start"
# Batches older than this many half-lives are not read.
_HALF_LIVES = 5


def plan_training_groups(
    run: Run, pool: Sequence[PoolTask], size: int, purpose: str
) -> Iterator[list[Assignment]]:
    """Endless groups for demonstrations and probes, under one training harness after another."""
    seed = run.config.seed
    pairs = zip(
        cycle_tasks(pool, seed, purpose), cycle_shuffled(run.harnesses.train, seed, purpose), strict=False
    )
    for index, (entry, harness) in enumerate(pairs):
        yield _group(run, entry, harness, size, derive_seed(seed, purpose, index))


def plan_step_groups(run: Run, number: int, step: int) -> list[list[Assignment]]:
    """Tasks stay for a block of successive steps, with another harness at each."""
    seed, train, rota = run.config.seed, run.config.train, _rota(run)
    purpose = f"round {number}" + (f" of generation {run.generation}" if run.generation else "")
    block, place = divmod(step - 1, rota.length)
    tasks = islice(cycle_tasks(run.pool(number), seed, purpose), block * train.tasks_per_step, None)
    known = max(block * rota.length - train.max_staleness, 0)
    needs = _needs(run, number, known) if rota.adaptive_share else None
    return [
        _group(
            run,
            entry,
            rota.draw_harnesses(draw, needs)[place],
            train.group_size,
            derive_seed(seed, purpose, draw, place),
        )
        for draw, entry in zip(_draws(run, number, block), tasks, strict=False)
    ]


def plan_evaluation_groups(run: Run) -> list[list[Assignment]]:
    """The same for every checkpoint, down to the random numbers, so that differences are the model's."""
    config, held_out = run.config, run.split().held_out
    # Each run of a series draws anew, or a champion could owe its place to one lucky draw.
    lot = derive_seed(config.seed, run.generation) if run.generation else config.seed
    episodes = max(config.evaluation.episodes, len(held_out) if run.file.goal == "evaluate" else 0)
    entries = list(islice(cycle_tasks(held_out, lot), min(episodes, len(held_out))))
    tasks = {entry.name: run.task(entry) for entry in entries}
    groups = []
    for side in list_evaluated_harness_sets(run):
        # An order for each side, or a seen harness would always share its tasks with the same unseen one.
        order = list(islice(cycle_tasks(entries, lot, *side), len(entries)))
        harnesses = list(islice(cycle_shuffled(side, lot, "evaluation"), len(side)))
        for index, (entry, harness) in enumerate(islice(cycle_pairs(order, harnesses), episodes)):
            seed = derive_seed(lot, harness, index)
            groups.append([Assignment(entry.name, tasks[entry.name], harness, derive_seed(harness), seed)])
    return sorted(groups, key=lambda group: group[0].harness)  # neighbours share a prompt in the cache


def list_evaluated_harness_sets(run: Run) -> list[list[str]]:
    """Sets of harnesses that each get `evaluation.episodes`. A black box or a target is a set of its own."""
    seen = _surely_trained(run) if run.file.goal == "train" else run.harnesses.train
    both, targets = (seen, run.harnesses.held_out), run.harnesses.targets if run.graph.judge else []
    alone = dict.fromkeys([*(name for side in both for name in side if not parse_levels(name)), *targets])
    return [
        *filter(None, ([name for name in side if name not in alone] for side in both)),
        *([name] for name in alone),
    ]


def _surely_trained(run: Run) -> list[str]:
    """By the end of the first round: all training harnesses, unless it is short or they are many."""
    config, rota = run.config, _rota(run)
    demonstrations = config.warm_start.demonstrations if run.graph.warm_start else 0
    used = set(islice(cycle_shuffled(rota.harnesses, config.seed, WARM_START), demonstrations))
    for start in range(0, config.train.steps, rota.length):
        for draw in _draws(run, 1, start // rota.length):
            if not rota.is_adaptive(draw):
                used.update(rota.draw_harnesses(draw)[: config.train.steps - start])
    return [name for name in rota.harnesses if name in used]


def _group(run: Run, entry: PoolTask, harness: str, size: int, variant: int) -> list[Assignment]:
    """One task under one harness, with tool names of its own."""
    task = run.task(entry)
    return [Assignment(entry.name, task, harness, variant, derive_seed(variant, at)) for at in range(size)]


def _rota(run: Run) -> HarnessSchedule:
    wanted, seed = run.config.harness, derive_seed(run.config.seed, run.generation)
    return HarnessSchedule(
        run.harnesses.train,
        wanted.per_task,
        wanted.assignment,
        wanted.adaptive_share,
        seed,
        run.harnesses.weights,
    )


def _draws(run: Run, number: int, block: int) -> range:
    """Their numbers go on from round to round, so that a short round does not starve any harness."""
    train = run.config.train
    first = ((number - 1) * math.ceil(train.steps / _rota(run).length) + block) * train.tasks_per_step
    return range(first, first + train.tasks_per_step)


def _needs(run: Run, number: int, steps_done: int) -> dict[str, float]:
    """From the batches that are surely there before a block, so that all its steps agree on the anchors."""
    steps, half_life = run.config.train.steps, run.config.curriculum.half_life_steps
    earlier = list(product(range(1, number + 1), range(1, steps + 1)))[: (number - 1) * steps + steps_done]
    sheets = (run.load_scores(run.batch_key(*at)) for at in earlier[-math.ceil(_HALF_LIVES * half_life) :])
    signals = [
        [(group[0].harness, statistics.pstdev(one.reward for one in group)) for group in sheet.groups]
        for sheet in sheets
    ]
    return estimate_needs(run.harnesses.train, signals, half_life)
