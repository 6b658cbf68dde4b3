"""Tasks that share a repository, a database or a template are different; a disguised copy is not."""

import difflib
import random
import re
import shutil

import pytest

from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.overlap import features
from lorimer.tasks.overlap.corpus import Corpus, DuplicateIndex, HeldOutIndex
from lorimer.tasks.overlap.features import TaskFeatures
from support.tasks import PASS_IF, make_task


def prose(seed, words):
    rng = random.Random(seed)
    sentences = [
        " ".join("".join(rng.choices("abcdefghiklmnoprstu", k=5)) for _ in range(10))
        for _ in range(words // 10)
    ]
    return ". ".join(sentences) + "."


TEMPLATE = prose("template", 300)
COUNTRIES = ["France", "Spain", "Peru", "Japan", "Kenya", "Chile"]


def function(number, is_fixed):
    words = re.findall(r"\w+", prose(f"code {number} {is_fixed}", 40))
    lines = [f"    {' + '.join(words[index : index + 8])}\n" for index in range(0, 40, 8)]
    return f"def step{number}():\n{''.join(lines)}\n"


def module_after(fixes):
    return "".join(function(number, number < fixes) for number in range(8))


def commit(number):
    """One of a row of commits: its tree holds each earlier fix, and its tests each earlier test."""
    before = module_after(number)
    after = module_after(number + 1)
    patch = difflib.unified_diff(before.splitlines(True), after.splitlines(True), "a/lib.py", "b/lib.py")
    return {
        "instruction.md": f"{TEMPLATE}\n\n{prose(f'message {number}', 20)}\n",
        "environment/repo/lib.py": before,
        "environment/repo/README": prose("readme", 500),
        "solution/solve.sh": f"#!/bin/bash\ngit apply <<'END'\n{''.join(patch)}END\n",
        "tests/test_lib.py": "".join(
            f"def test_{index}():\n    assert step{index}()\n" for index in range(number + 1)
        ),
        "tests/test.sh": PASS_IF.format("pytest /tests"),
    }


def commit_as_a_whole_file(number):
    solution = f"#!/bin/bash\ncat > lib.py <<'END'\n{module_after(number + 1)}END\n"
    return commit(number) | {"solution/solve.sh": solution}


def question(number):
    country = COUNTRIES[number]
    query = f"select count(*) from orders where country = '{country}' and state = 'sent'"
    return {
        "instruction.md": f"{TEMPLATE}\n\nHow many orders were sent to {country} since the shop opened?\n",
        "environment/shop.db": b"\0" + prose("rows", 500).encode(),
        "solution/solve.sh": f"#!/bin/bash\n# {prose('comment', 10)}\nrun {prose('flags', 20)}\n"
        f'sqlite3 shop.db "{query}" > answer\n',
        "tests/test.sh": PASS_IF.format(f"grep -qx {number} answer"),
    }


def question_with_the_same_answer(number):
    return question(number) | {
        "tests/test.sh": PASS_IF.format("grep -qx 0 answer"),
        "solution/solve.sh": None,
    }


def other_data(number):
    """Only the last line of its last file tells it from the others."""
    files = {f"environment/a{index}.txt": prose(index, 20) for index in range(30)}
    return files | {"instruction.md": TEMPLATE, "environment/z.txt": "row\n" * 9000 + str(number)}


def other_image(number):
    return {
        "instruction.md": TEMPLATE,
        "task.toml": f'environment.docker_image = "repo:{number}"',
        "solution/solve.sh": None,
    }


def other_folder(number):
    settings = f'environment = {{docker_image = "exercises", workdir = "/exercise{number}"}}'
    return other_image(number) | {"task.toml": settings}


def one_more_failing_test(number):
    visible = {f"environment/test_{index}.py": f"assert step{index}()" for index in range(number + 1)}
    own = {"environment/repo/lib.py": module_after(0), "instruction.md": TEMPLATE}
    return commit(number) | visible | own


def in_chinese(number):
    questions = [
        "今天仓库里还剩多少台灯",
        "去年哪位顾客买得最多",
        "请列出所有缺货的商品",
        "平均每笔订单花费几元",
        "最早注册的用户是谁",
        "退货最频繁的月份",
    ]
    template = "你是一名数据分析师你需要阅读数据库回答下面的问题并且把答案写入文件之中不要修改任何其他文件"
    return question_with_the_same_answer(number) | {"instruction.md": template + questions[number]}


FAMILIES = [
    commit,
    commit_as_a_whole_file,
    question,
    question_with_the_same_answer,
    other_data,
    other_image,
    other_folder,
    one_more_failing_test,
    in_chinese,
]


def load_tasks(folder, files_by_name):
    return {name: load_task(make_task(folder / name, files)) for name, files in files_by_name.items()}


@pytest.mark.parametrize("count", [2, 6])
@pytest.mark.parametrize("family", FAMILIES)
def test_tasks_on_one_codebase_are_different(tmp_path, family, count):
    tasks = load_tasks(tmp_path, {f"t{number}": family(number) for number in range(count)})
    corpus = Corpus(tasks.values())
    duplicates = DuplicateIndex(corpus)
    for name, task in tasks.items():
        others = {other: tasks[other] for other in tasks if other != name}
        assert HeldOutIndex(others, corpus).match(task) is None
        assert duplicates.admit(name, task) is None


def saved_on_windows(files):
    return {
        name: text.replace("\n", "\r\n") if isinstance(text, str) else text for name, text in files.items()
    }


def reworded(files):
    words = files["instruction.md"].split(" ")
    words[3::9] = ["kindly"] * len(words[3::9])
    return files | {"instruction.md": " ".join(words)}


def with_a_hint_and_clutter(files):
    return files | {"instruction.md": files["instruction.md"] + "\nHint: look first.", "environment/old": "x"}


def repackaged(files):
    return files | {
        "instruction.md": files["instruction.md"].replace(TEMPLATE, prose("another template", 100)),
        "solution/solve.sh": files["solution/solve.sh"] + "echo finished\n",
        "tests/test.sh": "#!/bin/sh\n/opt/judge --strict\n",
        "tests/test_lib.py": None,
    }


def described_anew(files):
    return files | {"instruction.md": prose("an issue about it", 60)}


DISGUISES = [saved_on_windows, reworded, with_a_hint_and_clutter, repackaged, described_anew]


@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize("family", [commit, commit_as_a_whole_file])
def test_each_disguise_of_a_held_out_fix_is_caught_however_many_there_are(tmp_path, family, count):
    tasks = load_tasks(tmp_path, {f"t{number}": family(number) for number in range(count)})
    copies = load_tasks(tmp_path, {disguise.__name__: disguise(family(0)) for disguise in DISGUISES})
    held_out = HeldOutIndex(tasks, Corpus(copies.values()))
    assert {name: held_out.match(task) for name, task in copies.items()} == dict.fromkeys(copies, "t0")


@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize("disguise", DISGUISES[:-1])
def test_a_disguised_question_is_caught(tmp_path, disguise, count):
    tasks = load_tasks(tmp_path, {f"t{number}": question(number) for number in range(count)})
    copy = load_task(make_task(tmp_path / "copy", disguise(question(0))))
    assert HeldOutIndex(tasks, Corpus([*tasks.values(), copy])).match(copy) == "t0"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_copy_is_caught_among_many_that_share_its_text(tmp_path, family):
    tasks = load_tasks(tmp_path, {f"t{number}": family(number) for number in range(6)})
    copy = load_task(shutil.copytree(tmp_path / "t4", tmp_path / "copy"))
    duplicates = DuplicateIndex(Corpus(tasks.values()))
    assert not any(duplicates.admit(name, task) for name, task in tasks.items())
    assert duplicates.admit("copy", copy) == "it is a copy of t4"


def test_the_same_fix_on_another_branch_is_caught_but_its_revert_is_not(tmp_path):
    picked = commit(5) | {"solution/solve.sh": commit(0)["solution/solve.sh"].replace("@@ -1,", "@@ -7,")}
    swap = {"+": "-", "-": "+"}
    undoing = re.sub(r"(?m)^[+-](?= )", lambda sign: swap[sign[0]], commit(0)["solution/solve.sh"])
    tasks = load_tasks(
        tmp_path, {"fix": commit(0), "picked": picked, "revert": commit(1) | {"solution/solve.sh": undoing}}
    )
    held_out = HeldOutIndex({"fix": tasks["fix"]}, Corpus(tasks.values()))
    assert held_out.match(tasks["picked"]) == "fix"
    assert held_out.match(tasks["revert"]) is None


def test_a_fix_of_one_word_is_caught_under_another_description(tmp_path):
    fix = commit(0) | {"solution/solve.sh": "git apply <<'END'\n@@ -1 +1 @@\n-limit = 1\n+limit = 2\nEND\n"}
    tasks = load_tasks(tmp_path, {"fix": fix, "copy": described_anew(fix)})
    assert HeldOutIndex({"fix": tasks["fix"]}, Corpus()).match(tasks["copy"]) == "fix"


def test_other_names_for_its_files_do_not_hide_a_task(tmp_path):
    def task(name):
        return {
            "instruction.md": f"{prose('task', 50)} Read {name}.csv, and write {name}.json.",
            f"environment/{name}.csv": "1,2",
            "solution/solve.sh": f"#!/bin/bash\n{prose('code', 40)} < {name}.csv > {name}.json\n",
            "tests/test.sh": PASS_IF.format(f"grep -q 3 {name}.json"),
        }

    tasks = load_tasks(tmp_path, {name: task(name) for name in ("sales", "totals")})
    assert HeldOutIndex({"sales": tasks["sales"]}, Corpus()).match(tasks["totals"]) == "sales"


def test_the_repository_is_not_read_to_tell_different_fixes_apart(tmp_path, monkeypatch):
    tasks = load_tasks(tmp_path, {f"t{number}": commit(number) for number in range(8)})
    read = []
    digest = features._hash_content
    monkeypatch.setattr(features, "_hash_content", lambda path: read.append(path) or digest(path))
    held_out = HeldOutIndex({"t0": tasks.pop("t0")}, Corpus(tasks.values()))
    assert not any(map(held_out.match, tasks.values()))
    assert read
    assert not any("environment" in path.parts for path in read)


def test_an_image_is_not_known_by_the_name_of_its_stage(tmp_path):
    folders = [
        make_task(tmp_path / base, {"environment/Dockerfile": f"FROM --platform=linux/amd64 {base} AS main"})
        for base in ("one", "two")
    ]
    assert len({TaskFeatures(load_task(folder)).image for folder in folders}) == 2
