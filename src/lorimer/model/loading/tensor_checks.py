"""Refusing stored tensors that are not exactly those of a model, an adapter or an optimizer."""

from collections.abc import Collection, Mapping, Sequence

from lorimer.core.errors import InputError

_NAMES_SHOWN = 3

Shape = Sequence[int]


def check_shapes(problem: str, found: Mapping[str, Shape], wanted: Mapping[str, Shape]) -> None:
    """Raises an error that begins with `problem`, unless both have the same names and shapes."""
    shared = found.keys() & wanted.keys()
    misshapen = [
        (name, found[name], wanted[name]) for name in shared if list(found[name]) != list(wanted[name])
    ]
    refuse_faults(problem, wanted.keys() - shared, found.keys() - shared, misshapen)


def refuse_faults(
    problem: str,
    missing: Collection[str],
    unexpected: Collection[str] = (),
    misshapen: Collection[tuple[str, Shape, Shape]] = (),
) -> None:
    """Each of `misshapen` is a tensor's name, its shape, and the shape that it should have."""
    faults = {
        "missing": missing,
        "not in the model": unexpected,
        "wrong shape": [f"{name} is {list(found)}, not {list(wanted)}" for name, found, wanted in misshapen],
    }
    listed = [f"{fault}: {_first_few(names)}" for fault, names in faults.items() if names]
    if listed:
        raise InputError(f"{problem} ({'; '.join(listed)})")


def _first_few(names: Collection[str]) -> str:
    shown = ", ".join(sorted(names)[:_NAMES_SHOWN])
    return f"{shown} and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else shown
