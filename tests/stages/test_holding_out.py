import random

from lorimer.config import Config
from lorimer.stages.holding_out import hold_out
from lorimer.tasks.harbor import load_task
from support.tasks import make_task

BENCHMARK = {"task.toml": '[metadata]\nbenchmark = "theirs"\n'}


def prose(seed, words=80):
    rng = random.Random(seed)
    return " ".join(f"w{rng.randrange(500)}" for _ in range(words))


def tasks_of(folder, **files):
    return {
        name: load_task(make_task(folder / name, {"instruction.md": prose(name), **own}))
        for name, own in files.items()
    }


def test_benchmarks_and_canaries_are_held_out_unless_training_on_them_is_allowed(tmp_path):
    canary = {"environment/Dockerfile": "# some-bench-canary GUID 1234\nFROM a\n"}
    tasks = tasks_of(
        tmp_path, mine={}, marked=BENCHMARK, canary=canary, unsolved=BENCHMARK | {"solution/solve.sh": None}
    )
    assert hold_out(tasks, Config(model="m")) == (["marked", "canary", "unsolved"], [])
    allowed = [
        hold_out(tasks, Config(model="m", seed=seed, train={"on_benchmarks": True}))[0] for seed in range(20)
    ]
    assert {names[0] for names in allowed} == {"mine", "marked", "canary"}
    assert all(names[1:] == ["unsolved"] for names in allowed)


def test_a_training_task_that_is_nearly_a_held_out_one_is_left_out(tmp_path):
    def verdict(name, files):
        tasks = tasks_of(tmp_path / name, theirs=BENCHMARK, mine=files)
        return [task.problems for task in hold_out(tasks, Config(model="m"))[1]]

    assert verdict("copy", {"instruction.md": f"Please:\n{prose('theirs').upper()}."}) == [
        ["it is nearly the same as theirs, which is held out"]
    ]
    assert verdict("with more", {"instruction.md": prose("theirs"), "environment/data": prose(1, 3000)})
    assert not verdict("half", {"instruction.md": f"{prose('theirs', 40)} {prose(1, 40)}"})


def test_a_run_on_a_benchmark_alone_says_how_to_allow_it(lorimer, tiny_config, tmp_path):
    tasks_of(tmp_path / "tasks", a=BENCHMARK, b=BENCHMARK)
    result = lorimer("run", tiny_config, "--out", tmp_path / "run", "--set", f"tasks={tmp_path / 'tasks'}")
    assert result.code == 2 and "train.on_benchmarks=true" in result.err
