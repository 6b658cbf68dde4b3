"""This module reads a stored batch: its tokens for the trainer, its texts for the report, or its episodes."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from lorimer.core.images import Image
from lorimer.core.records.episodes import Batch, Episode, EpisodeOutcome
from lorimer.core.records.texts import EpisodeTexts
from lorimer.core.tokens import BatchTokens, CallTokens
from lorimer.store.base import Store
from lorimer.store.batches.columns import ArrayCall, decode_calls, decode_routing, decode_texts
from lorimer.store.batches.index import BatchIndex, EpisodeEntry, open_batch, parse_batch
from lorimer.store.batches.parts import MissingPart, fetch_part, read_part, read_rows
from lorimer.store.documents import is_intact_compact
from lorimer.store.images import fetch_image_file, load_image

_START_OF_FORMAT_1 = b'{"format": 1,'


@dataclass(frozen=True)
class _StoredTokens:
    """These are the `EpisodeTokens` of a stored episode."""

    reward: float
    calls: list[ArrayCall]
    store: Store
    routing_key: str | None

    def read_routing(self) -> list[bytes]:
        try:
            if self.routing_key:
                return decode_routing(read_part(self.store, self.routing_key))
        except MissingPart:  # A round's routing is removed once the round has been trained.
            pass
        return [b""] * len(self.calls)

    def read_image(self, name: str) -> Image:
        return load_image(self.store, name)


@dataclass(frozen=True)
class _StoredBatchTokens:
    groups: list[list[_StoredTokens]]


class _UnparsedBatch(msgspec.Struct):
    groups: list[list[msgspec.Raw]]


def load_tokens(store: Store, key: str) -> BatchTokens:
    """Return what the trainer needs of a stored batch. It reads no text, and routing only when asked."""
    batch = open_batch(store, key)
    if isinstance(batch, Batch):
        return batch
    tokens = _read_tokens(store, batch.episodes)
    return _StoredBatchTokens([[next(tokens) for _ in group] for group in batch.groups])


def load_batch(store: Store, key: str) -> Batch:
    """Return all of a stored batch. That takes about 50 bytes for each token, so it suits a small batch."""
    batch = open_batch(store, key)
    return batch if isinstance(batch, Batch) else read_whole_episodes(store, batch)


def read_whole_episodes(store: Store, index: BatchIndex) -> Batch:
    """Return the batch that an index describes, with all its tokens, texts, images and routing in memory."""
    entries = index.episodes
    episodes = []
    columns = zip(entries, _read_tokens(store, entries), _read_texts(store, entries), strict=True)
    for entry, tokens, texts in columns:
        outcome = {name: getattr(entry, name) for name in EpisodeOutcome.model_fields}
        calls = list(map(ArrayCall.to_model_call, tokens.calls, tokens.read_routing()))
        images = {name: load_image(store, name) for name in texts.list_image_names()}
        episodes.append(Episode(**outcome, **dict(texts), calls=calls, images=images))
    return Batch.arrange_like(index, episodes)


def stream_episodes(
    store: Store, batch: Batch | BatchIndex, positions: Sequence[int]
) -> Iterator[tuple[Sequence[CallTokens], EpisodeTexts]]:
    """Yield the calls and texts at these positions of `batch.episodes`, holding only a few at a time."""
    if isinstance(batch, Batch):
        episodes = batch.episodes
        return ((episodes[position].calls, episodes[position].texts) for position in positions)

    all_entries = batch.episodes
    entries = [all_entries[position] for position in positions]
    calls = (tokens.calls for tokens in _read_tokens(store, entries))
    return zip(calls, _read_texts(store, entries), strict=True)


def pick_texts(store: Store, key: str, data: bytes, positions: Sequence[int]) -> Iterator[EpisodeTexts]:
    """Yield the texts of the episodes at these positions, or nothing if the batch has been emptied.

    `data` is the file at the batch's key. Positions in increasing order need the fewest reads.
    """
    unparsed = _split_format_1(data)
    if unparsed:
        return (EpisodeTexts.model_validate(json.loads(bytes(unparsed[position]))) for position in positions)

    batch = parse_batch(data, store.locate(key))
    if not batch.groups:
        return iter(())
    if isinstance(batch, Batch):
        return (texts for _, texts in stream_episodes(store, batch, positions))
    entries = batch.episodes
    return _read_texts(store, [entries[position] for position in positions])


def check_parts(store: Store, entry: EpisodeEntry) -> None:
    """Raise Damaged unless all of an episode's parts and images are as they were written."""
    for key in filter(None, (entry.calls.part, entry.routing)):
        fetch_part(store, key)
    row = read_part(store, entry.texts.part).slice(entry.texts.number, 1)
    for name in decode_texts(row.select(["transcript"])).list_image_names():
        fetch_image_file(store, name)


def _read_tokens(store: Store, entries: Sequence[EpisodeEntry]) -> Iterator[_StoredTokens]:
    rows = read_rows(store, [entry.calls for entry in entries])
    for entry, row in zip(entries, rows, strict=True):
        yield _StoredTokens(entry.reward, decode_calls(row), store, entry.routing)


def _read_texts(store: Store, entries: Sequence[EpisodeEntry]) -> Iterator[EpisodeTexts]:
    return map(decode_texts, read_rows(store, [entry.texts for entry in entries]))


def _split_format_1(data: bytes) -> list[msgspec.Raw] | None:
    """Return each episode's JSON without parsing its token ids, or None if the file must be parsed whole."""
    if not (data.startswith(_START_OF_FORMAT_1) and is_intact_compact(data)):
        return None
    try:
        groups = msgspec.json.decode(data, type=_UnparsedBatch).groups
    except msgspec.DecodeError:  # msgspec refuses a lone surrogate, which a harness could send.
        return None
    return [episode for group in groups for episode in group]
