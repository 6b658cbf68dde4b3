"""An image's ENTRYPOINT. What it has started lasts for the episode, unlike an agent's processes."""

from collections.abc import Sequence
from shlex import join

from lorimer.tasks.harbor import Task

_ENTERED, _LOG = "/logs/.entered", "/logs/.entrypoint"
_LOOKS, _PAUSE = 200, 0.05


def command(entrypoint: Sequence[str]) -> str:
    """As in Harbor, it is given a command that waits for ever."""
    return f"exec {join([*entrypoint, 'sh', '-c', f': >{_ENTERED}; exec sleep infinity'])}"


def start(script: str, task: Task) -> str:
    """Waits until it runs that command, which some never do. Fails if it ends."""
    # Without a healthcheck, nothing says when a server that it left in the background is listening.
    settle = "" if task.healthcheck else "sleep 1; "
    return (
        f"pid=$( ({script}\n) </dev/null >{_LOG} 2>&1 3>&- 4>&- & echo $!); "
        f"for ((look = 0; look < {_LOOKS}; look++)); do "
        f"[[ -e {_ENTERED} || ! -e /proc/$pid ]] && break; sleep {_PAUSE}; done; {settle}"
        f"[[ -e /proc/$pid ]] || {{ tail -n 3 {_LOG}; false; }}"
    )
