"""Tasks in a store, where a file that many of them hold is kept once.

Each such file lies in shared-files/, under its hash and mode. In a folder, a task has a hard link to it, and
so is whole. S3 has no hard links, so there a task has a list of the files that it lacks, and is completed
when it is fetched.
"""

import filecmp
import hashlib
import os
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
from lorimer.tasks.files.listing import SHARED_LIST, is_inside, walk

_SHARED = "shared-files"
# Less than this is not worth a request of its own.
_SMALLEST_SHARED_FILE = 2 << 10
_SMALLEST_SHARING_TASK = 256 << 10
_LARGEST_SHARED_FILE = 64 << 20  # it passes through memory
_AT_ONCE = 8


class SharedList(Document):
    """`files` gives each path's name in shared-files/, which lies `depth` folders above the task."""

    depth: NonNegativeInt
    files: dict[str, Annotated[str, Field(pattern=r"^[0-9a-f]{64}-[0-7]{3}$")]]


class StoredTasks:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._completing = threading.Lock()

    def keep(self, digest: str, folder: Path) -> None:
        """Store a task under its digest. Nobody edits it there, so any of its files may be shared."""
        key = f"tasks/{digest}"
        if self._store.exists(key):
            return
        sizes = {path: path.stat().st_size for path in _files_of(folder)}
        is_large = sum(sizes.values()) >= _SMALLEST_SHARING_TASK

        def is_shared(path: Path) -> bool:
            is_worth_it = is_large and _SMALLEST_SHARED_FILE <= sizes[path] <= _LARGEST_SHARED_FILE
            return is_worth_it or is_shared_archive(path)

        with self._store.new_folder(key) as copy:
            self._copy(folder, copy, key, is_shared)

    def save_by_name(self, key: str, folders: Mapping[str, Path]) -> None:
        """Store a folder of tasks that people may edit. These share only their shared archives."""
        with self._store.new_folder(key) as copy:
            for name, folder in folders.items():
                self._copy(folder, copy / name, f"{key}/{name}", is_shared_archive)

    def folder(self, digest: str) -> Path | None:
        """Return a local folder with the task of that digest, if the store has it."""
        key = f"tasks/{digest}"
        if not self._store.exists(key):
            return None
        folder = self._store.folder(key)
        with self._completing:
            if (folder / SHARED_LIST).is_file():
                self.complete(folder, _read_list(folder, self._store.locate(key)))
        return folder

    def _copy(self, source: Path, target: Path, key: str, is_shared: Callable[[Path], bool]) -> None:
        shared = {path: _shared_name(path) for path in _files_of(source) if is_shared(path)}
        if isinstance(self._store, FolderStore):
            for path, name in shared.items():
                self._keep_in_folder(path, name)
        else:
            self._upload(shared)

        def copy_file(file: str, twin: str) -> None:
            name = shared.get(Path(file))
            if name is None:
                shutil.copy2(file, twin)
            elif isinstance(self._store, FolderStore):
                link_or_copy(Path(self._store.locate(f"{_SHARED}/{name}")), Path(twin))

        shutil.copytree(source, target, symlinks=True, copy_function=copy_file, dirs_exist_ok=True)
        if shared and not isinstance(self._store, FolderStore):
            files = {path.relative_to(source).as_posix(): name for path, name in sorted(shared.items())}
            target.chmod(0o755)
            (target / SHARED_LIST).write_bytes(serialize(SharedList(depth=key.count("/") + 1, files=files)))

    def _keep_in_folder(self, path: Path, name: str) -> None:
        """An edit of a stored task also changes the shared file, so that is compared before it is used."""
        kept = Path(self._store.locate(f"{_SHARED}/{name}"))
        if not (kept.is_file() and filecmp.cmp(path, kept, shallow=False)):
            self._store.write(f"{_SHARED}/{name}", path.read_bytes())
        kept.chmod(_mode_in(name))

    def _upload(self, shared: Mapping[Path, str]) -> None:
        new = {name: path for path, name in shared.items() if name not in self._uploaded}
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(lambda name: self._store.write(f"{_SHARED}/{name}", new[name].read_bytes()), new))
        self._uploaded.update(new)

    @cached_property
    def _uploaded(self) -> set[str]:
        return set(self._store.names(_SHARED))

    def complete(self, folder: Path, lacking: SharedList) -> None:
        """Add the files that a fetched task lacks. If one is lost, the list stays in their place."""
        names = sorted(set(lacking.files.values()))
        fetched = Path(_scratch().name)
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            if not all(list(pool.map(lambda name: self._fetch(name, fetched), names))):
                return
        for relative, name in lacking.files.items():
            path = folder / relative
            if not is_inside(path, folder):
                raise InputError(f"{SHARED_LIST} names {relative!r}, which leads out of its task")
            path.parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(fetched / name, path)
        (folder / SHARED_LIST).unlink()

    def _fetch(self, name: str, fetched: Path) -> bool:
        """Bring a shared file to this machine, once. A damaged one is removed, so that it is stored again."""
        if (fetched / name).exists():
            return True
        with suppress(FileNotFoundError):
            data = self._store.read(f"{_SHARED}/{name}")
            if name.startswith(hashlib.sha256(data).hexdigest()):
                with tempfile.NamedTemporaryFile(dir=fetched, delete=False) as file:
                    file.write(data)
                Path(file.name).chmod(_mode_in(name))
                Path(file.name).replace(fetched / name)
                return True
            self._store.remove(f"{_SHARED}/{name}")
        self._uploaded.discard(name)
        return False


def restore_shared_files(folder: Path, location: str) -> Path:
    """Add the shared files to the tasks in a folder that was fetched from `location`, and return it."""
    stores: dict[str, StoredTasks] = {}
    for path in list(walk(folder, input_limits.COUNT * 100)):
        if path.name == SHARED_LIST:
            place = posixpath.join(location, *path.parent.relative_to(folder).parts).rstrip("/")
            lacking = _read_list(path.parent, place)
            root = place.rsplit("/", lacking.depth)[0]
            if root not in stores:
                stores[root] = StoredTasks(open_store(root))
            stores[root].complete(path.parent, lacking)
    return folder


def _read_list(folder: Path, place: str) -> SharedList:
    return parse((folder / SHARED_LIST).read_bytes(), SharedList, place)


def _files_of(folder: Path) -> list[Path]:
    return [
        path for path in walk(folder, input_limits.TASK_ENTRIES) if path.is_file() and not path.is_symlink()
    ]


def _shared_name(path: Path) -> str:
    with path.open("rb") as file:
        mode = os.fstat(file.fileno()).st_mode & 0o777
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}-{mode:03o}"


def _mode_in(name: str) -> int:
    return int(name[-3:], 8) | 0o400


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Return the folder of the shared files that this process has fetched."""
    return tempfile.TemporaryDirectory(prefix="lorimer-")
