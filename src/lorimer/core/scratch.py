"""One folder for all of a process's temporary files. The next removes that of one which was killed."""

import atexit
import fcntl
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

_PREFIX = "lorimer-scratch-"
_MARK = ".made-by-lorimer"  # a user's folder may have such a name too


def use_scratch_folder() -> None:
    if Path(parent := tempfile.gettempdir()).name.startswith(_PREFIX):
        return
    for folder in Path(parent).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.geteuid() and (folder / _MARK).exists():
                held = _locked(folder)
                force_remove(folder)
                os.close(held)
    # Under another name until it is locked.
    _locked(new := Path(tempfile.mkdtemp(prefix=f".{_PREFIX}")))
    (new / _MARK).touch()
    new.chmod(0o711)  # root's sandboxes run as another user
    tempfile.tempdir = str(own := new.rename(new.with_name(new.name[1:])))
    atexit.register(_remove_own, own, os.getpid())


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


def _remove_own(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # not in a fork
        force_remove(folder)


def _locked(folder: Path) -> int:
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(handle)
        raise
    return handle
