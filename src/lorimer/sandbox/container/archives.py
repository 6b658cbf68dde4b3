"""This module packs the tar archives in which files are sent into a container."""

import io
import os
import tarfile
import threading
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from lorimer.sandbox.commands import is_script, normalize_script
from lorimer.tasks.docker.image import Image
from lorimer.tasks.harbor.harborignore import list_unignored

_packing_lock = threading.Lock()


class _FileToPack(NamedTuple):
    source: Path
    target: str
    mode: int | None
    version: tuple[int, int]
    """The file's size and the time of its last change."""


def pack_copies(image: Image, existing_folders: Collection[str]) -> bytes:
    """Pack the files that a Dockerfile copies. No folder is packed, so the image's keep their modes."""
    folders = {*existing_folders, *list_image_folders(image)}
    files = []
    for copy in image.copies:
        if copy.kind != "folder":
            target = f"{copy.target}/{copy.name}" if copy.target in folders else copy.target
            status = copy.source.lstat()
            files.append(_FileToPack(copy.source, target, copy.mode, (status.st_size, status.st_ctime_ns)))
    with _packing_lock:
        return _pack_files(tuple(files))


@lru_cache(maxsize=1)
def _pack_files(files: tuple[_FileToPack, ...]) -> bytes:
    """Pack files. Episodes that start together share the archive, or each would hold the rows' database."""
    return _pack(_read_member(file.source, file.target, file.mode) for file in files)


def list_image_folders(image: Image) -> list[str]:
    """List the folders that must be created before the archive of `pack_copies` is unpacked."""
    copied = [copy.target for copy in image.copies if copy.kind == "folder"]
    return list(dict.fromkeys([*image.folders, *copied]))


def pack_task_folders(folders: Sequence[Path]) -> bytes:
    """Pack a task's tests or solution, or a step's files. Later folders overlay earlier ones."""
    paths: dict[str, Path] = {}
    for folder in folders:
        paths |= {path.relative_to(folder).as_posix(): path for path in list_unignored(folder)}

    members = []
    for name, path in paths.items():
        if is_script(path):
            member, data = _read_member(path, name, 0o755)
            members.append((member, normalize_script(data)))
        else:
            members.append(_read_member(path, name, None))
    return _pack(members)


def pack_folder(folder: Path) -> bytes:
    """Pack everything in a folder, unchanged."""
    paths = sorted(folder.rglob("*"))
    return _pack(_read_member(path, path.relative_to(folder).as_posix(), None) for path in paths)


def pack_texts(files: Mapping[str, str]) -> bytes:
    return _pack((tarfile.TarInfo(name), text.encode(errors="replace")) for name, text in files.items())


def _read_member(source: Path, target: str, mode: int | None) -> tuple[tarfile.TarInfo, bytes]:
    """Return a file's tar header and content. Without a `mode`, it keeps its own and is made writable."""
    member = tarfile.TarInfo(os.path.normpath(target).lstrip("/"))
    member.mode = mode if mode is not None else (source.lstat().st_mode & 0o777) | 0o600
    if source.is_symlink():
        member.type = tarfile.SYMTYPE
        member.linkname = str(source.readlink())
    elif source.is_dir():
        member.type = tarfile.DIRTYPE
    data = source.read_bytes() if member.isfile() else b""
    return member, data


def _pack(members: Iterable[tuple[tarfile.TarInfo, bytes]]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for member, data in members:
            member.size = len(data)
            # Files are dated a minute ago, or tar would complain on a node whose clock is behind.
            member.mtime = int(time.time()) - 60
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()
