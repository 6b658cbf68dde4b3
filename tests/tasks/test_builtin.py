"""Built-in tasks are solvable, get harder with depth and breadth, and keep the two splits apart."""

import asyncio
import re
from itertools import product

import pytest

from lorimer.sandbox.bubblewrap.sandboxes import BubblewrapSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.synthesis.gate.check import check_tasks
from lorimer.tasks.builtin.families import FAMILIES
from lorimer.tasks.builtin.families.content import list_numbers, list_words
from lorimer.tasks.builtin.generator import (
    BuiltinSpec,
    generate_specs,
    list_oracle_commands,
    read_builtin_spec,
    write_task,
)
from lorimer.tasks.files.contents import hash_task
from lorimer.tasks.harbor.reader import load_task


def write_builtin(tmp_path, family, depth=0, breadth=0, seed=0, split="train"):
    spec = BuiltinSpec(
        family=family, depth=depth, breadth=breadth, first_follow_up=seed, split=split, seed=seed
    )
    write_task(spec, tmp_path / spec.name)
    return spec, tmp_path / spec.name


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_every_setting_passes_the_gate(tmp_path, family):
    grid = enumerate(product(range(3), range(3), ("train", "held-out")))
    folders = [
        write_builtin(tmp_path, family, depth, breadth, seed, split)[1]
        for seed, (depth, breadth, split) in grid
    ]
    results = asyncio.run(
        check_tasks({folder.name: folder for folder in folders}, BubblewrapSandboxes(SandboxConfig()))
    )
    outcomes = [(result.oracle_reward, result.noop_reward, result.problems) for result in results]
    assert outcomes == [(1, 0, [])] * 18


@pytest.mark.parametrize("family", FAMILIES)
def test_the_solution_of_an_easier_setting_fails_a_harder_one(tmp_path, family):
    async def reward(task, steps):
        async with BubblewrapSandboxes(SandboxConfig()).open(task) as sandbox:
            await sandbox.run("\n".join(steps), 10)
            return (await sandbox.verify()).reward

    easy = list_oracle_commands(write_builtin(tmp_path, family)[0])
    for harder in ({"depth": 2}, {"breadth": 1}):
        assert asyncio.run(reward(load_task(write_builtin(tmp_path, family, **harder)[1]), easy)) == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_has_several_phrasings(tmp_path, family):
    content = re.compile(rf"\b({'|'.join(list_words('train'))}|\d+)\b")
    instructions = [
        load_task(write_builtin(tmp_path, family, seed=seed)[1]).instruction for seed in range(20)
    ]
    assert len({content.sub("_", instruction) for instruction in instructions}) >= 3


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.look_first])
def test_look_first_tasks_need_something_that_the_instruction_does_not_say(tmp_path, family):
    spec, folder = write_builtin(tmp_path, family, depth=2)
    look, act = list_oracle_commands(spec)
    content = {*list_words("train"), *map(str, list_numbers("train"))}
    needed = set(re.findall(r"\w+", act)) & content | set(re.findall(r"s\+=(\$\d)", act))
    assert look.startswith(("cat", "head"))
    assert needed - set(re.findall(r"\w+", load_task(folder).instruction))


@pytest.mark.parametrize(("split", "other"), [("train", "held-out"), ("held-out", "train")])
def test_no_task_holds_content_of_the_other_split(tmp_path, split, other):
    foreign = {*list_words(other), *map(str, list_numbers(other))}
    assert len(foreign) > 70
    for spec in generate_specs(list(FAMILIES), 9 * len(FAMILIES), 2, 2, split, 0):
        folder = tmp_path / spec.name
        write_task(spec, folder)
        files = [path for path in (folder / "environment/files").rglob("*") if path.is_file()]
        shown = [load_task(folder).instruction, *(f"{path.name} {path.read_text()}" for path in files)]
        assert not foreign & set(re.findall(r"[a-z]+|\d+", " ".join(shown).lower())), spec.name


def test_a_spec_makes_the_same_task_again_until_someone_edits_it(tmp_path):
    spec, folder = write_builtin(tmp_path / "a", "csv-total", 1, 1)
    assert hash_task(folder) == hash_task(write_builtin(tmp_path / "b", "csv-total", 1, 1)[1])
    assert read_builtin_spec(load_task(folder)) == spec
    (folder / "instruction.md").write_text("In my own words.")
    assert read_builtin_spec(load_task(folder)) is None
