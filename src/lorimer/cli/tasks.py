"""`lorimer tasks generate`, and what the commands on tasks share."""

import asyncio
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

from lorimer.core.errors import InputError
from lorimer.core.progress import Progress
from lorimer.core.wording import format_count
from lorimer.reward.forgery.baseline import BaselineCache
from lorimer.sandbox.local import LocalSandboxes
from lorimer.sandbox.protocol import Sandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.store.locations import check_writable
from lorimer.synthesis.gate.check import GateResult, check_tasks, summarize_warnings
from lorimer.tasks.builtin.families import FAMILIES
from lorimer.tasks.builtin.families.base import MAX_BREADTH, MAX_DEPTH
from lorimer.tasks.builtin.families.content import Split
from lorimer.tasks.builtin.generator import generate_specs, write_task
from lorimer.tasks.files.contents import hash_task
from lorimer.tasks.files.listing import find_tasks
from lorimer.tasks.importers.importing import open_scratch_beside


def gate(
    folders: Mapping[str, Path],
    limits: SandboxConfig,
    progress: Progress,
    are_exams: bool = False,
    own: Sandboxes | None = None,
    baselines: BaselineCache | None = None,
) -> list[GateResult]:
    if (sandboxes := own) is None:
        asyncio.run((sandboxes := LocalSandboxes(limits)).check())
    with progress.phase("checking tasks", "gate", len(folders)) as advance:
        results = asyncio.run(
            check_tasks(
                folders,
                sandboxes,
                advance,
                is_eval_only=lambda *_: are_exams,
                baselines=baselines,
                sandbox_config=limits,
            )
        )
    for warning in summarize_warnings(results):
        progress.warn(warning)
    return results


def folders_at(paths: Sequence[Path]) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for path in paths:
        for name, folder in find_tasks(path).items():
            clashes = name in folders and not folders[name].samefile(folder)
            folders[str(folder) if clashes else name] = folder
    return folders


def output_folder(arguments: Namespace) -> Path:
    out: Path = arguments.out
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is not a folder")
    check_writable(out)
    return out


def generate(arguments: Namespace) -> None:
    out = output_folder(arguments)
    split: Split = "held-out" if arguments.held_out else "train"
    families = arguments.family or list(FAMILIES)
    with open_scratch_beside(out) as scratch:
        new = []
        for settings in generate_specs(
            families, arguments.count, MAX_DEPTH, MAX_BREADTH, split, arguments.seed
        ):
            folder = scratch / settings.name
            target = out / settings.name
            write_task(settings, folder)
            if not target.exists():
                new.append(folder)
            elif hash_task(target) != hash_task(folder):
                raise InputError(f"{target} exists and has been changed; choose another folder")
        out.mkdir(exist_ok=True)
        for folder in new:
            folder.rename(out / folder.name)
    print(f"{format_count(arguments.count, 'task')} in {out}")
