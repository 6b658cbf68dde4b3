"""Checksums of a folder of weights, kept inside it."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lorimer.core.errors import Damaged
from lorimer.core.records import Document
from lorimer.store.documents import parse, written

SEAL = "checksums.json"
_AT_ONCE = 8


class Seal(Document):
    sha256: dict[str, str]


def seal(folder: Path) -> None:
    names = sorted(path.name for path in folder.iterdir() if path.is_file())
    (folder / SEAL).write_bytes(written(Seal(sha256=_digests(folder, names)), indent=1))


def checked(folder: Path, place: str) -> Path:
    """One without a seal is someone else's, and passes."""
    if (folder / SEAL).is_file():
        wanted = parse((folder / SEAL).read_bytes(), Seal, f"{place}/{SEAL}").sha256
        for name, digest in _digests(folder, wanted).items():
            if digest != wanted[name]:
                problem = "its checksum does not match" if digest else "it is missing"
                raise Damaged(f"{place}/{name}", f"{problem}; if you changed it, remove {SEAL} beside it")
    return folder


def _digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    def digest(name: str) -> tuple[str, str]:
        if not (folder / name).is_file():
            return name, ""
        with (folder / name).open("rb") as file:
            return name, hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return dict(pool.map(digest, names))
