"""This module works out which run a command asks for, and whether the store already holds that run."""

import posixpath
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from lorimer.cluster.stage_pod import get_stage_pod
from lorimer.config.loading import LoadedConfig, build_config
from lorimer.config.whole import Config
from lorimer.core.errors import ChangedSettings, Damaged, InputError
from lorimer.harness.harness_set import HarnessSet, resolve_harnesses
from lorimer.harness.names import normalize_harness_name
from lorimer.model.loading.source import fingerprint, fingerprint_in_s3, locate_model
from lorimer.pipeline.publishing.model_card import read_card
from lorimer.pipeline.startup.model_checks import check_model_suits, find_stored_context
from lorimer.pipeline.startup.resuming import (
    fingerprint_recipes,
    list_differences,
    list_given_keys,
    merge_harnesses,
    merge_settings,
)
from lorimer.pipeline.startup.secrets import check_secrets
from lorimer.pipeline.task_pool.opening import check_tasks_suit, open_tasks
from lorimer.reward.checks import load_function
from lorimer.reward.function.code import RewardCode
from lorimer.runs.names import Goal
from lorimer.runs.outputs import RUN_FILE, SKIPPED, EarlierRun, RunFile
from lorimer.runs.run import Run, configured_tracking_uri
from lorimer.runs.series.earlier import find_earlier_run
from lorimer.store.base import Store
from lorimer.store.ledger import MANIFEST
from lorimer.store.locations import is_in_s3, is_remote, make_absolute
from lorimer.tasks.builtin.settings import BUILTIN
from lorimer.tasks.sources.seeds import is_local


@dataclass(frozen=True)
class RunRequest:
    """A RunRequest is the run that a command asks for. `file` is what its run.json will hold."""

    loaded: LoadedConfig
    file: RunFile
    model_folder: Path
    resumes: bool = False
    is_finished: bool = False
    reward_code: RewardCode | None = None


@dataclass(frozen=True)
class _BaseModel:
    folder: Path
    fingerprint: str
    revision: str | None = None  # its commit, if it is from Hugging Face


def build_request(
    loaded: LoadedConfig,
    store: Store,
    goal: Goal = "train",
    custom_parts: Sequence[str] = (),
    say: Callable[[str], None] = lambda message: None,
) -> RunRequest:
    """Find and fingerprint the run's inputs, without writing anything.

    It refuses inputs that are not there, and a folder that holds anything but this run.
    """
    stored = _find_stored_run(store)
    _check_location(loaded.config, store)
    reward_code = _load_reward_function(loaded, say)
    tasks_fingerprint, tasks_revision = _fingerprint_tasks(loaded, stored, goal)
    config = _make_portable(loaded.config)
    harnesses = _resolve_harnesses(loaded)
    earlier, generation = _find_predecessor(loaded, config, store, stored, goal)
    model = _locate_base_model(loaded, stored, earlier)
    card = read_card(model.folder)
    seen_before = card.seen_harnesses if card else []
    if earlier and earlier.start:
        seen_before = list(dict.fromkeys([*earlier.start.seen_harnesses, *seen_before]))
    context_tokens = _settle_context(loaded, stored, model.folder, goal, say)

    file = RunFile(
        id=uuid.uuid4().hex,
        config=config,
        given=list_given_keys(loaded.config),
        model_fingerprint=model.fingerprint,
        model_revision=model.revision,
        context_tokens=context_tokens,
        tasks_fingerprint=tasks_fingerprint,
        tasks_revision=tasks_revision,
        generation=generation,
        harnesses=harnesses,
        recipe_fingerprints=fingerprint_recipes(loaded.config),
        reward_fingerprint=reward_code.fingerprint if reward_code else None,
        own_parts=list(custom_parts),
        goal=goal,
        earlier=earlier,
        seen_before=seen_before,
    )
    request = match_stored_run(RunRequest(loaded, file, model.folder, reward_code=reward_code), store)
    check_secrets(request.file.config, request.file.harnesses)
    return request


def match_stored_run(request: RunRequest, store: Store) -> RunRequest:
    """Turn the request into one to resume, if the store holds that run. Refuse it if that is another run."""
    stored = _find_stored_run(store)
    if stored is None or not _has_work(stored):
        return replace(request, resumes=False, is_finished=False)

    differences = list_differences(stored, request.file, request.loaded.config)
    if differences:
        raise _explain_different_run(stored, request.file, differences)

    config = build_config(merge_settings(stored.file, request.file), request.loaded.origin.source).config
    harnesses = merge_harnesses(stored.file, request.file)
    file = request.file.model_copy(update={"id": stored.file.id, "config": config, "harnesses": harnesses})
    is_finished = store.exists(stored.graph.publish / MANIFEST) and stored.config.rounds == config.rounds
    return replace(request, file=file, resumes=True, is_finished=is_finished)


def _explain_different_run(stored: Run, new: RunFile, differences: list[str]) -> InputError:
    message = (
        f"{stored.store.locate()} holds a different run ({'; '.join(differences)}); choose another folder"
    )
    both_train = stored.file.goal == "train" and new.goal == "train"
    if not both_train or new.config.series or stored.file.model_fingerprint != new.model_fingerprint:
        return InputError(message)
    return ChangedSettings(
        f"{message}, and set continue_from={stored.location} to go on from this run's newest checkpoint"
    )


def _find_stored_run(store: Store) -> Run | None:
    if store.exists(RUN_FILE):
        return Run(store)
    if set(store.names()) - {"lost+found", SKIPPED}:
        raise InputError(f"{store.locate()} holds files but no run; choose an empty or new folder")
    return None


def _has_work(run: Run) -> bool:
    """Tell whether the run has finished anything. One that has not has nothing to lose."""
    try:
        return any(run.ledger.is_done(unit) for unit in run.graph.units)
    except Damaged:
        return True


def _check_location(config: Config, store: Store) -> None:
    location = make_absolute(store.locate())
    holds_database = not configured_tracking_uri(config) and not is_remote(location)
    if holds_database and ("?" in location or unquote(location) != location):
        raise InputError(f"{location}: MLflow cannot keep its database under a path with ? or %; rename it")


def _load_reward_function(loaded: LoadedConfig, say: Callable[[str], None]) -> RewardCode | None:
    try:
        return load_function(loaded.config.reward, say)
    except InputError as error:
        raise loaded.error_at("reward.function", error) from error


def _fingerprint_tasks(loaded: LoadedConfig, stored: Run | None, goal: Goal) -> tuple[str, str | None]:
    """Return the tasks' fingerprint and commit. A run keeps the remote tasks that it has already fetched."""
    source = loaded.config.tasks
    if source == BUILTIN and not loaded.config.rows.shared_files:  # `open_tasks` refuses those two together.
        return BUILTIN, None
    inputs = (source, loaded.config.rows.shared_files)
    has_same_inputs = stored and (stored.config.tasks, stored.config.rows.shared_files) == inputs
    if stored and has_same_inputs and not is_local(source) and _has_work(stored):
        return stored.file.tasks_fingerprint, stored.file.tasks_revision

    try:
        with open_tasks(loaded.config) as seeds:
            check_tasks_suit(seeds, loaded.config, goal)
            if stored and seeds.has_fingerprint(stored.file.tasks_fingerprint):
                return stored.file.tasks_fingerprint, seeds.revision
            return seeds.fingerprint, seeds.revision
    except InputError as error:
        raise loaded.error_at("tasks", error) from error


def _make_portable(config: Config) -> Config:
    """Return the config as it is stored: with absolute paths, and harnesses by their names alone."""
    has_local_tasks = config.tasks != BUILTIN and is_local(config.tasks)
    rows = config.rows
    if rows.shared_files and is_local(rows.shared_files):
        # A link is not resolved, because the file has the link's name in the sandbox.
        rows = rows.model_copy(update={"shared_files": str(Path(rows.shared_files).expanduser().absolute())})
    function_folder = make_absolute(posixpath.dirname(config.reward.function or ""))
    harness_lists = config.harness.model_dump(include={"train", "held_out"}, exclude_none=True)
    harness_names = {key: list(map(normalize_harness_name, specs)) for key, specs in harness_lists.items()}
    return config.model_copy(
        update={
            "model": config.model if _is_on_hub(config.model) else make_absolute(config.model),
            "tasks": make_absolute(config.tasks) if has_local_tasks else config.tasks,
            "rows": rows,
            "reward": config.reward.with_function_in(function_folder),
            "harness": config.harness.model_copy(update=harness_names),
            "continue_from": config.continue_from and make_absolute(config.continue_from),
        }
    )


def _is_on_hub(model: str) -> bool:
    return not is_remote(model) and not Path(model).expanduser().exists()


def _resolve_harnesses(loaded: LoadedConfig) -> HarnessSet:
    config = loaded.config
    try:
        harnesses = resolve_harnesses(config.harness, config.seed, config.promotion.targets)
    except InputError as error:
        raise loaded.error_at("harness", error) from error

    if config.warm_start.demonstrations and not config.warm_start.teacher.url:
        for name in harnesses.train:
            recipe = harnesses.recipes.get(name)
            if recipe and not (recipe.shell_tool or recipe.text_replies):
                problem = f"{name} needs a shell_tool or text_replies, to demonstrate solutions with"
                raise loaded.error_at("harness", problem)
    return harnesses


def _find_predecessor(
    loaded: LoadedConfig, config: Config, store: Store, stored: Run | None, goal: Goal
) -> tuple[EarlierRun | None, int]:
    """Return the run that this one continues from, if any, and how many runs came before this one."""
    if stored and _has_work(stored):  # its series may have moved on since it began
        return stored.file.earlier, stored.generation
    try:
        return find_earlier_run(config, store, goal)
    except InputError as error:
        raise loaded.error_at("series" if config.series else "continue_from", error) from error


def _settle_context(
    loaded: LoadedConfig, stored: Run | None, folder: Path, goal: Goal, say: Callable[[str], None]
) -> int:
    try:
        if stored and _has_work(stored):
            return find_stored_context(stored.file, folder, say)
        return check_model_suits(loaded.config, folder, goal == "train", say)
    except InputError as error:
        raise loaded.error_at("model", error) from error


def _locate_base_model(loaded: LoadedConfig, stored: Run | None, earlier: EarlierRun | None) -> _BaseModel:
    configured = loaded.config.model
    revision = stored.file.model_revision if stored and stored.config.model == configured else None
    if earlier is None or earlier.start is None:
        return _locate_model(loaded, earlier.model if earlier else configured, revision)

    model = _locate_model(loaded, configured, earlier.start.model_revision or revision)
    if earlier.start.model_fingerprint not in (None, model.fingerprint):
        raise loaded.error_at(
            "model",
            f"{earlier.location} began with the model that its own config names, "
            f"and {configured} has other weights; to train those, leave out continue_from",
        )
    return model


def _locate_model(loaded: LoadedConfig, model: str, revision: str | None) -> _BaseModel:
    configured = loaded.config.model
    # A stage's pod has no use for the weights, and no room for them.
    in_pod = get_stage_pod() is not None
    try:
        folder = locate_model(model, revision, weights=not in_pod)
        if model == configured and _is_on_hub(model):
            commit = folder.name
            return _BaseModel(folder, fingerprint=commit, revision=commit)
        if in_pod and is_in_s3(model):
            return _BaseModel(folder, fingerprint_in_s3(model))
        return _BaseModel(folder, fingerprint(folder))
    except InputError as error:
        raise loaded.error_at("model", error) from error
