"""The time and size of the report of 100,000 episodes, most of them of training or most held out."""

import json
import shutil
import subprocess
import sys
import time
from typing import Any

from benchmarks.peer import WORK
from benchmarks.report.made_up import MadeUp
from lorimer.config.whole import Config
from lorimer.harness.whitebox.space import HELD_OUT_HARNESSES

_COMMON = {"model": "made-up", "harness": {"held_out": [*HELD_OUT_HARNESSES, "claude-code", "codex"]}}
_SHAPES: dict[str, dict[str, Any]] = {
    "training": {
        "rounds": 10,
        "builtin": {"count": 2000, "held_out": 200},
        "train": {"steps": 72},
        "evaluation": {"episodes": 200},
    },
    "held-out": {
        "rounds": 1,
        "builtin": {"count": 200, "held_out": 2000},
        "train": {"steps": 1},
        "evaluation": {"episodes": 12_500},
    },
}


def main() -> None:
    worst_seconds = worst_megabytes = 0.0
    for name, shape in _SHAPES.items():
        shutil.rmtree(folder := WORK / "report" / name, ignore_errors=True)
        run = MadeUp(folder, Config.model_validate(_COMMON | shape)).fill()
        sheets = [
            *run.scores().values(),
            *(one for at in range(run.graph.rounds) for one in run.load_round_scores(at + 1)),
        ]
        stored = sum(path.stat().st_size for path in folder.rglob("*.json")) / 1e6
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "lorimer", "report", folder], check=True)
        seconds, megabytes = time.perf_counter() - started, (folder / "report.html").stat().st_size / 1e6
        episodes = sum(len(sheet.episodes) for sheet in sheets)
        print(
            f"mostly {name}: {episodes:,} episodes in {stored:.0f} MB; {seconds:.1f} s, {megabytes:.1f} MB",
            flush=True,
        )
        worst_seconds, worst_megabytes = max(worst_seconds, seconds), max(worst_megabytes, megabytes)
    print(
        json.dumps(
            {"name": "report", "ours_s": round(worst_seconds, 1), "megabytes": round(worst_megabytes, 1)}
        )
    )


if __name__ == "__main__":
    main()
