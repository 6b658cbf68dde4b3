"""This module implements a store under an S3 prefix.

S3 has no folders, file modes or links, and cannot rename. So a folder is stored as its files, plus an index
that records the rest. The index is written last and removed first, so it shows that the folder is complete.
"""

import hashlib
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path, PurePosixPath

from pydantic import Field

from lorimer.core.errors import Damaged, InputError
from lorimer.core.records import Document
from lorimer.store.bucket import PARALLEL_FILES, AccessDenied, Bucket
from lorimer.store.documents import parse, serialize
from lorimer.store.lease import hold_lease

_DEFAULT_MODE = 0o644
_LARGE_FILE_BYTES = 256 << 20


class FolderIndex(Document):
    """A FolderIndex holds what S3 cannot: a folder's subfolders, unusual file modes, and links."""

    folders: list[str] = Field(default_factory=list)
    modes: dict[str, int] = Field(default_factory=dict)
    links: dict[str, str] = Field(default_factory=dict)


class S3Store:
    """An S3Store implements Store and FileAccess. Names that start with a dot are hidden."""

    def __init__(self, location: str) -> None:
        bucket, *parts = location.removeprefix("s3://").split("/")
        self._parts = [part for part in parts if part]
        if not bucket or {".", ".."} & set(self._parts):
            raise InputError(f"{location} should be like s3://bucket/path")
        self._bucket = Bucket(bucket, self._object_prefix(""))
        self._bucket.check()
        self._fetched: dict[tuple[str, tuple[str, ...]], Path] = {}

    def locate(self, key: str = "") -> str:
        return f"s3://{self._bucket.name}/{self._object_key(key)}".removesuffix("/")

    def exists(self, key: str) -> bool:
        return self._bucket.has(self._object_key(key)) or self._bucket.has(self._locate_index(key))

    def names(self, key: str = "") -> list[str]:
        prefix = self._object_prefix(key)
        names = {path.removeprefix(prefix).rstrip("/") for path in self._bucket.list(prefix, recursive=False)}
        return sorted(name for name in names if name and not name.startswith("."))

    def read(self, key: str) -> bytes:
        return self._bucket.get(self._object_key(key))

    def write(self, key: str, data: bytes) -> None:
        self._bucket.put(self._object_key(key), data)

    def remove(self, key: str) -> None:
        self.release(key)
        self._bucket.delete([self._locate_index(key)])
        self._bucket.delete_tree(self._object_key(key))

    def folder(self, key: str, without: tuple[str, ...] = ()) -> Path:
        fetched = self._fetched.get((key, ())) or self._fetched.get((key, without))
        if fetched:
            return fetched

        folder = Path(_get_scratch_folder().name, uuid.uuid4().hex, posixpath.basename(self.locate(key)))
        self.download(key, folder, without)
        self._fetched[key, without] = folder
        return folder

    def download(self, key: str, folder: Path, without: tuple[str, ...] = ()) -> None:
        """Write a key's files into a local folder, except those with an ending in `without`."""
        names = self._list_files(key)
        index = self._read_index(key)
        if not names and index is None:
            raise InputError(f"{self.locate(key)} is missing")

        paths = {name: self._join_safely(folder, name) for name in names if not name.endswith(without)}
        for parent in {folder, *(path.parent for path in paths.values())}:
            parent.mkdir(parents=True, exist_ok=True)
        _transfer_in_parallel(
            paths, lambda name: self._bucket.get_file(self._object_prefix(key) + name, paths[name])
        )
        self._restore(folder, index or FolderIndex())

    def hash_listing(self) -> str:
        """Return a digest of the files' names and times, which changes when any file does."""
        listing = sorted(self._bucket.list(self._object_prefix(""), recursive=True).items())
        return hashlib.sha256(f"{self._bucket.name} {listing}".encode()).hexdigest()[:24]

    def sizes(self, limit: int) -> list[int]:
        """Return the sizes of its first `limit` files."""
        return list(self._bucket.sizes(self._object_prefix(""), limit))

    def samples(self, key: str, offsets: Callable[[int], range], length: int) -> list[bytes]:
        """Read `length` bytes of a file at each position that `offsets` returns for the file's size."""
        path = self._object_key(key)
        starts = offsets(self._bucket.size(path))
        with ThreadPoolExecutor(PARALLEL_FILES) as pool:
            return list(pool.map(lambda start: self._bucket.get(path, start, length), starts))

    def release(self, key: str) -> None:
        for fetched_key, without in list(self._fetched):
            if not key or f"{fetched_key}/".startswith(f"{key}/"):
                folder = self._fetched.pop((fetched_key, without))
                shutil.rmtree(folder.parent, ignore_errors=True)

    def copy(self, source: str, key: str) -> None:
        index = self._read_index(source)
        if index is None:
            raise InputError(f"{self.locate(source)} is missing")
        self.remove(key)
        self._copy_files(source, key)
        self._bucket.put(self._locate_index(key), serialize(index))

    def copy_store(self, source: "S3Store", key: str) -> None:
        """Replace a folder with all the plain files of another store, which may be in another bucket."""
        old = source._object_prefix("")
        new = self._object_prefix(key)
        self.remove(key)
        _transfer_in_parallel(
            source._list_files(""),
            lambda name: self._bucket.copy(old + name, new + name, source._bucket.name),
        )
        self._bucket.put(self._locate_index(key), serialize(FolderIndex()))

    @contextmanager
    def new_folder(self, key: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=_get_scratch_folder().name) as scratch:
            yield Path(scratch)

            paths = {path.relative_to(scratch).as_posix(): path for path in Path(scratch).rglob("*")}
            links = {name: str(path.readlink()) for name, path in paths.items() if path.is_symlink()}
            folders = [name for name, path in paths.items() if name not in links and path.is_dir()]
            files = paths.keys() - {*links, *folders}
            modes = {name: paths[name].stat().st_mode & 0o777 for name in files}

            self.remove(key)
            _transfer_in_parallel(
                files, lambda name: self._bucket.put_file(self._object_prefix(key) + name, paths[name])
            )

        unusual_modes = {name: mode for name, mode in sorted(modes.items()) if mode != _DEFAULT_MODE}
        index = FolderIndex(folders=sorted(folders), modes=unusual_modes, links=links)
        self._bucket.put(self._locate_index(key), serialize(index))

    def files(self, key: str) -> list[str]:
        itself = [key] if self._bucket.has(self._object_key(key)) else []
        return itself + [f"{key}/{name}" for name in self._list_files(key)]

    def has_digest(self, key: str, digests: Collection[str]) -> bool:
        """Tell whether a file's SHA-256 is one of these.

        A large file that is no newer than its folder's index is as Lorimer uploaded it, so it passes unread.
        """
        path = self._object_key(key)
        if self._bucket.size(path) > _LARGE_FILE_BYTES:
            index = self._locate_index(posixpath.dirname(key))
            uploaded = self._bucket.list(path, recursive=False).get(path)
            indexed = self._bucket.list(index, recursive=False).get(index)
            if uploaded and indexed and uploaded <= indexed:
                return True
        return self._bucket.sha256(path) in digests

    def move(self, source: str, key: str) -> None:
        self._bucket.copy(self._object_key(source), self._object_key(key))
        self._bucket.delete([self._object_key(source)])

    def copy_file(self, source: str, key: str) -> None:
        self._bucket.copy(self._object_key(source), self._object_key(key))

    def merge(self, source: str, key: str, replaced: Collection[str]) -> None:
        removed = set(replaced)

        def stays(name: str) -> bool:
            return name not in removed and removed.isdisjoint(map(str, PurePosixPath(name).parents))

        old = self._read_index(key) or FolderIndex()
        new = self._read_index(source) or FolderIndex()
        index = FolderIndex(
            folders=sorted({*filter(stays, old.folders), *new.folders}),
            modes={name: mode for name, mode in old.modes.items() if stays(name)} | new.modes,
            links={name: target for name, target in old.links.items() if stays(name)} | new.links,
        )
        self.release(key)
        self._bucket.delete(
            [self._object_prefix(key) + name for name in self._list_files(key) if not stays(name)]
        )
        self._copy_files(source, key)
        self._bucket.put(self._locate_index(key), serialize(index))
        self.remove(source)

    def lock(self, name: str) -> AbstractContextManager[None]:
        return hold_lease(self._bucket, self._object_prefix(f".locks/{name}"), self.locate())

    def list_documents(self, key: str, recursive: bool) -> dict[str, float]:
        """Return the keys of the JSON files in a folder, with the time at which each was written."""
        root = self._object_prefix("")
        return {
            path.removeprefix(root): written.timestamp()
            for path, written in self._bucket.list(self._object_prefix(key), recursive).items()
            if written and path.endswith(".json")
        }

    def find_last_work_time(self) -> float | None:
        """Return when a process last renewed one of the store's locks, by the store's clock."""
        claims = self._bucket.list(self._object_prefix(".locks"), recursive=True)
        return max((written.timestamp() for written in claims.values() if written), default=None)

    def _object_key(self, key: str) -> str:
        return "/".join([*self._parts, key] if key else self._parts)

    def _object_prefix(self, key: str) -> str:
        return f"{self._object_key(key)}/".removeprefix("/")

    def _locate_index(self, key: str) -> str:
        parent, name = posixpath.split(self._object_key(key))
        return posixpath.join(parent, f".{name}.folder.json")

    def _list_files(self, key: str) -> list[str]:
        prefix = self._object_prefix(key)
        paths = self._bucket.list(prefix, recursive=True)
        return [path.removeprefix(prefix) for path in paths if not path.endswith("/")]

    def _copy_files(self, source: str, key: str) -> None:
        old = self._object_prefix(source)
        new = self._object_prefix(key)
        _transfer_in_parallel(
            self._list_files(source), lambda name: self._bucket.copy(old + name, new + name)
        )

    def _read_index(self, key: str) -> FolderIndex | None:
        """Return a folder's index, or None. A folder that another tool uploaded has none."""
        try:
            return parse(self._bucket.get(self._locate_index(key)), FolderIndex, self.locate(key))
        except FileNotFoundError:
            return None
        except AccessDenied:
            if key:
                raise
            return None  # the index of the store's own folder lies outside it, where the keys may not reach
        except Damaged as error:
            # The error names the folder, since recovery must replace all of it and not only its index.
            raise Damaged(error.location, f"its index cannot be read: {error.problem}") from error

    def _restore(self, folder: Path, index: FolderIndex) -> None:
        for name in index.folders:
            self._join_safely(folder, name).mkdir(parents=True, exist_ok=True)
        for name, mode in index.modes.items():
            path = self._join_safely(folder, name)
            if path.is_file():
                path.chmod(mode & 0o777 | 0o400)
        for name, target in index.links.items():
            self._join_safely(folder, name).symlink_to(target)

    def _join_safely(self, folder: Path, name: str) -> Path:
        """Return `folder / name`, or raise if that would lead out of the folder."""
        path = folder / name
        if ".." in PurePosixPath(name).parts or not path.parent.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{self.locate()} holds {name!r}, which leads out of its folder")
        return path


def _transfer_in_parallel(names: Iterable[str], transfer: Callable[[str], None]) -> None:
    with ThreadPoolExecutor(PARALLEL_FILES) as pool:
        list(pool.map(transfer, names))


@cache
def _get_scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Return the folder for downloads and uploads, which is removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="lorimer-")
