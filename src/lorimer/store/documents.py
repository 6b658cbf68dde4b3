"""This module saves and loads versioned JSON documents.

A document's last key is a checksum of the rest, as that would be written on one line. Changing the file's
whitespace therefore does not count as damage.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, TypeVar, cast

from lorimer.core.errors import Damaged, InputError
from lorimer.core.records import Document
from lorimer.store.base import Store

D = TypeVar("D", bound=Document)

_CHECKSUM_KEY = "checksum"
_CHECKSUM_DIGITS = 16
# In a document that is written on one line, these bytes come before and after the checksum.
_BEFORE_CHECKSUM = f', "{_CHECKSUM_KEY}": "'.encode()
_AFTER_CHECKSUM = b'"}\n'


def save(store: Store, key: str, document: Document, indent: int | None = 1) -> None:
    store.write(key, serialize(document, indent))


def load(store: Store, key: str, kind: type[D]) -> D:
    """Return a stored document, or raise InputError if it is missing."""
    document = load_if_exists(store, key, kind)
    if document is None:
        raise InputError(f"{store.locate(key)} is missing")
    return document


def load_if_exists(store: Store, key: str, kind: type[D]) -> D | None:
    try:
        return parse(store.read(key), kind, store.locate(key))
    except FileNotFoundError:
        return None


class DocumentCache:
    """A DocumentCache remembers the last document of each kind that it parsed. Do not change what it returns.

    It always reads the file, so it notices damage and what another process has written.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._last_by_kind: dict[type[Document], tuple[bytes, Any]] = {}

    def load(self, key: str, kind: type[D]) -> D:
        """Do as the function `load` does."""
        try:
            data = self._store.read(key)
        except FileNotFoundError:
            raise InputError(f"{self._store.locate(key)} is missing") from None

        last_data, document = self._last_by_kind.get(kind, (None, None))
        if data != last_data:
            document = parse(data, kind, self._store.locate(key))
            self._last_by_kind[kind] = (data, document)
        return cast(D, document)


def serialize(document: Document, indent: int | None = None) -> bytes:
    """Return a document's JSON with its checksum. Without `indent`, it is written on one line."""
    values = document.model_dump(mode="json")
    compact = json.dumps(values).encode()
    if indent is None:
        # Splicing the checksum in saves encoding a large batch twice.
        return compact[:-1] + _BEFORE_CHECKSUM + _compute_checksum(compact).encode() + _AFTER_CHECKSUM

    if document.HAS_CHECKSUM:
        values[_CHECKSUM_KEY] = _compute_checksum(compact)
    return json.dumps(values, indent=indent).encode() + b"\n"


def parse(data: bytes, kind: type[D], location: str) -> D:
    """Return the document in these bytes, or raise Damaged. A document without a checksum is accepted."""
    return parse_any_format(data, [kind], location)


def parse_any_format(data: bytes, kinds: Sequence[type[D]], location: str) -> D:
    """Do as `parse` does, with the first of these kinds that is not older than the document's format."""
    try:
        values = json.loads(data)
        checksum = values.pop(_CHECKSUM_KEY, None)
        kind = next((kind for kind in kinds if values["format"] <= kind.FORMAT), None)
        if kind is None:
            raise InputError(
                f"{location} has format {values['format']}, from a newer Lorimer; upgrade to open it"
            )

        if checksum is not None and not is_intact_compact(data) and not _matches_checksum(values, checksum):
            remedy = f'if you edited it, remove its "{_CHECKSUM_KEY}"'
            raise Damaged(location, f"its checksum does not match; {remedy}")

        # A later release may have added keys, even to the config or a recipe that a document holds.
        return kind.model_validate(values, extra="ignore")
    except RecursionError as error:
        raise Damaged(location, "it is nested too deeply") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        first_words = " ".join(str(error).split()[:20])
        raise Damaged(location, f"it is not what Lorimer wrote: {first_words}") from error


def is_intact(data: bytes) -> bool:
    """Tell whether these bytes are a document that has a checksum, and matches it."""
    if is_intact_compact(data):
        return True
    try:
        values = json.loads(data)
        checksum = values.pop(_CHECKSUM_KEY)
        return _matches_checksum(values, checksum)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False


def is_intact_compact(data: bytes) -> bool:
    """Tell, without parsing them, whether these bytes are a one-line document that matches its checksum."""
    if not data.endswith(_AFTER_CHECKSUM):
        return False
    checksum_end = len(data) - len(_AFTER_CHECKSUM)
    checksum_start = checksum_end - _CHECKSUM_DIGITS
    without_checksum = data[: checksum_start - len(_BEFORE_CHECKSUM)] + b"}"
    return data[checksum_start:checksum_end] == _compute_checksum(without_checksum).encode()


def _matches_checksum(values: dict[str, Any], checksum: object) -> bool:
    return checksum == _compute_checksum(json.dumps(values).encode())


def _compute_checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_CHECKSUM_DIGITS]
