"""Saying what has changed in a run's tasks since the run stored them."""

from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.tasks.builtin.settings import BUILTIN
from lorimer.tasks.files.contents import list_changed_files
from lorimer.tasks.sources.seeds import is_local, open_seed_tasks

_MOST_NAMED = 3


def what_changed(run: Run, location: str) -> str:
    """Return the end of a message that names the changed files and tasks, or nothing if none is known."""
    has_split = run.store.exists(run.graph.tasks / outputs.SPLIT)
    if location == BUILTIN or not is_local(location) or not has_split:
        return ""
    split = run.split()
    with open_seed_tasks(location) as seeds:
        changes = [f"{name} is gone" for name in split.seeds if name not in seeds.folders]
        known = {*split.seeds, *(task.name for task in split.skipped)}
        changes += [f"{name} is new" for name in seeds.folders if name not in known]
        for name, folder in seeds.folders.items():
            stored = run.stored_tasks.folder(split.seeds[name]) if name in split.seeds else None
            if stored:
                changes += [f"{name}/{file} differs" for file in list_changed_files(stored, folder)]
    others = f" and {len(changes) - _MOST_NAMED:,} more" if len(changes) > _MOST_NAMED else ""
    return f": {', '.join(changes[:_MOST_NAMED])}{others}" if changes else ""
