"""The host folder that a bubblewrap sandbox sees as its root.

It is only touched while no process that sees it is alive, and never through a link that a task or an
agent could have made.
"""

import os
import shutil
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePosixPath

from lorimer.core.errors import TaskError
from lorimer.core.scratch import force_remove
from lorimer.sandbox.commands import is_script, normalize_script
from lorimer.tasks.docker.copies import find_unusual_folder_modes
from lorimer.tasks.docker.image import Image
from lorimer.tasks.harbor.harborignore import list_unignored

# The host's programs, and the few files under /etc that they need to start.
_PROGRAM_FOLDERS = ("usr", "bin", "sbin", "lib", "lib32", "lib64")
_PROGRAM_SETTINGS = ("etc/alternatives", "etc/ld.so.cache", "etc/ssl/openssl.cnf")
_STANDARD_FOLDERS = ("etc/ssl", "home", "mnt", "opt", "root", "srv", "tmp", "var/log", "var/tmp")
_HOST = ".host"
_FILES = {
    "etc/passwd": "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n",
    "etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "etc/hosts": "127.0.0.1 localhost sandbox\n",
}


class RootFolder:
    def __init__(self, path: Path, owner: int | None) -> None:
        self.path = path
        self.mounts: list[str] = []
        self.owner = owner
        self._folders_inside: set[Path] = set()  # Resolving the path of every file would be slow.

    def make(self) -> None:
        self.path.mkdir()
        self._hand_over(self.path)

    def build(self, image: Image) -> None:
        for folder in (*_STANDARD_FOLDERS, "logs/verifier", "logs/agent", "logs/artifacts", *image.folders):
            self._place(folder).mkdir(parents=True, exist_ok=True)
        for name, text in _FILES.items():
            (self.path / name).write_text(text)
        for copy in image.copies:
            target = self._place(copy.target)
            if copy.kind == "folder":
                target.mkdir(parents=True, exist_ok=True)
                continue
            if target.is_dir() or _is_program_folder(copy.target):
                target /= copy.name
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            shutil.copy(copy.source, target, follow_symlinks=False)
            if target.is_symlink():
                self._folders_inside.clear()
            else:
                # The owner stands for root, who may write to any file.
                target.chmod(copy.mode if copy.mode is not None else target.stat().st_mode | 0o600)
        for folder, mode in find_unusual_folder_modes(image.copies).items():
            self._place(folder).chmod(mode)
        self.mounts = list(self._mounts())
        self._hand_over(self.path)

    def bring_in(self, sources: Sequence[Path], name: str, keeps_own: bool = False) -> None:
        """Replace /`name` with a task's tests or solution, mending scripts that were saved on Windows.

        With `keeps_own`, they are laid over what the image has there.
        """
        target = self.path / name
        if not keeps_own or target.is_symlink() or not target.is_dir():
            self.renew(name)
        for source in sources:
            paths = list_unignored(source)
            for path in paths:
                twin = target / path.relative_to(source)
                if twin.is_symlink() or path.is_symlink():
                    force_remove(twin)
            shutil.copytree(
                source, target, symlinks=True, ignore=partial(_not_among, set(paths)), dirs_exist_ok=True
            )
            for path in (target, *target.rglob("*")):  # a task may lie on a read-only share
                if not path.is_symlink():
                    path.chmod(path.stat().st_mode | 0o200)
        for script in filter(is_script, target.rglob("*")):
            script.chmod(0o755)
            script.write_bytes(normalize_script(script.read_bytes()))
        self._hand_over(target)

    def write_files(self, name: str, texts: Mapping[str, str]) -> None:
        """Fill /`name`, in a parent folder that holds nothing of the task's."""
        self.renew(str(PurePosixPath(name).parent))
        folder = self.renew(name)
        for path, text in texts.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, encoding="utf-8")
        self._hand_over(folder)

    def renew(self, name: str) -> Path:
        """An empty folder at /`name`, whatever the agent left on the way there."""
        folder = self.path
        for part in PurePosixPath(name).parts:
            folder.chmod(0o755)
            folder = folder / part
            if folder.is_symlink() or not folder.is_dir() or folder == self.path / name:
                force_remove(folder)
                folder.mkdir()
                self._hand_over(folder)
        return folder

    def _place(self, target: str) -> Path:
        path = self.path / target.lstrip("/")
        if path.parent in self._folders_inside and path.name != ".." and not path.is_symlink():
            return path
        if not path.resolve().is_relative_to(self.path):
            raise TaskError(f"the Dockerfile writes to {target} through a link that leaves the sandbox")
        if path.parent.resolve().is_relative_to(self.path):
            self._folders_inside.add(path.parent)
        return path

    def _mounts(self) -> Iterator[str]:
        """Every later mount sits on or directly in a mount point, which an agent cannot swap for a link."""
        yield from ("--bind", str(self.path), "/")
        for folder in ("etc", "etc/ssl"):
            if (self.path / folder).is_symlink():
                raise TaskError(f"the Dockerfile replaces /{folder} with a link")
            yield from ("--bind", str(self.path / folder), f"/{folder}")
        present = [name for name in _PROGRAM_FOLDERS if Path("/", name).is_dir()]
        shared = [name for name in present if (self.path / name).exists()]
        if shared:
            yield from ("--tmpfs", f"/{_HOST}")
        for name in present:
            if name in shared:
                _link_host_entries(self.path / name, Path("/", name))
            yield from ("--ro-bind", f"/{name}", f"/{_HOST}/{name}" if name in shared else f"/{name}")
        if shared:
            yield from ("--remount-ro", f"/{_HOST}")
        for name in _PROGRAM_SETTINGS:
            yield from ("--ro-bind-try", f"/{name}", f"/{name}")

    def _hand_over(self, folder: Path) -> None:
        if self.owner is not None:
            os.lchown(folder, self.owner, self.owner)
            for parent, folders, files in os.walk(folder):
                for name in folders + files:
                    os.lchown(Path(parent, name), self.owner, self.owner)


def _not_among(paths: Container[Path], folder: str, names: list[str]) -> list[str]:
    return [name for name in names if Path(folder, name) not in paths]


def _is_program_folder(target: str) -> bool:
    return target.lstrip("/").partition("/")[0] in _PROGRAM_FOLDERS and Path(target).is_dir()


def _link_host_entries(ours: Path, host: Path) -> None:
    """Show the host's entries beside a task's own, such as /usr/src/app. Overlays need bubblewrap 0.11."""
    for entry in host.iterdir():
        twin = ours / entry.name
        if not twin.is_symlink() and not twin.exists():
            twin.symlink_to(f"/{_HOST}{entry}")
        elif twin.is_dir() and not twin.is_symlink() and entry.is_dir():
            _link_host_entries(twin, entry)
