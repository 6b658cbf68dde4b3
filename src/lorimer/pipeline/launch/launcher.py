"""This module starts a trainer, in this process or under torchrun."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lorimer.core.errors import InputError
from lorimer.pipeline.context.checkpoints import BASE_KEY, Checkpoints
from lorimer.pipeline.context.engines import InProcessEngine
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.devices import find_trainer_share, trainer_variables
from lorimer.pipeline.launch import rank_main
from lorimer.pipeline.loop.limits import meter_gpus
from lorimer.pipeline.loop.weight_sync import key_of_model_to_train
from lorimer.runs import outputs
from lorimer.runs.graph import INHERITED
from lorimer.runs.run import Run
from lorimer.training.distributed.reports import RankMonitor
from lorimer.training.distributed.torchrun import Torchrun, run_torchrun
from lorimer.training.settings import TrainConfig

if TYPE_CHECKING:
    from lorimer.training.trainer import Trainer

# The warm start comes before round 1, and is launched as if it were round 0.
WARM_START_ROUND = 0
# The trial of memory comes before that. See trial.py.
TRIAL_ROUND = -1
# So does the conversion of an earlier run's state to a model. See conversion.py.
CONVERSION_ROUND = -2
# This folder of the store holds the lease of a trainer's pods, and their reports. Removing it stops the pods.
TRAINER_FOLDER = ".trainer"


@dataclass(frozen=True)
class TrainerSpec:
    """A TrainerSpec says what a round's trainer loads. Every process works it out from the run."""

    round_number: int
    settings: TrainConfig
    model_key: str
    reference_key: str | None  # the KL term's model, if it needs one

    def build_rank_variables(
        self, run: Run, fetch: Callable[[str], Path], gpu_share: float = 1.0
    ) -> dict[str, str]:
        """Fetch the models once for all the ranks of this machine, and return the ranks' arguments.

        `gpu_share` is the share of each GPU's memory that the model servers leave to the trainer.
        """
        arguments = {
            "run_location": run.location,
            "round_number": self.round_number,
            "model_folder": str(fetch(self.model_key)),
            "reference_folder": str(fetch(self.reference_key)) if self.reference_key else None,
            "gpu_share": gpu_share,
        }
        return {rank_main.ARGUMENTS_VARIABLE: json.dumps(arguments)}


def plan_trainer(context: RunContext, round_number: int) -> TrainerSpec:
    config = context.config
    if round_number == CONVERSION_ROUND:
        copied_key = f"{INHERITED}/{outputs.REFERENCE}"
        model_key = copied_key if context.run.store.exists(copied_key) else BASE_KEY
        return TrainerSpec(round_number, config.train, model_key, None)
    if round_number == TRIAL_ROUND:
        return TrainerSpec(
            round_number, config.train, BASE_KEY, BASE_KEY if config.train.needs_reference_model else None
        )
    if round_number == WARM_START_ROUND:
        # Supervised learning uses no RL algorithm, and the default one adds no value head.
        changes = {"learning_rate": config.warm_start.learning_rate, "algorithm": None}
        return TrainerSpec(round_number, config.train.model_copy(update=changes), BASE_KEY, None)

    reference_key = context.checkpoints.reference_key if config.train.needs_reference_model else None
    return TrainerSpec(
        round_number, config.train, key_of_model_to_train(context, round_number), reference_key
    )


@contextmanager
def open_in_process_trainer(
    context: RunContext, round_number: int, output_key: str | None
) -> Iterator["Trainer"]:
    """Yield a trainer of the embedded engine's own model.

    The block must save that model at `output_key`. Without a key, the engine discards what was learnt.
    """
    from lorimer.training.trainer import Trainer, load_trainable_policy

    engine = context.engine
    assert isinstance(engine, InProcessEngine)
    spec = plan_trainer(context, round_number)
    policy = engine.policy(spec.model_key)
    policy.layout.check_trainable()
    reference = None
    if spec.reference_key:
        folder = context.checkpoints.folder(spec.reference_key)
        reference = load_trainable_policy(folder, spec.settings, context.config.episode.context_tokens)

    engine.loaded_key = None
    trainer = Trainer(policy, spec.settings, reference=reference)
    try:
        with meter_gpus(context.run, spec.settings.gpus):
            yield trainer
    finally:
        trainer.close()
    if trainer.leaves_policy_reusable:
        engine.loaded_key = output_key


@contextmanager
def launch_ranks(
    context: RunContext, round_number: int, on_step: Callable[[int], None]
) -> Iterator[RankMonitor]:
    """Start the trainer's ranks, and yield their monitor. Leaving the block stops them.

    `on_step` is called after each step, with the number of episodes that it learnt from.
    """
    spec = plan_trainer(context, round_number)
    with (
        context.platform.start_ranks(spec) as ranks,
        meter_gpus(context.run, spec.settings.gpus * spec.settings.pods),
        RankMonitor(ranks, context.progress, on_step) as monitor,
    ):
        yield monitor


@contextmanager
def run_local_ranks(run: Run, spec: TrainerSpec) -> Iterator[Torchrun]:
    if spec.settings.pods > 1:
        raise InputError("train.pods is for a cluster: `lorimer submit` starts a run there")
    variables = trainer_variables(run.config)
    variables |= spec.build_rank_variables(run, Checkpoints(run).folder, find_trainer_share(run.config))
    with run_torchrun(rank_main.__name__, spec.settings.ranks_per_pod, variables) as torchrun:
        yield torchrun
    run.store.release(spec.model_key)
