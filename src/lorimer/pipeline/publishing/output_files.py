"""This module writes RUN/model, RUN/new-tasks and the summary, and keeps what users add or edit there."""

import filecmp
import hashlib
import json
import posixpath
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from lorimer.core.wording import format_count
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.store.checksums import CHECKSUMS_FILE, FolderChecksums
from lorimer.store.documents import load_if_exists, serialize
from lorimer.store.file_access import get_file_access, list_files
from lorimer.tasks.sources.stored import restore_shared_files

# transformers and vLLM would load these in place of the new weights, or on top of them.
_LOADED_AS_WEIGHTS = (".safetensors", ".safetensors.index.json", "adapter_config.json")


def publish_model(run: Run, source: str) -> None:
    """Copy a checkpoint to RUN/model. Files that its user added stay there, and changed ones are kept."""
    store = run.store
    access = get_file_access(store)
    new_names = {file.removeprefix(f"{source}/").partition("/")[0] for file in access.files(source)}
    digests = _list_published_checksums(run)

    def is_in_the_way(file: str) -> bool:
        name = file.removeprefix(f"{outputs.MODEL}/").partition("/")[0]
        return file == outputs.MODEL or name in new_names or name.endswith(_LOADED_AS_WEIGHTS)

    user_files = run.own_files.find_user_model_files(outputs.MODEL, digests)
    run.own_files.set_aside([file for file in user_files if is_in_the_way(file)])

    if all(is_in_the_way(file) for file in user_files):  # none are left, so the whole folder can go
        store.copy(source, outputs.MODEL)
        store.remove(_staging_key(outputs.MODEL))
    else:
        ours = set(access.files(outputs.MODEL)) - set(user_files)
        store.copy(source, _staging_key(outputs.MODEL))
        names = [posixpath.relpath(file, outputs.MODEL) for file in ours]
        access.merge(_staging_key(outputs.MODEL), outputs.MODEL, names)

    # People edit the small files of a model that they deploy, so only its weights are checked.
    checksums = load_if_exists(store, f"{source}/{CHECKSUMS_FILE}", FolderChecksums)
    by_name = checksums.sha256 if checksums else {}
    weights = {name: digest for name, digest in by_name.items() if name.endswith(".safetensors")}
    run.save(f"{outputs.MODEL}/{CHECKSUMS_FILE}", FolderChecksums(sha256=weights))


def publish_tasks(run: Run) -> None:
    """Write the last round's tasks to RUN/new-tasks. Tasks that its user added or edited stay as they are."""
    key = outputs.NEW_TASKS
    access = get_file_access(run.store)
    folders = {entry.name: run.task(entry).folder for entry in run.load_candidates(run.graph.rounds)}
    if access.files(key) == [key]:  # a file or a link, in place of the folder
        run.own_files.move_to_kept(key)

    names = [posixpath.relpath(file, key) for file in access.files(key)]
    unchanged = _find_unchanged_tasks(run) if names else set()
    user_files = {name for name in names if unchanged.isdisjoint(_with_parents([name]))}
    if not user_files:
        run.stored_tasks.save_by_name(key, folders)
        run.store.remove(_staging_key(key))
        return

    # A task is left out if the user has a file inside its folder, or in the place of one of its parents.
    user_paths = _with_parents(user_files)
    edited = [name for name in folders if name in user_paths or _with_parents([name]) & user_files]
    run.stored_tasks.save_by_name(
        _staging_key(key), {name: folders[name] for name in folders.keys() - edited}
    )
    access.merge(_staging_key(key), key, unchanged)

    entries = {name.partition("/")[0] for name in user_files}
    run.own_files.progress.say(
        f"left as they are in {run.store.locate(key)}, since you added or changed them: "
        f"{format_count(len(entries), 'item')}, such as {min(entries)}"
    )


def publish_summary(run: Run) -> None:
    """Write summary.json. It has no checksum, so an earlier one counts as ours if the new one extends it."""
    summary = outputs.Summary(evaluations=run.evaluations())
    new = summary.model_dump(mode="json")
    with suppress(FileNotFoundError, IsADirectoryError, ValueError, LookupError, TypeError):
        old = json.loads(run.store.read(outputs.SUMMARY))
        shared_rows = new["evaluations"][: len(old["evaluations"])]
        if old == new | {"evaluations": shared_rows}:
            run.save(outputs.SUMMARY, summary)
            return
    run.own_files.write(outputs.SUMMARY, serialize(summary, indent=1))


def _list_published_checksums(run: Run) -> dict[str, set[str]]:
    """Return the checksums that our files in RUN/model may have. It is a copy of one of the checkpoints."""
    units = [checkpoint.made_by for checkpoint in run.graph.checkpoints]
    checkpoints = [unit / outputs.MODEL for unit in units if unit]
    digests = run.own_files.recorded_checksums([outputs.MODEL, *checkpoints])
    for folder in checkpoints:
        with suppress(FileNotFoundError):  # the first release put no checksum in this page
            page = run.store.read(f"{folder}/{outputs.CARD_PAGE}")
            digests.setdefault(outputs.CARD_PAGE, set()).add(hashlib.sha256(page).hexdigest())
    return digests


def _find_unchanged_tasks(run: Run) -> set[str]:
    """Return the names in RUN/new-tasks that hold exactly what some round of the run had under that name."""
    store = run.store
    key = outputs.NEW_TASKS
    # An interrupted attempt may have left tasks half written or half removed.
    may_lack_files = store.exists(_staging_key(key)) or not store.exists(key)
    published = restore_shared_files(store.folder(key), store.locate(key))

    entries: set[tuple[str, str]] = set()
    for round_number in range(run.graph.rounds + 1):
        entries.update((task.name, task.digest) for task in run.load_candidates(round_number))

    unchanged = set()
    for name, digest in entries:
        original = run.stored_tasks.folder(digest) if (published / name).is_dir() else None
        if original and _is_copy(published / name, original, may_lack_files):
            unchanged.add(name)
    store.release(key)
    return unchanged


def _is_copy(copy: Path, original: Path, may_lack_files: bool) -> bool:
    files = list_files(copy)
    if len(files) != len(list_files(original)) and not may_lack_files:
        return False
    return all(_is_same_file(file, original / file.relative_to(copy)) for file in files)


def _is_same_file(copy: Path, original: Path) -> bool:
    if copy.is_symlink() or original.is_symlink():
        return copy.is_symlink() and original.is_symlink() and copy.readlink() == original.readlink()
    return original.is_file() and filecmp.cmp(copy, original, shallow=False)


def _with_parents(names: Collection[str]) -> set[str]:
    """Return these relative paths, and every folder above them."""
    return {str(path) for name in names for path in (Path(name), *Path(name).parents[:-1])}


def _staging_key(key: str) -> str:
    """Return where a folder's new contents wait, until they are merged with the user's files."""
    return f".next-{key}"
