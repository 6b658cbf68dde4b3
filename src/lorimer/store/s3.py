"""A store that is an S3 prefix.

S3 has no folders, modes or links, and cannot rename. So a folder is its files and an index beside
them, which is written last and removed first.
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

from lorimer.core.errors import InputError
from lorimer.core.records import Document
from lorimer.store.bucket import PARALLEL_FILES, Bucket
from lorimer.store.documents import parse, serialize
from lorimer.store.lease import hold_lease

_PLAIN_FILE = 0o644
_LARGE_FILE_BYTES = 256 << 20


class FolderIndex(Document):
    folders: list[str] = Field(default_factory=list)
    modes: dict[str, int] = Field(default_factory=dict)
    links: dict[str, str] = Field(default_factory=dict)


class S3Store:
    """Names that start with a dot are its own."""

    def __init__(self, location: str) -> None:
        bucket, *parts = location.removeprefix("s3://").split("/")
        self._parts = [part for part in parts if part]
        if not bucket or {".", ".."} & set(self._parts):
            raise InputError(f"{location} should be like s3://bucket/path")
        self._bucket = Bucket(bucket)
        self._bucket.check(self._prefix(""))
        self._fetched: dict[tuple[str, tuple[str, ...]], Path] = {}

    def locate(self, key: str = "") -> str:
        return f"s3://{self._bucket.name}/{self._path(key)}".removesuffix("/")

    def exists(self, key: str) -> bool:
        return self._bucket.has(self._path(key)) or self._bucket.has(self._index(key))

    def names(self, key: str = "") -> list[str]:
        prefix = self._prefix(key)
        names = {path.removeprefix(prefix).rstrip("/") for path in self._bucket.list(prefix, recursive=False)}
        return sorted(name for name in names if name and not name.startswith("."))

    def read(self, key: str) -> bytes:
        return self._bucket.get(self._path(key))

    def write(self, key: str, data: bytes) -> None:
        self._bucket.put(self._path(key), data)

    def remove(self, key: str) -> None:
        self.release(key)
        self._bucket.delete([self._index(key)])
        self._bucket.delete([*self._bucket.list(self._prefix(key), recursive=True), self._path(key)])

    def folder(self, key: str, without: tuple[str, ...] = ()) -> Path:
        if fetched := self._fetched.get((key, ())) or self._fetched.get((key, without)):
            return fetched
        folder = Path(_scratch().name, uuid.uuid4().hex, posixpath.basename(self.locate(key)))
        self.download(key, folder, without)
        self._fetched[key, without] = folder
        return folder

    def download(self, key: str, folder: Path, without: tuple[str, ...] = ()) -> None:
        names, index = self._files(key), self._read_index(key)
        if not names and index is None:
            raise InputError(f"{self.locate(key)} is missing")
        paths = {name: self._inside(folder, name) for name in names if not name.endswith(without)}
        for parent in {folder, *(path.parent for path in paths.values())}:
            parent.mkdir(parents=True, exist_ok=True)
        _each(paths, lambda name: self._bucket.get_file(self._prefix(key) + name, paths[name]))
        self._restore(folder, index or FolderIndex())

    def stamp(self) -> str:
        """It changes when any file does."""
        listing = sorted(self._bucket.list(self._prefix(""), recursive=True).items())
        return hashlib.sha256(f"{self._bucket.name} {listing}".encode()).hexdigest()[:24]

    def sizes(self, most: int) -> list[int]:
        """Return the sizes of its first `most` files."""
        return list(self._bucket.sizes(self._prefix(""), most))

    def samples(self, key: str, offsets: Callable[[int], range], length: int) -> list[bytes]:
        """`offsets` is given the file's size."""
        path = self._path(key)
        with ThreadPoolExecutor(PARALLEL_FILES) as pool:
            return list(
                pool.map(lambda at: self._bucket.get(path, at, length), offsets(self._bucket.size(path)))
            )

    def release(self, key: str) -> None:
        for fetched in [one for one in self._fetched if f"{one[0]}/".startswith(f"{key}/") or not key]:
            shutil.rmtree(self._fetched.pop(fetched).parent, ignore_errors=True)

    def copy(self, source: str, key: str) -> None:
        if (index := self._read_index(source)) is None:
            raise InputError(f"{self.locate(source)} is missing")
        self.remove(key)
        self._copy_files(source, key)
        self._bucket.put(self._index(key), serialize(index))

    @contextmanager
    def new_folder(self, key: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=_scratch().name) as scratch:
            yield Path(scratch)
            paths = {path.relative_to(scratch).as_posix(): path for path in Path(scratch).rglob("*")}
            links = {name: str(path.readlink()) for name, path in paths.items() if path.is_symlink()}
            folders = [name for name, path in paths.items() if name not in links and path.is_dir()]
            modes = {name: paths[name].stat().st_mode & 0o777 for name in paths.keys() - {*links, *folders}}
            self.remove(key)
            _each(modes, lambda name: self._bucket.put_file(self._prefix(key) + name, paths[name]))
        unusual = {name: mode for name, mode in sorted(modes.items()) if mode != _PLAIN_FILE}
        index = FolderIndex(folders=sorted(folders), modes=unusual, links=links)
        self._bucket.put(self._index(key), serialize(index))

    def files(self, key: str) -> list[str]:
        itself = [key] if self._bucket.has(self._path(key)) else []
        return itself + [f"{key}/{name}" for name in self._files(key)]

    def has_digest(self, key: str, digests: Collection[str]) -> bool:
        """A large file that is no newer than its folder's index is as we uploaded it, so it is not read."""
        path = self._path(key)
        if self._bucket.size(path) > _LARGE_FILE_BYTES:
            index = self._index(posixpath.dirname(key))
            uploaded = self._bucket.list(path, recursive=False).get(path)
            indexed = self._bucket.list(index, recursive=False).get(index)
            if uploaded and indexed and uploaded <= indexed:
                return True
        return self._bucket.sha256(path) in digests

    def move(self, source: str, key: str) -> None:
        self._bucket.copy(self._path(source), self._path(key))
        self._bucket.delete([self._path(source)])

    def merge(self, source: str, key: str, replaced: Collection[str]) -> None:
        gone = set(replaced)

        def stays(name: str) -> bool:
            return name not in gone and gone.isdisjoint(map(str, PurePosixPath(name).parents))

        old = self._read_index(key) or FolderIndex()
        new = self._read_index(source) or FolderIndex()
        index = FolderIndex(
            folders=sorted({*filter(stays, old.folders), *new.folders}),
            modes={name: mode for name, mode in old.modes.items() if stays(name)} | new.modes,
            links={name: target for name, target in old.links.items() if stays(name)} | new.links,
        )
        self.release(key)
        self._bucket.delete([self._prefix(key) + name for name in self._files(key) if not stays(name)])
        self._copy_files(source, key)
        self._bucket.put(self._index(key), serialize(index))
        self.remove(source)

    def lock(self, name: str) -> AbstractContextManager[None]:
        return hold_lease(self._bucket, self._prefix(f".locks/{name}"), self.locate())

    def _path(self, key: str) -> str:
        return "/".join([*self._parts, *filter(None, [key])])

    def _prefix(self, key: str) -> str:
        return f"{self._path(key)}/".removeprefix("/")

    def _index(self, key: str) -> str:
        parent, name = posixpath.split(self._path(key))
        return posixpath.join(parent, f".{name}.folder.json")

    def _files(self, key: str) -> list[str]:
        prefix = self._prefix(key)
        found = self._bucket.list(prefix, recursive=True)
        return [path.removeprefix(prefix) for path in found if not path.endswith("/")]

    def _copy_files(self, source: str, key: str) -> None:
        old = self._prefix(source)
        new = self._prefix(key)
        _each(self._files(source), lambda name: self._bucket.copy(old + name, new + name))

    def _read_index(self, key: str) -> FolderIndex | None:
        """Another tool's upload has none."""
        try:
            return parse(self._bucket.get(self._index(key)), FolderIndex, f"the index of {self.locate(key)}")
        except FileNotFoundError:
            return None

    def _restore(self, folder: Path, index: FolderIndex) -> None:
        for name in index.folders:
            self._inside(folder, name).mkdir(parents=True, exist_ok=True)
        for name, mode in index.modes.items():
            if (path := self._inside(folder, name)).is_file():
                path.chmod(mode & 0o777 | 0o400)
        for name, target in index.links.items():
            self._inside(folder, name).symlink_to(target)

    def _inside(self, folder: Path, name: str) -> Path:
        path = folder / name
        if ".." in PurePosixPath(name).parts or not path.parent.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{self.locate()} holds {name!r}, which leads out of its folder")
        return path


def _each(names: Iterable[str], transfer: Callable[[str], None]) -> None:
    with ThreadPoolExecutor(PARALLEL_FILES) as pool:
        list(pool.map(transfer, names))


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="lorimer-")
