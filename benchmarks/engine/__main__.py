"""Runs each side in turn, and ends with one line of JSON."""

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
    for side, own in sides.items():
        print(
            f"{side}: {own['seconds']:.1f} s for {own['episodes']} episodes, {own['tokens']:,} sampled tokens"
        )
    ours, best = sides.pop("ours"), min(sides, key=lambda side: sides[side]["seconds"])
    print_result(
        "engine", f"transformers {version('transformers')} {best}", ours["seconds"], sides[best]["seconds"]
    )


if __name__ == "__main__":
    main()
