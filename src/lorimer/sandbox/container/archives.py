"""Files on their way into a container. Fixtures hold no folders, so the image's keep their modes."""

import io
import os
import tarfile
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from lorimer.sandbox.commands import is_script, normalize_script
from lorimer.tasks.docker.image import Image
from lorimer.tasks.harbor.harborignore import list_unignored


def fixtures(image: Image, folders_there: Collection[str]) -> bytes:
    folders = {*folders_there, *folders_of(image)}
    members = []
    for copy in image.copies:
        if copy.kind != "folder":
            target = f"{copy.target}/{copy.name}" if copy.target in folders else copy.target
            members.append(_member(copy.source, target, copy.mode))
    return _archive(members)


def folders_of(image: Image) -> list[str]:
    copied = [copy.target for copy in image.copies if copy.kind == "folder"]
    return list(dict.fromkeys([*image.folders, *copied]))


def scripts(folders: Sequence[Path]) -> bytes:
    """A task's tests or solution, or a step's files. Later folders overlay earlier ones."""
    paths = {path.relative_to(one).as_posix(): path for one in folders for path in list_unignored(one)}
    members = []
    for name, path in paths.items():
        member, data = _member(path, name, 0o755 if is_script(path) else None)
        members.append((member, normalize_script(data) if is_script(path) else data))
    return _archive(members)


def as_it_is(folder: Path) -> bytes:
    return _archive(
        _member(path, path.relative_to(folder).as_posix(), None) for path in sorted(folder.rglob("*"))
    )


def texts(files: Mapping[str, str]) -> bytes:
    return _archive((tarfile.TarInfo(name), text.encode(errors="replace")) for name, text in files.items())


def _member(source: Path, target: str, mode: int | None) -> tuple[tarfile.TarInfo, bytes]:
    member = tarfile.TarInfo(os.path.normpath(target).lstrip("/"))
    member.mode = mode if mode is not None else source.lstat().st_mode & 0o777 | 0o600
    if source.is_symlink():
        member.type, member.linkname = tarfile.SYMTYPE, str(source.readlink())
    elif source.is_dir():
        member.type = tarfile.DIRTYPE
    return member, source.read_bytes() if member.isfile() else b""


def _archive(members: Iterable[tuple[tarfile.TarInfo, bytes]]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for member, data in members:
            # A minute ago, or tar would complain on a node whose clock is behind.
            member.size, member.mtime = len(data), int(time.time()) - 60
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()
