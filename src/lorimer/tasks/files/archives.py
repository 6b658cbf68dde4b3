"""This module implements shared archives, which let many tasks contain a repository that is stored once.

A tree of files is cut into small tar files, each named by its own hash. Trees that differ in a few files
differ in a few archives, and the rest are hard links to the same bytes. Docker's ADD unpacks them, so a task
stays an ordinary Harbor folder. An archive that no longer matches its name is refused, so a change to one
never reaches another task unnoticed.
"""

import gzip
import hashlib
import io
import os
import re
import shutil
import tarfile
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from lorimer.core import input_limits
from lorimer.core.errors import TaskError
from lorimer.core.wording import format_bytes

ARCHIVE_PATTERN = "shared-*.tar.gz"
LINK_MODE = 0o120000  # Git's mode for a symbolic link.

_ARCHIVE_NAME = re.compile(r"shared-[0-9a-f]{24}\.tar\.gz")
_TYPICAL_ARCHIVE_BYTES = 48 << 10
_TAR_HEADER_BYTES = 512
# A fixed time keeps the bytes reproducible. It is in 2000, because zip files and wheels cannot hold 1970.
_FILE_TIME = 946_684_800
_unpack_lock = threading.Lock()


@dataclass(frozen=True)
class TreeFile:
    """A TreeFile describes one file or link of a tree, without its content."""

    path: str
    mode: int
    """The mode as git writes it."""
    size: int
    source: str
    """Where the content is: a git blob's id, or a path on this machine."""


# Such a function returns the contents of some files, in order. A link's content is its target.
ReadFiles = Callable[[Sequence[TreeFile]], list[bytes]]


class ArchivePool:
    """An ArchivePool creates each archive once, and hard-links it into every task that needs it.

    Its folder must be on the same file system as the tasks.
    """

    def __init__(self, folder: Path, existing: Iterable[Path] = ()) -> None:
        self._folder = folder
        self._by_name = {path.name: path for path in existing}
        self._by_files: dict[tuple[TreeFile, ...], Path] = {}

    def place(self, files: Iterable[TreeFile], read: ReadFiles, target: Path) -> None:
        """Fill the folder `target` with the archives of these files."""
        for group in _split_into_groups(files):
            if group not in self._by_files:
                self._by_files[group] = self._save(_pack(group, read(group)))
            archive = self._by_files[group]
            target.mkdir(parents=True, exist_ok=True)
            link_or_copy(archive, target / archive.name)

    def _save(self, data: bytes) -> Path:
        name = _name_archive(hashlib.sha256(data).hexdigest())
        existing = self._by_name.get(name)
        if existing and _is_intact(existing):
            return existing

        archive = self._folder / name
        archive.write_bytes(data)
        archive.chmod(0o444)
        self._by_name[name] = archive
        return archive


def link_or_copy(source: Path, target: Path) -> None:
    """Make a hard link, or a copy if the file system does not allow one."""
    try:
        os.link(source, target)
    except FileExistsError:
        target.unlink()  # Copying onto it would change every task that shares it.
        link_or_copy(source, target)
    except OSError:
        shutil.copy(source, target)


def link_if_shared(source: str, target: str) -> None:
    """Copy one file of a task, for `shutil.copytree`. A shared archive stays shared."""
    if is_shared_archive(Path(source)):
        link_or_copy(Path(source), Path(target))
    else:
        shutil.copy2(source, target)


def is_shared_archive(path: Path) -> bool:
    return bool(_ARCHIVE_NAME.fullmatch(path.name)) and path.is_file()


def check_archive(path: Path) -> None:
    """Raise TaskError if a shared archive no longer has the hash in its name."""
    if not _is_intact(path):
        raise TaskError(
            f"{path} has been changed, and other tasks may share it; import the task again, "
            "and change its files with a COPY line at the end of its Dockerfile"
        )


def unpack_once(archive: Path) -> Path:
    """Return a folder with the archive's files, for reading only. It lasts as long as the process."""
    check_archive(archive)
    folder = Path(_get_scratch().name, archive.name)
    with _unpack_lock:
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=_get_scratch().name) as staging:
                files = Path(staging, "files").resolve()
                files.mkdir()
                try:
                    _unpack(archive, files)
                except (tarfile.TarError, EOFError, zlib.error) as error:
                    raise TaskError(f"{archive.name} cannot be unpacked: {error}") from error
                files.rename(folder)
    return folder


def _split_into_groups(files: Iterable[TreeFile]) -> Iterator[tuple[TreeFile, ...]]:
    """Cut a tree into groups of consecutive files, one group for each archive.

    Whether a group ends at a file depends on that file alone, so a change elsewhere moves no boundary.
    """
    group: list[TreeFile] = []
    for file in sorted(files, key=lambda file: file.path):
        group.append(file)
        path_hash = int.from_bytes(hashlib.sha256(os.fsencode(file.path)).digest()[:8])
        if file.size + _TAR_HEADER_BYTES > path_hash % _TYPICAL_ARCHIVE_BYTES:
            yield tuple(group)
            group = []
    if group:
        yield tuple(group)


def _pack(files: Sequence[TreeFile], contents: Sequence[bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for file, content in zip(files, contents, strict=True):
            member = tarfile.TarInfo(file.path)
            member.mtime = _FILE_TIME
            if file.mode == LINK_MODE:
                member.type = tarfile.SYMTYPE
                member.linkname = os.fsdecode(content)
            else:
                member.mode = 0o755 if file.mode & 0o100 else 0o644
                member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return gzip.compress(buffer.getvalue(), compresslevel=6, mtime=0)


def _unpack(archive: Path, folder: Path) -> None:
    """Write only plain files and links, and only inside the folder, because the archive is untrusted."""
    max_bytes = input_limits.GATE_MEGABYTES << 20
    total_bytes = 0
    with tarfile.open(archive, "r:gz") as members:
        for member in members:
            path = folder / member.name
            is_inside = os.path.realpath(path) == str(path) and path.is_relative_to(folder)
            if not is_inside or not (member.isfile() or member.issym()):
                raise TaskError(f"{archive.name} holds {member.name!r}, which is no plain file or link in it")
            total_bytes += member.size + _TAR_HEADER_BYTES
            if total_bytes > max_bytes:
                raise TaskError(f"{archive.name} holds over {format_bytes(max_bytes)}")

            path.parent.mkdir(parents=True, exist_ok=True)
            if member.issym():
                path.symlink_to(member.linkname)
            else:
                content = members.extractfile(member) or io.BytesIO()
                path.write_bytes(content.read())
                path.chmod(member.mode & 0o755 | 0o400)


def _is_intact(path: Path) -> bool:
    status = path.stat()
    return _compute_name(path, (status.st_ino, status.st_size, status.st_mtime_ns)) == path.name


@lru_cache(maxsize=100_000)
def _compute_name(path: Path, version: tuple[int, ...]) -> str:
    """Return the name that an archive's content calls for. `version` only serves as the cache's key."""
    with path.open("rb") as file:
        return _name_archive(hashlib.file_digest(file, "sha256").hexdigest())


def _name_archive(digest: str) -> str:
    return f"shared-{digest[:24]}.tar.gz"


@cache
def _get_scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="lorimer-")
