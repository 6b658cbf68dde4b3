"""This module writes an export, so that its output appears either whole or not at all."""

import tempfile
from collections.abc import Collection
from itertools import chain
from pathlib import Path
from typing import Literal

from lorimer.core.errors import InputError
from lorimer.core.progress import Progress
from lorimer.core.redaction import redact
from lorimer.core.wording import format_count
from lorimer.export.atif import IMAGES_FOLDER, write_atif
from lorimer.export.episodes import list_stored_batches, read_episodes
from lorimer.export.images import ImageCopier
from lorimer.export.parquet import write_parquet
from lorimer.store.base import Store
from lorimer.store.locations import check_writable

ExportFormat = Literal["atif", "parquet"]


class OutputExists(InputError):
    """The path for an export already holds something."""


def export_episodes(
    store: Store,
    export_format: ExportFormat,
    out: Path,
    kinds: Collection[str],
    only_passed: bool,
    progress: Progress | None = None,
) -> None:
    """Export the episodes of a run or an evaluation: as ATIF into a new folder, or as a new Parquet file.

    Any images go into ATIF's folder, or into a new folder beside the Parquet file.
    """
    progress = progress or Progress()
    target = out.resolve()
    _check_unused(out, export_format)
    check_writable(target.parent)

    model, batches = list_stored_batches(store)
    episodes = read_episodes(store, batches, kinds, only_passed)
    first = next(episodes, None)
    if first is None:
        raise InputError(f"{store.locate()} holds no such episodes")

    write = write_atif if export_format == "atif" else write_parquet
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".lorimer-", dir=target.parent) as scratch:
        finished = Path(scratch, "export")
        loose_images = Path(scratch, "images")
        copier = ImageCopier(store, finished / IMAGES_FOLDER if export_format == "atif" else loose_images)
        write(copier.copy_along(chain([first], episodes)), redact(model), finished)
        _check_unused(out, export_format)  # A long export gives others time to write there.
        if loose_images.exists():
            progress.say(f"the images are in {_move_beside(loose_images, target)}")
        finished.replace(target)

    if copier.damaged:
        example = next(iter(copier.damaged.values()))
        progress.warn(f"the export lacks {format_count(len(copier.damaged), 'image')}; for one, {example}")


def _move_beside(images: Path, file: Path) -> Path:
    """Move the folder of images to its place beside a Parquet file, and return that place."""
    folder = file.with_name(f"{file.name.removesuffix('.parquet')}.images")
    if folder.exists():
        raise OutputExists(f"{file.name} would have its images in {folder}, which exists; name another file")
    return images.replace(folder)


def _check_unused(out: Path, export_format: ExportFormat) -> None:
    target = out.resolve()
    if not target.exists():
        return
    if export_format == "parquet":
        raise OutputExists(f"{out} exists; name a new file")
    if not target.is_dir() or any(target.iterdir()):
        raise OutputExists(f"{out} exists; name a new folder")
