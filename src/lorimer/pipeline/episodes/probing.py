"""Playing tasks only to learn their pass rates."""

from collections.abc import Mapping, Sequence
from itertools import islice

from lorimer.core.errors import BatchLostError
from lorimer.core.records import PassRate, PoolTask
from lorimer.curriculum.pass_rates import measure_pass_rates, merge_pass_rates
from lorimer.curriculum.posterior import allocate_probes
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.episodes.assignments import plan_training_groups
from lorimer.runs import outputs


def probe_tasks(
    context: RunContext, number: int, pool: Sequence[PoolTask], known: Mapping[str, PassRate], new: int
) -> dict[str, PassRate]:
    """What is known once the probes for `new` tasks are spent, on the weights that the round starts from.

    Each wave spends half of what is left, where the waves before it leave the most doubt.
    """
    run, left = context.run, context.config.curriculum.probes
    rates, sheets = dict(known), []
    if not (left and new):
        return rates
    rollouts = context.rollouts(
        context.engine.sampler(context.checkpoints.key(run.graph.checkpoint_after(max(number - 1, 0))))
    )
    step = run.graph.step("synthesis", number) if number else run.graph.probes
    label = f"round {number}: probing new tasks" if number else "measuring pass rates"
    with context.progress.phase(label, "probe", left * new) as advance:
        while left and pool:
            wave, left = left - left // 2, left // 2
            counts = allocate_probes(
                {entry.name: rates.get(entry.name, PassRate()) for entry in pool}, wave * new
            )
            chosen = [entry for entry in pool if counts[entry.name]]
            groups = plan_training_groups(run, chosen, max(counts.values()), f"probes {number} {left}")
            played = [group[: counts[group[0].name]] for group in islice(groups, len(chosen))]
            try:
                sheets.append(
                    BatchScores.from_batch(
                        rollouts.run(played, advance, journal=run.open_journal(step, left))
                    )
                )
                measured = measure_pass_rates(sheets[-1].episodes)
            except BatchLostError as error:
                if not rates:
                    raise
                context.progress.warn(f"{label}: {error}")
                measured = {}
            rates = merge_pass_rates(rates, measured)
            # A task that cannot be played would stay the most doubtful, and take every probe.
            pool = [entry for entry in pool if entry.name in measured or not counts[entry.name]]
    run.save(step / outputs.SCORES, BatchScores.concatenate(sheets))
    return rates
