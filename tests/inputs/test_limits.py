"""Each example is just over its limit, or the limit is lowered, so that a failing guard does no harm."""

import base64
import gzip
import json
import os
import pickle
import subprocess
import sys
import time
import tracemalloc
import zlib
from contextlib import contextmanager

import pyarrow
import pyarrow.parquet
import pytest

from lorimer.config.loading import build_config, load_config
from lorimer.core import input_limits
from lorimer.core.errors import InputError, TaskError
from lorimer.curriculum.seed_file import read_seeds
from lorimer.harness.recipes.recipe import STOCK
from lorimer.harness.recipes.recipe_file import read_recipe
from lorimer.harness.whitebox.space_file import read_space
from lorimer.store.locations import open_store, read_file
from lorimer.tasks.docker.image import read_image
from lorimer.tasks.files.diff import diff_tasks
from lorimer.tasks.files.listing import find_tasks
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.importers.importing import import_tasks
from lorimer.tasks.lineage import read_lineage
from lorimer.tasks.sources.seeds import open_seed_tasks
from support.repositories import commit, git, noise
from support.tasks import make_task

MIB = 1 << 20
COMPOSE = "environment/compose.yaml"
LINE = '{"image": "a", "instruction": "Go.", "test": "true"}\n'
DEEP = "[" * 5000 + "]" * 5000


@contextmanager
def refused(cause, kind=InputError, most_bytes=8 * MIB):
    tracemalloc.start()
    try:
        with pytest.raises(kind, match=cause):
            yield
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()


def hollow(file, size):
    file.touch()
    os.truncate(file, size)
    return file


def doubling(first, each, times):
    return first + "".join(each.format(this=at + 1, last=at) for at in range(times))


@pytest.mark.parametrize(
    ("read", "limit"),
    [
        (load_config, 1),
        (lambda file: read_recipe(str(file), STOCK), 1),
        (lambda file: read_space(str(file)), 1),
        (read_seeds, 32),
    ],
)
def test_a_large_file_is_refused_unread(tmp_path, read, limit):
    with refused(f"big has .* over the limit of {limit} MiB"):
        read(hollow(tmp_path / "big", 33 * MIB))


@pytest.mark.parametrize(
    "name",
    [
        *("task.toml", "instruction.md", "lineage.json", "tests/test.sh", "solution/solve.sh"),
        *(COMPOSE, "environment/Dockerfile", "environment/.dockerignore"),
    ],
)
def test_a_large_file_of_a_task_is_refused_unread(tmp_path, name):
    hollow(make_task(tmp_path) / name, 33 * MIB)
    with refused(f"{name} has .* over the limit", TaskError):
        read_image(load_task(tmp_path))
        read_lineage(tmp_path)


def test_a_file_in_s3_is_held_to_its_limit(s3):
    for name, data in {"empty": b"", "full": b"a" * MIB, "over": b"a" * (MIB + 1)}.items():
        open_store(s3).write(name, data)
    assert [len(read_file(f"{s3}/{name}", MIB)) for name in ("empty", "full")] == [0, MIB]
    with refused("over has 1,048,577 bytes, over the limit of 1 MiB", most_bytes=MIB):
        read_space(f"{s3}/over")
    with refused("gone: No such file"):
        read_file(f"{s3}/gone")


TASKS = {
    "arrays": ("task.toml", f"a = {DEEP}", "nested over 64"),
    "few-arrays": ("task.toml", f"a = {'[' * 64}{']' * 64}", "nested over 64"),
    "dotted-key": ("task.toml", "a." * 3000 + "a = 1", "nested over 64"),
    "quoted-key": ("task.toml", "'a' . \"b\"." * 1500 + "a = 1", "nested over 64"),
    "digits": ("task.toml", "a = " + "9" * 5000, "not valid TOML"),
    "memory": ("task.toml", f"environment.memory = '{'9' * 400}G'", "environment.memory"),
    "infinity": ("task.toml", "agent.timeout_sec = inf", "finite"),
    "steps": ("task.toml", "[[steps]]\nname = 'a'\n" * 201, "at most 200"),
    "yaml": (COMPOSE, f"a: {DEEP}", "nested over 64"),
    "aliases": (COMPOSE, doubling("a0: &a0 x\n", "a{this}: &a{this} [*a{last}, *a{last}]\n", 20), "aliases"),
    "merges": (
        COMPOSE,
        doubling("a0: &a0 {x: 1}\n", "a{this}: &a{this} {{<<: [*a{last}, *a{last}]}}\n", 18),
        "aliases stand for over 1 MiB",
    ),
    "own-alias": (COMPOSE, "services: &a {b: *a}", "holds itself"),
    "variables": ("environment/Dockerfile", "FROM a\nENV A=a\n" + "ENV A=$A$A\n" * 24, "over 1 MiB"),
    "lineage": ("lineage.json", DEEP, "nested too deeply"),
    "folders": ("a/" * 65 + "file", "", "nested over 64"),
}


@pytest.mark.parametrize(("name", "text", "cause"), TASKS.values(), ids=TASKS)
def test_a_small_task_cannot_stand_for_a_vast_one(tmp_path, name, text, cause):
    make_task(tmp_path, {name: text})
    with refused(cause, TaskError):
        read_image(load_task(tmp_path))
        read_lineage(tmp_path)


@pytest.mark.parametrize(
    ("limit", "files", "cause"),
    [
        ("TASK_ENTRIES", {f"__pycache__/{at}": "" for at in range(100)}, "holds over 100 files"),
        ("TASK_ENTRIES", {"environment/Dockerfile": "FROM debian\n" + "COPY . a\n" * 60}, "copies over 100"),
        ("TASK_BYTES", {}, "holds over .* MiB"),
    ],
)
def test_a_task_with_too_much_in_it_is_refused(tmp_path, monkeypatch, limit, files, cause):
    monkeypatch.setattr(input_limits, limit, 100)
    with refused(cause, TaskError):
        read_image(load_task(make_task(tmp_path, files)))


def test_a_task_over_a_limit_does_not_stop_the_others(tmp_path):
    make_task(tmp_path / "good")
    make_task(tmp_path / "deep", {"a/" * 65 + "file": ""})
    with open_seed_tasks(str(tmp_path)) as seeds:
        assert list(seeds.folders) == ["deep", "good"] and seeds.fingerprint


@pytest.mark.parametrize("kind", ["harbor", "apps", "jsonl"])
def test_a_search_ends_in_a_deep_or_crowded_folder(tmp_path, monkeypatch, kind):
    (tmp_path / "in" / ("a/" * 65)).mkdir(parents=True)
    with refused("in has folders nested over 64"):
        import_tasks(kind, tmp_path / "in", tmp_path / "out")
    monkeypatch.setattr(input_limits, "COUNT", 10)
    with refused("in holds over 10 files"):
        import_tasks(kind, tmp_path / "in", tmp_path / "out")


def test_loops_of_links_end(tmp_path):
    task = make_task(tmp_path / "task", {COMPOSE: "services: {db: {build: loop}}"})
    for link, target in {"again": ".", "loop": "loop", "task/environment/loop": "loop"}.items():
        (tmp_path / link).symlink_to(target)
    assert find_tasks(tmp_path) == {"task": task}
    with refused("neither an image nor a Dockerfile", TaskError):
        load_task(task)


def test_a_diff_does_not_hold_a_large_file(tmp_path):
    for side, end in {"before": b"a", "after": b"b"}.items():
        hollow(make_task(tmp_path / side) / "same", MIB)
        with hollow(tmp_path / side / "data", MIB).open("ab") as file:
            file.write(end)
    tracemalloc.start()
    text = diff_tasks(tmp_path / "before", tmp_path / "after")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert text == "=== data\n… binary or large: 1,048,577 bytes, then 1,048,577" and peak < MIB


ROWS = {
    "endless-line": (b"a" * 16 * MIB, "a line of over 1 MiB"),
    "gzip": (gzip.compress(b" " * 100_000 + b"\n") * 160, "over 200 times its size"),
    "rows": (LINE.encode() * 101, "over 100 rows"),
    "nesting": (f'{{"a": {DEEP}}}'.encode(), "nested too deeply"),
}


@pytest.mark.parametrize(("data", "cause"), ROWS.values(), ids=ROWS)
def test_a_file_of_tasks_is_refused_before_any_is_written(tmp_path, monkeypatch, data, cause):
    monkeypatch.setattr(input_limits, "TEXT_BYTES", MIB)
    monkeypatch.setattr(input_limits, "COUNT", 100)
    (tmp_path / "in.jsonl").write_bytes(data)
    with refused(f"in.jsonl.*{cause}"):
        import_tasks("jsonl", tmp_path / "in.jsonl", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_packed_cases_are_not_unpacked_beyond_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(input_limits, "WHOLE_FILE_BYTES", MIB)
    cases = base64.b64encode(zlib.compress(pickle.dumps(" " * 16 * MIB))).decode()
    row = {"question_id": 1, "public_test_cases": "[]", "private_test_cases": cases}
    (tmp_path / "in.jsonl").write_text(json.dumps(row))
    with refused("at most 1 MiB"):
        import_tasks("livecodebench", tmp_path / "in.jsonl", tmp_path / "out")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (DEEP, "nested too deeply"),
        ("task,attempts,passes\na,1,1\nb,1,1\nc,1,1", "over 2 tasks"),
        (f"task,attempts,passes\na,{'9' * 400},1", "line 2: attempts and cost can be"),
    ],
    ids=["nesting", "rows", "attempts"],
)
def test_a_table_of_pass_rates_has_limits(tmp_path, monkeypatch, text, cause):
    monkeypatch.setattr(input_limits, "COUNT", 2)
    (tmp_path / "rates").write_text(text)
    with refused(cause):
        read_seeds(tmp_path / "rates")


@pytest.mark.parametrize(
    "key",
    [
        *("rounds", "builtin.count", "builtin.held_out", "evaluation.episodes", "curriculum.probes"),
        *("warm_start.demonstrations", "episode.concurrency", "episode.cache_tokens", "engine.replicas"),
    ],
)
def test_a_huge_count_is_refused_by_its_key(key):
    with refused(f"{key} .*less than or equal to"):
        build_config({"model": "a"}, "run.toml", [f"{key}=1000000000"])


def test_a_deep_override_is_refused_in_a_short_message():
    with refused(r"^run.toml: rounds .{,300}$"):
        build_config({"model": "a"}, "run.toml", [f"rounds={DEEP}"])


def repeated(text, times):
    return pyarrow.DictionaryArray.from_arrays(pyarrow.array([0] * times, pyarrow.int32()), [text])


# A process's peak starts at its parent's, so a small parent measures it. It prints kilobytes.
PEAK_OF_AN_IMPORT = """import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "lorimer", "tasks", "import", "swe", sys.argv[1], "--out", sys.argv[2]])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""
PARQUET = {
    "long-text": lambda: pyarrow.array(["a" * 2 * MIB]),
    "repeated-text": lambda: repeated("a" * 100_000, 200),
    "repeated-in-a-list": lambda: pyarrow.ListArray.from_arrays([0, 200], repeated("a" * 100_000, 200)),
    "long-list": lambda: pyarrow.ListArray.from_arrays([0, MIB], pyarrow.repeat(0, MIB)),
}


@pytest.mark.parametrize("column", PARQUET.values(), ids=PARQUET)
def test_a_small_parquet_file_cannot_stand_for_a_vast_one(tmp_path, monkeypatch, column):
    monkeypatch.setattr(input_limits, "TEXT_BYTES", MIB)
    file = tmp_path / "in.parquet"
    options = {"compression": "zstd", "store_schema": False, "write_statistics": False}
    pyarrow.parquet.write_table(pyarrow.table({"prompt": column()}), file, **options)
    assert file.stat().st_size < 2000
    with refused("in.parquet unpacks to over 1,000 times its size"):
        import_tasks("humaneval", file, tmp_path / "out")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (pyarrow.binary(), {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
        (pyarrow.binary(100_000), {}),
    ],
    ids=["shared-prefixes", "fixed-length"],
)
def test_one_parquet_row_cannot_fill_the_memory(tmp_path, kind, options):
    """Its metadata counts 100 kB, and the row holds 300 MB."""
    row = pyarrow.ListArray.from_arrays([0, 3000], pyarrow.array([b"a" * 100_000] * 3000, kind))
    file = tmp_path / "in.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"prompt": row}), file, compression="zstd", **options)
    command = [sys.executable, "-c", PEAK_OF_AN_IMPORT, file, tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "unpacks to over 1,000 times its size" in result.stderr
    assert int(result.stdout) << 10 < 450 * MIB


@pytest.mark.parametrize(
    ("line", "rules"),
    [
        ("COPY " + "**/" * 10 + "gone /a", ""),
        ("COPY " + "*a" * 30 + "b /a", ""),
        ("COPY gone /a", "*a" * 7 + "*b"),
    ],
)
def test_wildcards_are_matched_quickly(tmp_path, line, rules):
    files = {
        "Dockerfile": f"FROM a\nCOPY . /b\n{line}",
        ".dockerignore": rules,
        "a" * 50: "",
        "d/" * 14 + "a": "",
    }
    task = load_task(make_task(tmp_path, {f"environment/{name}": text for name, text in files.items()}))
    started = time.process_time()
    with pytest.raises(TaskError, match="which is not in environment/"):
        read_image(task)
    assert time.process_time() - started < 0.5


def test_a_repository_is_not_fetched_beyond_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(input_limits, "FETCHED_BYTES", MIB)
    commit(tmp_path, "Add data", noise(1, 2 * MIB))
    monkeypatch.setattr("lorimer.tasks.sources.git.check_tree_size", None)  # The fetch itself must stop.
    with pytest.raises(InputError, match="holds over 1 MiB"), open_seed_tasks(f"file://{tmp_path}"):
        pass


def test_a_small_repository_cannot_stand_for_a_vast_tree(tmp_path, monkeypatch):
    monkeypatch.setattr(input_limits, "FETCHED_FILES", 100)
    commit(tmp_path, "Start", {"task.toml": ""})
    tree = git(tmp_path, "rev-parse", "HEAD^{tree}")
    for _ in range(8):
        listing = "".join(f"040000 tree {tree}\t{name}\n" for name in "ab")
        tree = subprocess.check_output(["git", "mktree"], input=listing, cwd=tmp_path, text=True).strip()
    git(tmp_path, "update-ref", "HEAD", git(tmp_path, "commit-tree", "-m", "Double", tree))
    with pytest.raises(InputError, match="holds over 100 files"), open_seed_tasks(f"file://{tmp_path}"):
        pass


def test_a_folder_in_s3_is_measured_before_it_is_fetched(s3, lorimer, tmp_path, monkeypatch):
    monkeypatch.setattr(input_limits, "FETCHED_BYTES", MIB)
    for name in ("task.toml", "instruction.md"):
        open_store(s3).write(f"task/{name}", b" " * MIB)
    with pytest.raises(InputError, match="holds over 1 MiB"), open_seed_tasks(s3):
        pass
    assert "holds over 1 MiB" in lorimer("tasks", "import", "harbor", s3, "--out", tmp_path).err


def test_only_apps_may_hold_very_long_numbers(tmp_path):
    cases = '{"fn_name": "f", "inputs": [[1]], "outputs": [' + "9" * 5000 + "]}"
    (tmp_path / "test.jsonl").write_text(json.dumps({"id": 1, "question": "Count.", "input_output": cases}))
    assert import_tasks("apps", tmp_path / "test.jsonl", tmp_path / "out", most=1).imported
    with refused("not valid TOML", TaskError):
        load_task(make_task(tmp_path / "task", {"task.toml": "metadata.a = " + "9" * 5000}))


@pytest.mark.parametrize(
    ("lines", "rules", "cause"),
    [
        ("COPY data /a\n" * 5, "", "copies over 4 MiB"),
        ("COPY gone* empty /a/\n" * 201, "", "over 200 wildcards"),
        ("COPY empty /a", "gone\n" * 2001, "over 2,000 rules"),
    ],
    ids=["bytes", "wildcards", "rules"],
)
def test_a_dockerfile_cannot_multiply_its_files(tmp_path, monkeypatch, lines, rules, cause):
    monkeypatch.setattr(input_limits, "TASK_BYTES", 4 * MIB)
    files = {"Dockerfile": f"FROM a\n{lines}", ".dockerignore": rules, "data": "a" * MIB, "empty": ""}
    with refused(cause, TaskError):
        read_image(
            load_task(make_task(tmp_path, {f"environment/{name}": one for name, one in files.items()}))
        )
