"""This module keeps the images of all a store's episodes in one folder, so that each is stored once.

On a cluster, the same folder has JSON files that say which container images have been built.
"""

import hashlib
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from lorimer.core.errors import Damaged
from lorimer.core.images import IMAGE_NAME, Image, UnusableImage, read_image
from lorimer.store.base import Store
from lorimer.store.locations import is_remote

IMAGES = "images"
# This many requests at once hide the latency of S3.
PARALLEL_IMAGES = 8
# After this long an image is uploaded again, so that a file which was lost meanwhile comes back.
_TRUSTED_SECONDS = 60


class _RecentUploads:
    """This class remembers the locations that this process has just written. Threads may share it."""

    def __init__(self) -> None:
        self._times: dict[str, float] = {}  # the oldest first
        self._lock = threading.Lock()

    def has(self, location: str) -> bool:
        with self._lock:
            self._drop_expired()
            return location in self._times

    def add(self, location: str) -> None:
        with self._lock:
            self._times.setdefault(location, time.monotonic())

    def forget(self, location: str) -> None:
        with self._lock:
            self._times.pop(location, None)

    def _drop_expired(self) -> None:
        oldest_trusted = time.monotonic() - _TRUSTED_SECONDS
        while self._times:
            location, written = next(iter(self._times.items()))
            if written > oldest_trusted:
                return
            del self._times[location]


_recent_uploads = _RecentUploads()


def get_image_key(name: str) -> str:
    return f"{IMAGES}/{name}"


def save_images(store: Store, images: Iterable[Image]) -> None:
    """Store the images. One whose file has been lost or damaged is written again."""
    save = _upload_unless_recent if is_remote(store.locate()) else _write_unless_intact
    with ThreadPoolExecutor(PARALLEL_IMAGES) as pool:
        list(pool.map(partial(save, store), set(images)))


def load_image(store: Store, name: str) -> Image:
    """Return a stored image. Raise Damaged if it is missing, or is not the one that its name stands for."""
    data = fetch_image_file(store, name)
    location = store.locate(get_image_key(name))
    try:
        image = read_image(data)
    except UnusableImage as error:
        raise Damaged(location, str(error)) from error
    if image.name != name:
        raise Damaged(location, "its format does not match its name")
    return image


def fetch_image_file(store: Store, name: str) -> bytes:
    """Return an image's bytes without decoding them. Raise Damaged if they are not as they were written."""
    if not IMAGE_NAME.fullmatch(name):
        raise Damaged(store.locate(IMAGES), f"an episode refers to {name!r}, which is not an image's name")
    key = get_image_key(name)
    try:
        data = store.read(key)
    except FileNotFoundError:
        problem = "it is missing"
    else:
        checksum, _, _ = name.partition(".")
        if hashlib.sha256(data).hexdigest().startswith(checksum):
            return data
        problem = "its checksum does not match its name"
    _recent_uploads.forget(store.locate(key))
    raise Damaged(store.locate(key), problem)


def has_intact_image(store: Store, name: str) -> bool:
    try:
        fetch_image_file(store, name)
    except Damaged:
        return False
    return True


def _write_unless_intact(store: Store, image: Image) -> None:
    if not has_intact_image(store, image.name):
        store.write(get_image_key(image.name), image.data)


def _upload_unless_recent(store: Store, image: Image) -> None:
    """Upload without asking whether the file is there. Most screenshots are new, and asking takes longer."""
    key = get_image_key(image.name)
    if not _recent_uploads.has(store.locate(key)):
        store.write(key, image.data)
        _recent_uploads.add(store.locate(key))
