"""This module implements a store in a local folder."""

import fcntl
import hashlib
import os
import secrets
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from lorimer.core.errors import Busy, InputError
from lorimer.store.file_access import list_files

# `find_last_work_time` holds a free lock for an instant, which must not turn a starting run away.
_LOCK_WAIT_SECONDS = 0.2


class FolderStore:
    """A FolderStore makes each write atomic by writing under a temporary name and renaming.

    Names that start with a dot are hidden. They include its locks, and writes that have not finished.
    """

    def __init__(self, location: str) -> None:
        self._root = Path(location).expanduser()
        if not location or (self._root.exists() and not self._root.is_dir()):
            raise InputError(f"{location!r} is not a folder")

    def locate(self, key: str = "") -> str:
        return str(self._root / key)

    def exists(self, key: str) -> bool:
        return (self._root / key).exists()

    def names(self, key: str = "") -> list[str]:
        folder = self._root / key
        names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
        return sorted(name for name in names if not name.startswith("."))

    def read(self, key: str) -> bytes:
        return (self._root / key).read_bytes()

    def write(self, key: str, data: bytes) -> None:
        # The name is random because two processes may write one key at once.
        partial = self._prepare_temporary_path(key, f"{secrets.token_hex(4)}.partial")
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            partial.unlink(missing_ok=True)
            raise OSError(error.errno, error.strerror, self.locate(key)) from error
        partial.replace(self._root / key)

    def remove(self, key: str) -> None:
        path = self._root / key
        if path.is_dir() and not path.is_symlink():
            # It is renamed first, so that an interruption cannot leave half a folder under its name.
            shutil.rmtree(path.replace(self._prepare_temporary_path(key, "removed")))
        else:
            path.unlink(missing_ok=True)

    def folder(self, key: str, without: tuple[str, ...] = ()) -> Path:
        if not (self._root / key).is_dir():
            raise InputError(f"{self.locate(key)} is missing")
        return self._root / key

    def release(self, key: str) -> None:
        pass

    def copy(self, source: str, key: str) -> None:
        with self.new_folder(key) as folder:
            files = self.folder(source)
            shutil.copytree(files, folder, symlinks=True, copy_function=link_or_copy, dirs_exist_ok=True)

    @contextmanager
    def new_folder(self, key: str) -> Iterator[Path]:
        partial = self._prepare_temporary_path(key)
        partial.mkdir()
        try:
            yield partial
            # Without fsync, a machine that loses power could keep the folder's name but not its weights.
            for path in partial.glob("*.safetensors"):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            self.remove(key)
            partial.replace(self._root / key)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def files(self, key: str) -> list[str]:
        return [path.relative_to(self._root).as_posix() for path in list_files(self._root / key)]

    def has_digest(self, key: str, digests: Collection[str]) -> bool:
        path = self._root / key
        if path.is_symlink() or not path.is_file():
            return False
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() in digests

    def move(self, source: str, key: str) -> None:
        old = self._root / source
        new = self._root / key
        new.parent.mkdir(parents=True, exist_ok=True)
        if old.is_symlink():  # a relative link must still lead to the same place
            new.symlink_to(os.path.realpath(old))
            old.unlink()
        else:
            shutil.move(old, new)

    def copy_file(self, source: str, key: str) -> None:
        (self._root / key).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(self._root / source, self._root / key)
        except OSError:  # the key is taken, or the file system has no hard links
            self.write(key, self.read(source))

    def merge(self, source: str, key: str, replaced: Collection[str]) -> None:
        for name in replaced:
            self.remove(f"{key}/{name}")
        _merge(self._root / source, self._root / key)

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        lock = FileLock(self._root / ".locks" / name)
        try:
            lock.acquire(timeout=_LOCK_WAIT_SECONDS)
        except Timeout as error:
            raise Busy(f"another process is working in {self._root}") from error
        except OSError as error:
            raise InputError(f"cannot write to {self._root}: {error.strerror}") from error
        try:
            yield
        finally:
            lock.release()

    def list_documents(self, key: str, recursive: bool) -> dict[str, float]:
        """Return the keys of the JSON files in a folder, with the time at which each was written."""
        times = {}
        for folder, _, names in os.walk(self._root / key):
            prefix = Path(folder).relative_to(self._root)
            for name in names:
                if name.endswith(".json"):
                    with suppress(FileNotFoundError):  # It has just been removed.
                        times[str(prefix / name)] = Path(folder, name).stat().st_mtime
            if not recursive:
                break
        return times

    def find_last_work_time(self) -> float | None:
        """Return the present time if a process holds one of the store's locks. This writes nothing."""
        for name in self.names(".locks"):
            try:
                with (self._root / ".locks" / name).open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return time.time()
            except FileNotFoundError:
                continue
        return None

    def _prepare_temporary_path(self, key: str, suffix: str = "partial") -> Path:
        """Return a hidden path beside the key, after removing any folder that was left there."""
        path = self._root / key
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.{suffix}")
        if partial.is_dir():
            shutil.rmtree(partial)
        return partial


def _merge(source: Path, target: Path) -> None:
    if source.is_dir() and target.is_dir():
        for child in list(source.iterdir()):
            _merge(child, target / child.name)
        source.rmdir()
    else:
        source.rename(target)


def link_or_copy(source: str, target: str) -> None:
    """Hard-link weights, and copy other files. People edit those, which must not change the original."""
    if source.endswith(".safetensors"):
        with suppress(OSError):  # not every file system has hard links
            os.link(source, target)
            return
    shutil.copy(source, target)
