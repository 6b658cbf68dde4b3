"""This part of the prepare stage copies all that a run needs of the run that it continues from.

The earlier run is only read, and it may be removed afterwards. A checkpoint from the middle of a round is a
trainer's state, which no engine can load, so it is also written out as a model.
"""

from lorimer.core.errors import InputError
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.launch.conversion import convert_state
from lorimer.runs import outputs
from lorimer.runs.continuation.newest_checkpoint import SavedCheckpoint, holds_weights, locate_reference
from lorimer.runs.continuation.parts import (
    EarlierParts,
    describe_continuation,
    load_earlier_parts,
    summarize_earlier_run,
)
from lorimer.runs.continuation.pass_rates import inherit_pass_rates
from lorimer.runs.continuation.starting_point import find_starting_checkpoint, require_earlier_run
from lorimer.runs.run import Run
from lorimer.store.copying import copy_weights
from lorimer.store.ledger import WorkUnit
from lorimer.store.locations import open_store
from lorimer.training.algorithms.registry import choose_algorithm
from lorimer.training.checkpoints import STATE_INDEX
from lorimer.training.settings import TrainConfig


def inherit(context: RunContext) -> None:
    """Take over the earlier run's checkpoint, pass rates and curves, if the run has a starting point."""
    unit = context.run.graph.inherited
    if unit:
        context.run.ledger.run_once(unit, lambda: _take_over(context, unit))


def _take_over(context: RunContext, unit: WorkUnit) -> None:
    run = context.run
    earlier = require_earlier_run(run)
    checkpoint = find_starting_checkpoint(run, earlier)

    inheritance = outputs.Inheritance(pass_rates=inherit_pass_rates(run, earlier))
    if checkpoint:
        inheritance, notes = _plan_weights(context, unit, earlier, checkpoint, inheritance)
    else:
        notes = ["there were no trained weights to take over"]
    run.save(unit / outputs.INHERITANCE, inheritance)
    if checkpoint:
        _copy_checkpoint(context, unit, earlier, checkpoint, inheritance)

    part = summarize_earlier_run(earlier, run, notes)
    run.save(unit / outputs.EARLIER_PARTS, EarlierParts(parts=[*load_earlier_parts(earlier), part]))
    for line in describe_continuation(run):
        context.progress.say(line)
    context.progress.say(f"this run no longer needs {earlier.location}")


def _plan_weights(
    context: RunContext,
    unit: WorkUnit,
    earlier: Run,
    checkpoint: SavedCheckpoint,
    inheritance: outputs.Inheritance,
) -> tuple[outputs.Inheritance, list[str]]:
    """Return the inheritance with what the trainer will load, and the notes that tell the user so."""
    settings = context.config.train
    reference = locate_reference(earlier)
    has_reference = reference is None or holds_weights(reference)

    against_state = _explain_unusable_state(checkpoint, earlier.config.train, settings, has_reference)
    against_optimizer = against_state or _explain_unusable_optimizer(context, earlier, checkpoint)
    if against_optimizer:
        notes = [f"the weights carry over, but the optimizer starts afresh, because {against_optimizer}"]
    else:
        notes = ["the weights and the optimizer carry over"]

    # A new adapter goes on top of all that was learnt, and under LoRA its base is the reference.
    has_new_adapter = bool(settings.lora_rank and against_state)
    starts_at_reference = reference is not None and reference == checkpoint.model
    reference_key = None if reference is None else unit / outputs.REFERENCE
    if starts_at_reference or has_new_adapter or not has_reference:
        reference_key = unit / outputs.MODEL
        if settings.kl and not starts_at_reference:
            notes.append("the KL term now holds the model to this checkpoint, and not to where RL began")

    decisions = {
        "reference_key": reference_key,
        "loads_state": not against_state,
        "keeps_optimizer": not against_optimizer,
    }
    return inheritance.model_copy(update=decisions), notes


def _explain_unusable_state(
    checkpoint: SavedCheckpoint, before: TrainConfig, now: TrainConfig, has_reference: bool
) -> str | None:
    """Say why the trainer cannot load the checkpoint's state, if it cannot. Ranks and ZeRO do not matter."""
    if checkpoint.state is None:
        return "its saved state has been removed" if checkpoint.round else "no step of RL had been saved"
    if before.lora_rank != now.lora_rank:
        return (
            f"train.lora_rank went from {before.lora_rank} to {now.lora_rank}, so other weights are trained"
        )
    if before.image_encoder != now.image_encoder:
        return "train.image_encoder changed, so other weights are trained"
    if now.lora_rank and before.lora_alpha != now.lora_alpha:
        return "train.lora_alpha changed, so a new adapter is trained"
    if now.lora_rank and not has_reference:
        return "the model under its adapter has been removed"
    return None


def _explain_unusable_optimizer(context: RunContext, earlier: Run, checkpoint: SavedCheckpoint) -> str | None:
    """Say why AdamW's moments in a usable state do not suit this run, if they do not."""
    if checkpoint.round == 0 and not earlier.load_inheritance().keeps_optimizer:
        return "the earlier run had started it afresh, and had saved no step since"
    names = [earlier.config.train.algorithm, context.config.train.algorithm]
    if names[0] == names[1]:
        return None

    from lorimer.model.architecture import build_empty_model, find_expert_blocks
    from lorimer.model.tokenizer import load_model_config

    skeleton = build_empty_model(load_model_config(context.checkpoints.base_files))
    before, now = (choose_algorithm(name, bool(find_expert_blocks(skeleton))).name for name in names)
    return None if before == now else f"its moments are of {before.upper()}'s gradients, not {now.upper()}'s"


def _copy_checkpoint(
    context: RunContext,
    unit: WorkUnit,
    earlier: Run,
    checkpoint: SavedCheckpoint,
    inheritance: outputs.Inheritance,
) -> None:
    run = context.run
    needs_adapter = inheritance.loads_state and bool(run.config.train.lora_rank)
    needs_conversion = checkpoint.model is None or (needs_adapter and checkpoint.adapter is None)
    merges_adapter = needs_conversion and bool(earlier.config.train.lora_rank)
    keeps_reference = inheritance.reference_key == unit / outputs.REFERENCE
    context.progress.say(f"copying the checkpoint of {earlier.location}")

    reference = locate_reference(earlier)
    if reference and (keeps_reference or merges_adapter):
        if not holds_weights(reference):
            raise InputError(f"continue_from: {reference} is gone, and the checkpoint is an adapter of it")
        copy_weights(reference, run.store, unit / outputs.REFERENCE)
    if checkpoint.state and inheritance.loads_state:
        _copy_state(checkpoint.state, run, unit / outputs.FINAL_STATE)

    if needs_conversion:
        convert_state(context)
    elif checkpoint.model:
        copy_weights(checkpoint.model, run.store, unit / outputs.MODEL)
        if needs_adapter and checkpoint.adapter:
            copy_weights(checkpoint.adapter, run.store, unit / outputs.ADAPTER)
    if not keeps_reference:
        run.store.remove(unit / outputs.REFERENCE)


def _copy_state(location: str, run: Run, key: str) -> None:
    """Copy a state a part at a time, which bounds the disk that it takes, and its index last."""
    source = open_store(location)
    for name in source.names():
        if name.startswith("part-"):
            copy_weights(f"{location}/{name}", run.store, f"{key}/{name}")
    run.store.write(f"{key}/{STATE_INDEX}", source.read(STATE_INDEX))
