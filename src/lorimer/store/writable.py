"""Refusing an `--out` that cannot be written, before any work is done for it."""

import os
import tempfile
import uuid
from pathlib import Path

from lorimer.core.errors import InputError
from lorimer.store.locations import is_remote, open_store


def check_writable(location: str | Path) -> None:
    """Raise InputError unless files can be made in that folder. It leaves nothing behind."""
    try:
        if is_remote(str(location)):
            store = open_store(str(location))
            probe = f".probe-{uuid.uuid4().hex}"
            store.write(probe, b"")
            store.remove(probe)
        else:
            folder = Path(location).absolute()
            nearest = next(one for one in (folder, *folder.parents) if os.path.lexists(one))
            tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"cannot write to {location}: {error.strerror or error}") from error
