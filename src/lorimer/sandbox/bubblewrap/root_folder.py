"""This module manages the host folder that a bubblewrap sandbox sees as its root.

The folder is only touched while no process that sees it is alive, and never through a link that a task or an
agent could have made.
"""

import os
import shutil
from collections.abc import Container, Mapping, Sequence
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
# A program folder in which the task has files of its own is mounted under this folder instead.
_HOST_MOUNT = ".host"

_STANDARD_FOLDERS = ("etc/ssl", "home", "mnt", "opt", "root", "srv", "tmp", "var/log", "var/tmp")
_LOG_FOLDERS = ("logs/verifier", "logs/agent", "logs/artifacts")
_STANDARD_FILES = {
    "etc/passwd": "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n",
    "etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "etc/hosts": "127.0.0.1 localhost sandbox\n",
}


class RootFolder:
    """A RootFolder holds a sandbox's files. `owner` is the user that runs the sandbox, if not this one."""

    def __init__(self, path: Path, owner: int | None) -> None:
        self.path = path
        self.owner = owner
        self.mounts: list[str] = []  # bubblewrap's options, once the folder is built
        self._checked_folders: set[Path] = set()  # Resolving the path of every file would be slow.

    def create_empty(self) -> None:
        self.path.mkdir()
        self._give_to_owner(self.path)

    def build(self, image: Image) -> None:
        """Create the standard folders and files, and copy in what the task's Dockerfile copies."""
        for folder in (*_STANDARD_FOLDERS, *_LOG_FOLDERS, *image.folders):
            self._locate(folder).mkdir(parents=True, exist_ok=True)
        for name, text in _STANDARD_FILES.items():
            (self.path / name).write_text(text)

        for copy in image.copies:
            target = self._locate(copy.target)
            if copy.kind == "folder":
                target.mkdir(parents=True, exist_ok=True)
                continue
            if target.is_dir() or _is_program_folder(copy.target):
                target /= copy.name
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            shutil.copy(copy.source, target, follow_symlinks=False)
            if target.is_symlink():
                self._checked_folders.clear()
            elif copy.mode is not None:
                target.chmod(copy.mode)
            else:
                # The owner stands for root, who may write to any file.
                target.chmod(target.stat().st_mode | 0o600)

        for folder, mode in find_unusual_folder_modes(image.copies).items():
            self._locate(folder).chmod(mode)
        self.mounts = self._prepare_mounts()
        self._give_to_owner(self.path)

    def copy_in(self, sources: Sequence[Path], name: str, keeps_existing: bool = False) -> None:
        """Replace /`name` with a task's tests or solution, and normalize their scripts.

        With `keeps_existing`, the sources are laid over what the image has there.
        """
        target = self.path / name
        if not keeps_existing or target.is_symlink() or not target.is_dir():
            self.recreate_folder(name)

        for source in sources:
            paths = list_unignored(source)
            for path in paths:
                destination = target / path.relative_to(source)
                if destination.is_symlink() or path.is_symlink():
                    force_remove(destination)
            ignore = partial(_list_names_outside, set(paths))
            shutil.copytree(source, target, symlinks=True, ignore=ignore, dirs_exist_ok=True)
            for path in (target, *target.rglob("*")):  # A task may lie on a read-only share.
                if not path.is_symlink():
                    path.chmod(path.stat().st_mode | 0o200)

        for script in filter(is_script, target.rglob("*")):
            script.chmod(0o755)
            script.write_bytes(normalize_script(script.read_bytes()))
        self._give_to_owner(target)

    def write_files(self, name: str, texts: Mapping[str, str]) -> None:
        """Fill /`name` with text files. Its parent folder is emptied first, so it holds nothing else."""
        self.recreate_folder(str(PurePosixPath(name).parent))
        folder = self.recreate_folder(name)
        for path, text in texts.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, encoding="utf-8")
        self._give_to_owner(folder)

    def recreate_folder(self, name: str) -> Path:
        """Make an empty folder at /`name`, whatever the agent has left on the way there, and return it."""
        folder = self.path
        for part in PurePosixPath(name).parts:
            folder.chmod(0o755)
            folder = folder / part
            if folder.is_symlink() or not folder.is_dir() or folder == self.path / name:
                force_remove(folder)
                folder.mkdir()
                self._give_to_owner(folder)
        return folder

    def _locate(self, target: str) -> Path:
        """Return the host's path for a path in the sandbox. Raise TaskError if it leads outside."""
        path = self.path / target.lstrip("/")
        if path.parent in self._checked_folders and path.name != ".." and not path.is_symlink():
            return path
        if not path.resolve().is_relative_to(self.path):
            raise TaskError(f"the Dockerfile writes to {target} through a link that leaves the sandbox")
        if path.parent.resolve().is_relative_to(self.path):
            self._checked_folders.add(path.parent)
        return path

    def _prepare_mounts(self) -> list[str]:
        """Return bubblewrap's options for mounting this folder and the host's programs.

        Every later mount sits on or directly in a mount point, which an agent cannot swap for a link.
        """
        options = ["--bind", str(self.path), "/"]
        for folder in ("etc", "etc/ssl"):
            if (self.path / folder).is_symlink():
                raise TaskError(f"the Dockerfile replaces /{folder} with a link")
            options += ["--bind", str(self.path / folder), f"/{folder}"]

        host_folders = [name for name in _PROGRAM_FOLDERS if Path("/", name).is_dir()]
        shared_with_task = [name for name in host_folders if (self.path / name).exists()]
        if shared_with_task:
            options += ["--tmpfs", f"/{_HOST_MOUNT}"]
        for name in host_folders:
            if name in shared_with_task:
                _link_host_entries(self.path / name, Path("/", name))
                options += ["--ro-bind", f"/{name}", f"/{_HOST_MOUNT}/{name}"]
            else:
                options += ["--ro-bind", f"/{name}", f"/{name}"]
        if shared_with_task:
            options += ["--remount-ro", f"/{_HOST_MOUNT}"]

        for name in _PROGRAM_SETTINGS:
            options += ["--ro-bind-try", f"/{name}", f"/{name}"]
        return options

    def _give_to_owner(self, folder: Path) -> None:
        if self.owner is None:
            return
        os.lchown(folder, self.owner, self.owner)
        for parent, folders, files in os.walk(folder):
            for name in folders + files:
                os.lchown(Path(parent, name), self.owner, self.owner)


def _list_names_outside(paths: Container[Path], folder: str, names: list[str]) -> list[str]:
    return [name for name in names if Path(folder, name) not in paths]


def _is_program_folder(target: str) -> bool:
    top_folder = target.lstrip("/").partition("/")[0]
    return top_folder in _PROGRAM_FOLDERS and Path(target).is_dir()


def _link_host_entries(task_folder: Path, host_folder: Path) -> None:
    """Link the host's entries in beside a task's own, such as /usr/src/app.

    An overlay mount would do the same, but needs bubblewrap 0.11.
    """
    for entry in host_folder.iterdir():
        counterpart = task_folder / entry.name
        if not counterpart.is_symlink() and not counterpart.exists():
            counterpart.symlink_to(f"/{_HOST_MOUNT}{entry}")
        elif counterpart.is_dir() and not counterpart.is_symlink() and entry.is_dir():
            _link_host_entries(counterpart, entry)
