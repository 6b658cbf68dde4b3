"""How a task is listed in a pool."""

from pathlib import Path

from lorimer.core.records import PoolTask
from lorimer.tasks.builtin import settings_of
from lorimer.tasks.contents import task_digest
from lorimer.tasks.families import FAMILIES
from lorimer.tasks.harbor import load_task


def entry_for(name: str, folder: Path) -> PoolTask:
    digest, task = task_digest(folder), load_task(folder)
    if settings := settings_of(task):
        family = FAMILIES[settings.family]
        return PoolTask(name=name, digest=digest, family=family.name, look_first=family.look_first)
    return PoolTask(name=name, digest=digest, verified=task.has_oracle)
