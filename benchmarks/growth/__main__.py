"""Multiply a run's tasks, episodes and rounds in turn, and then watch 10,000 episodes for leaks."""

import json
import sys
from statistics import median

from benchmarks.peer import run_side

# Start-up is most of the smallest run, so two sizes would make any growth look slower than the work.
_MIDDLE = 4
_LARGEST = 10
_LEAST_EPISODES = 10_000
# The allocator's pools settle slowly. This is 2.5 kB an episode, less than the record of one.
_SLACK = {"memory_mb": 20}


def main() -> None:
    usual = run_side(sys.executable, "growth.costs", "tasks", 1)
    print(f"usual: {_listing(usual)}", flush=True)
    for what in ("tasks", "episodes", "rounds"):
        _show_growth(what, usual)
    grown = _grown_over_many_episodes()
    print(json.dumps({"name": "growth", "not_flat": grown}))
    sys.exit(1 if grown else 0)


def _show_growth(what: str, usual: dict[str, float]) -> None:
    middle, largest = (run_side(sys.executable, "growth.costs", what, times) for times in (_MIDDLE, _LARGEST))
    early = {name: (middle[name] - usual[name]) / (_MIDDLE - 1) for name in usual}
    late = {name: (largest[name] - middle[name]) / (_LARGEST - _MIDDLE) for name in usual}
    print(f"{_MIDDLE} times the {what}: {_listing(middle)}; each multiple added {_listing(early)}")
    print(
        f"{_LARGEST} times the {what}: {_listing(largest)}; each multiple added {_listing(late)}", flush=True
    )


def _grown_over_many_episodes() -> list[str]:
    """Compare the second tenth of the steps with the last. In the first, the trainer is still allocating."""
    result = run_side(sys.executable, "growth.holdings")
    samples = result["samples"]
    grown = []
    episodes = sum(sample.pop("episodes") for sample in samples)
    tenth = len(samples) // 10
    if episodes < _LEAST_EPISODES:
        sys.exit(f"only {episodes:,} episodes were scored")
    print(f"{episodes:,} episodes in {result['cpu_s']} CPU s; the median of each tenth of the steps:")
    for name in samples[0]:
        values = [sample[name] for sample in samples]
        medians = [median(values[part * tenth : (part + 1) * tenth]) for part in range(10)]
        print(f"  {name}: {', '.join(f'{value:g}' for value in medians)}")
        if medians[-1] > medians[1] + _SLACK.get(name, 0):
            grown.append(name)
    return grown


def _listing(costs: dict[str, float]) -> str:
    return ", ".join(f"{name} {round(value, 1):g}" for name, value in costs.items())


if __name__ == "__main__":
    main()
