"""Starting a run in a folder, or recognising the one that is there."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from lorimer.cluster.stage_pod import get_stage_pod
from lorimer.config.loading import LoadedConfig, build_config
from lorimer.core.errors import Damaged, InputError
from lorimer.harness.harness_set import HarnessSet, resolve_harnesses
from lorimer.harness.names import normalize_harness_name
from lorimer.harness.settings import HarnessConfig
from lorimer.model.loading.source import fingerprint, fingerprint_in_s3, locate_model
from lorimer.pipeline.loop.limits import start_clock
from lorimer.pipeline.publishing.model_card import read_card
from lorimer.pipeline.startup.resuming import (
    differences,
    given_keys,
    recipe_fingerprints,
    resumed_harnesses,
    resumed_settings,
)
from lorimer.pipeline.startup.secrets import check_secrets
from lorimer.runs.names import Goal
from lorimer.runs.outputs import FAILURE, RUN_FILE, SKIPPED, RunFile
from lorimer.runs.run import Run, configured_tracking_uri
from lorimer.runs.series.earlier import find_earlier_run
from lorimer.store.base import Store
from lorimer.store.documents import save
from lorimer.store.ledger import MANIFEST
from lorimer.store.locations import is_in_s3, is_remote, make_absolute
from lorimer.tasks.builtin.settings import BUILTIN
from lorimer.tasks.sources.seeds import is_local, open_seed_tasks


@dataclass(frozen=True)
class Claim:
    loaded: LoadedConfig
    file: RunFile
    model_folder: Path
    resumes: bool
    is_finished: bool = False

    def stake(self, store: Store) -> Run:
        """Call it under the locks. It compares again, because another process may have started here."""
        save(store, RUN_FILE, _compared(self.loaded, self.file, self.model_folder, store).file)
        run = Run(store)
        for notice in (SKIPPED, FAILURE):
            run.own_files.clear(notice)
        start_clock(run)
        return run


def check_claim(
    loaded: LoadedConfig, store: Store, goal: Goal = "train", own_parts: Sequence[str] = ()
) -> Claim:
    """Writes nothing. Refuses inputs that are not there, and a folder that holds anything else."""
    config, before = loaded.config, _run_in(store)
    place = make_absolute(store.locate())
    if not (configured_tracking_uri(config) or is_remote(place)) and (
        "?" in place or unquote(place) != place
    ):
        raise InputError(f"{place}: MLflow cannot keep its database under a path with ? or %; rename it")
    tasks_fingerprint, tasks_revision = _tasks(loaded, before)
    is_on_hub = not (is_remote(config.model) or Path(config.model).expanduser().exists())
    places = {
        "model": config.model if is_on_hub else make_absolute(config.model),
        "tasks": make_absolute(config.tasks)
        if config.tasks != BUILTIN and is_local(config.tasks)
        else config.tasks,
        "harness": _without_folders(config.harness),
        "continue_from": config.continue_from and make_absolute(config.continue_from),
    }
    roster, settled = _roster(loaded), config.model_copy(update=places)
    try:
        # A series may have moved on since this run began.
        earlier, generation = (
            (before.file.earlier, before.generation)
            if before and _has_work(before)
            else find_earlier_run(settled, store)
        )
    except InputError as error:
        raise loaded.error_at("series" if config.series else "continue_from", error) from error
    revision = before.file.model_revision if before and before.config.model == config.model else None
    model = earlier.model if earlier else config.model
    try:
        folder, model_fingerprint = _model(model, revision, is_on_hub and model == config.model)
    except InputError as error:
        raise loaded.error_at("model", error) from error
    file = RunFile(
        id=uuid.uuid4().hex,
        config=settled,
        given=given_keys(config),
        model_fingerprint=model_fingerprint,
        model_revision=folder.name if is_on_hub and model == config.model else None,
        tasks_fingerprint=tasks_fingerprint,
        tasks_revision=tasks_revision,
        generation=generation,
        harnesses=roster,
        recipe_fingerprints=recipe_fingerprints(config),
        own_parts=list(own_parts),
        goal=goal,
        earlier=earlier,
        seen_before=card.seen_harnesses if (card := read_card(folder)) else [],
    )
    claim = _compared(loaded, file, folder, store)
    check_secrets(claim.file.config, claim.file.harnesses)
    return claim


def _tasks(loaded: LoadedConfig, before: Run | None) -> tuple[str, str | None]:
    """Their fingerprint and commit. A run keeps those that it has fetched, whatever came since."""
    if (source := loaded.config.tasks) == BUILTIN:
        return BUILTIN, None
    if before and before.config.tasks == source and not is_local(source) and _has_work(before):
        return before.file.tasks_fingerprint, before.file.tasks_revision
    try:
        with open_seed_tasks(source) as seeds:
            if before and seeds.has_fingerprint(before.file.tasks_fingerprint):
                return before.file.tasks_fingerprint, seeds.revision
            return seeds.fingerprint, seeds.revision
    except InputError as error:
        raise loaded.error_at("tasks", error) from error


def _model(model: str, revision: str | None, is_on_hub: bool) -> tuple[Path, str]:
    """With its fingerprint. A stage on a cluster has no use for the weights, nor room."""
    folder = locate_model(model, revision, weights=get_stage_pod() is None)
    if is_on_hub:
        return folder, folder.name  # its commit
    return folder, fingerprint_in_s3(model) if get_stage_pod() and is_in_s3(model) else fingerprint(folder)


def _compared(loaded: LoadedConfig, file: RunFile, model_folder: Path, store: Store) -> Claim:
    before = _run_in(store)
    if before is None or not _has_work(before):
        return Claim(loaded, file, model_folder, resumes=False)
    if found := differences(before, file, loaded.config):
        raise InputError(
            f"{store.locate()} holds a different run ({'; '.join(found)}); choose another folder"
        )
    config = build_config(resumed_settings(before.file, file), loaded.source).config
    is_finished = (
        before.store.exists(before.graph.publish / MANIFEST) and before.config.rounds == config.rounds
    )
    kept = {"id": before.file.id, "config": config, "harnesses": resumed_harnesses(before.file, file)}
    return Claim(loaded, file.model_copy(update=kept), model_folder, True, is_finished)


def _run_in(store: Store) -> Run | None:
    if store.exists(RUN_FILE):
        return Run(store)
    if set(store.names()) - {"lost+found", SKIPPED}:
        raise InputError(f"{store.locate()} holds files but no run; choose an empty or new folder")
    return None


def _has_work(run: Run) -> bool:
    """A run that never got past its first step has nothing to lose."""
    try:
        return any(map(run.ledger.is_done, run.graph.steps))
    except Damaged:
        return True


def _without_folders(harness: HarnessConfig) -> HarnessConfig:
    sides = harness.model_dump(include={"train", "held_out"}, exclude_none=True)
    return harness.model_copy(
        update={side: list(map(normalize_harness_name, names)) for side, names in sides.items()}
    )


def _roster(loaded: LoadedConfig) -> HarnessSet:
    warm_start = loaded.config.warm_start
    try:
        roster = resolve_harnesses(loaded.config.harness, loaded.config.seed, loaded.config.promotion.targets)
    except InputError as error:
        raise loaded.error_at("harness", error) from error
    if warm_start.demonstrations and not warm_start.teacher.url:
        for name in roster.train:
            if name in roster.recipes and not roster.recipes[name].shell_tool:
                raise loaded.error_at("harness", f"{name} needs a shell_tool, to demonstrate solutions with")
    return roster
