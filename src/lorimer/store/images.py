"""This module keeps the images of all a store's episodes in one folder, so that each is stored once."""

from collections.abc import Iterable

from lorimer.core.errors import Damaged
from lorimer.core.images import IMAGE_NAME, Image, UnusableImage, read_image
from lorimer.store.base import Store

IMAGES = "images"


def save_images(store: Store, images: Iterable[Image]) -> None:
    """Store those of the images that the store lacks."""
    for image in set(images):
        key = f"{IMAGES}/{image.name}"
        if not store.exists(key):
            store.write(key, image.data)


def load_image(store: Store, name: str) -> Image:
    """Return a stored image. Raise Damaged if it is missing, or is not the one that its name stands for."""
    if not IMAGE_NAME.fullmatch(name):
        raise Damaged(store.locate(IMAGES), f"an episode refers to {name!r}, which is not an image's name")
    key = f"{IMAGES}/{name}"
    try:
        image = read_image(store.read(key))
    except FileNotFoundError:
        raise Damaged(store.locate(key), "it is missing") from None
    except UnusableImage as error:
        raise Damaged(store.locate(key), str(error)) from error
    if image.name != name:
        raise Damaged(store.locate(key), "its checksum does not match its name")
    return image
