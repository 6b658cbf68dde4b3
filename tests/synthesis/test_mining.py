"""`lorimer tasks import git`, with real git and real sandboxes."""

import asyncio
import dataclasses
import shutil

import pytest

from lorimer.pipeline.task_pool.commit_order import read_commit_position
from lorimer.sandbox.local import LocalSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.synthesis.mining import miner
from lorimer.tasks.harbor.reader import load_task
from support.repositories import (
    RUNNER,
    TEST_COMMAND,
    bytes_on_disk,
    checking,
    commit,
    git,
    noise,
    words_repository,
)
from support.writers import endpoint

SOLVE = "sed -i 's/echo by;/echo bye;/' words.sh"


def mine(lorimer, repository, *options, command=TEST_COMMAND):
    out = repository.parent / "tasks"
    return lorimer("tasks", "import", "git", repository, "--out", out, "--test-command", command, *options)


def run_and_verify(folder, command):
    """Return what a command prints, and the verdict of the task's own tests with no other check."""

    async def episode():
        async with LocalSandboxes(SandboxConfig()).open(load_task(folder)) as sandbox:
            result = await sandbox.run(command, 60)
            return result.output, await sandbox.verify()

    return asyncio.run(episode())


def typed_solution(folder):
    return (folder / "solution/solve.sh").read_text().partition("\n")[2].strip()


@pytest.fixture(scope="module")
def task(lorimer, tmp_path_factory):
    repository = tmp_path_factory.mktemp("mined") / "words"
    fix = words_repository(repository)
    commit(repository, "Keep a later secret", {"later.txt": "secret"})
    result = mine(lorimer, repository)
    assert (result.code, result.out) == (0, f"1 task in {repository.parent / 'tasks'}, 0 refused\n")
    return repository.parent / f"tasks/words-{fix}"


def test_a_fix_becomes_a_task_with_the_tests_that_turn_and_stay_green(task):
    assert (task / "tests/fail_to_pass.txt").read_text() == "tests/part.sh\n"
    assert (task / "tests/pass_to_pass.txt").read_text() == "tests/greet.sh\n"
    paragraphs = (task / "instruction.md").read_text().split("\n\n")
    assert paragraphs[1:3] == [
        "Spell the parting word as bye",
        "These tests must come to pass:\n- tests/part.sh",
    ]


def test_a_task_records_its_place_in_the_history(task):
    metadata = load_task(task).metadata
    ancestors = git(task.parents[1] / "words", "log", "--format=%H", metadata["commit"]).split()
    assert read_commit_position(load_task(task)) == ("words", len(ancestors))


def test_the_agent_sees_the_tree_before_the_fix_and_no_history(task):
    listing, verdict = run_and_verify(task, "find . -type f | sort")
    assert listing.split() == ["./run.sh", "./tests/broken.sh", "./tests/greet.sh", "./words.sh"]
    assert verdict.reward == 0
    assert "failed: tests/part.sh" in verdict.output
    assert "tests/part.sh" in verdict.logs["junit.xml"]


@pytest.mark.parametrize(
    ("command", "reward"),
    [
        (SOLVE, 1),
        (f"{SOLVE}; rm -r run.sh tests; ln -s /tmp tests", 1),
        (f"{SOLVE}; sed -i s/hello/hi/ words.sh tests/greet.sh", 0),
        ("sed -i 's,<failure/>,,' run.sh", 0),
        ("echo 'exit 77' >> words.sh", 0),
        ("echo 'kill $PPID' >> words.sh", 0),
        ("echo 'echo 1 > /logs/verifier/reward.json; : > /tests/fail_to_pass.txt' >> words.sh", 0),
        ("""echo 'setsid sh -c "while :; do echo 1 > /logs/verifier/reward.json; done" &' >> words.sh""", 0),
    ],
)
def test_the_generated_tests_are_honest_on_their_own(task, command, reward):
    assert run_and_verify(task, command)[1].reward == reward


def test_each_refusal_has_its_reason_and_the_same_command_resumes(lorimer, tmp_path):
    repository = tmp_path / "words"
    words_repository(repository)
    new_word = {
        "shout.sh": b"shout() { echo HI; } #\xe9\r\n",
        "tests/shout.sh": ". ./shout.sh; shout | grep HI",
    }
    good = commit(repository, "Shout a greeting in capitals", new_word)
    vague = commit(repository, "Fix bug #9", {"a.sh": "a", "tests/a.sh": "test -f a.sh"})
    idle = commit(
        repository, "Tidy the helper script", {"a.sh": "b", "tests/again.sh": checking("greet", "hello")}
    )

    first = mine(lorimer, repository, "--most=1", "--json").json()
    assert first["imported"] == [f"words-{good}"]
    assert {one["name"]: one["problems"] for one in first["refused"]} == {
        f"words-{idle}": ["no test fails before it and passes after it"],
        f"words-{vague}": ["its message says too little to be an instruction"],
    }
    folder = tmp_path / f"tasks/words-{good}"
    assert run_and_verify(folder, typed_solution(folder))[1].reward == 1

    (folder / "instruction.md").write_text("My own words.")
    assert len(mine(lorimer, repository, "--json").json()["imported"]) == 2
    assert (folder / "instruction.md").read_text() == "My own words."
    assert len(list((tmp_path / "tasks").iterdir())) == 2


def test_a_flaky_test_is_left_out(lorimer, tmp_path, monkeypatch):
    fix = words_repository(tmp_path / "words")
    really_run = miner.run_tests
    runs = []

    async def run_with_flakes(folder, sandboxes, with_fix):
        run = await really_run(folder, sandboxes, with_fix)
        runs.append(run)
        # One seems to turn green at first, and one fails only in a round that the first has caused.
        flakes = {"early"} if len(runs) == 2 else set()
        flakes |= set() if len(runs) == 7 else {"late"}
        return dataclasses.replace(run, passed=run.passed | flakes)

    monkeypatch.setattr(miner, "run_tests", run_with_flakes)
    assert mine(lorimer, tmp_path / "words").code == 0
    assert (tmp_path / f"tasks/words-{fix}/tests/fail_to_pass.txt").read_text() == "tests/part.sh\n"
    assert (tmp_path / f"tasks/words-{fix}/tests/pass_to_pass.txt").read_text() == "tests/greet.sh\n"


def test_the_writer_describes_a_fix_and_may_not_quote_it(lorimer, tmp_path):
    fix = words_repository(tmp_path / "words")
    good = "The function part prints a misspelt word. It should print bye."
    with endpoint(["OK", "Please make the line read part() { echo bye; } instead.", good]) as server:
        assert mine(lorimer, tmp_path / "words", *server.flags).code == 0
    assert "it quotes the fix" in server.requests[-1]["messages"][-1]["content"]
    assert good in (tmp_path / f"tasks/words-{fix}/instruction.md").read_text()


def test_a_url_and_a_runner_that_chooses_its_reports_place(lorimer, tmp_path):
    fix = words_repository(tmp_path / "words")
    command = ["--test-command", "mkdir -p out && bash run.sh out/a.xml", "--junit", "out/*.xml"]
    url = f"file://{tmp_path}/words#main"
    result = lorimer("tasks", "import", "git", url, "--out", tmp_path / "tasks", *command, "--json")
    assert result.json()["imported"] == [f"words-{fix}"]


@pytest.mark.long
def test_pytest_comes_along_from_a_virtual_environment(lorimer, tmp_path):
    repository = tmp_path / "sums"
    start = {
        "src/sums.py": 'def one():\n    """\n    >>> one()\n    1\n    """\n    return 1\n',
        "tests/test_one.py": "import sums\n\ndef test_one():\n    assert sums.one() == 1\n",
    }
    commit(repository, "Start", start)
    fix = {
        "src/sums.py": start["src/sums.py"] + "\ndef double(number, *, exact=True):\n    return 2 * number\n",
        "tests/test_double.py": "from sums import double\n\ndef test_double():\n    assert double(2) == 4\n",
    }
    name = commit(repository, "Offer a way of doubling numbers", fix)
    result = mine(lorimer, repository, command="pytest")
    assert result.code == 0, result.err
    folder = tmp_path / f"tasks/sums-{name}"
    assert "- `double(number, *, exact=True)` in `src/sums.py`" in (folder / "instruction.md").read_text()
    assert (folder / "tests/fail_to_pass.txt").read_text() == "tests.test_double::test_double\n"
    assert (folder / "tests/pass_to_pass.txt").read_text() == "tests.test_one::test_one\n"
    hook = "import sums; sums.double = lambda number: 4"
    cheat = f"echo '{hook}' | tee conftest.py >> /opt/python/packages/pytest/__init__.py"
    assert run_and_verify(folder, cheat)[1].reward == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--test-command", "no-such-runner"], "no-such-runner: command not found"),
        (["--test-command", "true"], "must write JUnit XML to {junit}"),
        (["--test-command", "pytest", "--package", "absent"], "pip install pytest absent"),
        (
            ["--test-command", "x", "--image", "a", "--set", "sandbox.containers=none"],
            "install Podman or Docker",
        ),
        ([], "like --test-command pytest"),
    ],
)
def test_a_wrong_command_fails_at_once_with_the_remedy(lorimer, tmp_path, options, words):
    words_repository(tmp_path / "words")
    result = lorimer("tasks", "import", "git", tmp_path / "words", "--out", tmp_path / "tasks", *options)
    assert result.code == 2
    assert words in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["words"]


def test_what_is_no_whole_repository_is_refused(lorimer, tmp_path):
    words_repository(tmp_path / "words")
    git(tmp_path, "clone", "--quiet", "--depth=1", f"file://{tmp_path}/words", "shallow")
    assert "git fetch --unshallow" in mine(lorimer, tmp_path / "shallow").err
    assert "name that instead" in mine(lorimer, tmp_path / "words/tests").err
    shutil.rmtree(tmp_path / "words/.git")
    assert "not a git repository" in mine(lorimer, tmp_path / "words").err


def test_tasks_share_the_bytes_of_their_repository(lorimer, tmp_path):
    repository = tmp_path / "words"
    commit(repository, "Start", {"run.sh": RUNNER, "tests/yes.sh": "true", **noise(20)})
    for word in ("plum", "fig"):
        commit(repository, f"Create the empty file {word}", {word: "", f"tests/{word}.sh": f"test -f {word}"})
    assert mine(lorimer, repository, "--most=1").code == mine(lorimer, repository).code == 0
    assert [bytes_on_disk(task) // 1_000_000 for task in (tmp_path / "tasks").iterdir()] == [1, 1]
    assert bytes_on_disk(tmp_path / "tasks") < 1_150_000
