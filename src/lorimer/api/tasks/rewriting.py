"""This module rewrites tasks outside a run, all with the same action."""

import asyncio
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from lorimer.api.argument_names import ArgumentNames
from lorimer.api.references import resolve_model
from lorimer.api.tasks.folders import merge_task_folders
from lorimer.config.whole import Config
from lorimer.core.errors import TaskError
from lorimer.core.progress import Progress
from lorimer.core.records.calls import ModelUsage
from lorimer.core.seeds import derive_seed
from lorimer.curriculum.actions import Action
from lorimer.model.loading.requirements import fit_context
from lorimer.sandbox.local import LocalSandboxes
from lorimer.store.locations import open_store
from lorimer.synthesis.writers.base import Order
from lorimer.synthesis.writers.dispatch import rewrite_tasks
from lorimer.synthesis.writers.rewriter import Rewriter, RewriteResult
from lorimer.tasks.editing import copy_task
from lorimer.tasks.files.listing import find_tasks
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.importers.importing import open_scratch_beside
from lorimer.tasks.lineage import read_lineage

if TYPE_CHECKING:
    from lorimer.rollout.samplers import Sampler


@dataclass(frozen=True)
class SavedRewrite:
    """A saved rewrite says what became of one task. `child` is None if no draft passed the gate."""

    task: str
    child: str | None = None
    technique: str | None = None
    failures: list[str] = field(default_factory=list)


def rewrite_task_folders(
    paths: Sequence[Path], action: Action, out: Path, config: Config, names: ArgumentNames, progress: Progress
) -> tuple[list[SavedRewrite], ModelUsage]:
    """Rewrite each task into `out`. Return what became of each, and what the writing model used."""
    sandboxes = LocalSandboxes(config.sandbox)
    asyncio.run(sandboxes.check())

    tasks = {}
    rewrites = []
    for name, folder in merge_task_folders(find_tasks(path) for path in paths).items():
        try:
            read_lineage(folder)
            tasks[name] = load_task(folder)
        except TaskError as error:
            rewrites.append(SavedRewrite(name, failures=[str(error)]))

    orders = [Order(name, task, action, derive_seed(config.seed, name)) for name, task in tasks.items()]
    policy = _load_policy(config, names, progress) if config.writer.policy else None
    writer_calls = open_store(str(out / ".writer"))
    with (
        tempfile.TemporaryDirectory(prefix="lorimer-") as scratch,
        progress.phase("rewriting tasks", "gate", len(orders)) as advance,
    ):
        rewriter = Rewriter(tasks, {}, sandboxes, Path(scratch), sandbox_config=config.sandbox)
        results, usage = rewrite_tasks(
            rewriter, orders, config.synthesis_settings, writer_calls, policy, advance
        )
        rewrites += [_save_rewrite(result, out) for result in results]
    return rewrites, usage


def _load_policy(config: Config, names: ArgumentNames, progress: Progress) -> "Sampler":
    folder = resolve_model(config.model, names).folder
    fit_context(folder, config.episode.context_tokens, config.episode.is_context_chosen, progress.say)

    from lorimer.model.policy import Policy  # This imports torch, so a wrong name is refused first.
    from lorimer.rollout.samplers import EmbeddedSampler

    return EmbeddedSampler(Policy(folder, config.episode.context_tokens))


def _save_rewrite(result: RewriteResult, out: Path) -> SavedRewrite:
    draft = result.accepted
    if not draft:
        return SavedRewrite(result.order.name, failures=result.failures)

    # The name ends with a hash, so an existing folder holds this very task, or its user's edits of it.
    name = str(draft.name).replace("/", "-").lstrip(".-")
    if not (out / name).exists():
        out.mkdir(parents=True, exist_ok=True)
        with open_scratch_beside(out) as scratch:
            copy_task(draft.folder, scratch / name)
            (scratch / name).rename(out / name)
    return SavedRewrite(result.order.name, name, draft.technique, result.failures)
