"""This is the child process that parquet.py starts, as `parquet_reader.py FILE BYTES_OF_MEMORY`.

It writes one pickle after another: each row's size and then the row, and at the end None or an error.
"""

import pickle
import resource
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet

_BUFFER_BYTES = 1 << 20
_SPARE_BYTES = 64 << 20  # This is for Arrow's own threads and tables.


def _limit_memory(more_bytes: int) -> None:
    """Have the kernel refuse to give this process much more than `more_bytes` beyond what it has now."""
    data_pages = int(Path("/proc/self/statm").read_bytes().split()[5])
    limit = data_pages * resource.getpagesize() + more_bytes + _SPARE_BYTES
    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if hard_limit == resource.RLIM_INFINITY or limit < hard_limit:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def _send(message: int | Exception | None) -> None:
    pickle.dump(message, sys.stdout.buffer)


def _send_rows(file: str) -> None:
    reader = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    for batch in reader.iter_batches(batch_size=1, use_threads=False):
        for row in batch.to_pylist():
            pickled = pickle.dumps(row)
            _send(len(pickled))
            sys.stdout.buffer.write(pickled)


def main(file: str, memory: str) -> None:
    _limit_memory(int(memory))
    try:
        _send_rows(file)
    except MemoryError:
        _send(MemoryError())
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        _send(ValueError(str(error)))
    else:
        _send(None)


if __name__ == "__main__":
    main(*sys.argv[1:])
