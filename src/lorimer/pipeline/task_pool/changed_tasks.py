"""This module says how a run's tasks have changed since the run stored them."""

from lorimer.config.whole import Config
from lorimer.pipeline.task_pool.opening import open_tasks
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.tasks.builtin.settings import BUILTIN
from lorimer.tasks.files.contents import list_changed_files
from lorimer.tasks.sources.seeds import is_local

_MAX_CHANGES_LISTED = 3


def describe_changed_tasks(run: Run, config: Config) -> str:
    """Return the end of a message, which names the changed tasks and files. It is empty if none is known."""
    has_split = run.store.exists(run.graph.tasks / outputs.SPLIT)
    if config.tasks == BUILTIN or not is_local(config.tasks) or not has_split:
        return ""

    changes = _list_changes(run, config)
    if not changes:
        return ""
    description = ": " + ", ".join(changes[:_MAX_CHANGES_LISTED])
    if len(changes) > _MAX_CHANGES_LISTED:
        description += f" and {len(changes) - _MAX_CHANGES_LISTED:,} more"
    return description


def _list_changes(run: Run, config: Config) -> list[str]:
    split = run.load_split()
    earlier_names = set(split.seeds) | {task.name for task in split.skipped}
    with open_tasks(config) as source:
        names = source.rows or source.folders
        changes = [f"{name} is gone" for name in split.seeds if name not in names]
        changes += [f"{name} is new" for name in names if name not in earlier_names]

        kept_rows = [name for name in source.rows if name in split.seeds]
        changed_rows = [name for name in kept_rows if source.rows[name].row_digest != split.seeds[name]]
        if changed_rows and changed_rows == kept_rows:
            changes.append("the shared files differ, or every row does")
        else:
            changes += [f"{name} differs" for name in changed_rows]

        for name, folder in source.folders.items():
            stored_folder = run.stored_tasks.folder(split.seeds[name]) if name in split.seeds else None
            if stored_folder:
                changes += [f"{name}/{file} differs" for file in list_changed_files(stored_folder, folder)]
    return changes
