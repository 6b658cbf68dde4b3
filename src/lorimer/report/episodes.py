"""The episodes that the report holds in full. Apart from a few caught ones, they are drawn by lot."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from lorimer.core.records import Batch, Evidence, TranscriptMessage
from lorimer.core.redaction import collect_secrets, mask_secrets
from lorimer.core.seeds import derive_seed
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.store.base import Store
from lorimer.store.documents import is_intact_compact, parse

_MOST_HELD_OUT, _MOST_TRAINING = 300, 48
_MOST_CAUGHT = 10
_MOST_TESTS_SHOWN = 100
_MOST_BYTES_READ = 400_000_000
_EMPTY_BYTES = 1000
_MOST_MESSAGES = 300
_LONGEST_EPISODE, _LONGEST_MESSAGE = 60_000, 8000


@dataclass(frozen=True)
class Shelf:
    """One file of episodes."""

    title: str
    key: str
    sheet: BatchScores
    is_held_out: bool


class _Unread(msgspec.Struct):
    groups: list[list[msgspec.Raw]]


def sampled_episodes(store: Store, shelves: Sequence[Shelf]) -> list[dict[str, Any]]:
    """From the most wanted shelves, in an order that can be cut anywhere and still hold some of each."""
    ranked, read = [], 0
    for shelf in shelves:
        if read > _MOST_BYTES_READ and not shelf.is_held_out:
            break
        data = store.read(shelf.key)
        read += len(data)
        if (len(data) < _EMPTY_BYTES or not is_intact_compact(data)) and not parse(
            data, Batch, store.locate(shelf.key)
        ).groups:
            continue  # pruned, or discarded
        ranked += [
            (rank if shelf.is_held_out else rank * 4, one) for rank, one in enumerate(_drawn(shelf, data))
        ]
    return [episode for _, episode in sorted(ranked, key=lambda pair: pair[0])]


def _drawn(shelf: Shelf, data: bytes) -> Iterator[dict[str, Any]]:
    """The lot falls on a task and a harness, so every checkpoint shows the same ones."""
    played = shelf.sheet.episodes
    places = sorted(range(len(played)), key=lambda at: derive_seed(played[at].task, played[at].harness))
    places = places[: _MOST_HELD_OUT if shelf.is_held_out else _MOST_TRAINING]
    caught = [at for at, episode in enumerate(played) if episode.is_caught][:_MOST_CAUGHT]
    places = list(dict.fromkeys([*caught, *places]))
    for at, episode in zip(places, _episodes_at(data, places), strict=True):
        messages = list(map(TranscriptMessage.model_validate, episode["transcript"]))
        yield {
            "shelf": shelf.title,
            **played[at].model_dump(exclude={"branches"}),
            "messages": _shortened(messages),
            "evidence": _evidence_to_show(episode.get("evidence")),
        }


def _evidence_to_show(stored: dict[str, Any] | None) -> dict[str, Any] | None:
    if stored is None:
        return None
    evidence = Evidence.model_validate(stored)
    shown = list(evidence.tests.items())[:_MOST_TESTS_SHOWN]
    left_out = evidence.tests_left_out + len(evidence.tests) - len(shown)
    return evidence.model_dump() | {"tests": shown, "tests_left_out": left_out}


def _episodes_at(data: bytes, places: Sequence[int]) -> list[dict[str, Any]]:
    """Token ids are most of a file, so the other episodes are skipped without being parsed."""
    try:
        unread = [episode for group in msgspec.json.decode(data, type=_Unread).groups for episode in group]
    except msgspec.DecodeError:  # it refuses a lone surrogate, which a harness can send
        episodes = [episode for group in json.loads(data)["groups"] for episode in group]
        return [episodes[at] for at in places]
    return [json.loads(bytes(unread[at])) for at in places]


def _shortened(messages: list[TranscriptMessage]) -> list[tuple[str, str]]:
    # The first release stored episodes without masking them.
    secrets = collect_secrets()
    shown = [(message.role, mask_secrets(_text_of(message), secrets)) for message in messages]
    if (extra := len(shown) - _MOST_MESSAGES) > 0:
        shown[_MOST_MESSAGES // 2 : -_MOST_MESSAGES // 2] = [("gap", f"{extra:,} messages are left out")]
    limit = _LONGEST_MESSAGE
    while sum(min(len(text), limit) for _, text in shown) > _LONGEST_EPISODE:
        limit = limit * 3 // 4
    return [(role, _cut(text, limit)) for role, text in shown]


def _text_of(message: TranscriptMessage) -> str:
    if message.written is not None:
        return message.written
    uses = [f"{use.name} {json.dumps(use.arguments, ensure_ascii=False)}" for use in message.tool_calls]
    return "\n".join(filter(None, [message.reasoning, message.text, *uses]))


def _cut(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n… {len(text) - limit:,} characters are left out …\n{text[-limit // 2 :]}"
