"""This module carries artifacts from the agent's services to a separate verifier.

Artifacts are the agent's data, and the agent may have replaced `tar` itself. So they are never unpacked on
the host. Each entry is checked and copied into a new archive, which only the verifier's sandbox unpacks.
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

_VERIFIER_PATHS = (PurePosixPath("/tests"), PurePosixPath("/logs/verifier"))
_MAX_ENTRIES = 200_000
_MAX_PATH_LENGTH = 4000
_PACKING_SECONDS = 600
# A link may have `..` only at its start. After a name, `..` could lead anywhere, if that name is a link too.
_PLAIN_LINK = re.compile(r"(?P<up>(\.\./)*)((?!\.\./)[^/]+/+)*")


class UnusableArtifacts(Exception):
    """The agent has left artifacts that cannot be given to the verifier."""


class ArtifactArchive:
    """An ArtifactArchive gathers the artifacts of one step in a tar file.

    Add the sidecars' artifacts last, after the agent's processes have been stopped.
    """

    def __init__(self, file: IO[bytes], artifacts: Sequence[Artifact], max_mb: int) -> None:
        self._file = file
        self._tar = tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT)  # noqa: SIM115
        self._max_mb = max_mb
        self._bytes_left = max_mb << 20
        self._sidecar_paths = [
            PurePosixPath(artifact.path) for artifact in artifacts if artifact.service != "main"
        ]
        self._entry_types: dict[PurePosixPath, bytes] = {}  # the tar type of each path that is taken
        self._preparations: list[str] = []  # commands that make room for the artifacts in the verifier

    async def add(self, environment: Environment, artifact: Artifact, follows_link: bool) -> None:
        """Take an artifact, if it exists. With `follows_link`, its path may be a link to a folder."""
        script = _build_packing_script(artifact, follows_link)
        command = ServiceCommand(
            command=script, service=artifact.service, timeout_sec=_PACKING_SECONDS, user="0"
        )
        with tempfile.TemporaryFile() as packed:
            output = OutputBuffer(2, copy_to=packed, max_bytes=self._bytes_left)
            result = await environment.execute(command, output)
            if output.is_flooded:
                raise self._make_size_error()
            if result.exit_code in (KILLED, TIMED_OUT):
                cause = result.output.rpartition("\n")[2]
                raise UnusableArtifacts(f"the artifact {artifact.source} could not be collected: {cause}")

            if output.total:
                packed.seek(0)
                await asyncio.to_thread(self._copy_entries, packed, artifact)

    async def put_into(self, environment: Environment) -> CommandResult:
        """Unpack the artifacts at the paths that they came from. As in Harbor, they replace the image's."""
        self._tar.close()
        self._file.seek(0)
        return await environment.unpack_at_root(" && ".join(["true", *self._preparations]), self._file)

    def _copy_entries(self, packed: IO[bytes], artifact: Artifact) -> None:
        """Copy the safe entries of an untrusted archive, whose first entry is the artifact itself."""
        root = PurePosixPath(artifact.path)
        reserved = list(_VERIFIER_PATHS)
        if artifact.service == "main":
            # What a sidecar has recorded is evidence, so the agent may not supply it, even if it is missing.
            reserved += self._sidecar_paths

        try:
            with tarfile.open(fileobj=packed, mode="r:") as source:
                first = source.next()
                if first is None or not self._claim_path(root, first, reserved):
                    return
                if not first.isdir():
                    self._write_entry(root, first, source)
                    return
                for count, entry in enumerate(source):
                    if max(count, len(self._entry_types)) > _MAX_ENTRIES:
                        raise UnusableArtifacts(f"the artifacts hold over {_MAX_ENTRIES:,} files and folders")
                    if self._is_safe(root, entry, reserved):
                        self._write_entry(root / entry.name, entry, source, root)
        except (tarfile.TarError, ValueError, RecursionError) as error:
            raise UnusableArtifacts(f"the artifact {artifact.source} could not be read: {error}") from error

    def _claim_path(
        self, root: PurePosixPath, first: tarfile.TarInfo, reserved: Sequence[PurePosixPath]
    ) -> bool:
        """Make room for an artifact. Return False if its path is reserved, or an earlier artifact has it."""
        types = self._entry_types
        is_taken = root in types and not (first.isdir() and types[root] == tarfile.DIRTYPE)
        is_below_a_file = any(
            types.get(parent, tarfile.DIRTYPE) != tarfile.DIRTYPE for parent in root.parents
        )
        is_file_or_folder = first.isdir() or first.isreg()
        if is_taken or is_below_a_file or _is_reserved(root, first, reserved) or not is_file_or_folder:
            return False

        self._entry_types |= dict.fromkeys(root.parents, tarfile.DIRTYPE)
        quoted = quote(str(root))
        if first.isdir():
            self._entry_types[root] = tarfile.DIRTYPE
            empty_it = f"rm -rf {quoted}/{{*,.[!.]*,..?*}}"
            self._preparations.append(f"mkdir -p {quoted} && {empty_it} && chmod a+rwx {quoted}")
        else:
            self._preparations.append(f"mkdir -p {quote(str(root.parent))} && rm -rf {quoted}")
        return True

    def _is_safe(
        self, root: PurePosixPath, entry: tarfile.TarInfo, reserved: Sequence[PurePosixPath]
    ) -> bool:
        """Tell whether an entry of a folder stays inside that folder, as does anything that it links to."""
        name = PurePosixPath(entry.name)
        path = root / name
        if name.is_absolute() or ".." in name.parts or len(entry.name + entry.linkname) > _MAX_PATH_LENGTH:
            return False
        if path in self._entry_types or self._entry_types.get(path.parent) != tarfile.DIRTYPE:
            return False
        if _is_reserved(path, entry, reserved):
            return False

        if entry.issym():
            link = _PLAIN_LINK.fullmatch(f"{entry.linkname}/")
            return link is not None and link["up"].count("/") < len(name.parts)
        if entry.islnk():
            return self._entry_types.get(root / entry.linkname) == tarfile.REGTYPE
        return entry.isdir() or entry.isreg()

    def _write_entry(
        self,
        path: PurePosixPath,
        entry: tarfile.TarInfo,
        source: tarfile.TarFile,
        root: PurePosixPath | None = None,
    ) -> None:
        """Write an entry under a new header, which has no owner and no special permission bits."""
        header = tarfile.TarInfo(str(path).lstrip("/"))
        header.type = tarfile.REGTYPE if entry.isreg() else entry.type
        header.size = entry.size if entry.isreg() else 0
        header.mode = 0o755 if entry.isdir() else (entry.mode & 0o755) | 0o600
        header.mtime = min(max(int(entry.mtime), 0), 1 << 32)
        if entry.issym():
            header.linkname = entry.linkname
        elif entry.islnk() and root:
            header.linkname = str(root / entry.linkname).lstrip("/")

        self._bytes_left -= header.size + tarfile.BLOCKSIZE
        if self._bytes_left < 0:
            raise self._make_size_error()
        self._entry_types[path] = header.type
        self._tar.addfile(header, source.extractfile(entry) if entry.isreg() else None)

    def _make_size_error(self) -> UnusableArtifacts:
        return UnusableArtifacts(f"the artifacts are over {self._max_mb:,} MB, which is sandbox.artifacts_mb")


def _is_reserved(path: PurePosixPath, entry: tarfile.TarInfo, reserved: Sequence[PurePosixPath]) -> bool:
    """Tell whether an entry lies in a reserved path, or would replace a folder on the way to one."""
    is_inside = any(path.is_relative_to(reserved_path) for reserved_path in reserved)
    if is_inside:
        return True
    return not entry.isdir() and any(reserved_path.is_relative_to(path) for reserved_path in reserved)


def _build_packing_script(artifact: Artifact, follows_link: bool) -> str:
    """Return a script for any `sh`. It prints an archive whose first entry is the artifact, or nothing."""
    path = PurePosixPath(artifact.path)
    quoted = quote(str(path))
    is_folder = f"[ -d {quoted} ]" if follows_link else f"[ -d {quoted} ] && [ ! -L {quoted} ]"
    exclusions = [f"--exclude={pattern}" for pattern in artifact.exclude]
    pack_folder = join(["tar", "-cf", "-", *exclusions, "-C", str(path), "."])
    pack_file = join(["tar", "-cf", "-", "-C", str(path.parent), f"./{path.name}"])
    return f"exec 2>/dev/null; if {is_folder}; then {pack_folder}; elif [ -f {quoted} ]; then {pack_file}; fi"
