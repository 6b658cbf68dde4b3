"""An image's ENTRYPOINT. What it has started lasts for the episode, unlike an agent's processes."""

from collections.abc import Sequence
from shlex import join

from lorimer.tasks.docker.image import Image
from lorimer.tasks.task import Task

_ENTERED, _LOG = "/logs/.entered", "/logs/.entrypoint"
_LOOKS, _PAUSE = 200, 0.05


def command(entrypoint: Sequence[str], own_command: Sequence[str] | None) -> str:
    """As in Harbor, it is given a command that waits for ever, unless the compose file has another."""
    if own_command and entrypoint:
        # Many an entrypoint acts on the name of its command, so nothing may come between them.
        return f": >{_ENTERED}; exec {join([*entrypoint, *own_command])}"
    last = join(own_command or ["sleep", "infinity"])
    return f"exec {join([*entrypoint, 'sh', '-c', f': >{_ENTERED}; exec {last}'])}"


def words_of(task: Task, image: Image) -> Sequence[str]:
    return image.entrypoint if task.compose.entrypoint is None else task.compose.entrypoint


def starts_services(task: Task, image: Image) -> bool:
    return bool(words_of(task, image) or task.compose.command)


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
