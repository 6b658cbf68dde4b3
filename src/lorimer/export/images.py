"""This module copies the images of exported episodes into one folder, where each is a plain file."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from lorimer.core.errors import Damaged
from lorimer.export.episodes import ExportedEpisode
from lorimer.store.base import Store
from lorimer.store.images import PARALLEL_IMAGES, fetch_image_file


class ImageCopier:
    """An ImageCopier copies each image once. It makes its folder only if there is an image to copy."""

    def __init__(self, store: Store, folder: Path) -> None:
        self.damaged: dict[str, Damaged] = {}
        self._store = store
        self._folder = folder
        self._seen: set[str] = set()

    def copy_along(self, episodes: Iterable[ExportedEpisode]) -> Iterator[ExportedEpisode]:
        """Yield each episode once its images are copied. Its messages no longer list any that is damaged."""
        with ThreadPoolExecutor(PARALLEL_IMAGES) as pool:
            for episode in episodes:
                names = set(episode.texts.list_image_names())
                list(pool.map(self._copy, names - self._seen))
                self._seen |= names
                yield episode if names.isdisjoint(self.damaged) else self._unlist_damaged(episode)

    def _copy(self, name: str) -> None:
        try:
            data = fetch_image_file(self._store, name)
        except Damaged as error:
            self.damaged[name] = error
            return
        self._folder.mkdir(exist_ok=True)
        (self._folder / name).write_bytes(data)

    def _unlist_damaged(self, episode: ExportedEpisode) -> ExportedEpisode:
        transcript = []
        for message in episode.texts.transcript:
            intact = [name for name in message.images if name not in self.damaged]
            transcript.append(message.model_copy(update={"images": intact}))
        return replace(episode, texts=episode.texts.model_copy(update={"transcript": transcript}))
