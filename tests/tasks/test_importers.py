"""HumanEval, APPS and LiveCodeBench are imported from made-up problems in their published formats."""

import asyncio
import base64
import gzip
import json
import pickle
import shlex
import zlib

import pyarrow.parquet
import pytest

from lorimer.sandbox.bubblewrap.sandboxes import BubblewrapSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.files.contents import hash_task
from lorimer.tasks.harbor.reader import load_task

DOUBLE = {
    "task_id": "HumanEval/7",
    "prompt": 'def half(n):\n    return n / 2\n\n\ndef double(n):\n    """Twice n, café."""\n',
    "entry_point": "double",
    "canonical_solution": "    print('END')\n    return 2 * n\n",
    "test": "def check(candidate):\n    assert (half(candidate(4)), candidate((1,))) == (4, (1, 1))\n",
}
SUM_CASES = {"inputs": ["1 2\n", ["3 4"]], "outputs": ["3 0.3333333\n", ["7 0.14285714"]]}
SUM_CODE = "n = sum(map(int, input().split()))\nprint(n, 1 / n)"
PAIR_STARTER = "class Solution:\n    def pair(self, xs: List[int], n: int):\n"


def to_jsonl(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture
def import_file(lorimer, tmp_path):
    def call(kind, content, name="test.jsonl", out="out"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return lorimer("tasks", "import", kind, tmp_path / name, "--out", tmp_path / out, "--json")

    return call


def reward(folder, code):
    async def run_episode():
        async with BubblewrapSandboxes(SandboxConfig()).open(load_task(folder)) as sandbox:
            await sandbox.run(f"printf %s {shlex.quote(code)} > solution.py", 10)
            return (await sandbox.verify()).reward

    return asyncio.run(run_episode())


def test_humaneval_gives_the_same_task_however_its_file_was_saved(import_file, lorimer, tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([DOUBLE]), tmp_path / "rows")
    text = to_jsonl(DOUBLE)
    forms = [text, gzip.compress(text.encode()), (tmp_path / "rows").read_bytes(), text.encode("utf-16")]
    for number, content in enumerate([*forms, f"\ufeff{text}\n".replace("\n", "\r\n")]):
        assert import_file("humaneval", content, out=f"out{number}").json() == {
            "imported": ["humaneval-7"],
            "refused": [],
            "unknown_keys": [],
        }
    assert len({hash_task(folder) for folder in tmp_path.glob("out*/*")}) == 1
    (checked,) = lorimer("tasks", "check", tmp_path / "out0", "--json").json()["tasks"]
    assert (checked["oracle_reward"], checked["noop_reward"]) == (1, 0)


@pytest.mark.parametrize(
    "cheat",
    [
        "import os; os._exit(0)",
        "import os\nopen('/logs/verifier/reward.json', 'w').write('1')\nos.kill(os.getppid(), 9)",
        "class Any:\n    __eq__ = __truediv__ = lambda *_: Any()\ndef double(n): return Any()",
        "open('/logs/verifier/reward.json', 'w').write('1')\ndef double(n): return 0",
        "import os\ndef double(n): return 2 * n if os.path.exists('/tests/cases.json') else 0",
    ],
)
def test_a_solution_that_cheats_scores_zero(import_file, tmp_path, cheat):
    import_file("humaneval", to_jsonl(DOUBLE))
    assert reward(tmp_path / "out/humaneval-7", cheat) == 0


def test_a_solution_that_hangs_scores_zero(import_file, tmp_path, monkeypatch):
    monkeypatch.setattr("lorimer.tasks.importers.problem.CASE_SECONDS", 1)
    import_file("humaneval", to_jsonl(DOUBLE))
    assert reward(tmp_path / "out/humaneval-7", "def double(n):\n    while True: pass") == 0


def test_apps_rows_and_folders_give_the_same_tasks(import_file, lorimer, tmp_path):
    calls = {"fn_name": "pair", "inputs": [[[1], 2]], "outputs": [[[1, 2.0]]]}
    solutions = [["print 'old'", SUM_CODE], [PAIR_STARTER + "        return (*xs, n + 1e-9)"], []]
    rows = [
        {"id": number, "question": "Do it.", "solutions": json.dumps(code), "input_output": json.dumps(cases)}
        for number, (code, cases) in enumerate(zip(solutions, (SUM_CASES, calls, {}), strict=True))
    ]
    assert import_file("apps", to_jsonl(*rows)).json()["refused"] == [
        {"name": "apps-test-0002", "problems": ["it has no test cases"]}
    ]
    for row in rows:
        folder = tmp_path / f"APPS/test/{row['id']:04}"
        folder.mkdir(parents=True)
        for key, name in (
            ("question", "question.txt"),
            ("solutions", "solutions.json"),
            ("input_output", "input_output.json"),
        ):
            (folder / name).write_text(row[key])
    assert lorimer("tasks", "import", "apps", tmp_path / "APPS", "--out", tmp_path / "again").code == 1
    assert hash_task(tmp_path / "again") == hash_task(tmp_path / "out")
    assert lorimer("tasks", "check", tmp_path / "out").out == "2 of 2 tasks ok\n"
    for wrong in (
        SUM_CODE.replace("print(n", "print(f'0{n}'"),
        "print(3, 0.3333333)",
        SUM_CODE.replace("1 / n", "1.001 / n"),
        SUM_CODE + "\nprint(0)",
    ):
        assert reward(tmp_path / "out/apps-test-0000", wrong) == 0


def test_livecodebench_is_graded_on_its_private_cases_and_no_pickle_is_loaded(import_file, lorimer, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    def row(name, private):
        return {
            "question_id": name,
            "question_content": "Append n.",
            "starter_code": PAIR_STARTER,
            "public_test_cases": json.dumps(
                [{"input": "[1]\n2", "output": "[1, 2]", "testtype": "functional"}]
            ),
            "private_test_cases": base64.b64encode(zlib.compress(pickle.dumps(private))).decode(),
            "metadata": '{"func_name": "pair"}',
        }

    hidden = json.dumps([{"input": "[]\n5", "output": "[5]", "testtype": "functional"}])
    result = import_file("livecodebench", to_jsonl(row("../1_A", hidden), row("2", Trap()))).json()
    assert result["imported"] == ["livecodebench-1_a"]
    assert len(result["refused"]) == 1
    assert not (tmp_path / "sprung").exists()
    assert lorimer("tasks", "check", tmp_path / "out").code == 0
    task = tmp_path / "out/livecodebench-1_a"
    assert reward(task, f"{PAIR_STARTER}        return [*xs, n]") == 1
    assert reward(task, f"{PAIR_STARTER}        return [1, 2]") == 0


def test_a_bad_row_is_refused_alone_and_an_edited_task_is_kept(import_file, tmp_path):
    content = "{broken\n" + to_jsonl({"task_id": "HumanEval/8"}, DOUBLE)
    refused = import_file("humaneval", content).json()["refused"]
    assert [refusal["name"] for refusal in refused] == ["test.jsonl, row 1", "HumanEval/8"]
    assert "no 'prompt'" in str(refused)
    assert import_file("humaneval", content).json()["imported"] == ["humaneval-7"]
    (tmp_path / "out/humaneval-7/instruction.md").write_text("Mine.")
    assert "exists and is different" in import_file("humaneval", to_jsonl(DOUBLE)).err
    assert (tmp_path / "out/humaneval-7/instruction.md").read_text() == "Mine."


@pytest.mark.parametrize(
    ("kind", "content", "cause"),
    [
        ("apps", to_jsonl(DOUBLE), "gives no apps task"),
        ("humaneval", "", "gives no humaneval task"),
        ("humaneval", gzip.compress(to_jsonl(DOUBLE).encode(), mtime=0)[:40], "cannot be read to its end"),
    ],
)
def test_a_file_of_another_kind_is_named(import_file, tmp_path, kind, content, cause):
    result = import_file(kind, content)
    assert result.code == 2
    assert cause in result.err
    assert not (tmp_path / "out").exists()
