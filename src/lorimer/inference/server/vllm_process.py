"""Starts the `vllm` command, and explains why it ended."""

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

_LONGEST_LINE_BYTES = 1 << 24
_LONGEST_CAUSE = 500
_LAST_OUTPUT_SECONDS = 5
_SECONDS_TO_STOP = 10
# vLLM also prints errors that it outlives, such as those of bad requests.
_SECONDS_FROM_CAUSE_TO_END = 120
# The last line of a Python traceback, the argument parser's complaint, or pydantic's about a setting.
_ERROR = re.compile(r"(\b\w*(Error|Exception)|^vllm[\w ]*: error): .+|(Value error|Assertion failed), .+")
# A warning, or an error whose cause follows on later lines.
_NO_CAUSE = re.compile(r"\bWARNING\b|CalledProcessError|raised in subprocess|validation errors? for")
_OUT_OF_MEMORY = re.compile(r"out of memory|(available|free) (KV cache )?memory", re.IGNORECASE)


class VllmProcess:
    """Passes vLLM's output on to our standard error, and remembers the latest errors in it."""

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
            if error and not _NO_CAUSE.search(line):
                self._forget_old_errors()
                self._errors.append((time.monotonic(), error[0][:_LONGEST_CAUSE]))

    def _forget_old_errors(self) -> None:
        oldest = time.monotonic() - _SECONDS_FROM_CAUSE_TO_END
        while self._errors and self._errors[0][0] < oldest:
            self._errors.popleft()

    def forget_errors(self) -> None:
        """vLLM has outlived the errors so far, so none of them will be the cause of its end."""
        self._errors.clear()

    async def wait_for_end(self) -> str:
        """Waits until vLLM has ended, and returns a message that says why."""
        code = await self._exit_code()
        self._forget_old_errors()
        errors = [error for _, error in self._errors]
        about_memory = [error for error in errors if _OUT_OF_MEMORY.search(error)]
        if about_memory:
            return (
                "vLLM ran out of memory. Lower episode.context_tokens, change engine.gpu_share, or raise "
                f"engine.gpus. It said: {about_memory[0]}"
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
        """Asks vLLM to stop, and then kills what is left of it. It may be stuck in a transfer of weights."""
        family: list[psutil.Process] = []
        if self._process.returncode is None:
            with suppress(psutil.NoSuchProcess):
                server = psutil.Process(self._process.pid)
                family = [server, *server.children(recursive=True)]
                server.terminate()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._exit_code(), _SECONDS_TO_STOP)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        await self._exit_code()
        self._forwarding.cancel()

    async def _exit_code(self) -> int:
        """Waits for the end of vLLM, and for its last output."""
        # Process.wait() would also wait for any worker that outlives vLLM and keeps its output open.
        while self._process.returncode is None:
            await asyncio.sleep(0.1)
        await asyncio.wait([self._forwarding], timeout=_LAST_OUTPUT_SECONDS)
        return self._process.returncode


@asynccontextmanager
async def vllm_process(arguments: Sequence[str], variables: Mapping[str, str]) -> AsyncIterator[VllmProcess]:
    """Runs `vllm` with those arguments and further environment variables, until the block ends."""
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
        limit=_LONGEST_LINE_BYTES,
    )
    vllm = VllmProcess(process)
    try:
        yield vllm
    finally:
        await vllm.stop()
