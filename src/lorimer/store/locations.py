"""This module turns a location, which is a path or a URL, into a store or into local files."""

import os
import tempfile
import uuid
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, cast

from lorimer.core import input_limits
from lorimer.core.errors import InputError
from lorimer.core.text import check_size, read_bytes
from lorimer.store.base import Store
from lorimer.store.folder import FolderStore

if TYPE_CHECKING:
    from lorimer.store.s3 import S3Store


def is_remote(location: str) -> bool:
    return "://" in location


def is_in_s3(location: str) -> bool:
    return location.startswith("s3://")


def open_store(location: str) -> Store:
    """Open a folder, an S3 prefix, or the store that another package has registered for the URL's scheme."""
    if not is_remote(location):
        return FolderStore(location)
    if not is_in_s3(location):
        for plugin in entry_points(group="lorimer.stores", name=location.partition("://")[0]):
            return cast(Store, plugin.load()(location))
        raise InputError(f"{location} is neither a folder nor like s3://bucket/path")

    from lorimer.store.s3 import S3Store  # the S3 client is slow to import

    return S3Store(location)


def make_absolute(location: str) -> str:
    return location.rstrip("/") if is_remote(location) else str(Path(location).expanduser().resolve())


def fetch_folder(location: str, without: tuple[str, ...] = ()) -> Path:
    """Return a local folder with a location's files.

    A remote folder is downloaded once, and kept until `release_folder` or the end of the process.
    """
    if is_remote(location):
        return _open_shared_store(location).folder("", without)
    return Path(location).expanduser()


def release_folder(location: str) -> None:
    """Remove the local copy that `fetch_folder` made, if it made one."""
    if is_remote(location):
        _open_shared_store(location).release("")


def read_file(location: str, max_bytes: int = input_limits.WHOLE_FILE_BYTES) -> bytes:
    """Return a local or remote file's content, or raise InputError if it is too large or cannot be read."""
    if not is_remote(location):
        return read_bytes(Path(location).expanduser(), max_bytes)

    def choose_offsets(size: int) -> range:
        check_size(location, size, max_bytes)
        return range(1 if size else 0)  # S3 refuses to read a range of an empty file

    parent, _, name = location.rpartition("/")
    try:
        store = open_store(parent)
        if is_in_s3(location):  # here the size can be checked before anything is downloaded
            return b"".join(cast("S3Store", store).samples(name, choose_offsets, max_bytes))
        data = store.read(name)
    except OSError as error:
        raise InputError(f"{location}: {error.strerror or 'No such file or directory'}") from error

    check_size(location, len(data), max_bytes)
    return data


@cache
def _open_shared_store(location: str) -> Store:
    """Open a store once, so that it remembers the folders that it has downloaded."""
    return open_store(location)


def check_writable(location: str | Path) -> None:
    """Raise InputError unless files can be made in that folder. It leaves nothing behind."""
    try:
        if is_remote(str(location)):
            store = open_store(str(location))
            probe = f".probe-{uuid.uuid4().hex}"
            store.write(probe, b"")
            store.remove(probe)
        else:
            folder = Path(location).absolute()
            nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
            tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"cannot write to {location}: {error.strerror or error}") from error
