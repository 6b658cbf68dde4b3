"""Carrying artifacts from the agent's services to a separate verifier.

They are the agent's data, and it may have replaced `tar` itself. So they are never unpacked on the host:
each entry is checked and copied into a new archive, which only the verifier's sandbox unpacks.
"""

import asyncio
import re
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import PurePosixPath
from shlex import join, quote
from typing import IO

from lorimer.sandbox.commands import KILLED, TIMED_OUT, OutputBuffer
from lorimer.sandbox.protocol import CommandResult
from lorimer.sandbox.runtime import Environment
from lorimer.tasks.harbor.task_file import Artifact, ServiceCommand

_VERIFIERS_OWN = (PurePosixPath("/tests"), PurePosixPath("/logs/verifier"))
_MOST_ENTRIES = 200_000
_PACKING_SECONDS = 600
_LONGEST_PATH = 4000
# After a name, `..` could lead anywhere, since that name may be a link too.
_PLAIN_LINK = re.compile(r"(?P<up>(\.\./)*)((?!\.\./)[^/]+/+)*")


class UnusableArtifacts(Exception):
    """The agent has left artifacts that cannot be given to the verifier."""


class ArtifactArchive:
    """The artifacts of one step. Add the sidecars' last, after the agent's processes have been stopped."""

    def __init__(self, file: IO[bytes], artifacts: Sequence[Artifact], most_mb: int) -> None:
        self._file = file
        self._tar = tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT)  # noqa: SIM115
        self._most_mb = most_mb
        self._bytes_left = most_mb << 20
        self._sidecars_paths = [PurePosixPath(one.path) for one in artifacts if one.service != "main"]
        self._kinds: dict[PurePosixPath, bytes] = {}  # the tar type of each path that has been taken
        self._preparations: list[str] = []

    async def add(self, agents: Environment, artifact: Artifact, follows_link: bool) -> None:
        """Take an artifact, if it is there. With `follows_link`, its path may be a link to a folder."""
        script = _packing_script(artifact, follows_link)
        command = ServiceCommand(
            command=script, service=artifact.service, timeout_sec=_PACKING_SECONDS, user="0"
        )
        with tempfile.TemporaryFile() as packed:
            output = OutputBuffer(2, copy_to=packed, most=self._bytes_left)
            result = await agents.execute(command, output)
            if output.is_flooded:
                raise self._too_large()
            if result.exit_code in (KILLED, TIMED_OUT):
                cause = result.output.rpartition("\n")[2]
                raise UnusableArtifacts(f"the artifact {artifact.source} could not be collected: {cause}")
            if output.total:
                packed.seek(0)
                await asyncio.to_thread(self._copy_entries, packed, artifact)

    async def put_into(self, verifiers: Environment) -> CommandResult:
        """Unpack the artifacts where they came from. As in Harbor, a folder replaces the image's."""
        self._tar.close()
        self._file.seek(0)
        return await verifiers.unpack_at_root(" && ".join(["true", *self._preparations]), self._file)

    def _copy_entries(self, packed: IO[bytes], artifact: Artifact) -> None:
        top = PurePosixPath(artifact.path)
        # What a sidecar has recorded is evidence, so the agent may not supply it, even where it is missing.
        reserved = [*_VERIFIERS_OWN, *(self._sidecars_paths if artifact.service == "main" else ())]
        try:
            with tarfile.open(fileobj=packed, mode="r:") as theirs:
                first = theirs.next()
                if first is None or not self._claim(top, first, reserved):
                    return
                if not first.isdir():
                    self._write(top, first, theirs)
                    return
                for count, entry in enumerate(theirs):
                    if max(count, len(self._kinds)) > _MOST_ENTRIES:
                        raise UnusableArtifacts(
                            f"the artifacts hold over {_MOST_ENTRIES:,} files and folders"
                        )
                    if self._is_safe(top, entry, reserved):
                        self._write(top / entry.name, entry, theirs, top)
        except (tarfile.TarError, ValueError, RecursionError) as error:
            raise UnusableArtifacts(f"the artifact {artifact.source} could not be read: {error}") from error

    def _claim(self, top: PurePosixPath, first: tarfile.TarInfo, reserved: Sequence[PurePosixPath]) -> bool:
        """Make room for an artifact, unless an earlier one has its place."""
        is_taken = top in self._kinds and not (first.isdir() and self._kinds[top] == tarfile.DIRTYPE)
        is_below_a_file = any(self._kinds.get(one, tarfile.DIRTYPE) != tarfile.DIRTYPE for one in top.parents)
        if (
            is_taken
            or is_below_a_file
            or _clashes(top, first, reserved)
            or not (first.isdir() or first.isreg())
        ):
            return False
        self._kinds |= dict.fromkeys(top.parents, tarfile.DIRTYPE)
        place = quote(str(top))
        if first.isdir():
            self._kinds[top] = tarfile.DIRTYPE
            emptying = f"rm -rf {place}/{{*,.[!.]*,..?*}}"
            self._preparations.append(f"mkdir -p {place} && {emptying} && chmod a+rwx {place}")
        else:
            self._preparations.append(f"mkdir -p {quote(str(top.parent))} && rm -rf {place}")
        return True

    def _is_safe(self, top: PurePosixPath, entry: tarfile.TarInfo, reserved: Sequence[PurePosixPath]) -> bool:
        """Say whether an entry of a folder stays inside that folder, along with anything that it links to."""
        name = PurePosixPath(entry.name)
        path = top / name
        if name.is_absolute() or ".." in name.parts or len(entry.name + entry.linkname) > _LONGEST_PATH:
            return False
        if path in self._kinds or self._kinds.get(path.parent) != tarfile.DIRTYPE:
            return False
        if _clashes(path, entry, reserved):
            return False
        if entry.issym():
            link = _PLAIN_LINK.fullmatch(f"{entry.linkname}/")
            return link is not None and link["up"].count("/") < len(name.parts)
        if entry.islnk():
            return self._kinds.get(top / entry.linkname) == tarfile.REGTYPE
        return entry.isdir() or entry.isreg()

    def _write(
        self,
        path: PurePosixPath,
        entry: tarfile.TarInfo,
        theirs: tarfile.TarFile,
        top: PurePosixPath | None = None,
    ) -> None:
        ours = tarfile.TarInfo(str(path).lstrip("/"))
        ours.type = tarfile.REGTYPE if entry.isreg() else entry.type
        ours.size = entry.size if entry.isreg() else 0
        ours.mode = 0o755 if entry.isdir() else entry.mode & 0o755 | 0o600
        ours.mtime = min(max(int(entry.mtime), 0), 1 << 32)
        if entry.issym():
            ours.linkname = entry.linkname
        elif entry.islnk() and top:
            ours.linkname = str(top / entry.linkname).lstrip("/")
        self._bytes_left -= ours.size + tarfile.BLOCKSIZE
        if self._bytes_left < 0:
            raise self._too_large()
        self._kinds[path] = ours.type
        self._tar.addfile(ours, theirs.extractfile(entry) if entry.isreg() else None)

    def _too_large(self) -> UnusableArtifacts:
        return UnusableArtifacts(
            f"the artifacts are over {self._most_mb:,} MB, which is sandbox.artifacts_mb"
        )


def _clashes(path: PurePosixPath, entry: tarfile.TarInfo, reserved: Sequence[PurePosixPath]) -> bool:
    """Say whether an entry lies in a reserved place, or would stand in for a folder on the way to one."""
    is_inside = any(path.is_relative_to(place) for place in reserved)
    return is_inside or (not entry.isdir() and any(place.is_relative_to(path) for place in reserved))


def _packing_script(artifact: Artifact, follows_link: bool) -> str:
    """Return a script for any `sh`. It prints an archive whose first entry is the artifact, or nothing."""
    path = PurePosixPath(artifact.path)
    place = quote(str(path))
    is_folder = f"[ -d {place} ]" if follows_link else f"[ -d {place} ] && [ ! -L {place} ]"
    pack_folder = join(
        ["tar", "-cf", "-", *(f"--exclude={one}" for one in artifact.exclude), "-C", str(path), "."]
    )
    pack_file = join(["tar", "-cf", "-", "-C", str(path.parent), f"./{path.name}"])
    return f"exec 2>/dev/null; if {is_folder}; then {pack_folder}; elif [ -f {place} ]; then {pack_file}; fi"
