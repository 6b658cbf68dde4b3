"""This module caches models from S3 on a volume that outlives the pod."""

import re
import shutil
from pathlib import Path

from filelock import FileLock

from lorimer.store.checksums import verify_checksums
from lorimer.store.s3 import S3Store

_MAX_CACHED_MODELS = 4
_ENTRY_NAME = re.compile(r"[0-9a-f]{24}(\.partial)?")


def fetch_cached_folder(location: str, cache: Path) -> Path:
    """Return a local copy of an S3 folder, and download it unless the cache has it.

    The cache is keyed by the files' names and times, so a folder that was rewritten is downloaded again.
    """
    store = S3Store(location)
    folder = cache / store.hash_listing()
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / ".lock", mode=0o666):
        if not folder.exists():
            _make_room(cache)
            partial = folder.with_suffix(".partial")
            store.download("", partial)
            verify_checksums(partial, location).rename(folder)
        folder.touch()  # this marks it as recently used
    return folder


def _make_room(cache: Path) -> None:
    """Remove unfinished downloads, and the models that were used longest ago."""
    entries = [path for path in cache.iterdir() if _ENTRY_NAME.fullmatch(path.name) and path.is_dir()]
    unfinished = [path for path in entries if path.suffix]
    finished = [path for path in entries if not path.suffix]
    finished.sort(key=lambda path: path.stat().st_mtime, reverse=True)

    for folder in unfinished + finished[_MAX_CACHED_MODELS - 1 :]:
        shutil.rmtree(folder)
