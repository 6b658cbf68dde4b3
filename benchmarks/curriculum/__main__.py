"""Planning 10,000 seeds with 50 coverage targets, against the paper's formulation in SCIP."""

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
_SEEDS, _SKILLS, _SELECT = 10_000, 50, 2_000


def write_seeds(file: Path, seed: int = 0) -> list[str]:
    """Returns targets that bind: rare skills are hard ones, which the best seeds alone would not cover."""
    rng, skills = random.Random(seed), [f"skill{at}" for at in range(_SKILLS)]
    lines, counts = ["task,attempts,passes,skills"], Counter[str]()
    for at in range(_SEEDS):
        own = sorted(set(rng.choices(range(_SKILLS), [1 / (rank + 5) for rank in range(_SKILLS)], k=3)))
        rate, attempts = rng.betavariate(0.5, 0.3 + max(own) / 25), rng.randint(4, 32)
        passes = sum(rng.random() < rate for _ in range(attempts))
        lines.append(f"task{at},{attempts},{passes},{' '.join(skills[rank] for rank in own)}")
        counts.update(skills[rank] for rank in own)
    file.write_text("\n".join(lines) + "\n")
    return [f"{skill}={min(counts[skill] // 2, 90)}" for skill in skills]


def _timed(*command: object) -> tuple[Any, float, float]:
    """A whole process: what it printed, its seconds and its peak megabytes."""
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
        assert process.stdout
        printed = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return json.loads(printed), time.perf_counter() - started, usage.ru_maxrss / 1024


def main() -> None:
    peer = peer_python("scip", f"pyscipopt=={_PYSCIPOPT}", shared=False)
    targets = write_seeds(file := WORK / "seeds.csv")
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
