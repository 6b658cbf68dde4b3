"""The rollout stage: one batch of scored episodes for each version of the weights."""

from typing import TYPE_CHECKING

from lorimer.curriculum.pass_rates import measure
from lorimer.stages import outputs
from lorimer.stages.assignments import step_groups
from lorimer.stages.peers import Peers
from lorimer.stages.train import weights_after
from lorimer.stages.workbench import Workbench

if TYPE_CHECKING:
    from lorimer.model.policy import Policy


def rollout(bench: Workbench, number: int) -> None:
    """On its own, beside a train stage that hands it weights through the store."""
    run, step = bench.run, bench.run.graph.step("rollout", number)
    if run.ledger.is_done(step):
        return
    run.ledger.begin(step)
    with Peers(run, step, run.graph.step("train", number)) as peers:
        for at in range(run.batch_count(number) + 1, bench.config.train.steps + 1):
            key = weights_after(bench, number, at - 1)
            if at > 1:
                peers.wait_for(key)
            play_batch(bench, number, at, bench.policy(key))
        finish_rollout(bench, number)


def play_batch(bench: Workbench, number: int, at: int, policy: "Policy") -> None:
    groups = step_groups(bench.run, number, at)
    label = f"round {number}, step {at}/{bench.config.train.steps}: rollout"
    with bench.progress.phase(label, "rollout", sum(map(len, groups))) as advance:
        batch = bench.rollouts(policy).play(groups, advance)
    if batch.dropped:
        bench.progress.warn(f"{label}: {batch.loss_notice}")
    bench.run.save(bench.run.batch_key(number, at), batch)


def finish_rollout(bench: Workbench, number: int) -> None:
    """Training episodes refresh the pass rates at no cost."""
    run, step = bench.run, bench.run.graph.step("rollout", number)
    fresh = measure(episode for batch in run.batches(number) for episode in batch.episodes)
    known = run.pass_rates(number - 1) | fresh
    rates = {entry.name: known[entry.name] for entry in run.pool(number) if entry.name in known}
    run.save(step / outputs.PASS_RATES, outputs.PassRates(tasks=rates))
    run.ledger.finish(step)
