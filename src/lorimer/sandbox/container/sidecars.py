"""A task's other services on this machine. They share its container's network, and nothing else of it."""

import asyncio
import tempfile
import time
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

from lorimer.core.errors import TaskError
from lorimer.sandbox.commands import TIMED_OUT, OutputBuffer
from lorimer.sandbox.container.cli import QUICK_SECONDS, ask
from lorimer.sandbox.container.images import last_lines
from lorimer.sandbox.protocol import CommandResult
from lorimer.tasks.docker.compose import Sidecar
from lorimer.tasks.docker.compose_volumes import Mount
from lorimer.tasks.harbor.task_file import ServiceCommand

# Its input ends when we do, however that happens. Then the container that they held goes too.
_REMOVER = """main=$1; volumes=$2; shift 2; read -r word; "$0" rm --force --volumes "$@"
[ "$word" ] || { "$0" rm --force "$main"; [ -z "$volumes" ] || "$0" volume rm --force $volumes; }"""
_PROBE_PAUSE = 0.3
_ONE_RUN_SECONDS = 600
_READ_BYTES = 1 << 16


class Sidecars:
    """The sidecars of the container called `main`, and the volumes that the services share."""

    def __init__(
        self, program: str, main: str, sidecars: Sequence[Sidecar], volumes: Sequence[Mount]
    ) -> None:
        self._program = program
        self._main = main
        self._sidecars = sidecars
        self._mounts = volumes
        self._containers = {one.name: f"{main}-{rank}" for rank, one in enumerate(sidecars)}
        self._volumes = {one.source: f"{main}-{rank}" for rank, one in enumerate(volumes)}

    def volume_options(self, service: str) -> list[str]:
        return [
            f"--volume={self._volumes[one.source]}:{one.target}:{'ro' if one.is_read_only else 'rw'}"
            for one in self._mounts
            if one.service == service
        ]

    @asynccontextmanager
    async def running(self, memory_mb: int, env: Mapping[str, str]) -> AsyncIterator[None]:
        """Start each in turn. `env` goes beneath a sidecar's own variables."""
        if not self._sidecars:
            yield
            return
        remover = await asyncio.create_subprocess_exec(
            *("sh", "-c", _REMOVER, self._program, self._main, " ".join(self._volumes.values())),
            *self._containers.values(),
            stdin=PIPE,
            stdout=DEVNULL,
            stderr=DEVNULL,
            start_new_session=True,
        )
        try:
            for sidecar in self._sidecars:
                await self._start(sidecar, memory_mb, {**env, **sidecar.env})
                await _wait_until_healthy(self._program, self._containers[sidecar.name], sidecar)
            yield
        finally:
            await asyncio.shield(remover.communicate(b"done\n"))

    async def remove_what_is_left(self) -> None:
        """Call it when `main` has ended. Its sidecars kept it from removing itself, if it ended first."""
        if self._sidecars:
            await ask(self._program, "rm", "--force", self._main, seconds=QUICK_SECONDS)
        if self._volumes:
            await ask(
                self._program, "volume", "rm", "--force", *self._volumes.values(), seconds=QUICK_SECONDS
            )

    async def execute(self, command: ServiceCommand, output: OutputBuffer) -> CommandResult:
        user = [f"--user={command.user}"] if command.user else []
        process = await asyncio.create_subprocess_exec(
            *(self._program, "exec", *user, self._containers[command.service], "sh", "-c", command.command),
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=DEVNULL,
        )
        assert process.stdout
        try:
            async with asyncio.timeout(command.timeout_sec):
                while chunk := await process.stdout.read(_READ_BYTES):
                    output.add(chunk)
                    if output.is_flooded:
                        return output.result(1)
                return output.result(await process.wait())
        except TimeoutError:
            return output.result(TIMED_OUT, notice=f"stopped after {command.timeout_sec:g} s")
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()

    async def _start(self, sidecar: Sidecar, memory_mb: int, env: Mapping[str, str]) -> None:
        options = [f"--name={self._containers[sidecar.name]}", f"--network=container:{self._main}"]
        options += [f"--memory={memory_mb}m", *self.volume_options(sidecar.name)]
        options += [] if sidecar.runs_once else ["--detach"]
        options += ["--http-proxy=false"] if self._program == "podman" else []
        # In a file, since every user of the machine can read a command line. A file's values have one line.
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", errors="replace") as file:
            pairs = [f"{name}={value}" for name, value in env.items() if "=" not in name]
            file.writelines(f"{pair}\n" for pair in pairs if "\n" not in pair)
            file.flush()
            options += [f"--env-file={file.name}", *(f"--env={pair}" for pair in pairs if "\n" in pair)]
            seconds = _ONE_RUN_SECONDS if sidecar.runs_once else QUICK_SECONDS
            code, said = await ask(self._program, "run", *options, *_words(sidecar), seconds=seconds)
        if code:
            what = "failed" if sidecar.runs_once else "did not start"
            raise TaskError(f"the service {sidecar.name} {what}: {last_lines(said)}")


def _words(sidecar: Sidecar) -> list[str]:
    words = [
        "--pull=never",
        "--stop-timeout=0",
        "--security-opt=no-new-privileges",
        "--cap-drop=NET_RAW",
        "--pids-limit=2048",
    ]
    words += [f"--workdir={sidecar.workdir}"] if sidecar.workdir else []
    first, *others = sidecar.entrypoint or [""]
    words += [] if sidecar.entrypoint is None else [f"--entrypoint={first}"]
    return [*words, "--", str(sidecar.image), *others, *(sidecar.command or ())]


async def _wait_until_healthy(program: str, name: str, sidecar: Sidecar) -> None:
    deadline = time.monotonic() + sidecar.start_seconds
    probe = None if sidecar.runs_once else sidecar.probe
    while probe and (await ask(program, "exec", name, *probe, seconds=QUICK_SECONDS))[0]:
        _, running = await ask(
            program, "inspect", "--format", "{{.State.Running}}", name, seconds=QUICK_SECONDS
        )
        if "true" not in running or time.monotonic() > deadline:
            _, said = await ask(program, "logs", name, seconds=QUICK_SECONDS)
            raise TaskError(f"the service {sidecar.name} did not become healthy: {last_lines(said)}")
        await asyncio.sleep(_PROBE_PAUSE)
