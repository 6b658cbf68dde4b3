"""What every command does with its --out."""

import json

import pyarrow.parquet
import pytest

from lorimer.rollout.episode import EpisodeRunner
from support.runs import read_json
from support.tasks import make_task
from support.writers import endpoint


@pytest.fixture
def evaluation(tmp_path):
    """The words of an evaluation with four episodes."""
    for name in "ab":
        make_task(tmp_path / "tasks" / name, {"instruction.md": f"Create the file done, {name}."})
    with endpoint(lambda request: "Done") as server:
        url = f"http://127.0.0.1:{server.server_port}/v1"
        words = ["eval", "--model=big", f"--endpoint={url}", "--harness=S0T0O0C0W0", "--attempts=2"]
        yield [*words, "--tasks", tmp_path / "tasks", "--set=episode.concurrency=1"]


@pytest.mark.parametrize("place", ["folder", "s3"])
def test_an_interrupted_evaluation_runs_only_the_other_episodes(
    lorimer, evaluation, tmp_path, monkeypatch, request, place
):
    out = request.getfixturevalue("s3") if place == "s3" else tmp_path / "out"
    run_episode = EpisodeRunner.run
    started = []

    async def stop_at_the_fourth(runner, assignment):
        started.append(assignment)
        if len(started) == 4:
            raise KeyboardInterrupt
        return await run_episode(runner, assignment)

    monkeypatch.setattr(EpisodeRunner, "run", stop_at_the_fourth)
    assert lorimer(*evaluation, "--out", out).code == 130
    other = lorimer(*evaluation, "--out", out, "--model=small", "--set=episode.temperature=0.1")
    assert other.code == 2 and "differs in its model and episode.temperature" in other.err
    result = lorimer(*evaluation, "--out", out, "--set=episode.concurrency=2", "--json")
    assert result.json()["evaluations"][0]["episodes"] == 4
    assert len(started) == 5 and started[4].seed == started[3].seed
    assert lorimer("report", out).code == 0


def test_an_evaluation_is_exported(lorimer, evaluation, tmp_path):
    out = tmp_path / "out"
    assert lorimer(*evaluation, "--out", out).code == 0
    assert read_json(out / "summary.json")["evaluations"][0]["episodes"] == 4
    assert lorimer("export", out, "--format=parquet", "--out", tmp_path / "all.parquet").code == 0
    rows = pyarrow.parquet.read_table(tmp_path / "all.parquet").to_pylist()
    assert [(row["kind"], row["task"]) for row in rows] == [("evaluation", name) for name in "aabb"]
    for taken in ("all.parquet", "missing/../all.parquet"):
        assert "exists" in lorimer("export", out, "--format=parquet", "--out", tmp_path / taken).err
    assert lorimer("export", out, "--format=atif", "--out", tmp_path / "atif").code == 0
    models = [json.loads(file.read_text())["agent"]["model_name"] for file in (tmp_path / "atif").iterdir()]
    assert models == ["big"] * 4


@pytest.mark.parametrize(
    "command",
    [
        "run examples/quickstart.toml --set=model=./missing --out",
        "eval --model=./missing --tasks=missing --harness=S0T0O0C0W0 --out",
        "export missing --format=atif --out",
        "compile --target=argo --out",
        "tasks generate --count=1 --out",
        "tasks import jsonl missing --out",
        "tasks rewrite missing --action=reduce --out",
        "init",
    ],
)
def test_an_unwritable_out_is_refused_before_anything_is_read(lorimer, tmp_path, command):
    (tmp_path / "file").touch()  # not even root can write below a file
    result = lorimer(*command.split(), tmp_path / "file/folder/out")
    assert result.code == 2 and f"cannot write to {tmp_path}/file" in result.err


def test_compile_replaces_only_what_it_wrote(lorimer, tmp_path):
    out = tmp_path / "pipeline.yaml"
    for _ in range(2):
        assert lorimer("compile", "--target=argo", "--out", out).code == 0
    edited = out.read_text().replace("kind:", "# mine\nkind:", 1)
    out.write_text(edited)
    assert lorimer("compile", "--target=argo", "--out", out).code == 2
    assert out.read_text() == edited
