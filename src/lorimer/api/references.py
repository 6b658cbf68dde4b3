"""This module resolves what a user writes for a model, for tasks or for stored scores.

A run can stand for any of the three: `RUN` means its newest checkpoint or its held-out tasks, and
`RUN@CHECKPOINT` means one of its checkpoints.
"""

import atexit
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from lorimer.api.argument_names import PYTHON_NAMES, ArgumentNames
from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.core.records.tasks import SkippedTask
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint, StoredEvaluation
from lorimer.model.loading.requirements import read_length_before_scaling
from lorimer.model.loading.source import fingerprint, locate_model
from lorimer.pipeline.publishing.model_card import ModelCard, build_card, read_card
from lorimer.pipeline.task_pool.opening import open_tasks
from lorimer.reward.settings import RewardConfig
from lorimer.runs import outputs
from lorimer.runs.graph import Checkpoint
from lorimer.runs.run import Run
from lorimer.sandbox.settings import SandboxConfig
from lorimer.store.documents import load
from lorimer.store.locations import is_remote, open_store
from lorimer.tasks.sources.git import Repository
from lorimer.tasks.sources.seeds import is_task_file
from lorimer.tasks.task import Task

# These sandbox settings give a task access to the machine's network or variables.
_ACCESS_SETTINGS = {"network", "allowed_hosts", "host_variables", "verifier_secrets", "mirrors"}

# Tasks that were fetched into a temporary folder stay there until the process exits.
_fetched_tasks = ExitStack()
atexit.register(_fetched_tasks.close)


class NoStoredScores(InputError):
    """A location holds neither a run nor a finished evaluation."""


@dataclass(frozen=True)
class ModelFiles:
    """A model's files are its folder on this machine, and its card if Lorimer trained it."""

    folder: Path
    card: ModelCard | None


@dataclass(frozen=True)
class ResolvedTasks:
    """Resolved tasks are either folders or rows, by name."""

    folders: dict[str, Path]
    rows: dict[str, Task]
    refused: list[SkippedTask] = field(default_factory=list)
    """The lines of a file that make no task."""
    is_from_run: bool = False


def resolve_model(
    reference: str, names: ArgumentNames = PYTHON_NAMES, with_weights: bool = True
) -> ModelFiles:
    """Fetch a model, or a run's checkpoint. Without weights, the folder may hold only the tokenizer."""
    if reference.startswith(("http://", "https://")):
        if names.endpoint:
            remedy = f"give it as {names.endpoint}, and the model's name as {names.model}"
        else:
            remedy = f"{names.model} takes a folder, a Hugging Face name or a run"
        raise InputError(f"{reference} is an address: {remedy}")

    location, checkpoint_name = _split_checkpoint(reference)
    run = _find_run(location)
    if run:
        return _fetch_checkpoint(run, location, checkpoint_name, with_weights)

    try:
        folder = locate_model(reference, weights=with_weights)
    except InputError as error:
        raise InputError(f"{names.model}: {error}") from error
    card = read_card(folder)
    if card is None:
        return ModelFiles(folder, None)
    return ModelFiles(folder, _keep_rope_as_trained(_remove_access_settings(card), folder))


def resolve_tasks(location: str, config: Config) -> ResolvedTasks:
    """Return the tasks at a location, read with the config's [rows]. A run gives its held-out tasks."""
    run = _find_run_of_tasks(location)
    if run:
        tasks = {entry.name: run.task(entry) for entry in run.load_split().held_out}
        folders = {name: task.folder for name, task in tasks.items() if not task.is_row}
        rows = {name: task for name, task in tasks.items() if task.is_row}
        return ResolvedTasks(folders, rows, is_from_run=True)

    source = _fetched_tasks.enter_context(open_tasks(config, location))
    return ResolvedTasks(source.folders, source.rows, source.refused)


def find_reward_of_tasks(location: str) -> RewardConfig | None:
    """Return the reward that scores the tasks at a location, if that location is a run."""
    run = _find_run_of_tasks(location)
    return run.reward_config if run else None


def find_shared_files_of_model(reference: str) -> str | None:
    """Return the `rows.shared_files` that a model was trained with, if the reference names its run."""
    run = _find_run(_split_checkpoint(reference)[0])
    return run.config.rows.shared_files if run else None


def resolve_scores(reference: str, every_checkpoint: bool) -> dict[str, ScoredCheckpoint]:
    """Return the stored scores of a run or of an evaluation's folder, by a label for each.

    A run gives its newest checkpoint, or with `every_checkpoint` all of them from the start of RL.
    """
    location, checkpoint_name = _split_checkpoint(reference)
    run = _find_run(location)
    if run is None:
        if not _has_file(reference, outputs.EVALUATION):
            raise NoStoredScores(f"{reference} is neither a run nor the output folder of an evaluation")
        return {reference: load(open_store(reference), outputs.EVALUATION, StoredEvaluation)}

    scored = run.load_scored_checkpoints()
    if not scored:
        raise InputError(f"{location} has not scored a checkpoint yet")
    checkpoints = list(scored)
    if checkpoint_name or not every_checkpoint:
        checkpoints = [_choose_checkpoint(location, checkpoint_name, checkpoints)]
    elif "warm-start" in checkpoints:
        checkpoints = [name for name in checkpoints if name != "base"]
    return {f"{location}@{name}": scored[name] for name in checkpoints}


def _find_run_of_tasks(location: str) -> Run | None:
    may_be_run = not (is_task_file(location) or Repository.parse(location))
    return _find_run(location) if may_be_run else None


def _fetch_checkpoint(run: Run, location: str, name: str, with_weights: bool) -> ModelFiles:
    finished = {
        checkpoint.name: checkpoint
        for checkpoint in run.graph.checkpoints
        if not checkpoint.made_by or run.ledger.is_done(checkpoint.made_by)
    }
    checkpoint = finished[_choose_checkpoint(location, name, list(finished))]

    key = _find_model_key(run, checkpoint)
    if key:
        folder = locate_model(run.store.locate(key), weights=with_weights)
    else:
        folder = locate_model(run.base_model, run.file.model_revision, with_weights)
        may_have_changed = with_weights and not run.file.model_revision
        if may_have_changed and fingerprint(folder) != run.file.model_fingerprint:
            raise InputError(f"{run.base_model} no longer holds the weights that {location} started from")
    card = build_card(run, checkpoint)
    is_from_first_release = run.file.context_tokens is None
    return ModelFiles(folder, _keep_rope_as_trained(card, folder) if is_from_first_release else card)


def _find_model_key(run: Run, checkpoint: Checkpoint) -> str | None:
    """Return where the run stores a checkpoint, or None for the base model, which it does not store."""
    if not checkpoint.made_by:
        return None
    key = checkpoint.made_by / outputs.MODEL
    is_published = checkpoint == run.graph.checkpoints[-1] and run.ledger.is_done(run.graph.publish)
    if is_published and not run.store.exists(key):  # People delete the rounds' copies to make room.
        return outputs.MODEL
    return key


def _keep_rope_as_trained(card: ModelCard, folder: Path) -> ModelCard:
    """Lower a card's context if it would turn on YaRN. A model that was trained with YaRN has it already.

    Release 0.1.0 recorded the configured context, although it trained with at most the model's own length.
    """
    own_tokens = read_length_before_scaling(folder)
    return card.model_copy(update={"episode": card.episode.with_context(own_tokens)}) if own_tokens else card


def _remove_access_settings(card: ModelCard) -> ModelCard:
    """A model may come from anyone, so its card must not give tasks this machine's network or variables."""
    sandbox = SandboxConfig.model_validate(card.sandbox.model_dump(exclude=_ACCESS_SETTINGS))
    return card.model_copy(update={"sandbox": sandbox})


def _split_checkpoint(reference: str) -> tuple[str, str]:
    """Split `RUN@CHECKPOINT` in two. The name is empty if there is none; a path may itself hold an `@`."""
    location, _, name = reference.rpartition("@")
    looks_like_checkpoint = bool(location) and "/" not in name
    if looks_like_checkpoint and not _find_run(reference) and _find_run(location):
        return location.rstrip("/"), name
    return reference.rstrip("/") or reference, ""


def _choose_checkpoint(location: str, name: str, available: list[str]) -> str:
    """Return the named checkpoint if it is available, or the newest if none is named."""
    if not available:
        raise InputError(f"{location} has not yet copied the checkpoint that it continues from")
    if name and name not in available:
        raise InputError(f"{location} has no checkpoint {name!r} yet; choose from {', '.join(available)}")
    return name or available[-1]


def _find_run(location: str) -> Run | None:
    return Run(open_store(location)) if _has_file(location, outputs.RUN_FILE) else None


def _has_file(location: str, name: str) -> bool:
    if is_remote(location):
        return open_store(location).exists(name)
    return (Path(location).expanduser() / name).is_file()
