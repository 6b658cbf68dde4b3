"""The public API is these names, `lorimer.seams` and `lorimer.verl`. See docs/reference/python.md."""

from importlib import import_module
from typing import TYPE_CHECKING

from lorimer.core.errors import InputError, LorimerError

if TYPE_CHECKING:
    from lorimer.api import Result, Score, evaluate, run

__all__ = ["InputError", "LorimerError", "Result", "Score", "evaluate", "run"]


def __getattr__(name: str) -> object:
    """Late, so that `lorimer --help` is instant."""
    if name == "seams":
        return import_module("lorimer.seams")
    if name not in __all__:
        raise AttributeError(f"module 'lorimer' has no attribute {name!r}")
    return getattr(import_module("lorimer.api"), name)
