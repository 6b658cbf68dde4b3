"""Watch a run of 100,000 episodes, and one of very long episodes, through the real command.

The runs are kept, since writing them takes longer than watching them.
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import psutil

from benchmarks.peer import WORK
from benchmarks.watch.runs import RARE_PHRASE, write_run

# Each shape is a number of episodes, and the tokens of each.
_SHAPES = {"many": (100_000, 1000), "long": (1000, 50_000)}
_VIEWS: dict[str, dict[str, str]] = {
    "overview": {},
    "episodes": {"view": "episodes"},
    "filter by task": {"view": "episodes", "task": "task-77"},
    "filter by part of a name, reward and ending": {
        "view": "episodes",
        "task": "k-7",
        "min": "0.5",
        "ending": "finished",
    },
    "lowest rewards": {"view": "episodes", "order": "lowest"},
    "search for a common word": {"view": "episodes", "q": "return"},
    "search for a rare phrase": {"view": "episodes", "q": RARE_PHRASE},
    "search for common words in a rare order": {"view": "episodes", "q": "self return if"},
    "tasks": {"view": "tasks"},
    "groups": {"view": "groups"},
    "one group": {"view": "group", "id": "round-1-step-0002-0003-01"},
}
_REPEATS = 3


def main() -> None:
    results = {}
    for name in sys.argv[1:] or _SHAPES:
        episodes, tokens = _SHAPES[name]
        folder = WORK / "watch" / f"{episodes}-of-{tokens}"
        if not folder.exists():
            write_run(folder.with_suffix(".partial"), episodes, tokens)
            folder.with_suffix(".partial").rename(folder)

        print(f"{episodes:,} episodes of {tokens:,} tokens:")
        with tempfile.TemporaryDirectory() as scratch:
            results[name] = _watch(folder, Path(scratch))
        for figure, value in results[name].items():
            print(f"  {figure}: {value:.2f}", flush=True)

    slowest = max(figures[f"{view}, s"] for figures in results.values() for view in _VIEWS)
    print(json.dumps({"name": "watch", "ours_s": round(slowest, 2)}))


def _watch(folder: Path, scratch: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "lorimer", "watch", str(folder), "--port", "0"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env={"TMPDIR": str(scratch)}) as server:
        try:
            assert server.stdout
            url = re.findall(r"http://\S+", server.stdout.readline())[0]
            process = psutil.Process(server.pid)
            figures = _time_start(url, started, process)
            figures["index, MB"] = sum(path.stat().st_size for path in scratch.rglob("index.sqlite*")) / 1e6
            for name, address in _VIEWS.items():
                cpu_before = sum(process.cpu_times()[:2])
                figures[f"{name}, s"] = statistics.fmean(_time_view(url, address) for _ in range(_REPEATS))
                figures[f"{name}, CPU s"] = (sum(process.cpu_times()[:2]) - cpu_before) / _REPEATS
            status = Path(f"/proc/{server.pid}/status").read_text()
            figures["peak memory, MB"] = int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) / 1000
            return figures
        finally:
            server.terminate()


def _time_start(url: str, started: float, process: psutil.Process) -> dict[str, float]:
    """Time the indexing, while asking for the list of episodes as often as an open page does."""
    figures: dict[str, float] = {}

    def record_once(name: str) -> None:
        figures.setdefault(f"{name}, s", time.perf_counter() - started)
        figures.setdefault(f"{name}, CPU s", sum(process.cpu_times()[:2]))

    _fetch(f"{url}status")
    record_once("first answer")
    while "view=episode&" not in _fetch(f"{url}view?view=episodes")["html"]:
        time.sleep(0.1)
    record_once("first episodes")

    waits = []
    while True:
        status = _fetch(f"{url}status")
        waits.append(_time_view(url, _VIEWS["episodes"]))
        if "still reading" not in status["html"]:
            record_once("all episodes listed")
            if "searchable" not in status["html"]:
                record_once("all episodes searchable")
                return figures | {"slowest list meanwhile, s": max(waits)}
        time.sleep(1.5)


def _time_view(url: str, address: dict[str, str]) -> float:
    started = time.perf_counter()
    _fetch(f"{url}view?{urlencode(address)}")
    return time.perf_counter() - started


def _fetch(url: str) -> Any:
    with urllib.request.urlopen(url) as response:
        return json.load(response)


if __name__ == "__main__":
    main()
