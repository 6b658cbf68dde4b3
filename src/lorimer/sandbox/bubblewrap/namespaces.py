"""This module runs one command under bubblewrap, in fresh namespaces over an episode's root folder."""

import asyncio
import copy
import json
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, BinaryIO

from lorimer.core.errors import InfrastructureError
from lorimer.sandbox.bubblewrap.process import ProcessLimits, run_with_limits
from lorimer.sandbox.bubblewrap.root_folder import RootFolder
from lorimer.sandbox.commands import (
    EVAL_FIRST_ARGUMENT,
    INSPECT_BYTES,
    INSPECT_SECONDS,
    KILLED,
    SCRIPT_OUTPUT_BYTES,
    OutputBuffer,
    refuse_if_too_long,
    select_path_variable,
)
from lorimer.sandbox.disk import OUT_OF_DISK, DiskMonitor
from lorimer.sandbox.host_variables import fill_verifier_secrets
from lorimer.sandbox.network.listeners import serve_gateway_inside, serve_proxy_inside
from lorimer.sandbox.network.proxy import Proxy
from lorimer.sandbox.protocol import HARNESS_THREADS, PROGRAMS_MOUNT, CommandResult, HarnessProcess, Verdict
from lorimer.sandbox.settings import SandboxConfig
from lorimer.sandbox.verdict import (
    LOG_PATTERNS,
    MAX_LOG_BYTES,
    MAX_LOGS,
    TESTS_OUTPUT_BYTES,
    build_test_command,
    make_verdict,
)
from lorimer.tasks.docker.image import Image
from lorimer.tasks.task import Step

if TYPE_CHECKING:
    from lorimer.sandbox.network.gateway_port import GatewayPort

_MEGABYTE = 1 << 20
_HARNESS_POLL_SECONDS = 1.0
_ISOLATION = (
    *("--unshare-all", "--unshare-user", "--uid", "0", "--gid", "0", "--cap-drop", "ALL"),
    *("--hostname", "sandbox", "--die-with-parent", "--new-session"),
)
_DEVICES = (
    *("--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev"),
    *("--size", str(64 * _MEGABYTE), "--tmpfs", "/dev/shm"),
)
_CA_CERTIFICATES = ("--ro-bind-try", "/etc/ssl/certs", "/etc/ssl/certs")

# Given the id of a process in a sandbox, this returns a context in which a server listens in its network.
_Server = Callable[[int], AbstractAsyncContextManager[None]]


@dataclass(frozen=True)
class _Invocation:
    """An _Invocation is one command, with all that bubblewrap needs to start it."""

    command: str
    env: Mapping[str, str]
    ulimit_options: str
    limits: ProcessLimits
    bwrap_options: Sequence[str] = ()
    pass_fds: Sequence[int] = ()


class NamespaceRunner:
    """A NamespaceRunner runs an episode's commands. `launcher` is a command line that ends in bwrap."""

    def __init__(
        self,
        launcher: list[str],
        root: RootFolder,
        image: Image,
        config: SandboxConfig,
        proxy: Proxy | None = None,
    ) -> None:
        self.root = root
        self.image = image
        self.config = config
        self.proxy = proxy
        self.disk = DiskMonitor(root.path.parent, config.disk_mb * _MEGABYTE)
        self._launcher = launcher
        self._servers: list[_Server] = [partial(serve_proxy_inside, proxy=proxy)] if proxy else []
        self._extra_options: list[str] = []
        self._namespace_fds: list[int] = []
        self._has_started = False

    def join_namespaces(
        self, nsenter: Sequence[str], bwrap_options: list[str], namespace_fds: list[int]
    ) -> "NamespaceRunner":
        """Return a runner for the same files, which first enters existing namespaces through `nsenter`."""
        runner = copy.copy(self)
        runner._launcher = [*self._launcher[:-1], *nsenter, self._launcher[-1]]
        runner._extra_options = bwrap_options
        runner._namespace_fds = namespace_fds
        runner._has_started = True
        runner._servers = []  # The network that it joins has them already.
        return runner

    def build_command_line(self, bwrap_options: Sequence[str]) -> list[str]:
        """Return bubblewrap's command line, up to the program that it runs."""
        self.root.path.chmod(0o755)  # The agent may have locked it.
        mounts = list(self.root.mounts)
        if self.proxy:
            mounts += _CA_CERTIFICATES
        return [*self._launcher, *_ISOLATION, *mounts, *_DEVICES, *self._extra_options, *bwrap_options]

    async def inspect(self, script: str, step: Step) -> CommandResult:
        return await self.run(script, INSPECT_SECONDS, select_path_variable(step.verifier), INSPECT_BYTES)

    async def verify(self, step: Step, tests_root: RootFolder, brings_tests: bool = False) -> Verdict:
        """Copy in a step's tests and run them.

        `tests_root` is the folder that holds /tests and /logs/verifier. With `brings_tests`, the image's own
        /tests is kept.
        """
        if self.disk.is_over_limit:
            return Verdict(None, "the sandbox ran out of disk")

        phase = fill_verifier_secrets(step.verifier, self.config)
        try:
            log_folder = tests_root.recreate_folder("logs/verifier")
            tests_root.copy_in(step.layers_to_add(brings_tests), "tests", keeps_existing=brings_tests)
        except OSError as error:
            raise InfrastructureError(f"the tests could not be put into a sandbox: {error}") from error

        result = await self.run(build_test_command(step), phase.seconds, phase.env, TESTS_OUTPUT_BYTES)
        return make_verdict(_read_logs(log_folder), result, phase.seconds)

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
        """Run a command, and collect its output in the caller's buffer."""
        memory_mb = self.config.memory_mb
        ulimit_options = f"-u {self.config.processes} -d {memory_mb * 1024}"
        limits = ProcessLimits(timeout, memory_mb * _MEGABYTE, output, self.disk.check)
        invocation = _Invocation(command, env, ulimit_options, limits, pass_fds=pass_fds)
        return await self._run_with_servers(invocation, self._servers)

    async def run_harness(
        self, harness: HarnessProcess, env: Mapping[str, str], gateway_port: "GatewayPort"
    ) -> CommandResult:
        """Run a harness as one long command, which can reach the gateway.

        Its memory is polled but has no ulimit, since JavaScript runtimes reserve far more than they use.
        """

        @asynccontextmanager
        async def serve_gateway(pid: int) -> AsyncIterator[None]:
            async with serve_gateway_inside(pid, gateway_port):
                try:
                    if harness.on_start:
                        harness.on_start()
                    yield
                finally:
                    harness.on_exit()

        limits = ProcessLimits(
            seconds=None,
            memory_bytes=(self.config.memory_mb + harness.memory_mb) * _MEGABYTE,
            output=OutputBuffer(SCRIPT_OUTPUT_BYTES),
            check_disk=self.disk.check,
            poll_seconds=_HARNESS_POLL_SECONDS,
            stop=harness.stop,
        )
        ulimit_options = f"-u {self.config.processes + HARNESS_THREADS}"
        mounts = ["--ro-bind", str(harness.programs), PROGRAMS_MOUNT] if harness.programs else []
        invocation = _Invocation(harness.command, {**env, **harness.env}, ulimit_options, limits, mounts)
        return await self._run_with_servers(invocation, [*self._servers, serve_gateway])

    async def _run_with_servers(self, invocation: _Invocation, servers: Sequence[_Server]) -> CommandResult:
        """Run a command, but hold it back until the servers listen in its network."""
        async with AsyncExitStack() as stack:
            status_file = stack.enter_context(os.fdopen(os.memfd_create("status"), "rb"))
            if not servers:
                return await self._run_bwrap(invocation, status_file)

            block_fd, release_fd = os.pipe()
            stack.callback(os.close, block_fd)
            stack.callback(os.close, release_fd)
            blocked = replace(
                invocation,
                bwrap_options=[*invocation.bwrap_options, "--block-fd", str(block_fd)],
                pass_fds=[block_fd, *invocation.pass_fds],
            )
            running = asyncio.create_task(self._run_bwrap(blocked, status_file))
            try:
                pid = await _wait_for_child_pid(status_file, running)
                if pid:
                    try:
                        for server in servers:
                            await stack.enter_async_context(server(pid))
                    except InfrastructureError:
                        # If bubblewrap itself gave up, its own error is the more useful one.
                        await asyncio.wait([running], timeout=1)
                        if not running.done():
                            raise
                    else:
                        os.write(release_fd, b".")
                return await running
            finally:
                if running.cancel():
                    with suppress(asyncio.CancelledError):
                        await running

    async def _run_bwrap(self, invocation: _Invocation, status_file: BinaryIO) -> CommandResult:
        command = invocation.command.replace("\0", "")
        if self.disk.is_over_limit:
            return CommandResult(f"[{OUT_OF_DISK}]", KILLED)
        refusal = refuse_if_too_long(command)
        if refusal:
            return refusal

        ulimit = f"ulimit -c 0 {invocation.ulimit_options} -f {self.config.file_mb * 1024}"
        script = f"{ulimit}; cd {quote(self.image.workdir)}; {EVAL_FIRST_ARGUMENT}"
        try:
            # The variables go in a file, since every user of the machine can read a command line.
            with os.fdopen(os.memfd_create("variables"), "w+b") as env_file:
                os.pwrite(env_file.fileno(), _encode_env_options({**self.image.env, **invocation.env}), 0)
                arguments = [
                    *self.build_command_line(invocation.bwrap_options),
                    *("--args", str(env_file.fileno()), "--json-status-fd", str(status_file.fileno())),
                    *("/bin/bash", "-c", script, "bash", command),
                ]
                pass_fds = [
                    status_file.fileno(),
                    env_file.fileno(),
                    *self._namespace_fds,
                    *invocation.pass_fds,
                ]
                result = await run_with_limits(arguments, invocation.limits, pass_fds)
        except OSError as error:
            raise InfrastructureError(f"the sandbox did not start: {error}") from error

        # bubblewrap reports an exit code only for a command that it started. Its own failure is 1.
        failed_to_start = result.exit_code == 1 and b"exit-code" not in _read_status(status_file)
        # Once a sandbox has worked, a failure to start bash in it can be the agent's doing.
        may_be_agents_fault = self._has_started and "execvp" in result.output
        if failed_to_start and not may_be_agents_fault:
            raise InfrastructureError(f"the sandbox did not start: {result.output.strip()}")
        self._has_started = True
        return result


def _encode_env_options(env: Mapping[str, str]) -> bytes:
    """Return the options that set these variables, in the form that bubblewrap's --args reads."""
    words = [word for name, value in env.items() for word in ("--setenv", name, value)]
    return b"".join(word.replace("\0", "").encode(errors="replace") + b"\0" for word in words)


def _read_logs(folder: Path) -> dict[str, bytes]:
    logs = {}
    paths = [path for pattern in LOG_PATTERNS for path in sorted(folder.glob(pattern))]
    for path in paths[:MAX_LOGS]:
        with suppress(OSError):
            # A link would be followed on the host, outside the sandbox.
            if path.is_file() and path.resolve() == path:
                with path.open("rb") as file:
                    logs[path.name] = file.read(MAX_LOG_BYTES)
    return logs


async def _wait_for_child_pid(status_file: BinaryIO, running: "asyncio.Task[CommandResult]") -> int | None:
    """Return the id of the sandbox's first process, or None if bubblewrap ends before it reports one."""
    while not running.done():
        first_line, newline, _ = _read_status(status_file).partition(b"\n")
        if newline:
            return int(json.loads(first_line)["child-pid"])
        await asyncio.wait([running], timeout=0.005)
    return None


def _read_status(status_file: BinaryIO) -> bytes:
    return os.pread(status_file.fileno(), 4096, 0)
