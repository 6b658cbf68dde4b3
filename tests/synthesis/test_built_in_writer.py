import pytest

from lorimer.curriculum.actions import Action
from lorimer.curriculum.skills import find_skills
from lorimer.synthesis.writers.built_in import BuiltInWriter
from lorimer.tasks.builtin.generator import BuiltinSpec, read_builtin_spec, write_task
from lorimer.tasks.files.listing import find_tasks
from lorimer.tasks.harbor.reader import load_task
from support.tasks import make_task


def seed_task(folder, depth, breadth):
    write_task(BuiltinSpec(family="sort-lines", depth=depth, breadth=breadth, split="train", seed=1), folder)
    return load_task(folder)


@pytest.mark.parametrize(
    ("change", "direction", "depth", "breadth", "new_skills"),
    [
        ("increase", "in_depth", 2, 1, set()),
        ("increase", "in_breadth", 1, 2, {"folders"}),
        ("reduce", "in_depth", 0, 1, set()),
        ("reduce", "in_breadth", 1, 0, set()),
        ("diversify", "in_depth", 1, 1, set()),
        ("diversify", "in_breadth", 1, 1, {"folders"}),
    ],
)
def test_each_action_moves_its_own_setting(lorimer, tmp_path, change, direction, depth, breadth, new_skills):
    seed = seed_task(tmp_path / "seed", 1, 1)
    action = Action(change, direction)
    writer = BuiltInWriter()
    lorimer(
        "tasks",
        "rewrite",
        seed.folder,
        "--action",
        change,
        "--direction",
        direction,
        "--out",
        tmp_path / "new",
    )
    (new,) = map(load_task, find_tasks(tmp_path / "new").values())
    assert (read_builtin_spec(new).depth, read_builtin_spec(new).breadth, read_builtin_spec(new).split) == (
        depth,
        breadth,
        "train",
    )
    assert new.instruction != seed.instruction
    assert find_skills(new) == writer.list_offers(seed)[action].skills
    assert find_skills(new) - find_skills(seed) == new_skills


def test_only_possible_actions_are_offered(tmp_path):
    writer = BuiltInWriter()
    assert {action.change for action in writer.list_offers(seed_task(tmp_path / "a", 0, 0))} == {
        "increase",
        "diversify",
    }
    assert {action.change for action in writer.list_offers(seed_task(tmp_path / "b", 2, 2))} == {
        "reduce",
        "diversify",
    }
    assert writer.list_offers(load_task(make_task(tmp_path / "own"))) == {}
    assert list(BuiltInWriter(0, 0).list_offers(seed_task(tmp_path / "c", 0, 0))) == [
        ("diversify", "in_depth")
    ]
