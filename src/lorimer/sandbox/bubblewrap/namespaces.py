"""One bubblewrap command: fresh namespaces over an episode's root folder."""

import asyncio
import copy
import json
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, BinaryIO

from lorimer.core.errors import InfrastructureError
from lorimer.sandbox.bubblewrap.process import Limits, run_limited
from lorimer.sandbox.bubblewrap.root_folder import RootFolder
from lorimer.sandbox.commands import (
    EVALUATE,
    INSPECT_BYTES,
    INSPECT_SECONDS,
    KILLED,
    SCRIPT_OUTPUT_BYTES,
    OutputBuffer,
    path_of,
    refusal_of,
    tests_command,
)
from lorimer.sandbox.disk import OUT_OF_DISK, DiskWatch
from lorimer.sandbox.host_variables import secrets_for_tests
from lorimer.sandbox.network.listeners import proxy_inside, serving_inside
from lorimer.sandbox.network.proxy import Proxy
from lorimer.sandbox.protocol import HARNESS_THREADS, PROGRAMS_MOUNT, CommandResult, HarnessProcess, Verdict
from lorimer.sandbox.settings import SandboxConfig
from lorimer.sandbox.verdict import (
    LOG_PATTERNS,
    LONGEST_LOG_BYTES,
    MOST_LOGS,
    TESTS_OUTPUT_BYTES,
    make_verdict,
    with_secrets,
)
from lorimer.tasks.docker.image import Image
from lorimer.tasks.task import Step

if TYPE_CHECKING:
    from lorimer.sandbox.network.gateway_port import GatewayPort

_MEGABYTE = 1 << 20
_GUEST_WATCH_SECONDS = 1.0
_ISOLATION = (
    *("--unshare-all", "--unshare-user", "--uid", "0", "--gid", "0", "--cap-drop", "ALL"),
    *("--hostname", "sandbox", "--die-with-parent", "--new-session"),
)
_DEVICES = (
    *("--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev"),
    *("--size", str(64 * _MEGABYTE), "--tmpfs", "/dev/shm"),
)

_AUTHORITIES = ("--ro-bind-try", "/etc/ssl/certs", "/etc/ssl/certs")

# Given a process of a sandbox, it listens in that sandbox's network.
Server = Callable[[int], AbstractAsyncContextManager[None]]


class Namespaces:
    def __init__(
        self,
        launcher: list[str],
        root: RootFolder,
        image: Image,
        limits: SandboxConfig,
        proxy: Proxy | None = None,
    ) -> None:
        self.proxy = proxy
        self._servers: list[Server] = [partial(proxy_inside, proxy=proxy)] if proxy else []
        self.root, self.image, self.limits = root, image, limits
        self.disk = DiskWatch(root.path.parent, limits.disk_mb * _MEGABYTE)
        self._launcher, self._options, self._handles = launcher, list[str](), list[int]()
        self._has_started = False

    def beside(self, enter: Sequence[str], options: list[str], handles: list[int]) -> "Namespaces":
        """The same, but started through the command `enter`, which takes those open files."""
        other = copy.copy(self)
        other._launcher = [*self._launcher[:-1], *enter, self._launcher[-1]]
        other._options, other._handles, other._has_started = options, handles, True
        other._servers = []  # The network that it joins has them already.
        return other

    def arguments(self, options: Sequence[str]) -> list[str]:
        self.root.path.chmod(0o755)
        mounts = [*self.root.mounts, *(_AUTHORITIES if self.proxy else ())]
        return [*self._launcher, *_ISOLATION, *mounts, *_DEVICES, *self._options, *options]

    async def inspect(self, script: str, step: Step) -> CommandResult:
        return await self.run(script, INSPECT_SECONDS, path_of(step.verifier), INSPECT_BYTES)

    async def verify(self, step: Step, place: RootFolder, brings_tests: bool = False) -> Verdict:
        """`place` is where its /tests and /logs/verifier lie. With `brings_tests`, /tests is the image's."""
        if self.disk.is_over:
            return Verdict(None, "the sandbox ran out of disk")
        phase = with_secrets(step.verifier, secrets_for_tests(self.limits))
        try:
            rewards = place.renew("logs/verifier")
            place.bring_in(step.layers_to_add(brings_tests), "tests", brings_tests)
        except OSError as error:
            raise InfrastructureError(f"the tests could not be put into a sandbox: {error}") from error
        result = await self.run(tests_command(step), phase.seconds, phase.env, TESTS_OUTPUT_BYTES)
        return make_verdict(_read_logs(rewards), result, phase.seconds)

    async def run(
        self, command: str, timeout: float, env: Mapping[str, str], output_bytes: int
    ) -> CommandResult:
        return await self.run_into(command, timeout, env, OutputBuffer(output_bytes))

    async def run_into(
        self,
        command: str,
        timeout: float,
        env: Mapping[str, str],
        output: OutputBuffer,
        pass_fds: Sequence[int] = (),
    ) -> CommandResult:
        memory = self.limits.memory_mb
        ulimits = f"-u {self.limits.processes} -d {memory * 1024}"
        limits = Limits(timeout, memory * _MEGABYTE, output, self.disk.look)
        return await self._run_with(self._servers, command, env, ulimits, limits, pass_fds=pass_fds)

    async def host(
        self, guest: HarnessProcess, env: Mapping[str, str], switchboard: "GatewayPort"
    ) -> CommandResult:
        """Its memory is only watched: JavaScript runtimes reserve far more than they use."""

        @asynccontextmanager
        async def gateway(pid: int) -> AsyncIterator[None]:
            async with serving_inside(pid, switchboard):
                try:
                    if guest.on_start:
                        guest.on_start()
                    yield
                finally:
                    guest.on_exit()

        memory = (self.limits.memory_mb + guest.memory_mb) * _MEGABYTE
        output = OutputBuffer(SCRIPT_OUTPUT_BYTES)
        limits = Limits(None, memory, output, self.disk.look, _GUEST_WATCH_SECONDS, guest.stop)
        ulimits = f"-u {self.limits.processes + HARNESS_THREADS}"
        mounts = ["--ro-bind", str(guest.programs), PROGRAMS_MOUNT] if guest.programs else []
        servers = [*self._servers, gateway]
        return await self._run_with(servers, guest.command, {**env, **guest.env}, ulimits, limits, mounts)

    async def _run_with(
        self,
        servers: Sequence[Server],
        command: str,
        env: Mapping[str, str],
        ulimits: str,
        limits: Limits,
        options: Sequence[str] = (),
        pass_fds: Sequence[int] = (),
    ) -> CommandResult:
        """Hold the command back until the servers listen in its network."""
        async with AsyncExitStack() as stack:
            status = stack.enter_context(os.fdopen(os.memfd_create("status"), "rb"))
            if not servers:
                return await self._run(command, env, ulimits, limits, status, options, pass_fds)
            held, release = os.pipe()
            stack.callback(os.close, held)
            stack.callback(os.close, release)
            options = [*options, "--block-fd", str(held)]
            running = asyncio.create_task(
                self._run(command, env, ulimits, limits, status, options, [held, *pass_fds])
            )
            try:
                if pid := await _first_process(status, running):
                    try:
                        for server in servers:
                            await stack.enter_async_context(server(pid))
                    except InfrastructureError:
                        await asyncio.wait([running], timeout=1)  # if bubblewrap gave up, it knows why
                        if not running.done():
                            raise
                    else:
                        os.write(release, b".")
                return await running
            finally:
                if running.cancel():
                    with suppress(asyncio.CancelledError):
                        await running

    async def _run(
        self,
        command: str,
        env: Mapping[str, str],
        ulimits: str,
        limits: Limits,
        status: BinaryIO,
        options: Sequence[str],
        pass_fds: Sequence[int],
    ) -> CommandResult:
        command = command.replace("\0", "")
        if self.disk.is_over:
            return CommandResult(f"[{OUT_OF_DISK}]", KILLED)
        if refusal := refusal_of(command):
            return refusal
        setup = f"ulimit -c 0 {ulimits} -f {self.limits.file_mb * 1024}; cd {quote(self.image.workdir)}; "
        variables = [word for pair in {**self.image.env, **env}.items() for word in ("--setenv", *pair)]
        try:
            # In a file, since every user of the machine can read a command line.
            with os.fdopen(os.memfd_create("variables"), "w+b") as hidden:
                os.pwrite(
                    hidden.fileno(),
                    b"".join(word.replace("\0", "").encode(errors="replace") + b"\0" for word in variables),
                    0,
                )
                arguments = [
                    *self.arguments(options),
                    *("--args", str(hidden.fileno()), "--json-status-fd", str(status.fileno())),
                    *("/bin/bash", "-c", setup + EVALUATE, "bash", command),
                ]
                result = await run_limited(
                    arguments, limits, [status.fileno(), hidden.fileno(), *self._handles, *pass_fds]
                )
        except OSError as error:
            raise InfrastructureError(f"the sandbox did not start: {error}") from error
        # bubblewrap reports an exit code only for a command that it started; its own failure is 1.
        failed_to_start = result.exit_code == 1 and b"exit-code" not in _written(status)
        # Once a sandbox has worked, a failure to start bash in it can be the agent's doing.
        if failed_to_start and not (self._has_started and "execvp" in result.output):
            raise InfrastructureError(f"the sandbox did not start: {result.output.strip()}")
        self._has_started = True
        return result


def _read_logs(folder: Path) -> dict[str, bytes]:
    logs = {}
    paths = [path for pattern in LOG_PATTERNS for path in sorted(folder.glob(pattern))]
    for path in paths[:MOST_LOGS]:
        with suppress(OSError):
            # A link would be followed on the host, outside the sandbox.
            if path.is_file() and path.resolve() == path:
                with path.open("rb") as file:
                    logs[path.name] = file.read(LONGEST_LOG_BYTES)
    return logs


async def _first_process(status: BinaryIO, running: "asyncio.Task[CommandResult]") -> int | None:
    while not running.done():
        line, is_whole, _ = _written(status).partition(b"\n")
        if is_whole:
            return int(json.loads(line)["child-pid"])
        await asyncio.wait([running], timeout=0.005)
    return None


def _written(status: BinaryIO) -> bytes:
    return os.pread(status.fileno(), 4096, 0)
