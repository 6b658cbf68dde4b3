"""Write veRL's dataset: a row for each task that passes the gate, under each harness."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from lorimer.api.tasks.gate import run_gate
from lorimer.core.errors import InputError, LorimerError
from lorimer.core.live_progress import LiveProgress
from lorimer.core.progress import Progress
from lorimer.core.wording import format_count
from lorimer.harness.names import HarnessSpec, load_recipes
from lorimer.harness.whitebox.space import TRAIN_HARNESSES, HarnessSpace
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.files.listing import find_tasks
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.task import Task


def _main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m lorimer.verl.dataset", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("tasks", type=Path, help="a folder of Harbor tasks")
    parser.add_argument("--out", type=Path, required=True, help="the .parquet file to write")
    parser.add_argument(
        "--harness",
        action="append",
        help="like S0T1O2C0W1, codex:compact or my.toml; repeat it for more "
        f"(default: the {len(TRAIN_HARNESSES)} white-box training harnesses)",
    )
    arguments = parser.parse_args(argv)

    try:
        _write_dataset(arguments.tasks, arguments.harness or TRAIN_HARNESSES, arguments.out)
    except (LorimerError, OSError) as error:
        print(f"lorimer: {error}", file=sys.stderr)
        return error.exit_code if isinstance(error, LorimerError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _write_dataset(folder: Path, harness_names: Sequence[str], out: Path) -> None:
    if out.suffix != ".parquet":
        raise InputError(f"{out} must end in .parquet, by which veRL knows the format")
    harnesses = list(dict.fromkeys(_parse_with_absolute_path(name) for name in harness_names))
    for harness in harnesses:
        HarnessSpace().check(harness.source)
    load_recipes(map(str, harnesses))  # A broken recipe is refused here, and not later on a GPU.

    tasks = _load_usable_tasks(folder, LiveProgress())
    rows = [
        {
            "data_source": harness.name,  # veRL reports validation by this column.
            "agent_name": "lorimer",
            "prompt": [{"role": "user", "content": task.instruction}],
            "extra_info": {"index": index, "task": str(task.folder.resolve()), "harness": str(harness)},
        }
        for index, (task, harness) in enumerate(product(tasks, harnesses))
    ]

    out.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), out)
    print(f"{format_count(len(rows), 'row')} in {out}, from {format_count(len(tasks), 'task')}")


def _parse_with_absolute_path(name: str) -> HarnessSpec:
    """Parse a harness's name. A recipe's path is made absolute, as veRL's workers may run elsewhere."""
    spec = HarnessSpec.parse(name)
    if not spec.is_file:
        return spec
    return replace(spec, source=str(Path(spec.source).expanduser().absolute()))


def _load_usable_tasks(path: Path, progress: Progress) -> list[Task]:
    folders = find_tasks(path)
    tasks = []
    for result in run_gate(folders, SandboxConfig(), progress):
        if not result.ok:
            progress.warn(f"skipped {result.task}: {'; '.join(result.problems)}")
            continue
        task = load_task(folders[result.task])
        tasks.append(task)
        if task.is_benchmark:
            progress.warn(f"{result.task} is from a benchmark, which should stay out of training data")

    if not tasks:
        raise InputError(f"no task in {path} passed the gate")
    return tasks


if __name__ == "__main__":
    sys.exit(_main())
