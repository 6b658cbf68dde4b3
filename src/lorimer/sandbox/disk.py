"""This module enforces a limit on the disk space that a sandbox uses, by polling.

Measuring a folder is slow. So it is measured only once the whole disk has filled by more than the limit.
"""

import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from lorimer.core.errors import InfrastructureError

OUT_OF_DISK = "stopped: out of disk"
# Each file counts as at least this large, so that using up the inodes counts too.
_INODE_BYTES = 4096
_NEARLY_FULL_BYTES = 1 << 20
_MIN_BYTES_TO_BLAME = 32 << 20


class DiskMonitor:
    """A DiskMonitor notices when a sandbox has written more than `max_bytes`.

    `folder` is on the disk that the sandbox writes to. `measure` returns how much the sandbox has written,
    which by default is the size of that folder.
    """

    def __init__(self, folder: Path, max_bytes: int, measure: Callable[[], float] | None = None) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._measure = measure or (lambda: _measure_folder(folder, max_bytes))
        self._peak_free_bytes, self._peak_free_inode_bytes = self._read_free_space()
        self._next_measurement = 0.0
        self.is_over_limit = False

    def check(self) -> str:
        """Return OUT_OF_DISK if the sandbox is over its limit, and else an empty string.

        Raises InfrastructureError if the disk is full and the sandbox is not to blame.
        """
        free_bytes, free_inode_bytes = self._read_free_space()
        if self.is_over_limit:
            return OUT_OF_DISK

        self._peak_free_bytes = max(self._peak_free_bytes, free_bytes)
        self._peak_free_inode_bytes = max(self._peak_free_inode_bytes, free_inode_bytes)
        filled = (self._peak_free_bytes - free_bytes) + (self._peak_free_inode_bytes - free_inode_bytes)

        now = time.monotonic()
        if free_bytes < _NEARLY_FULL_BYTES:
            is_to_blame = filled >= _MIN_BYTES_TO_BLAME and 2 * self._measure() > filled
            if not is_to_blame:
                raise InfrastructureError(f"the disk that holds {self._folder} is full")
            self.is_over_limit = True
        elif filled > self._max_bytes and now >= self._next_measurement:
            self.is_over_limit = self._measure() > self._max_bytes
            # Measuring takes a tenth of the time at most.
            self._next_measurement = now + 10 * (time.monotonic() - now)
        return OUT_OF_DISK if self.is_over_limit else ""

    def _read_free_space(self) -> tuple[int, int]:
        """Return the disk's free bytes, and the bytes that its free inodes count as."""
        disk = os.statvfs(self._folder)
        return disk.f_bavail * disk.f_frsize, disk.f_favail * _INODE_BYTES


def _measure_folder(folder: Path, stop_above: int) -> float:
    total = 0
    pending = [str(folder)]
    while pending and total <= stop_above:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    total += max(entry.stat(follow_symlinks=False).st_blocks * 512, _INODE_BYTES)
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            return _measure_as_root(folder)
    return total


def _measure_as_root(folder: Path) -> float:
    """Measure from a user namespace, where any folder of this user's can be listed, even a locked one."""
    with suppress(OSError, ValueError, IndexError):
        command = ["unshare", "--map-root-user", "du", "--summarize", "--block-size=1", str(folder)]
        return int(subprocess.run(command, capture_output=True, check=False).stdout.split()[0])
    return float("inf")  # What cannot be measured could be any size.
