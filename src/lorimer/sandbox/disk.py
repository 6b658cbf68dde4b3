"""A limit on a sandbox's files. They are counted only once the disk has filled by that much."""

import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from lorimer.core.errors import InfrastructureError

_ENTRY_BYTES = 4096
_NEARLY_FULL, _LEAST_TO_BLAME = 1 << 20, 32 << 20
OUT_OF_DISK = "stopped: out of disk"


class DiskWatch:
    def __init__(self, folder: Path, limit: int, measure: Callable[[], float] | None = None) -> None:
        self._folder, self._limit = folder, limit
        self._measure = measure or (lambda: _size_of(folder, limit))
        self._most_free, self._next_count = self._free(), 0.0
        self.is_over = False

    def look(self) -> str:
        """Gives a notice if it is over the limit. Raises if the disk is full through no doing of its own."""
        free = self._free()
        self._most_free = (max(self._most_free[0], free[0]), max(self._most_free[1], free[1]))
        filled = sum(self._most_free) - sum(free)
        if not self.is_over and free[0] < _NEARLY_FULL:
            if filled < _LEAST_TO_BLAME or 2 * self._measure() <= filled:
                raise InfrastructureError(f"the disk that holds {self._folder} is full")
            self.is_over = True
        elif not self.is_over and filled > self._limit and (started := time.monotonic()) >= self._next_count:
            self.is_over = self._measure() > self._limit
            self._next_count = started + 10 * (time.monotonic() - started)
        return OUT_OF_DISK if self.is_over else ""

    def _free(self) -> tuple[int, int]:
        """In bytes, and in what its unused inodes stand for."""
        disk = os.statvfs(self._folder)
        return disk.f_bavail * disk.f_frsize, disk.f_favail * _ENTRY_BYTES


def _size_of(folder: Path, enough: int) -> float:
    total, pending = 0, [str(folder)]
    while pending and total <= enough:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    total += max(entry.stat(follow_symlinks=False).st_blocks * 512, _ENTRY_BYTES)
                    pending += [entry.path] if entry.is_dir(follow_symlinks=False) else []
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            return _size_as_root(folder)
    return total


def _size_as_root(folder: Path) -> float:
    """In a user namespace, we can list any folder of ours. What cannot be measured could be any size."""
    with suppress(OSError, ValueError, IndexError):
        words = ["unshare", "--map-root-user", "du", "--summarize", "--block-size=1", str(folder)]
        return int(subprocess.run(words, capture_output=True, check=False).stdout.split()[0])
    return float("inf")
