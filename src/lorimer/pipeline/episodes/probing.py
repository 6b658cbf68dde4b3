"""This module runs probes, which are episodes whose only purpose is to measure tasks' pass rates."""

from collections.abc import Mapping, Sequence
from itertools import islice

from lorimer.core.errors import BatchLostError
from lorimer.core.records.tasks import PassRate, PoolTask
from lorimer.curriculum.pass_rates import measure_pass_rates, merge_pass_rates
from lorimer.curriculum.posterior import allocate_probes
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.episodes.assignments import plan_training_groups
from lorimer.rollout.episode import Assignment
from lorimer.runs import outputs
from lorimer.runs.run import Run


def select_tasks_to_probe(run: Run) -> list[PoolTask]:
    """Return the seed tasks that the probe stage measures."""
    pool = run.load_pool(0)
    if run.config.should_probe_rows(len(pool), run.file.given or ()):
        return pool
    return [entry for entry in pool if not entry.is_row]


def probe_tasks(
    context: RunContext,
    round_number: int,
    pool: Sequence[PoolTask],
    prior_rates: Mapping[str, PassRate],
    new_task_count: int,
) -> dict[str, PassRate]:
    """Run `curriculum.probes` probes for each new task, and return the pool's updated pass rates.

    The probes use the weights that the round starts from; round 0 stands for the probe stage. They run in
    waves. Each wave spends half of what is left, on the tasks whose pass rates are the most uncertain.
    """
    from lorimer.pipeline.workers.episodes import share_episodes

    run = context.run
    rates = dict(prior_rates)
    probes_left = context.config.curriculum.probes  # for each new task
    if not probes_left or not new_task_count:
        return rates

    checkpoint = run.graph.checkpoint_after(max(round_number - 1, 0))
    sampler = context.engine.sampler(context.checkpoints.key(checkpoint))
    unit = run.graph.unit("synthesis", round_number) if round_number else run.graph.probes
    label = f"round {round_number}: probing new tasks" if round_number else "measuring pass rates"

    waves = []
    has_warned_of_images = False
    with (
        context.progress.phase(label, "probe", probes_left * new_task_count) as advance,
        share_episodes(context, sampler, pool) as rollouts,
    ):
        while probes_left and pool:
            wave_size = (probes_left - probes_left // 2) * new_task_count
            probes_left //= 2
            pool_rates = {entry.name: rates.get(entry.name, PassRate()) for entry in pool}
            counts = allocate_probes(pool_rates, wave_size)
            groups = _plan_wave(run, pool, counts, f"probes {round_number} {probes_left}")

            measured = {}
            try:
                batch = rollouts.run_into(run.open_journal(unit, probes_left), groups, advance)
            except BatchLostError as error:
                if not rates:
                    raise
                context.progress.warn(f"{label}: {error}")
            else:
                waves.append(BatchScores.from_batch(batch))
                measured = measure_pass_rates(waves[-1].episodes)
                if batch.unseen_images_notice and not has_warned_of_images:
                    has_warned_of_images = True
                    context.progress.warn(f"{label}: {batch.unseen_images_notice}")
            rates = merge_pass_rates(rates, measured)

            # A task whose episodes are all lost would stay the most uncertain, and take every probe.
            pool = [entry for entry in pool if entry.name in measured or not counts[entry.name]]

    run.save(unit / outputs.SCORES, BatchScores.concatenate(waves))
    return rates


def _plan_wave(
    run: Run, pool: Sequence[PoolTask], counts: Mapping[str, int], purpose: str
) -> list[list[Assignment]]:
    """Return one group for each task that gets probes, with as many episodes as `counts` gives it."""
    chosen = [entry for entry in pool if counts[entry.name]]
    full_groups = islice(plan_training_groups(run, chosen, max(counts.values()), purpose), len(chosen))
    return [group[: counts[group[0].name]] for group in full_groups]
