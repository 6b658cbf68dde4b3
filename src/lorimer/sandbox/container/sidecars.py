"""This module runs a task's other services on this machine. They share the main container's network."""

import asyncio
import tempfile
import time
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

from lorimer.core.errors import TaskError
from lorimer.sandbox.commands import TIMED_OUT, OutputBuffer
from lorimer.sandbox.container.cli import run_cli
from lorimer.sandbox.container.images import summarize_output
from lorimer.sandbox.protocol import CommandResult
from lorimer.tasks.docker.compose import Sidecar
from lorimer.tasks.docker.compose_volumes import Mount
from lorimer.tasks.harbor.task_file import ServiceCommand

# This script removes the sidecars when it is sent a word, or when its input ends because Lorimer has died.
# In that case it also removes the main container, which the sidecars kept from removing itself.
_REMOVER = """main=$1; volumes=$2; shift 2; read -r word; "$0" rm --force --volumes "$@"
[ "$word" ] || { "$0" rm --force "$main"; [ -z "$volumes" ] || "$0" volume rm --force $volumes; }"""
_HEALTH_POLL_SECONDS = 0.3
_START_SECONDS = 120
_RUN_ONCE_SECONDS = 600
_READ_BYTES = 1 << 16


class Sidecars:
    """Sidecars manages the sidecars of the container called `main`, and the volumes that services share."""

    def __init__(self, program: str, main: str, sidecars: Sequence[Sidecar], mounts: Sequence[Mount]) -> None:
        self._program = program
        self._main = main
        self._sidecars = sidecars
        self._mounts = mounts
        self._containers = {sidecar.name: f"{main}-{index}" for index, sidecar in enumerate(sidecars)}
        self._volumes = {mount.source: f"{main}-{index}" for index, mount in enumerate(mounts)}

    def build_volume_options(self, service: str) -> list[str]:
        """Return the options that mount a service's shared volumes."""
        options = []
        for mount in self._mounts:
            if mount.service == service:
                mode = "ro" if mount.is_read_only else "rw"
                options.append(f"--volume={self._volumes[mount.source]}:{mount.target}:{mode}")
        return options

    @asynccontextmanager
    async def running(self, memory_mb: int, env: Mapping[str, str]) -> AsyncIterator[None]:
        """Start each sidecar once the one before is healthy. A sidecar's own variables override `env`."""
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
                await self._wait_until_healthy(sidecar)
            yield
        finally:
            await asyncio.shield(remover.communicate(b"done\n"))

    async def remove_leftovers(self) -> None:
        """Remove the volumes, and `main`, which could not remove itself if it ended before its sidecars."""
        if self._sidecars:
            await run_cli(self._program, "rm", "--force", self._main)
        if self._volumes:
            await run_cli(self._program, "volume", "rm", "--force", *self._volumes.values())

    async def execute(self, command: ServiceCommand, output: OutputBuffer) -> CommandResult:
        """Run a command in a sidecar, and collect its standard output."""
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
        options = [
            f"--name={self._containers[sidecar.name]}",
            f"--network=container:{self._main}",
            f"--memory={memory_mb}m",
            *self.build_volume_options(sidecar.name),
        ]
        if not sidecar.runs_once:
            options.append("--detach")
        if self._program == "podman":
            options.append("--http-proxy=false")
        timeout = _RUN_ONCE_SECONDS if sidecar.runs_once else _START_SECONDS

        # The variables go in a file, since every user of the machine can read a command line. Only a value of
        # several lines cannot, as the file has no way to hold one.
        assignments = [f"{name}={value}" for name, value in env.items() if "=" not in name]
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", errors="replace") as env_file:
            env_file.writelines(f"{assignment}\n" for assignment in assignments if "\n" not in assignment)
            env_file.flush()
            options.append(f"--env-file={env_file.name}")
            options += [f"--env={assignment}" for assignment in assignments if "\n" in assignment]
            arguments = [*options, *_build_run_arguments(sidecar)]
            result = await run_cli(self._program, "run", *arguments, timeout=timeout)

        if result.exit_code:
            what = "failed" if sidecar.runs_once else "did not start"
            raise TaskError(f"the service {sidecar.name} {what}: {summarize_output(result.output)}")

    async def _wait_until_healthy(self, sidecar: Sidecar) -> None:
        if sidecar.runs_once or not sidecar.probe:
            return

        name = self._containers[sidecar.name]
        deadline = time.monotonic() + sidecar.start_seconds
        while True:
            healthcheck = await run_cli(self._program, "exec", name, *sidecar.probe)
            if healthcheck.exit_code == 0:
                return
            state = await run_cli(self._program, "inspect", "--format", "{{.State.Running}}", name)
            if "true" not in state.output or time.monotonic() > deadline:
                logs = await run_cli(self._program, "logs", name)
                reason = summarize_output(logs.output)
                raise TaskError(f"the service {sidecar.name} did not become healthy: {reason}")
            await asyncio.sleep(_HEALTH_POLL_SECONDS)


def _build_run_arguments(sidecar: Sidecar) -> list[str]:
    """Return the last arguments of `run`: the fixed options, the image, and its command."""
    options = [
        "--pull=never",
        "--stop-timeout=0",
        "--security-opt=no-new-privileges",
        "--cap-drop=NET_RAW",
        "--pids-limit=2048",
    ]
    if sidecar.workdir:
        options.append(f"--workdir={sidecar.workdir}")

    # The option takes only a program, so the entrypoint's other words go before the command.
    program, *entrypoint_arguments = sidecar.entrypoint or [""]
    if sidecar.entrypoint is not None:
        options.append(f"--entrypoint={program}")
    return [*options, "--", str(sidecar.image), *entrypoint_arguments, *(sidecar.command or ())]
