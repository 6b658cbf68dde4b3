"""This module defines a stored batch's index, which has all but its episodes' tokens and texts."""

import re
from typing import ClassVar

from lorimer.core.errors import InputError
from lorimer.core.records import Record
from lorimer.core.records.episodes import Batch, BatchOf, EpisodeSummary
from lorimer.store.base import Store
from lorimer.store.documents import parse_any_format

# These are the folders in which a batch keeps its parts.
CALLS = "calls"
TEXTS = "texts"
ROUTING = "routing"
# A part is named by its checksum.
PART_NAME = re.compile(r"[0-9a-f]{16}\.arrow")


class Row(Record):
    """A Row is one episode's place in a part. `part` is a key in the index's store."""

    part: str
    number: int


class EpisodeEntry(EpisodeSummary):
    """An EpisodeEntry summarises a stored episode, and says where the rest of it is."""

    calls: Row
    texts: Row
    routing: str | None = None  # the key of a part that holds this episode's routing alone


class BatchIndex(BatchOf[EpisodeEntry]):
    """A BatchIndex is a batch whose episodes are in a store. It takes about 2 KB of memory for each."""

    FORMAT: ClassVar[int] = 2
    format: int = FORMAT


def parts_folder(index_key: str) -> str:
    """Return the key of the folder of parts that lies beside an index."""
    return index_key.removesuffix(".json")


def open_batch(store: Store, key: str) -> BatchIndex | Batch:
    """Return a stored batch's index, or the whole batch if it is in format 1."""
    return parse_batch(read_batch_file(store, key), store.locate(key))


def read_batch_file(store: Store, key: str) -> bytes:
    try:
        return store.read(key)
    except FileNotFoundError:
        raise InputError(f"{store.locate(key)} is missing") from None


def parse_batch(data: bytes, location: str) -> BatchIndex | Batch:
    kinds: list[type[BatchIndex | Batch]] = [Batch, BatchIndex]
    return parse_any_format(data, kinds, location)
