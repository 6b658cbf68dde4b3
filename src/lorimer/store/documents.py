"""Versioned JSON documents in a store. Each ends with the checksum of the rest, written compactly."""

import hashlib
import json
from typing import Any, TypeVar

from lorimer.core.errors import Damaged, InputError
from lorimer.core.records import Document
from lorimer.store.base import Store

D = TypeVar("D", bound=Document)

_CHECKSUM, _DIGITS = "checksum", 16
_OPENING, _CLOSING = f', "{_CHECKSUM}": "'.encode(), b'"}\n'


def save(store: Store, key: str, document: Document, indent: int | None = 1) -> None:
    store.write(key, serialize(document, indent))


def serialize(document: Document, indent: int | None = None) -> bytes:
    values = document.model_dump(mode="json")
    compact = json.dumps(values).encode()
    if indent is None:
        return compact[:-1] + _OPENING + _checksum(compact).encode() + _CLOSING
    return (
        json.dumps(
            values | ({_CHECKSUM: _checksum(compact)} if document.HAS_CHECKSUM else {}), indent=indent
        ).encode()
        + b"\n"
    )


def load(store: Store, key: str, kind: type[D]) -> D:
    if (document := load_if_exists(store, key, kind)) is None:
        raise InputError(f"{store.locate(key)} is missing")
    return document


def load_if_exists(store: Store, key: str, kind: type[D]) -> D | None:
    try:
        return parse(store.read(key), kind, store.locate(key))
    except FileNotFoundError:
        return None


def parse(data: bytes, kind: type[D], place: str) -> D:
    try:
        values = json.loads(data)
        claimed = values.pop(_CHECKSUM, None)
        if values["format"] > kind.FORMAT:
            raise InputError(
                f"{place} has format {values['format']}, from a newer Lorimer; upgrade to open it"
            )
        if claimed is not None and not is_intact_compact(data):
            _check(values, claimed, place)
        # A later release may have added keys, even to the config or a recipe that a document holds.
        return kind.model_validate(values, extra="ignore")
    except RecursionError as error:
        raise Damaged(place, "it is nested too deeply") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Damaged(place, f"it is not what Lorimer wrote: {' '.join(str(error).split()[:20])}") from error


def is_intact_compact(data: bytes) -> bool:
    """For a compact document, without parsing it."""
    end = len(data) - len(_CLOSING)
    return data[end - _DIGITS : end] == _checksum(
        data[: end - _DIGITS - len(_OPENING)] + b"}"
    ).encode() and data.endswith(_CLOSING)


def is_intact(data: bytes) -> bool:
    """Tell whether these bytes are a document that has a checksum, and matches it."""
    if is_intact_compact(data):
        return True
    try:
        values = json.loads(data)
        return bool(values.pop(_CHECKSUM) == _checksum(json.dumps(values).encode()))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False


def _check(values: dict[str, Any], claimed: object, place: str) -> None:
    if claimed != _checksum(json.dumps(values).encode()):
        raise Damaged(place, f'its checksum does not match; if you edited it, remove its "{_CHECKSUM}"')


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGITS]
