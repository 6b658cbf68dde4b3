"""This module copies a folder of weights from one store to another, by the cheapest way that they allow."""

import shutil

from lorimer.store.base import Store
from lorimer.store.folder import link_or_copy
from lorimer.store.locations import is_in_s3, open_store


def copy_weights(location: str, store: Store, key: str) -> None:
    """Replace a key with the folder at that location, whose .safetensors files are never changed.

    Within a file system they are hard-linked. Within S3 they are copied without being downloaded.
    """
    source = open_store(location)
    if is_in_s3(location) and is_in_s3(store.locate()):
        from lorimer.store.s3 import S3Store  # the S3 client is slow to import

        assert isinstance(source, S3Store) and isinstance(store, S3Store)
        store.copy_store(source, key)
        return

    with store.new_folder(key) as folder:
        shutil.copytree(source.folder(""), folder, copy_function=link_or_copy, dirs_exist_ok=True)
    source.release("")
