"""This module writes the rows' environment: the one task folder that they share, with the shared files."""

import filecmp
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from lorimer.core import input_limits
from lorimer.core.errors import InputError
from lorimer.tasks.files.archives import link_or_copy
from lorimer.tasks.files.contents import write_texts
from lorimer.tasks.files.listing import JUNK

WORKDIR = "/app"
_SHARED_FILES = "environment/files"
# A repository's history may hold the rows, and a compiled module may be the reward's.
_LEFT_OUT = JUNK | {".git"}
_KEEP_APART = "the agent could read it; keep the shared files in a folder of their own"


def write_environment(folder: Path, image: str, shared_files: Path | None, private: Sequence[Path]) -> None:
    """Write the environment into a folder. Raise InputError if a shared file equals a `private` one."""
    dockerfile = f"FROM {image}\nWORKDIR {WORKDIR}\n"
    if shared_files:
        copy_shared_files(shared_files, get_shared_folder(folder), private)
        dockerfile += "COPY files/ ./\n"

    texts = {
        "task.toml": 'schema_version = "1.4"\n',
        "instruction.md": "Each row has a prompt of its own.\n",
        "environment/Dockerfile": dockerfile,
    }
    write_texts(folder, texts)


def copy_shared_files(shared_files: Path, folder: Path, private: Sequence[Path] = ()) -> None:
    """Fill a folder as an episode's working folder is filled. It may hold hard links, so only read it."""
    for name, source in _list_shared_files(shared_files, private).items():
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(source, target)


def get_shared_folder(environment: Path) -> Path:
    """Return the folder that holds an environment's shared files, if it has any."""
    return environment / _SHARED_FILES


def _list_shared_files(path: Path, private: Sequence[Path]) -> dict[str, Path]:
    """Return the real path of each shared file, by its name in the working folder."""
    if not path.exists():
        raise InputError(f"rows.shared_files: there is no {path}")

    files: dict[str, Path] = {}
    total_bytes = 0
    for name, file in _walk(path):
        _check_is_shareable(file, private)
        files[name] = file.resolve()
        total_bytes += file.stat().st_size
        if len(files) > input_limits.GATE_FILES or total_bytes >> 20 > input_limits.GATE_MEGABYTES:
            raise InputError(
                f"rows.shared_files: {path} holds over {input_limits.GATE_FILES:,} files or "
                f"{input_limits.GATE_MEGABYTES:,} MB, which is too much to copy for each episode"
            )
    if not files:
        raise InputError(f"rows.shared_files: {path} holds no file")
    return files


def _walk(path: Path) -> Iterator[tuple[str, Path]]:
    if not path.is_dir():
        yield path.name, path
        return

    def refuse(error: OSError) -> None:
        raise InputError(f"rows.shared_files: {error.filename} cannot be read") from error

    for parent, folders, files in os.walk(path, onerror=refuse):
        folders[:] = sorted(set(folders) - _LEFT_OUT)
        if "run.json" in files and "prepare" in folders:
            raise InputError(f"rows.shared_files: {parent} is a run, which holds rows, and {_KEEP_APART}")
        # A link to a folder is yielded too, and is then refused as no file.
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for name in sorted({*files, *links} - _LEFT_OUT):
            file = Path(parent, name)
            yield file.relative_to(path).as_posix(), file


def _check_is_shareable(file: Path, private: Sequence[Path]) -> None:
    if not (file.is_file() and os.access(file, os.R_OK)):
        raise InputError(f"rows.shared_files: {file} is neither a readable file nor a link to one")
    for original in private:
        # Contents are compared, so that a copy, a link and a file fetched from S3 are all found.
        if original.is_file() and filecmp.cmp(file, original, shallow=False):
            raise InputError(
                f"rows.shared_files: {file} is the same as {original.name}, which decides the reward, "
                f"and {_KEEP_APART}"
            )
