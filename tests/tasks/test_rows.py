"""Rows of JSON Lines, CSV and Parquet: how they are read, named and split, and what their sandbox holds."""

import asyncio
import datetime
import json
import shutil
from decimal import Decimal
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lorimer.api.pipelines import PendingSubmission, PipelineOptions
from lorimer.config.loading import build_config
from lorimer.config.whole import Config
from lorimer.core.errors import InfrastructureError, InputError, TaskError
from lorimer.core.progress import Progress
from lorimer.core.records.tasks import PoolTask
from lorimer.deploy.uploads import upload_inputs
from lorimer.pipeline.stages.synthesis import _list_missing_tasks
from lorimer.pipeline.task_pool.holding_out import assign_splits
from lorimer.pipeline.task_pool.opening import open_tasks
from lorimer.reward.verifier import VerifierReward
from lorimer.sandbox.bubblewrap.sandboxes import BubblewrapSandboxes
from lorimer.sandbox.container.archives import pack_copies
from lorimer.sandbox.settings import SandboxConfig
from lorimer.store.folder import FolderStore
from lorimer.synthesis.gate.rows import check_row_environments
from lorimer.tasks.docker.image import read_unbuilt_image
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.rows.row_set import make_row_entry
from support.rows import make_questions, write_rows
from support.tasks import make_task

ROWS = [
    {"id": "a", "prompt": 'Say "é", then;\nstop.', "answer": "007"},
    {"id": "b", "prompt": "Two", "answer": ""},
]


def configure(file, **settings):
    return Config.model_validate({"model": "m", "tasks": str(file), "reward": {"match": "exact"}} | settings)


def read(file, **settings):
    with open_tasks(configure(file, **settings)) as source:
        return source


def read_one(tmp_path, row):
    (task,) = read(write_rows(tmp_path / "rows.jsonl", [row])).rows.values()
    return task


def list_digests(source):
    return {name: task.row_digest for name, task in source.rows.items()}


@pytest.mark.parametrize(
    ("name", "encoding", "text"),
    [
        ("a.csv", "utf-8", 'id,prompt,answer\na,"Say ""é"", then;\nstop.",007\nb,Two,\n'),
        ("a.CSV", "utf-8-sig", 'id;prompt;answer;\r\na;"Say ""é"", then;\r\nstop.";007;\r\nb;Two\r\n;;;\r\n'),
        (
            "a.csv",
            "utf-8",
            'sep=;\nMy questions;;\n\nid; prompt ;answer\nb;Two;\na;"Say ""é"", then;\nstop.";007',
        ),
        ("a.tsv", "utf-16", 'id\tprompt\tanswer\r\na\t"Say ""é"", then;\nstop."\t007\r\nb\tTwo\t\r\n'),
    ],
)
def test_csv_gives_the_same_tasks_as_json_lines(tmp_path, name, encoding, text):
    (tmp_path / name).write_bytes(text.encode(encoding))
    source = read(tmp_path / name)
    assert [task.metadata for task in source.rows.values()] == ROWS
    assert source.rows["a"].instruction == ROWS[0]["prompt"]
    assert not source.rows["a"].has_tests
    assert source.fingerprint == read(write_rows(tmp_path / "b.jsonl", ROWS)).fingerprint


def test_parquet_values_become_plain_json(tmp_path):
    columns = {
        "prompt": [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1+1?"}]],
        "reward_model": [{"ground_truth": Decimal("0.10"), "days": [datetime.date(2024, 2, 1)]}],
        "at": [datetime.datetime(2024, 2, 1, 3, 4, tzinfo=datetime.UTC)],
        "took": [datetime.timedelta(minutes=2)],
        "blobs": [[b"text", b"\xff\x00"]],
        "weights": [[float("nan"), float("inf"), 0.5]],
        "counts": pa.array([[("x", 1)]], pa.map_(pa.string(), pa.int64())),
    }
    pq.write_table(pa.table(columns), tmp_path / "rows.parquet")
    (task,) = read(tmp_path / "rows.parquet").rows.values()
    assert task.instruction == "Be brief.\n\n1+1?"
    assert task.metadata == {
        "prompt": columns["prompt"][0],
        "reward_model": {"ground_truth": "0.10", "days": ["2024-02-01"]},
        "at": "2024-02-01T03:04:00+00:00",
        "took": 120,
        "blobs": ["text", "/wA="],
        "weights": [None, "inf", 0.5],
        "counts": {"x": 1},
    }


def message(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    ("prompt", "instruction"),
    [
        ([message("user", [{"type": "text", "text": "Hi"}])], "Hi"),
        (str([message("user", "It's 1")]), "It's 1"),
        (json.dumps([message("user", "Hi")]), "Hi"),
        ("[1, 2] is a list", "[1, 2] is a list"),
        (
            [message("user", "1"), message("assistant", "2"), message("user", "3")],
            "User: 1\n\nAssistant: 2\n\nUser: 3",
        ),
    ],
)
def test_a_prompt_may_be_chat_messages(tmp_path, prompt, instruction):
    assert read_one(tmp_path, {"prompt": prompt}).instruction == instruction


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (" ", "missing or empty"),
        (None, "missing or empty"),
        ([message("user", "1+1?"), message("assistant", "2")], "could show the agent the answer"),
        ([message("user", [{"type": "image"}])], "such as an image"),
        (["Hi"], "a role and a content"),
        ("\ud83d", "half of a surrogate pair"),
    ],
)
def test_a_row_without_a_usable_prompt_is_skipped_by_its_line(tmp_path, prompt, cause):
    source = read(write_rows(tmp_path / "rows.jsonl", [{"prompt": "Fine"}, {"prompt": prompt}]))
    (refused,) = source.refused
    assert (source.count, refused.name) == (1, "rows.jsonl, line 2")
    assert cause in refused.problems[0]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": \n', "line 3: not valid JSON"),
        (
            "a.jsonl",
            b'{"question": "a", "answer": 1}',
            "its fields are question, answer. Set rows.prompt_field",
        ),
        ("a.jsonl", b"\n", "holds no row"),
        ("a.csv", b"question;answer\na;b", "its fields are question, answer"),
        ("a.csv", b'prompt,answer\n"a\nb",1\nc, d,2\n', "line 4: it has more cells"),
        ("a.csv", b'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: a quote is not closed"),
        ("a.csv", b"prompt,answer,answer\na,1,2", "two columns are called answer"),
        ("a.csv", b"prompt\ncaf\xe9", "line 2 has the byte 0xE9"),
        ("a.xlsx", b"PK", "save a file of tasks as .jsonl"),
    ],
)
def test_a_malformed_file_is_refused_with_its_line(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=cause):
        assert read(tmp_path / name).count


def test_another_field_may_hold_the_prompt(tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [{"question": "Why?", "image": "cat.png"}])
    (task,) = read(file, rows={"prompt_field": "question"}).rows.values()
    assert task.instruction == "Why?"


def test_reordering_and_adding_rows_changes_no_name_digest_or_split(tmp_path):
    rows = make_questions(60)
    few = read(write_rows(tmp_path / "few.jsonl", rows[:40]))
    more = read(write_rows(tmp_path / "more.jsonl", [row | {"note": None} for row in reversed(rows)]))
    assert list_digests(few).items() < list_digests(more).items()

    held_out = set(assign_splits(few.rows, configure("x")).held_out)
    assert 3 < len(held_out) < 20
    assert held_out == set(assign_splits(more.rows, configure("x")).held_out) & few.rows.keys()


def test_rows_are_named_by_id_or_name_and_none_is_lost(tmp_path):
    rows = [{"ID": 0}, {"name": "Ünï 2"}, {"id": "c++"}, {"id": "c#"}, {"id": "../x"}, {}]
    rows = [row | {"prompt": f"Question {index}"} for index, row in enumerate(rows)]
    source = read(write_rows(tmp_path / "rows.jsonl", [*rows, rows[0]]))
    assert [name.rpartition("-")[0] or name for name in source.rows] == ["0", "c", "c", "row", "x", "ünï"]
    assert source.notices == ["rows.jsonl: left out 1 row that an earlier row equals, such as line 7"]


def test_rows_that_ask_the_same_are_never_on_both_sides(tmp_path):
    rows = [{"id": f"a{index}", "prompt": f"What is {index} + 1?"} for index in range(30)]
    rows += [{"id": f"b{index}", "prompt": f"what is {index}+1", "split": None} for index in range(30)]
    split = assign_splits(read(write_rows(tmp_path / "rows.jsonl", rows)).rows, configure("x"))
    firsts = {name[1:] for name in split.held_out if name.startswith("a")}
    assert firsts == {name[1:] for name in split.held_out if name.startswith("b")}
    assert firsts
    assert not split.skipped


def test_a_training_row_gives_way_to_a_held_out_one_with_its_prompt(tmp_path):
    lines = ["id,Prompt,Split,group", "a,Same,,g", "b,same,test,h", "c,Other,,h", "d,Third,,", "e,Fourth,,"]
    (tmp_path / "rows.csv").write_text("\n".join(lines))
    split = assign_splits(read(tmp_path / "rows.csv").rows, configure("x"))
    assert split.held_out == ["b", "c"]
    assert [(task.name, task.problems) for task in split.skipped] == [
        ("a", ["it would be trained on, but its prompt has been held out (line 2)"])
    ]


def test_rows_that_are_numbered_anew_keep_their_split(tmp_path):
    def split(rows, remembered):
        numbered = [row | {"id": number} for number, row in enumerate(rows)]
        tasks = read(write_rows(tmp_path / "rows.jsonl", numbered)).rows
        assignment = assign_splits(tasks, configure("x"), remembered)
        assert not assignment.skipped
        return {tasks[name].metadata["answer"] for name in assignment.held_out}, assignment.split_by_key

    rows = make_questions(40)
    held_out, remembered = split(rows, {})
    still_held_out, remembered = split(rows[::-1], remembered)
    assert still_held_out == held_out

    reworded = [row | {"prompt": f"Tell me: {row['prompt']}"} for row in rows[::-1]]
    assert split(reworded, remembered)[0] == held_out


def test_folders_without_tests_overlap_only_if_one_holds_the_others_question(tmp_path):
    question = "How many of the orders that customers placed in the online shop last spring were {}?"
    folders = {
        "held": (question.format("refunded"), "held-out"),
        "other": (question.format("shipped"), "train"),
        "hinted": (question.format("refunded") + " Use SQL.", "train"),
    }
    tasks = {}
    for name, (instruction, split) in folders.items():
        files = {"instruction.md": instruction, "task.toml": f'metadata.split = "{split}"'}
        files |= {"tests/test.sh": None, "solution/solve.sh": None}
        tasks[name] = load_task(make_task(tmp_path / name, files))
    assert [task.name for task in assign_splits(tasks, configure("x")).skipped] == ["hinted"]


def test_an_interrupted_synthesis_takes_no_row_for_a_lost_rewrite(tmp_path):
    rewrite = PoolTask(name="rewrite", digest="0" * 20)
    pool = [make_row_entry("row", read_one(tmp_path, ROWS[0])), rewrite]
    run = SimpleNamespace(store=FolderStore(str(tmp_path / "run")), load_pool=lambda number: pool)
    assert _list_missing_tasks(run, 1) == [rewrite]


@pytest.mark.parametrize(
    ("fault", "raised"), [(TaskError, InputError), (InfrastructureError, InfrastructureError)]
)
def test_the_gate_blames_the_user_only_for_what_another_try_cannot_mend(tmp_path, fault, raised):
    class Failing(BubblewrapSandboxes):
        def open(self, task, recipe=None):
            raise fault("no pod")

    with open_tasks(configure(write_rows(tmp_path / "rows.jsonl", ROWS))) as source:
        checking = check_row_environments(source.rows.values(), Failing(SandboxConfig()))
        with pytest.raises(raised, match="sandbox does not start: no pod"):
            asyncio.run(checking)


@pytest.fixture
def shared(tmp_path):
    """Return a file of rows, and a folder that they share."""
    (tmp_path / "data/sub").mkdir(parents=True)
    (tmp_path / "data/sub/db").write_text("clean\n")
    return write_rows(tmp_path / "rows.jsonl", [{"prompt": "Look.", "answer": "zebra-42"}]), tmp_path / "data"


def test_each_episode_gets_its_own_files_and_nothing_of_its_row(shared):
    file, data = shared
    outputs = []

    async def spoil(sandbox, step):
        search = "grep -rls zebra-42 / /proc/self/environ --exclude-dir={usr,lib,lib64,bin,sbin,proc,dev,etc}"
        result = await sandbox.run(f"pwd; ls; cat sub/db; echo spoilt > sub/db; {search}", 30)
        outputs.append(result.output)

    with open_tasks(configure(file, rows={"shared_files": str(data)})) as source:
        (task,) = source.rows.values()
        verifier = VerifierReward(BubblewrapSandboxes(SandboxConfig()))
        grades = [asyncio.run(verifier.grade(task, spoil)) for _ in range(2)]
    assert outputs == ["/app\nsub\nclean\n"] * 2
    assert (data / "sub/db").read_text() == "clean\n"
    assert [(grade.reward, grade.problem) for grade in grades] == [(None, "")] * 2


def test_shared_files_may_not_hold_the_rows_or_the_reward(shared, tmp_path):
    file, data = shared
    with pytest.raises(InputError, match=r"rows\.jsonl is the same as rows\.jsonl"):
        read(file, rows={"shared_files": str(tmp_path)})

    (tmp_path / "reward.py").write_text("def score(episode): return 1")
    shutil.copy(tmp_path / "reward.py", data / "sub/old.py")
    with pytest.raises(InputError, match=r"old\.py is the same as reward\.py"):
        read(file, rows={"shared_files": str(data)}, reward={"function": f"{tmp_path}/reward.py:score"})


def test_a_digest_follows_the_shared_files_but_not_their_place(shared, tmp_path):
    file, data = shared
    before = read(file, rows={"shared_files": str(data)}).fingerprint
    moved = data.rename(tmp_path / "moved")
    assert read(file, rows={"shared_files": str(moved)}).fingerprint == before
    (moved / "sub/db").write_text("other")
    assert read(file, rows={"shared_files": str(moved)}).fingerprint != before


@pytest.mark.long
def test_rows_and_shared_files_travel_through_s3(shared, s3):
    file, data = shared
    for path in (data, data / "sub/db"):
        config = configure(file, rows={"shared_files": str(path)})
        sent = upload_inputs(config, s3, print)
        assert sent.tasks.startswith(s3)
        assert sent.rows.shared_files.startswith(s3)
        with open_tasks(config) as here, open_tasks(sent) as there:
            assert there.fingerprint == here.fingerprint

    one_file = read(sent.tasks, rows={"shared_files": f"{sent.rows.shared_files}/db"})
    assert one_file.fingerprint == here.fingerprint
    with pytest.raises(InputError, match="the agent could read it"):
        read(sent.tasks, rows={"shared_files": s3})


def test_submit_checks_that_the_cluster_can_fetch_the_shared_files(tmp_path):
    rows = {"shared_files": "ssh://git@example.invalid/files.git#main"}
    loaded = build_config({"model": "m", "tasks": str(tmp_path / "absent.jsonl"), "rows": rows}, "run.toml")
    options = PipelineOptions("argo", "train", config_file=None, image=None, cron=None)
    submission = PendingSubmission(loaded, options, None, Progress())
    submission._cluster_variables = {"GIT_TOKEN": "which is of no use to SSH"}
    with pytest.raises(InputError, match=r"rows\.shared_files: a run needs GIT_SSH_KEY"):
        submission.check_tasks()


def test_containers_that_start_together_share_one_archive_of_the_files(shared):
    file, data = shared
    with open_tasks(configure(file, rows={"shared_files": str(data)})) as source:
        (task,) = source.rows.values()
        image = read_unbuilt_image(task)
        first = pack_copies(image, [])
        assert (image.base, image.workdir) == ("python:3.12-slim-bookworm", "/app")
        assert pack_copies(read_unbuilt_image(task), []) is first

        image.copies[-1].source.write_text("another database")
        assert b"another database" in pack_copies(image, [])
