"""This module exports the protocols for parts of your own, and the types that they exchange.

See docs/reference/python.md.
"""

from lorimer.core.errors import Busy, InfrastructureError, TaskError
from lorimer.inference.engine import Engine, Generation, Sampling
from lorimer.sandbox.local import LocalSandboxes
from lorimer.sandbox.protocol import CommandResult, Sandbox, Sandboxes, Verdict
from lorimer.sandbox.settings import SandboxConfig
from lorimer.store.base import Store
from lorimer.synthesis.writers.base import Desk, Draft, Order, Writer

__all__ = [
    "Busy",
    "CommandResult",
    "Desk",
    "Draft",
    "Engine",
    "Generation",
    "InfrastructureError",
    "Order",
    "Sampling",
    "Sandbox",
    "Sandboxes",
    "Store",
    "TaskError",
    "Verdict",
    "Writer",
    "local_sandboxes",
]


def local_sandboxes() -> Sandboxes:
    """Return the default sandboxes, for yours to wrap: bubblewrap, or a container if a task needs one."""
    return LocalSandboxes(SandboxConfig())
