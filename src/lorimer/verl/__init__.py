"""Lorimer's episodes on veRL's sampler. `AgentLoop` and `python -m lorimer.verl.dataset` are stable."""


def __getattr__(name: str) -> object:
    """veRL is imported on demand, so that a dataset can be made without it."""
    if name != "AgentLoop":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lorimer.verl.loop import AgentLoop

    return AgentLoop
