import random

from lorimer.config.whole import Config
from lorimer.pipeline.task_pool.holding_out import assign_splits, recognize_renamed_tasks
from lorimer.tasks.files.contents import hash_task
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.lineage import LineageEntry, write_lineage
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
    assert assign_splits(tasks, Config(model="m")).held_out == ["marked", "canary", "unsolved"]
    allowed = [
        assign_splits(tasks, Config(model="m", seed=seed, train={"on_benchmarks": True})).held_out
        for seed in range(20)
    ]
    assert {name for names in allowed for name in names[:-1]} == {"mine", "marked", "canary"}
    assert all(names[-1] == "unsolved" for names in allowed)


def test_a_training_task_that_is_nearly_a_held_out_one_is_left_out(tmp_path):
    def verdict(name, files):
        tasks = tasks_of(tmp_path / name, theirs=BENCHMARK, mine=files)
        return [task.problems for task in assign_splits(tasks, Config(model="m")).skipped]

    assert verdict("copy", {"instruction.md": f"Please:\n{prose('theirs').upper()}."}) == [
        ["it is nearly the same as theirs, which is held out"]
    ]
    assert verdict("with more", {"instruction.md": prose("theirs"), "environment/data": prose(1, 3000)})
    assert not verdict("half", {"instruction.md": f"{prose('theirs', 40)} {prose(1, 40)}"})


def test_a_run_on_a_benchmark_alone_says_how_to_allow_it(lorimer, tiny_config, tmp_path):
    tasks_of(tmp_path / "tasks", a=BENCHMARK, b=BENCHMARK)
    result = lorimer("run", tiny_config, "--out", tmp_path / "run", "--set", f"tasks={tmp_path / 'tasks'}")
    assert result.code == 2 and "train.on_benchmarks=true" in result.err


def test_a_side_follows_the_id_or_group_whatever_else_is_there(tmp_path):
    files = {
        f"t{at}": {"task.toml": f"[metadata]\ngroup = {at // 4}"} if at < 80 else {} for at in range(200)
    }
    tasks = tasks_of(tmp_path, **files)
    config = Config(model="m")
    held_out = set(assign_splits(tasks, config).held_out)
    assert 30 < len(held_out) < 70
    assert all((f"t{at}" in held_out) == (f"t{at - at % 4}" in held_out) for at in range(80))
    some = dict(random.Random(0).sample(list(tasks.items()), 60))
    assert set(assign_splits(some, config).held_out) == held_out & some.keys()


def test_nothing_moves_a_task_that_has_had_a_side(tmp_path):
    tasks = tasks_of(tmp_path, **{f"t{at}": {} for at in range(12)})
    first = assign_splits(tasks, Config(model="m"))
    secret = first.held_out[0]
    trained = min(tasks.keys() - set(first.held_out))
    renamed = {f"new-{name}": task for name, task in tasks.items()}
    other = Config(model="m", seed=5, evaluation={"held_out_share": 0.9})
    assert assign_splits(renamed, other, first.split_by_key).held_out == [
        f"new-{name}" for name in first.held_out
    ]

    grouped = tasks_of(
        tmp_path / "later", **{name: {"task.toml": "[metadata]\ngroup = 1"} for name in (secret, trained)}
    )
    later = assign_splits(tasks | grouped, other, first.split_by_key)
    assert secret in later.held_out and trained not in later.held_out
    assert [(one.name, one.problems) for one in later.skipped] == [
        (trained, [f"it would be held out, but its id:{trained} has been trained on"])
    ]


def test_a_rewrite_among_the_seeds_is_on_its_parents_side(tmp_path):
    tasks = tasks_of(tmp_path, **{f"t{at}": {} for at in range(12)})
    held_out = assign_splits(tasks, Config(model="m")).held_out
    rewrites = tasks_of(tmp_path / "new", **{f"of-{name}": {} for name in tasks})
    for name, task in tasks.items():
        descent = LineageEntry(
            parent=name, parent_digest=hash_task(task.folder), action="a", direction="b", technique="c"
        )
        write_lineage(rewrites[f"of-{name}"].folder, [descent])
    assert set(assign_splits(tasks | rewrites, Config(model="m")).held_out) == {
        *held_out,
        *(f"of-{name}" for name in held_out),
    }


def test_a_task_that_is_both_edited_and_renamed_keeps_its_side(tmp_path):
    tasks = tasks_of(tmp_path, **{f"t{at}": {} for at in range(20)})
    config = Config(model="m")
    first = assign_splits(tasks, config)
    edited = tasks_of(
        tmp_path, **{f"new-{name}": {"instruction.md": f"{prose(name)} Thanks."} for name in tasks}
    )
    gone = {"held-out": {name: tasks.pop(name) for name in first.held_out}, "train": tasks}
    assert assign_splits(
        edited, config, recognize_renamed_tasks(edited, first.split_by_key, gone)
    ).held_out == [f"new-{name}" for name in first.held_out]


def test_tasks_with_one_short_instruction_differ_by_their_images(tmp_path):
    same = {
        "instruction.md": "Make the failing tests in /app pass, and change none of them.",
        "solution/solve.sh": None,
    }
    tasks = tasks_of(
        tmp_path,
        **{f"t{at}": same | {"task.toml": f'environment.docker_image = "repo:{at}"'} for at in range(20)},
    )
    division = assign_splits(tasks, Config(model="m"))
    assert division.held_out and not division.skipped


def commits_of(folder, repository, numbers):
    def metadata(number):
        return {"task.toml": f'[metadata]\nrepository = "{repository}"\ncommit_number = {number}\n'}

    return tasks_of(folder, **{f"{repository}-{number}": metadata(number) for number in numbers})


def test_the_newest_commits_of_each_repository_are_held_out(tmp_path):
    tasks = commits_of(tmp_path, "ours", range(10, 50)) | commits_of(tmp_path, "theirs", range(100, 140))
    held_out = assign_splits(tasks, Config(model="m")).held_out
    for repository, end in (("ours", 50), ("theirs", 140)):
        numbers = sorted(int(name.split("-")[1]) for name in held_out if name.startswith(repository))
        assert 4 <= len(numbers) <= 16
        assert numbers == list(range(end - len(numbers), end))


def test_a_later_run_trains_on_no_commit_that_contains_a_held_out_fix(tmp_path):
    tasks = commits_of(tmp_path, "ours", range(20, 40))
    first = assign_splits(tasks, Config(model="m"))
    older = commits_of(tmp_path, "ours", range(1, 20))
    newer = commits_of(tmp_path, "ours", range(40, 50))
    second = assign_splits(older | tasks | newer, Config(model="m"), first.split_by_key)
    assert second.held_out == [*first.held_out, *newer]
    assert not second.skipped
