"""This package runs Lorimer's episodes under veRL's trainer. See docs/reference/verl.md.

Its public interface is `AgentLoop`, which is in `loop.py`, and `python -m lorimer.verl.dataset`.
"""


def __getattr__(name: str) -> object:
    """Import veRL only on demand, so that a dataset can be made without it."""
    if name != "AgentLoop":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lorimer.verl.loop import AgentLoop

    return AgentLoop
