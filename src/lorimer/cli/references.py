"""What users may write for a model, for tasks, or for stored scores. A run can stand for any of them."""

import atexit
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from lorimer.cli.model_settings import located
from lorimer.core.errors import InputError
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint, StoredEvaluation
from lorimer.model.loading.source import fingerprint, locate_model
from lorimer.pipeline.publishing.model_card import ModelCard, build_card, read_card
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.sandbox.settings import SandboxConfig
from lorimer.store.documents import load_if_exists
from lorimer.store.locations import is_remote, open_store
from lorimer.tasks.sources.git import Repository
from lorimer.tasks.sources.seeds import is_jsonl, open_seed_tasks

_GRANTS_OF_ACCESS = {"network", "allowed_hosts", "host_variables", "verifier_secrets", "mirrors"}
_kept = ExitStack()
atexit.register(_kept.close)


@dataclass(frozen=True)
class Weights:
    folder: Path
    card: ModelCard | None


def weights_at(text: str, are_loaded: bool = True) -> Weights:
    """A model, RUN for its newest checkpoint, or RUN@CHECKPOINT."""
    if text.startswith(("http://", "https://")):
        raise InputError(f"{text} is an address: give it as --endpoint, and the model's name as --model")
    location, name = _split(text)
    if (run := _run_at(location)) is None:
        folder = located(text, are_loaded)
        card = read_card(folder)
        return Weights(folder, card and _without_access(card))
    made = {
        one.name: one for one in run.graph.checkpoints if not one.made_by or run.ledger.is_done(one.made_by)
    }
    checkpoint = made[_chosen(location, name, list(made))]
    if checkpoint.made_by:
        key = checkpoint.made_by / outputs.MODEL
        is_published = checkpoint == run.graph.checkpoints[-1] and run.ledger.is_done(run.graph.publish)
        if is_published and not run.store.exists(key):  # people delete the rounds' copies to make room
            key = outputs.MODEL
        folder = locate_model(run.store.locate(key), weights=are_loaded)
    else:
        folder = locate_model(run.base_model, run.file.model_revision, are_loaded)
        if are_loaded and not run.file.model_revision and fingerprint(folder) != run.file.model_fingerprint:
            raise InputError(f"{run.base_model} no longer holds the weights that {location} started from")
    return Weights(folder, build_card(run, checkpoint))


def _without_access(card: ModelCard) -> ModelCard:
    """A model may come from anyone, so it cannot give tasks this machine's network or variables."""
    limits = SandboxConfig.model_validate(card.sandbox.model_dump(exclude=_GRANTS_OF_ACCESS))
    return card.model_copy(update={"sandbox": limits})


def tasks_at(location: str) -> dict[str, Path]:
    """Of a run, those that it holds out."""
    if is_jsonl(location) or Repository.parse(location) or (run := _run_at(location)) is None:
        return _kept.enter_context(open_seed_tasks(location)).folders
    return {entry.name: run.task(entry).folder for entry in run.split().held_out}


def scores_at(text: str, is_alone: bool) -> dict[str, ScoredCheckpoint]:
    """By label. A run that stands alone gives every checkpoint from the start of RL, else its newest."""
    location, name = _split(text)
    if (run := _run_at(location)) is None:
        found = _holds(text, outputs.EVALUATION) and load_if_exists(
            open_store(text), outputs.EVALUATION, StoredEvaluation
        )
        if not found:
            raise InputError(
                f"{text} is neither a run nor the --out of `lorimer eval`; "
                "to compare models, give --tasks and --harness"
            )
        return {text: found}
    if not (scored := run.scored()):
        raise InputError(f"{location} has not scored a checkpoint yet")
    if is_alone and not name:
        return {
            f"{location}@{one}": scored[one] for one in scored if one != "base" or "warm-start" not in scored
        }
    name = _chosen(location, name, list(scored))
    return {f"{location}@{name}": scored[name]}


def _split(text: str) -> tuple[str, str]:
    location, _, name = text.rpartition("@")
    is_checkpoint = location and "/" not in name and not _run_at(text) and _run_at(location)
    return (location.rstrip("/"), name) if is_checkpoint else (text.rstrip("/") or text, "")


def _chosen(location: str, name: str, names: list[str]) -> str:
    if name and name not in names:
        raise InputError(f"{location} has no checkpoint {name!r} yet; choose from {', '.join(names)}")
    return name or names[-1]


def _run_at(location: str) -> Run | None:
    return Run(open_store(location)) if _holds(location, outputs.RUN_FILE) else None


def _holds(location: str, name: str) -> bool:
    return (
        open_store(location).exists(name)
        if is_remote(location)
        else (Path(location).expanduser() / name).is_file()
    )
