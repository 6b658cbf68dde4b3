"""This module estimates how much of each kind of work a run has left, for the time that progress shows."""

from collections import Counter

from lorimer.core.progress import WorkKind
from lorimer.pipeline.episodes.assignments import list_evaluated_harness_sets
from lorimer.pipeline.episodes.probing import select_tasks_to_probe
from lorimer.runs.run import Run
from lorimer.tasks.builtin.settings import BUILTIN


def estimate_work_left(run: Run, first_round: int) -> Counter[WorkKind]:
    """Return the episodes, or tasks for the gate, that are left. Rounds before `first_round` are done."""
    config = run.config
    is_done = run.ledger.is_done
    has_tasks = is_done(run.graph.tasks)
    if run.graph.rounds and config.tasks != BUILTIN and not has_tasks:
        return Counter()  # most of the work depends on how many of the user's tasks pass the gate

    seed_tasks = len(select_tasks_to_probe(run)) if has_tasks else config.builtin.count
    has_rows = has_tasks and any(entry.is_row for entry in run.load_pool(0))
    evaluation_episodes = config.evaluation.episodes * len(list_evaluated_harness_sets(run))
    work = _estimate_setup(run, seed_tasks, evaluation_episodes)

    has_begun = True  # once one round has not begun, the store need not be asked about the later ones
    for round_number in range(first_round, run.graph.rounds + 1):
        has_begun = has_begun and is_done(run.graph.unit("synthesis", round_number))
        if not (has_begun or has_rows):
            rewrites = seed_tasks // 2
            work.update({"gate": rewrites, "probe": rewrites * config.curriculum.probes})
        if run.file.goal != "train":
            continue

        if not (has_begun and is_done(run.graph.unit("evaluate", round_number))):
            work["evaluation"] += evaluation_episodes
        if not (has_begun and is_done(run.graph.unit("train", round_number))):
            work.update(_estimate_training(run, run.batch_count(round_number) if has_begun else 0))
    return work


def _estimate_setup(run: Run, seed_tasks: int, evaluation_episodes: int) -> Counter[WorkKind]:
    config = run.config
    graph = run.graph
    is_done = run.ledger.is_done
    work: Counter[WorkKind] = Counter()

    if not is_done(graph.tasks) and config.tasks == BUILTIN and not run.file.earlier:
        work["gate"] += seed_tasks + config.builtin.held_out
    if graph.warm_start and not is_done(graph.warm_start):
        work["imitation"] += config.warm_start.demonstrations * config.warm_start.epochs
    if graph.rounds and not is_done(graph.probes):
        work["probe"] += seed_tasks * config.curriculum.probes

    evaluations = [checkpoint.scored_by for checkpoint in graph.checkpoints]
    before_rounds = [unit for unit in evaluations if unit.key.startswith("prepare/") and unit in graph.units]
    work["evaluation"] += evaluation_episodes * sum(not is_done(unit) for unit in before_rounds)
    return work


def _estimate_training(run: Run, batches_stored: int) -> dict[WorkKind, int]:
    settings = run.config.train
    episodes_per_step = settings.tasks_per_step * settings.group_size
    steps_to_sample = settings.steps - batches_stored
    steps_to_replay = batches_stored % settings.checkpoint_steps
    # Beside a model server, updates are counted in the time that rollouts take.
    steps_to_learn = 0 if run.config.needs_server else steps_to_sample + steps_to_replay
    return {"rollout": steps_to_sample * episodes_per_step, "update": steps_to_learn * episodes_per_step}
