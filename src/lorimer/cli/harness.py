"""`lorimer harness select`."""

from argparse import Namespace
from dataclasses import asdict

from lorimer.core.errors import InputError
from lorimer.core.terminal import print_json
from lorimer.harness.whitebox.selection import Coverage, HarnessSelector, measure_coverage
from lorimer.harness.whitebox.space_file import read_space


def select(arguments: Namespace) -> None:
    if arguments.subset == "all" and arguments.size:
        raise InputError("--subset all takes no --size")
    factors = read_space(arguments.space).restrict_levels(arguments.levels)
    selector = HarnessSelector(factors)
    sets = dict(
        zip(
            ("train", "held_out"),
            selector.select(arguments.size, arguments.subset, arguments.seed),
            strict=True,
        )
    )
    covered = {role: measure_coverage(names, factors) for role, names in sets.items()}
    if arguments.json:
        print_json(sets | {"coverage": {role: asdict(own) for role, own in covered.items()}})
        return
    for role, names in sets.items():
        print(
            f"{role}: {' '.join(names)}\n  {len(names)}, {_in_words(covered[role])}"
            if names
            else f"{role}: none"
        )
    if arguments.subset == "balanced" and not covered["train"].orthogonal:
        sizes = ", ".join(map(str, selector.list_orthogonal_sizes(3)))
        print(f"That is not an orthogonal array. The smallest sizes that could make one are {sizes}.")


def _in_words(covered: Coverage) -> str:
    def times(uses: tuple[int, int]) -> str:
        return " to ".join(map(str, sorted(set(uses)))) + (" time" if uses == (1, 1) else " times")

    if covered.level_uses == (0, 0):
        return "since no factor varies"
    kind = "an orthogonal array: " if covered.orthogonal else "with "
    pairs = f", and each pair of levels {times(covered.pair_uses)}" if covered.pairs else ""
    reach = f" ({covered.pairs_covered} of the {covered.pairs} pairs occur)" if covered.pairs else ""
    return f"{kind}each level {times(covered.level_uses)}{pairs}{reach}"
