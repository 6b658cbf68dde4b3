import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from support.tasks import make_task


def dataset(folder, *arguments):
    command = [sys.executable, "-m", "lorimer.verl.dataset", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_each_sound_task_meets_each_harness_under_paths_that_work_anywhere(tmp_path):
    make_task(tmp_path / "tasks" / "good")
    make_task(tmp_path / "tasks" / "bad", {"solution/solve.sh": "#!/bin/bash\n"})
    (tmp_path / "mine.toml").write_text('format = 1\ncommand = "true"\n')
    harnesses = [f"--harness={name}" for name in ("codex:compact", "mine.toml", "Codex:compact")]
    result = dataset(tmp_path, "tasks", "--out", "new/rows.parquet", *harnesses)
    assert "skipped bad" in result.stderr
    rows = pq.read_table(tmp_path / "new/rows.parquet").to_pylist()
    task = str(tmp_path / "tasks" / "good")
    assert [(row["data_source"], row["extra_info"]) for row in rows] == [
        ("codex:compact", {"index": 0, "task": task, "harness": "codex:compact"}),
        ("mine.toml", {"index": 1, "task": task, "harness": str(tmp_path / "mine.toml")}),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "rows.txt"], "must end in .parquet"),
        (["--out", "rows.parquet", "--harness", "codx"], "did you mean codex"),
        (["--out", "rows.parquet", "--harness", "absent.toml"], "absent.toml"),
        (["--out", "rows.parquet"], "no task in tasks passed"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(tmp_path, arguments, message):
    make_task(tmp_path / "tasks" / "bad", {"solution/solve.sh": "#!/bin/bash\n"})
    result = dataset(tmp_path, "tasks", *arguments)
    assert (result.returncode, list(tmp_path.glob("rows.*"))) == (2, [])
    assert message in result.stderr
