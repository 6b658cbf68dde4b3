"""Shared archives: how many tasks hold one repository without each storing it.

A tree is cut into small tar files, each named by its own hash. Trees that differ in a few files differ in a
few archives, and the rest are hard links to the same bytes. Docker's ADD unpacks them, so a task stays an
ordinary Harbor folder. An archive that no longer matches its name is refused, so a change to one never
reaches another task unnoticed.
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
LINK_MODE = 0o120000

_NAME = re.compile(r"shared-[0-9a-f]{24}\.tar\.gz")
_TYPICAL_BYTES = 48 << 10
_HEADER_BYTES = 512
# A fixed time keeps the bytes the same. It is in 2000, because zip files and wheels cannot hold 1970.
_FILE_TIME = 946_684_800
_unpacking = threading.Lock()


@dataclass(frozen=True)
class TreeFile:
    """A file or link of a tree. `mode` is as git writes it, and `source` says where its content is."""

    path: str
    mode: int
    size: int
    source: str


# Returns the contents of some files, in order. A link's content is its target.
ReadFiles = Callable[[Sequence[TreeFile]], list[bytes]]


class ArchivePool:
    """Makes each archive once, in a folder that must be on the same file system as the tasks."""

    def __init__(self, folder: Path, existing: Iterable[Path] = ()) -> None:
        self._folder = folder
        self._by_name = {path.name: path for path in existing}
        self._by_files: dict[tuple[TreeFile, ...], Path] = {}

    def place(self, files: Iterable[TreeFile], read: ReadFiles, target: Path) -> None:
        """Fill the folder `target` with the archives of these files."""
        for group in _groups(files):
            if group not in self._by_files:
                self._by_files[group] = self._keep(_packed(group, read(group)))
            archive = self._by_files[group]
            target.mkdir(parents=True, exist_ok=True)
            link_or_copy(archive, target / archive.name)

    def _keep(self, data: bytes) -> Path:
        name = _name_of(hashlib.sha256(data).hexdigest())
        known = self._by_name.get(name)
        if known and _is_intact(known):
            return known
        archive = self._folder / name
        archive.write_bytes(data)
        archive.chmod(0o444)
        self._by_name[name] = archive
        return archive


def link_or_copy(source: Path, target: Path) -> None:
    """Make a hard link, or a copy where the file system gives none."""
    try:
        os.link(source, target)
    except FileExistsError:
        target.unlink()  # a copy onto it would write through to every task that shares it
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
    return bool(_NAME.fullmatch(path.name)) and path.is_file()


def check_archive(path: Path) -> None:
    if not _is_intact(path):
        raise TaskError(
            f"{path} has been changed, and other tasks may share it; import the task again, "
            "and change its files with a COPY line at the end of its Dockerfile"
        )


def unpack_once(archive: Path) -> Path:
    """Return a folder with the archive's files, to read from. It lasts as long as the process."""
    check_archive(archive)
    folder = Path(_scratch().name, archive.name)
    with _unpacking:
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=_scratch().name) as partial:
                files = Path(partial, "files").resolve()
                files.mkdir()
                try:
                    _unpack(archive, files)
                except (tarfile.TarError, EOFError, zlib.error) as error:
                    raise TaskError(f"{archive.name} cannot be unpacked: {error}") from error
                files.rename(folder)
    return folder


def _groups(files: Iterable[TreeFile]) -> Iterator[tuple[TreeFile, ...]]:
    """Cut a tree into runs of files.

    Whether a run ends at a file depends on that file alone, so a change elsewhere moves no cut.
    """
    group: list[TreeFile] = []
    for file in sorted(files, key=lambda one: one.path):
        group.append(file)
        threshold = int.from_bytes(hashlib.sha256(os.fsencode(file.path)).digest()[:8]) % _TYPICAL_BYTES
        if file.size + _HEADER_BYTES > threshold:
            yield tuple(group)
            group = []
    if group:
        yield tuple(group)


def _packed(files: Sequence[TreeFile], contents: Sequence[bytes]) -> bytes:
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
    """Write only plain files and links, and only inside the folder: anyone can have made the archive."""
    room = input_limits.GATE_MEGABYTES << 20
    with tarfile.open(archive, "r:gz") as members:
        for member in members:
            path = folder / member.name
            is_inside = os.path.realpath(path) == str(path) and path.is_relative_to(folder)
            if not is_inside or not (member.isfile() or member.issym()):
                raise TaskError(f"{archive.name} holds {member.name!r}, which is no plain file or link in it")
            room -= member.size + _HEADER_BYTES
            if room < 0:
                raise TaskError(
                    f"{archive.name} holds over {format_bytes(input_limits.GATE_MEGABYTES << 20)}"
                )
            path.parent.mkdir(parents=True, exist_ok=True)
            if member.issym():
                path.symlink_to(member.linkname)
            else:
                path.write_bytes((members.extractfile(member) or io.BytesIO()).read())
                path.chmod(member.mode & 0o755 | 0o400)


def _is_intact(path: Path) -> bool:
    status = path.stat()
    return _true_name(path, (status.st_ino, status.st_size, status.st_mtime_ns)) == path.name


@lru_cache(maxsize=100_000)
def _true_name(path: Path, version: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return _name_of(hashlib.file_digest(file, "sha256").hexdigest())


def _name_of(digest: str) -> str:
    return f"shared-{digest[:24]}.tar.gz"


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="lorimer-")
