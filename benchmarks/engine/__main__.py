"""Run each engine in turn, and end with one line of JSON."""

import sys
from importlib.metadata import version

from benchmarks import recorded
from benchmarks.peer import print_result, run_side


def main() -> None:
    recorded.record()
    sides = {
        side: run_side(sys.executable, "engine.sides", side)
        for side in ("ours", "generate", "generate_batch")
    }
    for side, result in sides.items():
        print(
            f"{side}: {result['seconds']:.1f} s for {result['episodes']} episodes, "
            f"{result['tokens']:,} sampled tokens"
        )
    ours = sides.pop("ours")
    best = min(sides, key=lambda side: sides[side]["seconds"])
    print_result(
        "engine", f"transformers {version('transformers')} {best}", ours["seconds"], sides[best]["seconds"]
    )


if __name__ == "__main__":
    main()
