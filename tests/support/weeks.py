"""Tasks for a series. Each has a word of its own, which its rewrites keep."""

import random
import re

from lorimer.tasks.lineage import read_lineage
from support.tasks import make_task


def add_tasks(folder, numbers, files=None):
    for number in numbers:
        filler = " ".join(f"w{one}" for one in random.Random(number).sample(range(999), 12))
        instruction = f"Create the file done. This is case{number}x. {filler}\n"
        make_task(folder / f"t{number}", {"instruction.md": instruction, **(files or {})})


def cases_in(text):
    return {f"t{number}" for number in re.findall(r"case(\d+)x", text)}


def cases_of(run, entries):
    """The seeds behind these tasks, by their words and by their lineage."""
    tasks = [run.task(entry) for entry in entries]
    parents = {one.parent for task in tasks for one in read_lineage(task.folder)[:1]}
    return parents.union(*(cases_in(task.instruction) for task in tasks))


def names(entries):
    return {entry.name for entry in entries}
