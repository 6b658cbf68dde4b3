"""This module saves tasks in a store, where a file that many of them contain is kept once.

Each such file lies in shared-files/, named by its hash and mode. In a folder store, a task has a hard link to
it, and so is complete. S3 has no hard links, so there a task has a list of the files that it lacks, and they
are added when it is fetched.
"""

import filecmp
import hashlib
import posixpath
import shutil
import tempfile
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeInt

from lorimer.core import input_limits
from lorimer.core.errors import InputError
from lorimer.core.records import Document
from lorimer.store.base import Store
from lorimer.store.documents import parse, serialize
from lorimer.store.folder import FolderStore
from lorimer.store.locations import open_store
from lorimer.tasks.files.archives import is_shared_archive, link_or_copy
from lorimer.tasks.files.contents import hash_file
from lorimer.tasks.files.listing import SHARED_LIST, is_inside, walk

_SHARED_FOLDER = "shared-files"
# Smaller files, and the files of smaller tasks, are not worth a request of their own.
_MIN_SHARED_FILE_BYTES = 2 << 10
_MIN_SHARING_TASK_BYTES = 256 << 10
_MAX_SHARED_FILE_BYTES = 64 << 20  # A shared file passes through memory.
_PARALLEL_TRANSFERS = 8


class SharedList(Document):
    """A SharedList names the shared files that a task in S3 lacks."""

    depth: NonNegativeInt
    """The folder that holds shared-files/ lies this many levels above the task."""
    files: dict[str, Annotated[str, Field(pattern=r"^[0-9a-f]{64}-[0-7]{3}$")]]
    """This maps each path in the task to its name in shared-files/."""


class StoredTasks:
    """StoredTasks saves task folders in a store, and brings them back complete."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._restore_lock = threading.Lock()

    def keep(self, digest: str, folder: Path) -> None:
        """Store a task under its digest. Nobody edits it there, so any of its files may be shared."""
        key = f"tasks/{digest}"
        if self._store.exists(key):
            return

        sizes = {path: path.stat().st_size for path in _list_regular_files(folder)}
        is_large_task = sum(sizes.values()) >= _MIN_SHARING_TASK_BYTES

        def should_share(path: Path) -> bool:
            has_suitable_size = _MIN_SHARED_FILE_BYTES <= sizes[path] <= _MAX_SHARED_FILE_BYTES
            return (is_large_task and has_suitable_size) or is_shared_archive(path)

        with self._store.new_folder(key) as copy:
            self._copy_task(folder, copy, key, should_share)

    def save_by_name(self, key: str, folders: Mapping[str, Path]) -> None:
        """Store a folder of tasks that people may edit. These tasks share only their shared archives."""
        with self._store.new_folder(key) as copy:
            for name, folder in folders.items():
                self._copy_task(folder, copy / name, f"{key}/{name}", is_shared_archive)

    def folder(self, digest: str) -> Path | None:
        """Return a local folder with the task of that digest, if the store has it."""
        key = f"tasks/{digest}"
        if not self._store.exists(key):
            return None

        folder = self._store.folder(key)
        with self._restore_lock:
            if (folder / SHARED_LIST).is_file():
                self.add_shared_files(folder, _read_shared_list(folder, self._store.locate(key)))
        return folder

    def add_shared_files(self, folder: Path, shared_list: SharedList) -> None:
        """Add the files that a fetched task lacks. If one of them is lost, the list stays in their place."""
        names = sorted(set(shared_list.files.values()))
        downloads = Path(_get_download_folder().name)
        with ThreadPoolExecutor(_PARALLEL_TRANSFERS) as pool:
            succeeded = list(pool.map(lambda name: self._download(name, downloads), names))
        if not all(succeeded):
            return

        for relative, name in shared_list.files.items():
            path = folder / relative
            if not is_inside(path, folder):
                raise InputError(f"{SHARED_LIST} names {relative!r}, which leads out of its task")
            path.parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(downloads / name, path)
        (folder / SHARED_LIST).unlink()

    def _copy_task(self, source: Path, target: Path, key: str, should_share: Callable[[Path], bool]) -> None:
        shared = {path: _name_shared_file(path) for path in _list_regular_files(source) if should_share(path)}
        has_hard_links = isinstance(self._store, FolderStore)
        if has_hard_links:
            for path, name in shared.items():
                self._save_in_folder(path, name)
        else:
            self._upload(shared)

        def copy_file(file: str, destination: str) -> None:
            name = shared.get(Path(file))
            if name is None:
                shutil.copy2(file, destination)
            elif has_hard_links:
                link_or_copy(Path(self._store.locate(_make_key(name))), Path(destination))

        shutil.copytree(source, target, symlinks=True, copy_function=copy_file, dirs_exist_ok=True)
        if shared and not has_hard_links:
            files = {path.relative_to(source).as_posix(): name for path, name in sorted(shared.items())}
            target.chmod(0o755)
            (target / SHARED_LIST).write_bytes(serialize(SharedList(depth=key.count("/") + 1, files=files)))

    def _save_in_folder(self, path: Path, name: str) -> None:
        """Save a shared file. An existing one is compared first, since editing a stored task changes it."""
        saved = Path(self._store.locate(_make_key(name)))
        if not (saved.is_file() and filecmp.cmp(path, saved, shallow=False)):
            self._store.write(_make_key(name), path.read_bytes())
        saved.chmod(_parse_mode(name))

    def _upload(self, shared: Mapping[Path, str]) -> None:
        new = {name: path for path, name in shared.items() if name not in self._uploaded_names}
        with ThreadPoolExecutor(_PARALLEL_TRANSFERS) as pool:
            list(pool.map(lambda name: self._store.write(_make_key(name), new[name].read_bytes()), new))
        self._uploaded_names.update(new)

    @cached_property
    def _uploaded_names(self) -> set[str]:
        return set(self._store.names(_SHARED_FOLDER))

    def _download(self, name: str, downloads: Path) -> bool:
        """Fetch a shared file once, and return whether that worked.

        A damaged file is removed from the store, so that it will be stored again.
        """
        if (downloads / name).exists():
            return True

        with suppress(FileNotFoundError):
            data = self._store.read(_make_key(name))
            if name.startswith(hashlib.sha256(data).hexdigest()):
                with tempfile.NamedTemporaryFile(dir=downloads, delete=False) as file:
                    file.write(data)
                Path(file.name).chmod(_parse_mode(name))
                Path(file.name).replace(downloads / name)
                return True
            self._store.remove(_make_key(name))
        self._uploaded_names.discard(name)
        return False


def restore_shared_files(folder: Path, location: str) -> Path:
    """Add the shared files to the tasks in a folder that was fetched from `location`, and return it."""
    stores: dict[str, StoredTasks] = {}
    for path in list(walk(folder, input_limits.COUNT * 100)):
        if path.name != SHARED_LIST:
            continue
        task_location = posixpath.join(location, *path.parent.relative_to(folder).parts).rstrip("/")
        shared_list = _read_shared_list(path.parent, task_location)
        root = task_location.rsplit("/", shared_list.depth)[0]
        if root not in stores:
            stores[root] = StoredTasks(open_store(root))
        stores[root].add_shared_files(path.parent, shared_list)
    return folder


def _read_shared_list(folder: Path, location: str) -> SharedList:
    return parse((folder / SHARED_LIST).read_bytes(), SharedList, location)


def _list_regular_files(folder: Path) -> list[Path]:
    paths = walk(folder, input_limits.TASK_ENTRIES)
    return [path for path in paths if path.is_file() and not path.is_symlink()]


def _name_shared_file(path: Path) -> str:
    return f"{hash_file(path)}-{path.stat().st_mode & 0o777:03o}"


def _make_key(shared_name: str) -> str:
    return f"{_SHARED_FOLDER}/{shared_name}"


def _parse_mode(shared_name: str) -> int:
    return int(shared_name[-3:], 8) | 0o400


@cache
def _get_download_folder() -> tempfile.TemporaryDirectory[str]:
    """Return the folder of the shared files that this process has fetched."""
    return tempfile.TemporaryDirectory(prefix="lorimer-")
