"""Time what a run does with 50,000 rows and a shared file of 100 MB, from reading them to an episode."""

import asyncio
import csv
import json
import os
import random
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow
import pyarrow.parquet

from lorimer.config.whole import Config
from lorimer.pipeline.task_pool.opening import open_tasks
from lorimer.pipeline.task_pool.selection import select_tasks
from lorimer.sandbox.bubblewrap.sandboxes import BubblewrapSandboxes
from lorimer.store.folder import FolderStore
from lorimer.synthesis.gate.rows import check_row_environments
from lorimer.tasks.rows.settings import RowsConfig
from lorimer.tasks.sources.stored import StoredTasks
from lorimer.tasks.sources.stored_rows import StoredRows
from lorimer.tasks.task import Task

_ROWS = 50_000
_SHARED_BYTES = 100_000_000
_WORDS_PER_TEXT = 45
_EPISODES = 10
_MAX_SECONDS = 10


def main() -> None:
    seconds: dict[str, float] = {}

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        before = _read_cpu_seconds()
        yield
        seconds[name] = round(_read_cpu_seconds() - before, 2)
        print(f"{name}: {seconds[name]} s of CPU", flush=True)

    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        folder = Path(scratch)
        _write_inputs(folder)
        rows = RowsConfig(shared_files=str(folder / "shop.db"))
        config = Config(model="none", tasks=str(folder / "rows.jsonl"), rows=rows)
        for name in ("rows.csv", "rows.parquet", "rows.jsonl"):
            with timed(f"read {name}"), open_tasks(config, str(folder / name)) as source:
                assert source.count == _ROWS

        sandboxes = BubblewrapSandboxes(config.sandbox)
        store = FolderStore(str(folder / "run"))
        with open_tasks(config) as source:
            with timed("gate"):
                asyncio.run(check_row_environments(source.rows.values(), sandboxes))
            with timed("store"):
                StoredRows(store, StoredTasks(store)).keep(source.rows.values(), config.rows.prompt_field)
            with timed("split"):
                first = select_tasks(source.rows, [], config).train[0]
            digest = str(source.rows[first].row_digest)

        with timed("load from the store"):
            task = StoredRows(store, StoredTasks(store)).task(first, digest)
        with timed(f"open {_EPISODES} sandboxes"):
            asyncio.run(_open_sandboxes(sandboxes, task))
        stored_files = sum(path.is_file() for path in (folder / "run").rglob("*"))

    print(json.dumps({"name": "rows", "cpu_seconds": seconds, "stored_files": stored_files}))
    sys.exit(1 if max(seconds.values()) > _MAX_SECONDS else 0)


def _read_cpu_seconds() -> float:
    """Return the time of this process and its children, one of which reads Parquet."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def _write_inputs(folder: Path) -> None:
    rng = random.Random(0)
    words = [f"w{number:04}" for number in range(5000)]

    def make_text() -> str:
        return " ".join(rng.choices(words, k=_WORDS_PER_TEXT))

    rows = [{"prompt": make_text(), "answer": make_text()} for _ in range(_ROWS)]
    (folder / "shop.db").write_bytes(rng.randbytes(_SHARED_BYTES))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
    with (folder / "rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


async def _open_sandboxes(sandboxes: BubblewrapSandboxes, task: Task) -> None:
    for _ in range(_EPISODES):
        async with sandboxes.open(task) as sandbox:
            result = await sandbox.run("test -s shop.db", 30)
            assert result.exit_code == 0


if __name__ == "__main__":
    main()
