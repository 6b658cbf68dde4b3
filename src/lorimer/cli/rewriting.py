"""`lorimer tasks rewrite`."""

import asyncio
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorimer.cli.model_settings import settings_for
from lorimer.cli.references import weights_at
from lorimer.cli.tasks import folders_at, output_folder
from lorimer.config.whole import Config
from lorimer.core.errors import InputError, TaskError
from lorimer.core.live_progress import LiveProgress
from lorimer.core.seeds import derive_seed
from lorimer.core.terminal import escape_unprintable, print_json
from lorimer.core.wording import format_count
from lorimer.curriculum.actions import Action
from lorimer.sandbox.local import LocalSandboxes
from lorimer.store.locations import open_store
from lorimer.synthesis.writers.base import Order
from lorimer.synthesis.writers.dispatch import rewrite_tasks
from lorimer.synthesis.writers.rewriter import Rewriter, RewriteResult
from lorimer.tasks.editing import copy_task
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.importers.importing import open_scratch_beside
from lorimer.tasks.lineage import read_lineage

if TYPE_CHECKING:
    from lorimer.rollout.samplers import Sampler


def rewrite(arguments: Namespace) -> int:
    out, action = output_folder(arguments), Action(arguments.action, arguments.direction)
    defaults = {"writer": {"policy": True}} if "model" in arguments else {}
    config = settings_for("tasks rewrite", arguments, ["writer", "sandbox", "episode", "seed"], defaults)
    sandboxes, pool = LocalSandboxes(config.sandbox), {}
    rows: list[dict[str, Any]] = []
    asyncio.run(sandboxes.check())
    for name, folder in folders_at(arguments.paths).items():
        try:
            read_lineage(folder)
            pool[name] = load_task(folder)
        except TaskError as error:
            rows.append({"task": name, "child": None, "technique": None, "failures": [str(error)]})
    orders = [Order(name, task, action, derive_seed(config.seed, name)) for name, task in pool.items()]
    policy, calls = _policy(arguments, config), open_store(str(out / ".writer"))
    with (
        tempfile.TemporaryDirectory(prefix="lorimer-") as scratch,
        LiveProgress().phase("rewriting tasks", "gate", len(orders)) as advance,
    ):
        workshop = Rewriter(pool, {}, sandboxes, Path(scratch), sandbox_config=config.sandbox)
        outcomes, spending = rewrite_tasks(
            workshop, orders, config.synthesis_settings, calls, policy, advance
        )
        rows += [_kept(outcome, out) for outcome in outcomes]
    accepted = sum(bool(row["child"]) for row in rows)
    if arguments.json:
        print_json({"tasks": rows, "spending": spending.model_dump()})
    else:
        for row in rows:
            result = (
                f"{row['child']} ({row['technique']})" if row["child"] else "; then ".join(row["failures"])
            )
            print(escape_unprintable(f"{row['task']}: {result}"))
        print(f"{accepted} of {format_count(len(rows), 'task')} rewritten into {out}")
        if spending.calls:
            print(f"the writer took {spending.summary(accepted)}")
    return 0 if accepted == len(rows) else 1


def _policy(arguments: Namespace, config: Config) -> "Sampler | None":
    if not config.writer.policy:
        return None
    if "model" not in arguments:
        raise InputError("writer.policy needs --model")
    folder = weights_at(arguments.model).folder
    from lorimer.model.policy import Policy
    from lorimer.rollout.samplers import EmbeddedSampler

    return EmbeddedSampler(Policy(folder, config.episode.context_tokens))


def _kept(outcome: RewriteResult, out: Path) -> dict[str, Any]:
    """A name ends with a hash, so a folder that has it already holds this task, or its user's edits of it."""
    row: dict[str, Any] = {"task": outcome.order.name, "child": None, "technique": None}
    if draft := outcome.accepted:
        name = str(draft.name).replace("/", "-").lstrip(".-")
        if not (out / name).exists():
            out.mkdir(parents=True, exist_ok=True)
            with open_scratch_beside(out) as scratch:
                copy_task(draft.folder, scratch / name)
                (scratch / name).rename(out / name)
        row |= {"child": name, "technique": draft.technique}
    return row | {"failures": outcome.failures}
