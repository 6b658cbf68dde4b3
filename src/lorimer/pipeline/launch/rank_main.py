"""This module is the program that torchrun starts for each rank.

It imports little before it has connected to its stage, so that it can be stopped, and report a failure,
from the start.
"""

import json
import os
import sys
import traceback
from pathlib import Path

from lorimer.core.progress import Progress
from lorimer.core.redaction import redact
from lorimer.core.scratch import use_scratch_folder
from lorimer.training.distributed.reports import Report, ReportedProgress
from lorimer.training.distributed.torchrun import RankConnection, join_ranks

# The arguments are JSON in a variable, because torchrun rewrites dollar signs on a command line.
ARGUMENTS_VARIABLE = "LORIMER_RANK_ARGUMENTS"


def main() -> None:
    connection = RankConnection()
    try:
        use_scratch_folder()
        _train(connection, **json.loads(os.environ[ARGUMENTS_VARIABLE]))
    except Exception as error:
        report = Report.from_error(error, connection.rank)
        if report.kind == "crash":
            print(redact(traceback.format_exc()), end="", file=sys.stderr)
            connection.send(report)
            # An ordinary exit would wait for an upload, which may be waiting for the other ranks.
            os._exit(1)
        # The stage now stops all the ranks. If this one left first, the others would print tracebacks.
        connection.send(report)
    connection.wait_until_stopped()


def _train(
    connection: RankConnection,
    run_location: str,
    round_number: int,
    model_folder: str,
    reference_folder: str | None,
    gpu_share: float,
) -> None:
    from lorimer.metrics.endpoint import serve_metrics
    from lorimer.pipeline.context.run_context import build_context
    from lorimer.pipeline.launch.conversion import write_state_as_model
    from lorimer.pipeline.launch.launcher import CONVERSION_ROUND, TRIAL_ROUND, WARM_START_ROUND, plan_trainer
    from lorimer.pipeline.launch.trial import prepare_rank_for_trial, take_trial_step
    from lorimer.pipeline.loop.train_loop import TrainLoop
    from lorimer.pipeline.nvidia_driver import check_cuda_starts
    from lorimer.pipeline.stages.warm_start import learn_from_demonstrations
    from lorimer.runs.run import Run
    from lorimer.store.locations import open_store
    from lorimer.training.trainer import Trainer, load_trainable_policy

    if os.environ.get("LOCAL_RANK") == "0":
        serve_metrics()
    ranks = join_ranks()
    progress = ReportedProgress(connection.send) if ranks.is_first else Progress()
    context = build_context(Run(open_store(run_location)), progress)

    if context.config.train.gpus:
        check_cuda_starts()
    if round_number == TRIAL_ROUND:
        prepare_rank_for_trial(context.config, Path(model_folder), gpu_share)

    settings = plan_trainer(context, round_number).settings
    context_tokens = context.config.episode.context_tokens
    policy = load_trainable_policy(Path(model_folder), settings, context_tokens)
    reference = None
    if reference_folder:
        reference = load_trainable_policy(Path(reference_folder), settings, context_tokens)

    def report_step(episodes: int) -> None:
        connection.send(Report(kind="step", count=episodes))

    if round_number == CONVERSION_ROUND:
        write_state_as_model(context, policy, ranks)
    else:
        trainer = Trainer(policy, settings, ranks, reference)
        if round_number == TRIAL_ROUND:
            take_trial_step(context, trainer)
        elif round_number == WARM_START_ROUND:
            learn_from_demonstrations(context, trainer, report_step)
        else:
            TrainLoop(context, round_number, trainer, report_step).run_beside_rollouts()

    ranks.barrier()
    if ranks.is_first:
        connection.send(Report(kind="done"))


if __name__ == "__main__":
    main()
