"""This module keeps all of a process's temporary files in one folder.

The process holds a lock on that folder. If it is killed, the next process finds the folder unlocked, and
removes it.
"""

import atexit
import fcntl
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

_PREFIX = "lorimer-scratch-"
_MARKER_FILE = ".made-by-lorimer"  # the prefix alone could match a user's folder


def use_scratch_folder() -> None:
    """Create this process's scratch folder, and make `tempfile` use it. A second call does nothing."""
    parent = Path(tempfile.gettempdir())
    if parent.name.startswith(_PREFIX):
        return
    _remove_abandoned_folders(parent)

    # The name starts with a dot until the folder is locked, so that no other process removes it.
    hidden = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}"))
    _lock_folder(hidden)
    (hidden / _MARKER_FILE).touch()
    hidden.chmod(0o711)  # root's sandboxes run as another user
    folder = hidden.rename(hidden.with_name(hidden.name.removeprefix(".")))

    tempfile.tempdir = str(folder)
    atexit.register(_remove_at_exit, folder, os.getpid())


def force_remove(path: Path) -> None:
    """Remove anything, including folders that an agent made unreadable or nested too deep for Python."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    try:
        shutil.rmtree(path)
    except (OSError, RecursionError):
        subprocess.run(["chmod", "-R", "u+rwX", path], check=False, capture_output=True)
        subprocess.run(["rm", "-rf", "--", path], check=False, capture_output=True)


def _remove_abandoned_folders(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.geteuid() and (folder / _MARKER_FILE).exists():
                handle = _lock_folder(folder)
                force_remove(folder)
                os.close(handle)


def _remove_at_exit(folder: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # not in a fork
        force_remove(folder)


def _lock_folder(folder: Path) -> int:
    """Lock a folder, and return the descriptor that holds the lock. Raise OSError if it is locked."""
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(handle)
        raise
    return handle
