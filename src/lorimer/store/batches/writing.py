"""This module stores a batch, a few episodes at a time. The index goes last, so it shows a whole batch."""

import posixpath
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lorimer.core.records.episodes import Batch, Episode
from lorimer.store.base import Store
from lorimer.store.batches.columns import encode_calls, encode_routing, encode_texts
from lorimer.store.batches.index import (
    CALLS,
    PART_NAME,
    ROUTING,
    TEXTS,
    BatchIndex,
    EpisodeEntry,
    parts_folder,
)
from lorimer.store.batches.parts import PARALLEL_PARTS, MissingPart, read_rows, write_part, write_rows
from lorimer.store.documents import save
from lorimer.store.file_access import get_file_access
from lorimer.store.images import save_images


def save_batch(store: Store, key: str, batch: Batch | BatchIndex) -> None:
    """Store a batch's index at this key, and its parts beside it."""
    save(store, key, replace_parts(store, parts_folder(key), batch), indent=None)


def replace_parts(store: Store, folder: str, batch: Batch | BatchIndex) -> BatchIndex:
    """Do as `write_parts` does, and remove the parts that an earlier attempt left in the folder."""
    index = write_parts(store, folder, batch, is_compressed=True)
    in_use = {key for entry in index.episodes for key in (entry.calls.part, entry.texts.part, entry.routing)}
    for column in store.names(folder):
        for name in filter(PART_NAME.fullmatch, store.names(f"{folder}/{column}")):
            key = f"{folder}/{column}/{name}"
            if key not in in_use:
                store.remove(key)
    return index


def write_parts(store: Store, folder: str, batch: Batch | BatchIndex, is_compressed: bool) -> BatchIndex:
    """Put a batch's episodes into parts in that folder, and return their index, which is not yet stored."""
    calls: Iterator[Any]
    texts: Iterator[Any]
    if isinstance(batch, Batch):
        calls = (encode_calls(episode.calls) for episode in batch.episodes)
        texts = (encode_texts(episode.texts) for episode in batch.episodes)
        routing = [_write_routing(store, f"{folder}/{ROUTING}", episode) for episode in batch.episodes]
        save_images(store, (image for episode in batch.episodes for image in episode.images.values()))
    else:
        calls = read_rows(store, [entry.calls for entry in batch.episodes])
        texts = read_rows(store, [entry.texts for entry in batch.episodes])
        routing = _copy_routing(store, f"{folder}/{ROUTING}", batch.episodes)

    call_rows = write_rows(store, f"{folder}/{CALLS}", calls, is_compressed)
    # Texts are compressed even in a journal, because each episode's hold its harness's whole prompt.
    text_rows = write_rows(store, f"{folder}/{TEXTS}", texts, is_compressed=True)
    entries = (
        EpisodeEntry(**dict(episode.summarize()) | {CALLS: call_row, TEXTS: text_row, ROUTING: routing_key})
        for episode, call_row, text_row, routing_key in zip(
            batch.episodes, call_rows, text_rows, routing, strict=True
        )
    )
    return BatchIndex.arrange_like(batch, entries)


def _write_routing(store: Store, folder: str, episode: Episode) -> str | None:
    routing = episode.read_routing()
    if not any(routing):
        return None
    # Compression would take seconds of each step, and save about a tenth.
    return write_part(store, folder, encode_routing(routing), is_compressed=False)


def _copy_routing(store: Store, folder: str, entries: Sequence[EpisodeEntry]) -> list[str | None]:
    """Copy the episodes' routing within the store, so that it does not pass through this process."""
    access = get_file_access(store)
    sources = {entry.routing for entry in entries if entry.routing}
    copies = {source: f"{folder}/{posixpath.basename(source)}" for source in sources}

    def copy(source: str) -> None:
        try:
            access.copy_file(source, copies[source])
        except FileNotFoundError:
            raise MissingPart(store.locate(source), "it is missing") from None

    with ThreadPoolExecutor(PARALLEL_PARTS) as pool:
        list(pool.map(copy, sources))
    return [copies[entry.routing] if entry.routing else None for entry in entries]
