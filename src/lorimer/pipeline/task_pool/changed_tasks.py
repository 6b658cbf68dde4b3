"""This module says how a run's tasks have changed since the run stored them."""

from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.tasks.builtin.settings import BUILTIN
from lorimer.tasks.files.contents import list_changed_files
from lorimer.tasks.sources.seeds import is_local, open_seed_tasks

_MAX_CHANGES_LISTED = 3


def describe_changed_tasks(run: Run, location: str) -> str:
    """Return the end of a message, which names the changed tasks and files. It is empty if none is known."""
    has_split = run.store.exists(run.graph.tasks / outputs.SPLIT)
    if location == BUILTIN or not is_local(location) or not has_split:
        return ""

    changes = _list_changes(run, location)
    if not changes:
        return ""
    description = ": " + ", ".join(changes[:_MAX_CHANGES_LISTED])
    if len(changes) > _MAX_CHANGES_LISTED:
        description += f" and {len(changes) - _MAX_CHANGES_LISTED:,} more"
    return description


def _list_changes(run: Run, location: str) -> list[str]:
    split = run.load_split()
    earlier_names = set(split.seeds) | {task.name for task in split.skipped}
    with open_seed_tasks(location) as source:
        changes = [f"{name} is gone" for name in split.seeds if name not in source.folders]
        changes += [f"{name} is new" for name in source.folders if name not in earlier_names]
        for name, folder in source.folders.items():
            stored_folder = run.stored_tasks.folder(split.seeds[name]) if name in split.seeds else None
            if stored_folder:
                changes += [f"{name}/{file} differs" for file in list_changed_files(stored_folder, folder)]
    return changes
