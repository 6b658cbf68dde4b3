"""A task's other services on this machine. They share its container's network, and nothing else of it."""

import asyncio
import time
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from lorimer.errors import TaskError
from lorimer.sandbox.container.images import last_lines
from lorimer.sandbox.container.program import QUICK_SECONDS, ask
from lorimer.tasks.compose import Sidecar

# Its input ends when we do, however that happens. Then the container that they held goes too.
_REMOVER = (
    'main=$1; shift; read -r word; "$0" rm --force --volumes "$@"; [ "$word" ] || "$0" rm --force "$main"'
)
_PROBE_PAUSE = 0.3


@asynccontextmanager
async def sidecars_beside(
    program: str, main: str, sidecars: Sequence[Sidecar], memory_mb: int
) -> AsyncIterator[None]:
    if not sidecars:
        yield
        return
    names = [f"{main}-{at}" for at in range(len(sidecars))]
    remover = await asyncio.create_subprocess_exec(
        *("sh", "-c", _REMOVER, program, main, *names),
        stdin=PIPE,
        stdout=DEVNULL,
        stderr=DEVNULL,
        start_new_session=True,
    )
    try:
        for name, sidecar in zip(names, sidecars, strict=True):
            options = [f"--name={name}", f"--network=container:{main}", f"--memory={memory_mb}m"]
            code, said = await ask(
                program, "run", "--detach", *options, *_words(sidecar), seconds=QUICK_SECONDS
            )
            if code:
                raise TaskError(f"the service {sidecar.name} did not start: {last_lines(said)}")
            await _wait_until_healthy(program, name, sidecar)
        yield
    finally:
        await asyncio.shield(remover.communicate(b"done\n"))


def _words(sidecar: Sidecar) -> list[str]:
    words = [
        "--pull=never",
        "--stop-timeout=0",
        "--security-opt=no-new-privileges",
        "--cap-drop=NET_RAW",
        "--pids-limit=2048",
    ]
    words += [f"--env={name}={value}" for name, value in sidecar.env.items() if "=" not in name]
    words += [f"--workdir={sidecar.workdir}"] if sidecar.workdir else []
    first, *others = sidecar.entrypoint or [""]
    words += [] if sidecar.entrypoint is None else [f"--entrypoint={first}"]
    return [*words, "--", str(sidecar.image), *others, *(sidecar.command or ())]


async def _wait_until_healthy(program: str, name: str, sidecar: Sidecar) -> None:
    deadline = time.monotonic() + sidecar.start_seconds
    while sidecar.probe and (await ask(program, "exec", name, *sidecar.probe, seconds=QUICK_SECONDS))[0]:
        _, running = await ask(
            program, "inspect", "--format", "{{.State.Running}}", name, seconds=QUICK_SECONDS
        )
        if "true" not in running or time.monotonic() > deadline:
            _, said = await ask(program, "logs", name, seconds=QUICK_SECONDS)
            raise TaskError(f"the service {sidecar.name} did not become healthy: {last_lines(said)}")
        await asyncio.sleep(_PROBE_PAUSE)
