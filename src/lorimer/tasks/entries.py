"""How a task is listed in a pool."""

from pathlib import Path

from lorimer.records import PoolTask
from lorimer.tasks.builtin import settings_of
from lorimer.tasks.families import FAMILIES
from lorimer.tasks.harbor import load_task, task_digest


def entry_for(name: str, folder: Path) -> PoolTask:
    digest = task_digest(folder)
    if settings := settings_of(load_task(folder)):
        family = FAMILIES[settings.family]
        return PoolTask(name=name, digest=digest, family=family.name, look_first=family.look_first)
    return PoolTask(name=name, digest=digest)
