"""The evaluate stage: a checkpoint on held-out tasks, under seen and unseen harnesses."""

from typing import TYPE_CHECKING

from lorimer.evaluation.scores import sides
from lorimer.evaluation.sheet import Sheet
from lorimer.stages import outputs
from lorimer.stages.assignments import evaluation_groups
from lorimer.stages.graph import Checkpoint
from lorimer.stages.workbench import Workbench
from lorimer.store.ledger import Step

if TYPE_CHECKING:
    from lorimer.rollout.samplers import Sampler


def evaluate(bench: Workbench, number: int) -> None:
    score(bench, bench.run.graph.checkpoint_after(number))


def score(bench: Workbench, checkpoint: Checkpoint) -> None:
    def work() -> None:
        sheet = sit(
            bench, checkpoint.name, bench.sampler(bench.weights_key(checkpoint)), checkpoint.scored_by
        )
        if bench.tracker:
            bench.tracker.log_checkpoint(checkpoint, sheet)

    bench.run.ledger.once(checkpoint.scored_by, work)


def sit(bench: Workbench, name: str, sampler: "Sampler", step: Step) -> Sheet:
    groups = evaluation_groups(bench.run)
    with bench.progress.phase(f"evaluating {name}", "evaluation", len(groups)) as advance:
        batch = bench.rollouts(sampler).play(groups, advance)
        bench.run.save_batch(step / outputs.EPISODES, batch)
    sheet = Sheet.of(batch)
    results = [
        f"{sum(episode.passed for episode in own)} of {len(own)} under {side} harnesses"
        for side, own in sides(sheet.episodes, bench.run.seen_harnesses).items()
    ]
    bench.progress.say(f"{name}: passed {', '.join(results)}")
    if batch.dropped:
        bench.progress.warn(f"{name}: {batch.loss_notice}")
    return sheet
