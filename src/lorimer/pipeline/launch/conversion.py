"""This module writes an earlier run's trainer state out as a model, which engines can load.

The trainer's ranks do it, because a stage's pod has no room for a model. They need no optimizer.
"""

from typing import TYPE_CHECKING

from lorimer.pipeline.context.engines import InProcessEngine
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.launch.launcher import CONVERSION_ROUND, launch_ranks, plan_trainer
from lorimer.runs import outputs
from lorimer.runs.continuation.newest_checkpoint import holds_weights
from lorimer.runs.continuation.starting_point import find_starting_checkpoint, require_earlier_run
from lorimer.runs.run import Run

if TYPE_CHECKING:
    from lorimer.model.policy import Policy
    from lorimer.training.distributed.ranks import Ranks


def convert_state(context: RunContext) -> None:
    """Store the model of the run's starting point, and its adapter if the run trains that on."""
    engine = context.engine
    if not isinstance(engine, InProcessEngine):
        with launch_ranks(context, CONVERSION_ROUND, on_step=lambda _: None) as ranks:
            ranks.wait()
        return

    from lorimer.training.distributed.ranks import Ranks

    policy = engine.policy(plan_trainer(context, CONVERSION_ROUND).model_key)
    engine.loaded_key = None
    write_state_as_model(context, policy, Ranks())


def write_state_as_model(context: RunContext, policy: "Policy", ranks: "Ranks") -> None:
    """Put the state's weights into the policy, and save that. Every rank runs this."""
    from lorimer.model.adapters import add_adapter
    from lorimer.training.checkpoints.model_files import PolicyOnRanks, save_lora_adapter, save_model
    from lorimer.training.checkpoints.state import load_weights
    from lorimer.training.images import unfreeze_image_encoder

    run = context.run
    unit = run.graph.inherited
    earlier = require_earlier_run(run)
    checkpoint = find_starting_checkpoint(run, earlier)
    assert unit and checkpoint and checkpoint.state

    before = earlier.config.train
    if before.lora_rank:
        add_adapter(policy.model, before.lora_rank, before.lora_alpha)
    elif before.image_encoder:
        unfreeze_image_encoder(policy.image_encoder)
    else:
        _restore_inherited_encoder(policy, earlier)
    load_weights(policy, ranks, earlier.store, checkpoint.state.removeprefix(f"{earlier.location}/"))

    weights = PolicyOnRanks(policy, ranks)
    save_model(weights, run.store, unit / outputs.MODEL)
    if before.lora_rank and run.load_inheritance().loads_state:
        base = context.checkpoints.weights(context.checkpoints.reference_key)
        save_lora_adapter(weights, run.store, unit / outputs.ADAPTER, base)


def _restore_inherited_encoder(policy: "Policy", earlier: Run) -> None:
    """Give the policy the encoder that a run kept frozen. A run before that one may have trained it."""
    from lorimer.training.images import copy_image_encoder

    if not (earlier.graph.inherited and policy.image_encoder and policy.image_encoder.is_in_model):
        return
    key = earlier.graph.inherited / outputs.MODEL
    if holds_weights(f"{earlier.location}/{key}"):
        copy_image_encoder(earlier.store.folder(key), policy)
