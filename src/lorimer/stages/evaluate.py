"""The evaluate stage: a checkpoint on held-out tasks, under seen and unseen harnesses."""

from lorimer.evaluation.scores import sides
from lorimer.evaluation.sheet import Sheet
from lorimer.stages import outputs
from lorimer.stages.assignments import evaluation_groups
from lorimer.stages.graph import Checkpoint
from lorimer.stages.workbench import Workbench


def evaluate(bench: Workbench, number: int) -> None:
    score(bench, bench.run.graph.checkpoint_after(number))


def score(bench: Workbench, checkpoint: Checkpoint) -> None:
    bench.run.ledger.once(checkpoint.scored_by, lambda: _score(bench, checkpoint))


def _score(bench: Workbench, checkpoint: Checkpoint) -> None:
    groups = evaluation_groups(bench.run)
    sampler = bench.sampler(bench.weights_key(checkpoint))
    with bench.progress.phase(f"evaluating {checkpoint.name}", "evaluation", len(groups)) as advance:
        batch = bench.rollouts(sampler).play(groups, advance)
        bench.run.save_batch(checkpoint.scored_by / outputs.EPISODES, batch)
        sheet = Sheet.of(batch)
        if bench.tracker:
            bench.tracker.log_checkpoint(checkpoint, sheet)
    results = [
        f"{sum(episode.passed for episode in own)} of {len(own)} under {side} harnesses"
        for side, own in sides(sheet.episodes, bench.run.seen_harnesses).items()
    ]
    bench.progress.say(f"{checkpoint.name}: passed {', '.join(results)}")
    if batch.dropped:
        bench.progress.warn(f"{checkpoint.name}: {batch.loss_notice}")
