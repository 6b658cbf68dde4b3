"""A note in a published model's folder on how it was trained, which `lorimer eval` reads."""

from pathlib import Path

from lorimer.config import EpisodeConfig, SandboxConfig
from lorimer.records import Document
from lorimer.store.documents import load, save
from lorimer.store.folder import FolderStore

_FILE = "lorimer.json"


class ModelCard(Document):
    checkpoint: str
    seen_harnesses: list[str]
    episode: EpisodeConfig
    sandbox: SandboxConfig


def write_card(folder: Path, card: ModelCard) -> None:
    save(FolderStore(str(folder)), _FILE, card)


def read_card(folder: Path) -> ModelCard | None:
    return load(FolderStore(str(folder)), _FILE, ModelCard) if (folder / _FILE).is_file() else None
