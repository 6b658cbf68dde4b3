"""From what a user typed to a store, or to files on this machine."""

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
    if not is_remote(location):
        return FolderStore(location)
    if not is_in_s3(location):
        for plugin in entry_points(group="lorimer.stores", name=location.partition("://")[0]):
            return cast(Store, plugin.load()(location))
        raise InputError(f"{location} is neither a folder nor like s3://bucket/path")
    from lorimer.store.s3 import S3Store

    return S3Store(location)


def make_absolute(location: str) -> str:
    return location.rstrip("/") if is_remote(location) else str(Path(location).expanduser().resolve())


def fetch_folder(location: str, without: tuple[str, ...] = ()) -> Path:
    """A remote folder is fetched once, and kept until `release_folder`, or the end of the process."""
    return _kept(location).folder("", without) if is_remote(location) else Path(location).expanduser()


def release_folder(location: str) -> None:
    if is_remote(location):
        _kept(location).release("")


def read_file(location: str, most: int = input_limits.WHOLE_FILE_BYTES) -> bytes:
    if not is_remote(location):
        return read_bytes(Path(location).expanduser(), most)

    def start(size: int) -> range:
        check_size(location, size, most)
        return range(min(size, 1))  # S3 refuses a range of an empty file

    parent, _, name = location.rpartition("/")
    try:
        if not is_in_s3(location):
            check_size(location, len(data := open_store(parent).read(name)), most)
            return data
        return b"".join(cast("S3Store", open_store(parent)).samples(name, start, most))
    except OSError as error:
        raise InputError(f"{location}: {error.strerror or 'No such file or directory'}") from error


_kept = cache(open_store)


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
            nearest = next(one for one in (folder, *folder.parents) if os.path.lexists(one))
            tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"cannot write to {location}: {error.strerror or error}") from error
