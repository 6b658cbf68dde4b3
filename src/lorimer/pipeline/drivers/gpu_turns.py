"""This module decides whether a run's model servers may stay up between two of its stages."""

from itertools import dropwhile, islice

from lorimer.pipeline.drivers.sequence import StageCall, list_stages
from lorimer.runs.names import LAST_STAGE
from lorimer.runs.run import Run


def should_keep_servers(run: Run, finished: StageCall) -> bool:
    """Tell whether a later stage may sample before a trainer needs the GPUs alone, or the run ends."""
    from_finished = dropwhile(lambda call: call != finished, list_stages(run))
    for stage, _ in islice(from_finished, 1, None):
        if stage == "train" and run.config.train.trains_after_rollouts:
            return False
        if must_begin_without_servers(run, stage):
            return False
        if _may_sample(run, stage):
            return True
    return False


def must_begin_without_servers(run: Run, stage: str) -> bool:
    """Tell whether waiting servers must stop before this stage begins.

    That is never so for a train stage, even one that takes turns, because it begins together with rollout.
    """
    if stage == "warm-start":
        return run.graph.warm_start is not None and not run.ledger.is_done(run.graph.warm_start)
    return stage == LAST_STAGE


def _may_sample(run: Run, stage: str) -> bool:
    config = run.config
    if stage == "probe":
        return bool(config.curriculum.probes or run.graph.warm_start)
    if stage == "synthesis":
        return bool(config.curriculum.probes or config.writer.policy)
    if stage == "judge":
        return run.graph.judge is not None
    return stage in ("rollout", "evaluate")
