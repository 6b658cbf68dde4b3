"""Measure the costs of one run, with some multiple of the tasks, the episodes or the rounds."""

import json
import resource
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from benchmarks.growth.runs import Size, cpu_seconds, run, write_inputs
from lorimer.store.folder import FolderStore

_MULTIPLIED = {"tasks": ("tasks",), "episodes": ("steps", "evaluations"), "rounds": ("rounds",)}
_COUNTED = {
    "reads": ("read", "exists", "folder"),
    "writes": ("write", "new_folder", "remove"),
    "listings": ("names",),
}


def main(what: str, times: int) -> None:
    usual = Size()
    config = write_inputs(
        replace(usual, **{name: getattr(usual, name) * times for name in _MULTIPLIED[what]})
    )
    calls = _count_store_calls()
    before = cpu_seconds()
    run(config)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"cpu_s": round(cpu_seconds() - before, 1), "peak_mb": round(megabytes), **calls}))


def _count_store_calls() -> Counter[str]:
    calls = Counter(dict.fromkeys(_COUNTED, 0))

    def counting(kind: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*arguments: Any, **options: Any) -> Any:
            calls[kind] += 1
            return method(*arguments, **options)

        return counted

    for kind, names in _COUNTED.items():
        for name in names:
            setattr(FolderStore, name, counting(kind, getattr(FolderStore, name)))
    return calls


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
