"""Plan 10,000 seed tasks with 50 skill targets, in Lorimer and by the paper's formulation in SCIP."""

import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.peer import WORK, peer_python

_PYSCIPOPT = "6.3.0"
_SEEDS = 10_000
_SKILLS = 50
_SELECT = 2_000


def write_seeds(file: Path, seed: int = 0) -> list[str]:
    """Write made-up pass counts, and return a target for each skill.

    The rare skills are the hard ones, so the best-scoring seeds alone would not meet the targets.
    """
    rng = random.Random(seed)
    skills = [f"skill{rank}" for rank in range(_SKILLS)]
    frequencies = [1 / (rank + 5) for rank in range(_SKILLS)]
    lines = ["task,attempts,passes,skills"]
    counts = Counter[str]()
    for number in range(_SEEDS):
        ranks = sorted(set(rng.choices(range(_SKILLS), frequencies, k=3)))
        pass_rate = rng.betavariate(0.5, 0.3 + max(ranks) / 25)
        attempts = rng.randint(4, 32)
        passes = sum(rng.random() < pass_rate for _ in range(attempts))
        task_skills = [skills[rank] for rank in ranks]
        lines.append(f"task{number},{attempts},{passes},{' '.join(task_skills)}")
        counts.update(task_skills)
    file.write_text("\n".join(lines) + "\n")
    return [f"{skill}={min(counts[skill] // 2, 90)}" for skill in skills]


def _timed(*command: object) -> tuple[Any, float, float]:
    """Run a command, and return the JSON that it printed, its seconds and its peak megabytes."""
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
        assert process.stdout
        printed = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return json.loads(printed), time.perf_counter() - started, usage.ru_maxrss / 1024


def main() -> None:
    peer = peer_python("scip", f"pyscipopt=={_PYSCIPOPT}", shared=False)
    file = WORK / "seeds.csv"
    targets = write_seeds(file)
    command = [sys.executable, "-m", "lorimer", "curriculum", "plan", file, "--json", f"--select={_SELECT}"]
    cover = [f"--cover={target}" for target in targets]
    free, _, _ = _timed(*command, "--method=paper")
    ours, ours_s, ours_mb = _timed(*command, *cover, "--method=paper")
    print(f"Lorimer, paper: {ours_s:.1f} s, {ours_mb:.0f} MB, objective {ours['objective']:.6f}")
    print(f"without the targets, the objective would be {free['objective']:.6f}")
    _, seconds, megabytes = _timed(*command, *cover)
    print(f"Lorimer, posterior: {seconds:.1f} s, {megabytes:.0f} MB", flush=True)
    theirs, peer_s, peer_mb = _timed(peer, Path(__file__).with_name("theirs.py"), file, _SELECT, *targets)
    print(
        f"SCIP {theirs['version']}: {peer_s:.1f} s ({theirs['solving_s']:.1f} of solving), {peer_mb:.0f} MB, "
        f"objective {theirs['objective']:.6f}"
    )
    if theirs["status"] != "optimal" or abs(theirs["objective"] - ours["objective"]) > 1e-5:
        sys.exit("The objectives differ.")
    figures = {"ours_s": ours_s, "peer_s": peer_s, "speedup": peer_s / ours_s}
    rounded = {name: round(value, 2) for name, value in figures.items()}
    print(json.dumps({"name": "curriculum", "peer": f"SCIP, by pyscipopt {_PYSCIPOPT}", **rounded}))


if __name__ == "__main__":
    main()
