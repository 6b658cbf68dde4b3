"""This module refuses stored tensors that are not exactly those of a model, an adapter or an optimizer."""

from collections.abc import Collection, Mapping, Sequence

from lorimer.core.errors import InputError

_MAX_NAMES_SHOWN = 3

Shape = Sequence[int]


def check_shapes(problem: str, actual: Mapping[str, Shape], expected: Mapping[str, Shape]) -> None:
    """Raise an error that begins with `problem`, unless both have the same names and shapes."""
    shared = actual.keys() & expected.keys()
    misshapen = [
        (name, actual[name], expected[name]) for name in shared if list(actual[name]) != list(expected[name])
    ]
    refuse_faults(problem, expected.keys() - shared, actual.keys() - shared, misshapen)


def refuse_faults(
    problem: str,
    missing: Collection[str],
    unexpected: Collection[str] = (),
    misshapen: Collection[tuple[str, Shape, Shape]] = (),
) -> None:
    """Raise an error that begins with `problem` and names the faulty tensors, if there are any.

    Each item of `misshapen` is a tensor's name, its shape, and the shape that it should have.
    """
    faults = {
        "missing": missing,
        "not in the model": unexpected,
        "wrong shape": [
            f"{name} is {list(actual)}, not {list(expected)}" for name, actual, expected in misshapen
        ],
    }
    descriptions = [f"{fault}: {_list_first_few(names)}" for fault, names in faults.items() if names]
    if descriptions:
        raise InputError(f"{problem} ({'; '.join(descriptions)})")


def _list_first_few(names: Collection[str]) -> str:
    shown = ", ".join(sorted(names)[:_MAX_NAMES_SHOWN])
    return f"{shown} and {len(names) - _MAX_NAMES_SHOWN:,} more" if len(names) > _MAX_NAMES_SHOWN else shown
