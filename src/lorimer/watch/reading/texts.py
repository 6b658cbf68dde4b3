"""This module reads single episodes' texts from the store, and keeps the last few files that it read."""

from collections.abc import Callable
from functools import lru_cache

from lorimer.core.errors import Damaged
from lorimer.core.records.episodes import Batch
from lorimer.core.records.texts import EpisodeTexts
from lorimer.store.base import Store
from lorimer.store.batches.columns import decode_texts
from lorimer.store.batches.index import PART_NAME, parse_batch
from lorimer.store.batches.parts import read_part

# A part holds about 4 MB.
_CACHED_PARTS = 8


class TextReader:
    """A TextReader reads neighbouring episodes with one request."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._read_part = lru_cache(_CACHED_PARTS)(lambda key: read_part(store, key))
        self._read_whole_batch: Callable[[str], list[EpisodeTexts]] = lru_cache(1)(self._read_format_1)

    def read(self, key: str, row: int, needs_prompts: bool = False) -> EpisodeTexts:
        """Return an episode's texts. Raise Damaged if their file has gone, or is not as it was written.

        The rendered prompts are large, and repeat the messages, so a search goes without them.
        """
        if not PART_NAME.search(key):
            return self._read_whole_batch(key)[row]
        columns = self._read_part(key).slice(row, 1)
        return decode_texts(columns if needs_prompts else columns.select(["transcript", "evidence"]))

    def _read_format_1(self, key: str) -> list[EpisodeTexts]:
        location = self._store.locate(key)
        try:
            batch = parse_batch(self._store.read(key), location)
        except FileNotFoundError:
            raise Damaged(location, "it is missing") from None
        if not isinstance(batch, Batch):
            raise Damaged(location, "it has been replaced")
        return [episode.texts for episode in batch.episodes]
