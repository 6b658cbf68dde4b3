"""This module reads the rows of a Parquet file, in which a few bytes can expand to gigabytes.

The size that the file declares leaves out what its encodings repeat, and Arrow has no limit on memory. So a
child process reads the file, and the kernel limits that process.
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
# A value passes through a page, an array, a Python object and a pickle, and some of those double in size.
_COPIES_OF_A_ROW = 8


def iter_parquet_rows(file: Path, max_row_bytes: int) -> Iterator[dict[str, Any]]:
    """Yield each row. Raise InputError if the file passes a limit, and ValueError if it is damaged."""
    remaining_bytes = max(file.stat().st_size * input_limits.PARQUET_RATIO, input_limits.TEXT_BYTES)
    memory = min(remaining_bytes * _COPIES_OF_A_ROW, input_limits.PARQUET_MEMORY_BYTES)
    with _start_reader(file, memory) as output:
        # Each message is an error, or the size of the row that follows it.
        while (message := pickle.load(output)) is not None:
            if isinstance(message, MemoryError) and memory == input_limits.PARQUET_MEMORY_BYTES:
                raise InputError(f"{file} takes over {format_bytes(memory)} to read; export it as JSON Lines")
            if isinstance(message, ValueError):
                raise message
            if isinstance(message, MemoryError) or message > remaining_bytes:
                raise InputError(
                    f"{file} unpacks to over {input_limits.PARQUET_RATIO:,} times its size; "
                    "if that is right, export it as JSON Lines"
                )
            if message > max_row_bytes:
                raise InputError(f"{file} has a row of over {format_bytes(max_row_bytes)}")
            remaining_bytes -= message
            yield pickle.load(output)


@contextmanager
def _start_reader(file: Path, memory: int) -> Iterator[IO[bytes]]:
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
