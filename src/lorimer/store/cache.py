"""Models from S3, kept on a volume that outlives the pod."""

import shutil
from pathlib import Path

from filelock import FileLock

from lorimer.store.s3 import S3Store
from lorimer.store.seal import checked

_MOST_KEPT = 4


def cached_folder(location: str, cache: Path) -> Path:
    """Known by its files' names and times, so a folder that was written again is fetched again."""
    store = S3Store(location)
    folder = cache / store.stamp()
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / ".lock", mode=0o666):
        if not folder.exists():
            kept = sorted(
                (one for one in cache.iterdir() if one.is_dir()), key=lambda one: one.stat().st_mtime
            )
            for old in [one for one in kept if one.suffix] + [one for one in kept if not one.suffix][
                : 1 - _MOST_KEPT
            ]:
                shutil.rmtree(old)
            store.download("", partial := folder.with_suffix(".partial"))
            checked(partial, location).rename(folder)
        folder.touch()
    return folder
