"""The rows of a Parquet file, of which a few bytes can stand for gigabytes.

The file's own account of its size leaves out what its encodings repeat, and Arrow has no limit on memory.
So a process of its own reads the file, and the kernel limits that.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from lorimer.core import input_limits
from lorimer.core.errors import InputError
from lorimer.core.wording import format_bytes

_READER = Path(__file__).with_name("parquet_reader.py")
# On its way, a value is in a page, in an array, in a Python object and in a pickle, some of which double.
_COPIES_OF_A_ROW = 8


def parquet_rows(file: Path, longest: int) -> Iterator[dict[str, Any]]:
    """Yield each row, if it takes at most `longest` bytes. Raise ValueError if the file is damaged."""
    room = max(file.stat().st_size * input_limits.PARQUET_RATIO, input_limits.TEXT_BYTES)
    memory = min(room * _COPIES_OF_A_ROW, input_limits.PARQUET_MEMORY_BYTES)
    with _reading(file, memory) as output:
        while (message := pickle.load(output)) is not None:
            if isinstance(message, MemoryError) and memory == input_limits.PARQUET_MEMORY_BYTES:
                raise InputError(f"{file} takes over {format_bytes(memory)} to read; export it as JSON Lines")
            if isinstance(message, ValueError):
                raise message
            if isinstance(message, MemoryError) or message > room:
                raise InputError(
                    f"{file} unpacks to over {input_limits.PARQUET_RATIO:,} times its size; "
                    "if that is right, export it as JSON Lines"
                )
            if message > longest:
                raise InputError(f"{file} has a row of over {format_bytes(longest)}")
            room -= message
            yield pickle.load(output)


@contextmanager
def _reading(file: Path, memory: int) -> Iterator[IO[bytes]]:
    with subprocess.Popen(
        [sys.executable, "-P", _READER, file, str(memory)],
        # Arrow's other allocators reserve far more than they use, which would count towards the limit.
        env=os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as reader:
        try:
            yield cast(IO[bytes], reader.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise ValueError(f"its reader ended with the code {reader.wait()}") from None
        finally:
            reader.kill()
