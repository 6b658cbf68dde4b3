"""Runs each side in turn, checks that their gradients agree, and ends with one line of JSON."""

import sys

from safetensors.torch import load_file

from benchmarks import recorded
from benchmarks.peer import TRL, peer_python, print_result, run_side
from benchmarks.trainer import work

_COPIES = 10
_MOST_APART = 1e-2


def main() -> None:
    peer = peer_python("trl", f"trl=={TRL}")
    recorded.record()
    ours = run_side(sys.executable, "trainer.ours", 1)
    theirs = {layout: run_side(peer, "trainer.theirs", layout) for layout in ("chains", "calls")}
    gradient, episodes = load_file(work.GRADIENTS / "ours")["gradient"], work.batch().episodes
    larger = run_side(sys.executable, "trainer.ours", _COPIES)
    print(f"{len(episodes)} episodes of {sum(len(one.calls) for one in episodes)} calls")
    print(f"Lorimer: {ours['seconds']:.2f} s for {ours['tokens']:,} tokens")
    for layout, own in theirs.items():
        apart = (load_file(work.GRADIENTS / layout)["gradient"] - gradient).norm() / gradient.norm()
        if not apart < _MOST_APART:
            raise SystemExit(f"TRL's gradient on {layout} is {apart:.2g} from Lorimer's")
        print(
            f"TRL on {layout}: {own['seconds']:.2f} s for {own['tokens']:,} tokens, "
            f"{own['seconds'] / ours['seconds']:.1f} times as long; the gradients differ by {apart:.1e}"
        )
    rate, most = ours["operations"] / ours["seconds"], ours["matrix_rate"]
    print(f"Lorimer does {rate / 1e9:,.0f} GFLOP/s, {rate / most:.0%} of this machine's {most / 1e9:,.0f}")
    print(
        f"{_COPIES} times the batch: {larger['seconds'] / ours['seconds']:.1f} times the time, and "
        f"{larger['peak'] / 1e9:.2f} GB at the peak against {ours['peak'] / 1e9:.2f}"
    )
    print_result("trainer", f"trl {TRL} GRPOTrainer", ours["seconds"], theirs["chains"]["seconds"])


if __name__ == "__main__":
    main()
