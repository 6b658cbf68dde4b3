"""Checksums of a folder of weights, kept inside it."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lorimer.core.errors import Damaged
from lorimer.core.records import Document
from lorimer.store.documents import parse, serialize

CHECKSUMS_FILE = "checksums.json"
_AT_ONCE = 8


class FolderChecksums(Document):
    sha256: dict[str, str]


def write_checksums(folder: Path) -> None:
    names = sorted(path.name for path in folder.iterdir() if path.is_file())
    (folder / CHECKSUMS_FILE).write_bytes(
        serialize(FolderChecksums(sha256=_digests(folder, names)), indent=1)
    )


def verify_checksums(folder: Path, place: str) -> Path:
    """One without a seal is someone else's, and passes."""
    if (folder / CHECKSUMS_FILE).is_file():
        wanted = parse(
            (folder / CHECKSUMS_FILE).read_bytes(), FolderChecksums, f"{place}/{CHECKSUMS_FILE}"
        ).sha256
        for name, digest in _digests(folder, wanted).items():
            if digest != wanted[name]:
                problem = "its checksum does not match" if digest else "it is missing"
                raise Damaged(
                    f"{place}/{name}", f"{problem}; if you changed it, remove {CHECKSUMS_FILE} beside it"
                )
    return folder


def _digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    def digest(name: str) -> tuple[str, str]:
        if not (folder / name).is_file():
            return name, ""
        with (folder / name).open("rb") as file:
            return name, hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return dict(pool.map(digest, names))


HTML_COMMENT = "<!-- {} -->"
YAML_COMMENT = "# {}"


def append_checksum_line(text: str, comment: str) -> bytes:
    """Return the text in UTF-8, followed by its checksum in that form of comment."""
    body = text.removesuffix("\n").encode(errors="replace") + b"\n"
    return body + _last_line(body, comment)


def has_valid_checksum_line(data: bytes) -> bool:
    """Tell whether `append_checksum_line` made exactly these bytes."""
    end_of_body = data.rfind(b"\n", 0, -1) + 1
    body = data[:end_of_body]
    return any(data[end_of_body:] == _last_line(body, comment) for comment in (HTML_COMMENT, YAML_COMMENT))


def _last_line(body: bytes, comment: str) -> bytes:
    checksum = hashlib.sha256(body).hexdigest()[:16]
    return comment.format(f"Written by Lorimer; checksum {checksum}").encode() + b"\n"
