"""Run each trainer in turn, in a process of its own, and end with one line of JSON."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.peer import ROOT, TRL, WORK, peer_python, print_result
from benchmarks.step import work


def _run(python: str | Path, side: str, argument: str, out: Path) -> None:
    print(f"running {side}: {out.stem}", file=sys.stderr)
    command = [python, "-m", f"benchmarks.step.{side}", argument, out]
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run(command, check=True, cwd=ROOT, env=environment, stdout=sys.stderr)


def _report(title: str, file: Path) -> tuple[float, list[dict[str, Any]]]:
    steps = json.loads(file.read_text())[work.UNTIMED_STEPS :]
    mean = statistics.fmean(step["seconds"] for step in steps)
    each = ", ".join(f"{step['seconds']:.1f}" for step in steps)
    passed = sum(step["passed"] for step in steps)
    episodes = len(steps) * work.TASKS * work.GROUP_SIZE
    print(f"{title}: {mean:.1f} s a step ({each}); {passed:g} of {episodes} passed")
    return mean, steps


def main() -> None:
    peer = peer_python("trl", f"trl=={TRL}")
    skipping, whole, theirs = (WORK / "step" / f"{name}.json" for name in ("skip-flat", "keep-flat", "trl"))
    if not work.MODEL.exists():
        _run(sys.executable, "ours", "warm-start", work.MODEL)
    _run(sys.executable, "ours", "skip-flat", skipping)
    _run(peer, "theirs", str(skipping), theirs)
    _run(sys.executable, "ours", "keep-flat", whole)

    peer_s, _ = _report("TRL", theirs)
    ours_s, steps = _report("Lorimer", skipping)
    whole_s, _ = _report("Lorimer with no group skipped", whole)
    flat = sum(step["flat_groups"] for step in steps)
    groups = len(steps) * work.TASKS
    print(f"{flat} of {groups} groups ({flat / groups:.0%}) were flat and skipped")
    print(f"with none skipped, the speedup is {peer_s / whole_s:.2f}")
    print_result("step", f"trl {TRL} GRPOTrainer", ours_s, peer_s)


if __name__ == "__main__":
    main()
