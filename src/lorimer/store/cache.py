"""Models from S3, kept on a volume that outlives the pod."""

import re
import shutil
from pathlib import Path

from filelock import FileLock

from lorimer.store.checksums import verify_checksums
from lorimer.store.s3 import S3Store

_MOST_KEPT = 4
_OUR_FOLDER = re.compile(r"[0-9a-f]{24}(\.partial)?")


def fetch_cached_folder(location: str, cache: Path) -> Path:
    """Known by its files' names and times, so a folder that was written again is fetched again."""
    store = S3Store(location)
    folder = cache / store.stamp()
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / ".lock", mode=0o666):
        if not folder.exists():
            _make_room(cache)
            store.download("", partial := folder.with_suffix(".partial"))
            verify_checksums(partial, location).rename(folder)
        folder.touch()
    return folder


def _make_room(cache: Path) -> None:
    """Remove unfinished downloads, and the models that were used longest ago."""
    ours = [one for one in cache.iterdir() if _OUR_FOLDER.fullmatch(one.name) and one.is_dir()]
    unfinished = [one for one in ours if one.suffix]
    whole = sorted((one for one in ours if not one.suffix), key=lambda one: one.stat().st_mtime)
    for folder in unfinished + whole[: 1 - _MOST_KEPT]:
        shutil.rmtree(folder)
