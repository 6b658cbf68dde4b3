"""This module writes and checks two kinds of checksum.

A folder of weights has a file of checksums inside it, which reveals damage. A text file has a checksum in its
last line, which tells a file that Lorimer wrote from one that the user has edited.
"""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lorimer.core.errors import Damaged
from lorimer.core.records import Document
from lorimer.store.documents import parse, serialize

CHECKSUMS_FILE = "checksums.json"
HTML_COMMENT = "<!-- {} -->"
YAML_COMMENT = "# {}"
_HASHING_THREADS = 8


class FolderChecksums(Document):
    """FolderChecksums maps the name of each file in a folder to its SHA-256."""

    sha256: dict[str, str]


def write_checksums(folder: Path) -> None:
    """Record the checksum of each file that is directly in the folder."""
    names = sorted(path.name for path in folder.iterdir() if path.is_file())
    checksums = FolderChecksums(sha256=_hash_files(folder, names))
    (folder / CHECKSUMS_FILE).write_bytes(serialize(checksums, indent=1))


def verify_checksums(folder: Path, location: str) -> Path:
    """Return the folder, or raise Damaged if a file does not match. Errors call the folder `location`.

    A folder without checksums was not written by Lorimer, and passes.
    """
    checksums_file = folder / CHECKSUMS_FILE
    if not checksums_file.is_file():
        return folder

    expected = parse(checksums_file.read_bytes(), FolderChecksums, f"{location}/{CHECKSUMS_FILE}").sha256
    for name, digest in _hash_files(folder, expected).items():
        if digest != expected[name]:
            problem = "its checksum does not match" if digest else "it is missing"
            remedy = f"if you changed it, remove {CHECKSUMS_FILE} beside it"
            raise Damaged(f"{location}/{name}", f"{problem}; {remedy}")
    return folder


def _hash_files(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Return the SHA-256 of each file, or an empty string for one that is missing."""

    def hash_file(name: str) -> tuple[str, str]:
        if not (folder / name).is_file():
            return name, ""
        with (folder / name).open("rb") as file:
            return name, hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        return dict(pool.map(hash_file, names))


def append_checksum_line(text: str, comment: str) -> bytes:
    """Return the text in UTF-8, followed by its checksum in that form of comment."""
    body = text.removesuffix("\n").encode(errors="replace") + b"\n"
    return body + _make_checksum_line(body, comment)


def has_valid_checksum_line(data: bytes) -> bool:
    """Tell whether `append_checksum_line` made exactly these bytes."""
    end_of_body = data.rfind(b"\n", 0, -1) + 1
    body = data[:end_of_body]
    return any(
        data[end_of_body:] == _make_checksum_line(body, comment) for comment in (HTML_COMMENT, YAML_COMMENT)
    )


def _make_checksum_line(body: bytes, comment: str) -> bytes:
    checksum = hashlib.sha256(body).hexdigest()[:16]
    return comment.format(f"Written by Lorimer; checksum {checksum}").encode() + b"\n"
