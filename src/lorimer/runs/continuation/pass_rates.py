"""This module carries the tasks' pass rates over from an earlier run, so that they need no new probes."""

from lorimer.core.records.tasks import PassRate
from lorimer.curriculum.pass_rates import decay_pass_rates, measure_pass_rates
from lorimer.runs.continuation.changes import affect_pass_rates, list_setting_changes
from lorimer.runs.continuation.newest_checkpoint import count_rounds_with_pools
from lorimer.runs.run import Run


def inherit_pass_rates(run: Run, earlier: Run) -> dict[str, PassRate]:
    """Return the pass rates that still hold: those of unchanged tasks, under an unchanged reward."""
    if run.graph.warm_start or affect_pass_rates(list_setting_changes(earlier.file, run.file)):
        return {}
    if not earlier.ledger.is_done(earlier.graph.probes):
        return {}

    round_number = count_rounds_with_pools(earlier)
    rates = _estimate_at_start(run, earlier, round_number)
    digests = {entry.name: entry.digest for entry in earlier.load_candidates(round_number)}
    unchanged = [entry.name for entry in run.load_pool(0) if digests.get(entry.name) == entry.digest]
    return {name: rates[name] for name in unchanged if name in rates}


def _estimate_at_start(run: Run, earlier: Run, round_number: int) -> dict[str, PassRate]:
    """Return the pass rates in the earlier run's last round, as of the step that the run starts from."""
    if round_number == 0:
        return earlier.load_pass_rates(0)

    start = run.file.start
    assert start
    steps = range(1, start.step + 1) if start.round == round_number else range(0)
    batches = [earlier.load_scores(earlier.batch_key(round_number, step)) for step in steps]
    return decay_pass_rates(
        earlier.load_synthesis(round_number).pass_rates,
        [measure_pass_rates(scores.episodes) for scores in batches],
        earlier.config.curriculum.half_life_steps,
    )
