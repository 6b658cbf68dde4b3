"""Run each trainer in turn, check that their gradients agree, and end with one line of JSON."""

import sys

from safetensors.torch import load_file

from benchmarks import recorded
from benchmarks.peer import TRL, peer_python, print_result, run_side
from benchmarks.trainer import work

_COPIES = 10
_MAX_GRADIENT_DIFFERENCE = 1e-2


def main() -> None:
    peer = peer_python("trl", f"trl=={TRL}")
    recorded.record()
    ours = run_side(sys.executable, "trainer.ours", 1)
    theirs = {layout: run_side(peer, "trainer.theirs", layout) for layout in ("chains", "calls")}
    gradient = load_file(work.GRADIENTS / "ours")["gradient"]
    episodes = work.batch().episodes
    larger = run_side(sys.executable, "trainer.ours", _COPIES)
    print(f"{len(episodes)} episodes of {sum(len(episode.calls) for episode in episodes)} calls")
    print(f"Lorimer: {ours['seconds']:.2f} s for {ours['tokens']:,} tokens")
    for layout, result in theirs.items():
        difference = (load_file(work.GRADIENTS / layout)["gradient"] - gradient).norm() / gradient.norm()
        if not difference < _MAX_GRADIENT_DIFFERENCE:
            raise SystemExit(f"TRL's gradient on {layout} is {difference:.2g} from Lorimer's")
        print(
            f"TRL on {layout}: {result['seconds']:.2f} s for {result['tokens']:,} tokens, "
            f"{result['seconds'] / ours['seconds']:.1f} times as long; "
            f"the gradients differ by {difference:.1e}"
        )
    rate = ours["operations"] / ours["seconds"]
    peak_rate = ours["matrix_rate"]
    print(
        f"Lorimer does {rate / 1e9:,.0f} GFLOP/s, "
        f"{rate / peak_rate:.0%} of this machine's {peak_rate / 1e9:,.0f}"
    )
    print(
        f"{_COPIES} times the batch: {larger['seconds'] / ours['seconds']:.1f} times the time, and "
        f"{larger['peak'] / 1e9:.2f} GB at the peak against {ours['peak'] / 1e9:.2f}"
    )
    print_result("trainer", f"trl {TRL} GRPOTrainer", ours["seconds"], theirs["chains"]["seconds"])


if __name__ == "__main__":
    main()
