"""This module plans a run's episodes: which task, harness and seed each one gets.

Everything follows from the run's seed, so a resumed run, and every rollout worker, makes the same plan. The
strings that go into `derive_seed` are therefore part of a stored run, and must not change.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from itertools import islice, product

from lorimer.core.records.tasks import PoolTask
from lorimer.core.seeds import derive_seed
from lorimer.harness.whitebox.space import parse_levels
from lorimer.rollout.episode import Assignment
from lorimer.rollout.schedule import HarnessSchedule, cycle_pairs, cycle_shuffled, cycle_tasks, estimate_needs
from lorimer.runs.run import Run

WARM_START = "warm start"
# Batches older than this many half-lives count for so little that they are not read.
_MAX_HALF_LIVES = 5


def plan_training_groups(
    run: Run, pool: Sequence[PoolTask], size: int, purpose: str
) -> Iterator[list[Assignment]]:
    """Yield endless groups for demonstrations or probes, under one training harness after another."""
    seed = run.config.seed
    tasks = cycle_tasks(pool, seed, purpose)
    harnesses = cycle_shuffled(run.harnesses.train, seed, purpose)
    for index, (entry, harness) in enumerate(zip(tasks, harnesses, strict=False)):
        yield _make_group(run, entry, harness, size, derive_seed(seed, purpose, index))


def plan_step_groups(run: Run, round_number: int, step: int) -> list[list[Assignment]]:
    """Return a step's groups. Tasks stay for a block of successive steps, under another harness at each."""
    seed = run.config.seed
    settings = run.config.train
    schedule = _build_schedule(run)
    purpose = f"round {round_number}"
    if run.generation:
        purpose += f" of generation {run.generation}"

    block, position = divmod(step - 1, schedule.length)
    tasks = islice(
        cycle_tasks(run.load_pool(round_number), seed, purpose), block * settings.tasks_per_step, None
    )

    needs = None
    if schedule.adaptive_share:
        # Only batches that surely exist before the block are used, so that all its steps get the same needs.
        batches_stored = max(block * schedule.length - settings.max_staleness, 0)
        needs = _estimate_harness_needs(run, round_number, batches_stored)

    groups = []
    for draw, entry in zip(_list_draws(run, round_number, block), tasks, strict=False):
        harness = schedule.draw_harnesses(draw, needs)[position]
        tool_variant = derive_seed(seed, purpose, draw, position)
        groups.append(_make_group(run, entry, harness, settings.group_size, tool_variant))
    return groups


def plan_evaluation_groups(run: Run) -> list[list[Assignment]]:
    """Return the episodes of an evaluation, each as a group of one.

    They are the same for every checkpoint, down to the random numbers, so any difference is the model's.
    """
    config = run.config
    held_out = run.load_split().held_out
    # Each run of a series draws anew, or a champion could owe its place to one lucky draw.
    generation = run.file.evaluation_generation
    seed = derive_seed(config.seed, generation) if generation else config.seed
    episodes = config.evaluation.episodes
    if run.file.goal == "evaluate":
        episodes = max(episodes, len(held_out))

    entries = list(islice(cycle_tasks(held_out, seed), min(episodes, len(held_out))))
    tasks = {entry.name: run.task(entry) for entry in entries}

    groups = []
    for harness_set in list_evaluated_harness_sets(run):
        # Each set has its own order, or a seen harness would always share its tasks with the same unseen one.
        task_order = list(islice(cycle_tasks(entries, seed, *harness_set), len(entries)))
        harness_order = list(islice(cycle_shuffled(harness_set, seed, "evaluation"), len(harness_set)))
        for index, (entry, harness) in enumerate(islice(cycle_pairs(task_order, harness_order), episodes)):
            episode_seed = derive_seed(seed, harness, index)
            assignment = Assignment(
                entry.name, tasks[entry.name], harness, derive_seed(harness), episode_seed
            )
            groups.append([assignment])

    return sorted(groups, key=lambda group: group[0].harness)  # neighbours share a prompt in the cache


def list_evaluated_harness_sets(run: Run) -> list[list[str]]:
    """Return the sets of harnesses that each get `evaluation.episodes` episodes.

    Seen white-box harnesses are one set and unseen ones another. Each black-box harness, and each of a
    series' promotion targets, is a set by itself.
    """
    seen = _list_surely_trained(run) if run.file.goal == "train" else run.harnesses.train
    unseen = run.harnesses.held_out
    black_boxes = [name for name in (*seen, *unseen) if not parse_levels(name)]
    targets = run.harnesses.targets if run.graph.judge else []
    separate = list(dict.fromkeys([*black_boxes, *targets]))

    pooled_seen = [name for name in seen if name not in separate]
    pooled_unseen = [name for name in unseen if name not in separate]
    pooled = [names for names in (pooled_seen, pooled_unseen) if names]
    return pooled + [[name] for name in separate]


def _list_surely_trained(run: Run) -> list[str]:
    """Return the training harnesses that the first round is sure to have used by its end.

    That is all of them, unless the round is short or they are many.
    """
    config = run.config
    schedule = _build_schedule(run)
    demonstrations = config.warm_start.demonstrations if run.graph.warm_start else 0
    used = set(islice(cycle_shuffled(schedule.harnesses, config.seed, WARM_START), demonstrations))

    for block, steps_before in enumerate(range(0, config.train.steps, schedule.length)):
        steps_left = config.train.steps - steps_before
        for draw in _list_draws(run, 1, block):
            if not schedule.is_adaptive(draw):
                used.update(schedule.draw_harnesses(draw)[:steps_left])
    return [name for name in schedule.harnesses if name in used]


def _make_group(run: Run, entry: PoolTask, harness: str, size: int, tool_variant: int) -> list[Assignment]:
    """Return episodes of one task under one harness. `tool_variant` picks the names of their tools."""
    task = run.task(entry)
    seeds = [derive_seed(tool_variant, index) for index in range(size)]
    return [Assignment(entry.name, task, harness, tool_variant, seed) for seed in seeds]


def _build_schedule(run: Run) -> HarnessSchedule:
    settings = run.config.harness
    return HarnessSchedule(
        run.harnesses.train,
        settings.per_task,
        settings.assignment,
        settings.adaptive_share,
        derive_seed(run.config.seed, run.generation),
        run.harnesses.weights,
    )


def _list_draws(run: Run, round_number: int, block: int) -> range:
    """Return the numbers of a block's draws from the harness schedule, one for each task.

    They count on from round to round, so that short rounds do not starve any harness.
    """
    settings = run.config.train
    blocks_per_round = math.ceil(settings.steps / _build_schedule(run).length)
    first = ((round_number - 1) * blocks_per_round + block) * settings.tasks_per_step
    return range(first, first + settings.tasks_per_step)


def _estimate_harness_needs(run: Run, round_number: int, batches_stored: int) -> dict[str, float]:
    """Estimate how much each harness still teaches, from earlier rounds and this round's first batches."""
    steps = run.config.train.steps
    half_life = run.config.curriculum.half_life_steps
    all_steps = list(product(range(1, round_number + 1), range(1, steps + 1)))
    earlier_steps = all_steps[: (round_number - 1) * steps + batches_stored]

    spreads_by_step = []
    for earlier_round, step in earlier_steps[-math.ceil(_MAX_HALF_LIVES * half_life) :]:
        groups = run.load_scores(run.batch_key(earlier_round, step)).groups
        spreads_by_step.append(
            [(group[0].harness, statistics.pstdev(episode.reward for episode in group)) for group in groups]
        )
    return estimate_needs(run.harnesses.train, spreads_by_step, half_life)
