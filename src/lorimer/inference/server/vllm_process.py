"""This module runs the `vllm` command, and explains why it ended."""

import asyncio
import os
import re
import shutil
import signal
import sys
import sysconfig
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

import psutil

from lorimer.core.errors import InputError

_MAX_LINE_BYTES = 1 << 24
_MAX_ERROR_CHARACTERS = 500
_LAST_OUTPUT_SECONDS = 5
_STOP_TIMEOUT_SECONDS = 10
# vLLM also prints errors that it survives, such as those of bad requests, so old errors are not blamed.
_MAX_ERROR_AGE_SECONDS = 120
# This matches the last line of a Python traceback, or a complaint of the argument parser or of pydantic.
_ERROR = re.compile(r"(\b\w*(Error|Exception)|^vllm[\w ]*: error): .+|(Value error|Assertion failed), .+")
# This matches a warning, or an error whose cause follows on later lines.
_NOT_A_CAUSE = re.compile(r"\bWARNING\b|CalledProcessError|raised in subprocess|validation errors? for")
_OUT_OF_MEMORY = re.compile(r"out of memory|(available|free) (KV cache )?memory", re.IGNORECASE)


class VllmProcess:
    """A VllmProcess copies vLLM's output to our standard error, and remembers the latest errors in it."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self._errors: deque[tuple[float, str]] = deque()
        self._forwarding = asyncio.create_task(self._forward_output())

    async def _forward_output(self) -> None:
        assert self._process.stdout
        async for data in self._process.stdout:
            line = data.decode(errors="replace")
            print(line, end="", file=sys.stderr, flush=True)
            error = _ERROR.search(line)
            if error and not _NOT_A_CAUSE.search(line):
                self._forget_old_errors()
                self._errors.append((time.monotonic(), error[0][:_MAX_ERROR_CHARACTERS]))

    def _forget_old_errors(self) -> None:
        oldest = time.monotonic() - _MAX_ERROR_AGE_SECONDS
        while self._errors and self._errors[0][0] < oldest:
            self._errors.popleft()

    def forget_errors(self) -> None:
        """Forget the errors so far. vLLM has survived them, so none of them will be the cause of its end."""
        self._errors.clear()

    async def wait_for_end(self) -> str:
        """Wait until vLLM has ended, and return a message that says why."""
        code = await self._wait_for_exit_code()
        self._forget_old_errors()
        errors = [error for _, error in self._errors]
        memory_errors = [error for error in errors if _OUT_OF_MEMORY.search(error)]

        if memory_errors:
            return (
                "vLLM ran out of memory. Lower episode.context_tokens, change engine.gpu_share, or raise "
                f"engine.gpus. It said: {memory_errors[0]}"
            )
        if code == -signal.SIGKILL:
            return (
                "vLLM was killed, which the system does when the host's memory runs out. "
                "On a cluster, raise engine.memory_mb"
            )
        # Each of vLLM's processes fails in turn, and only the first of them knows the cause.
        cause = f". It said: {errors[0]}" if errors else ""
        return f"vLLM ended with exit code {code}{cause}"

    async def stop(self) -> None:
        """Ask vLLM to stop, and then kill what is left of it. It may be stuck in a transfer of weights."""
        processes: list[psutil.Process] = []
        if self._process.returncode is None:
            with suppress(psutil.NoSuchProcess):
                server = psutil.Process(self._process.pid)
                processes = [server, *server.children(recursive=True)]
                server.terminate()

        with suppress(TimeoutError):
            await asyncio.wait_for(self._wait_for_exit_code(), _STOP_TIMEOUT_SECONDS)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        await self._wait_for_exit_code()
        self._forwarding.cancel()

    async def _wait_for_exit_code(self) -> int:
        """Wait for vLLM to exit and for its last output, and return its exit code."""
        # Process.wait() would also wait for any worker that outlives vLLM and keeps its output open.
        while self._process.returncode is None:
            await asyncio.sleep(0.1)
        await asyncio.wait([self._forwarding], timeout=_LAST_OUTPUT_SECONDS)
        return self._process.returncode


@asynccontextmanager
async def run_vllm(arguments: Sequence[str], variables: Mapping[str, str]) -> AsyncIterator[VllmProcess]:
    """Run `vllm` with these arguments and extra environment variables, until the block ends."""
    # The extra `vllm` installs it beside our Python, whose folder may not be on the PATH.
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    program = shutil.which("vllm", path=path)
    if program is None:
        remedy = "use the CUDA image, run pip install '.[vllm]' in the checkout, or set engine.kind=embedded"
        raise InputError(f"vLLM is not installed; {remedy}")

    process = await asyncio.create_subprocess_exec(
        program,
        *arguments,
        env={**os.environ, **variables, "PATH": path},
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        limit=_MAX_LINE_BYTES,
    )
    vllm = VllmProcess(process)
    try:
        yield vllm
    finally:
        await vllm.stop()
