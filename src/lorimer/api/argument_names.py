"""This module lets a message name an argument the way that its caller wrote it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ArgumentNames:
    """Argument names say what the caller calls each thing that a message may ask it to change.

    The defaults are the Python API's. The command line passes the names of its flags.
    """

    command: str = "evaluate"
    settings: str = "settings"
    model: str = "model"
    harnesses: str = "harnesses"
    out: str = "out"
    trust_reward: str = "trust_reward=True"
    attempts: str | None = "attempts"
    """This is None if the caller has no such argument."""
    endpoint: str | None = None
    """This is None if the caller has no such argument."""


PYTHON_NAMES = ArgumentNames()
