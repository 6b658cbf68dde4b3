"""This module runs one process tree on the host, and kills it at a limit on time, memory, output or disk."""

import asyncio
import contextlib
import math
import os
import time
from asyncio.subprocess import DEVNULL, Process
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from lorimer.sandbox.commands import KILLED, TIMED_OUT, OutputBuffer
from lorimer.sandbox.protocol import CommandResult

_READ_BYTES = 1 << 16
_KERNEL_LISTS_CHILDREN = Path("/proc/thread-self/children").exists()


@dataclass(frozen=True)
class ProcessLimits:
    """ProcessLimits says when a process tree is killed. The limits are checked every `poll_seconds`."""

    seconds: float | None
    memory_bytes: int
    output: OutputBuffer
    check_disk: Callable[[], str]
    """This returns a notice once the disk limit is exceeded, and an empty string until then."""
    poll_seconds: float = 0.1
    stop: asyncio.Event = field(default_factory=asyncio.Event)


async def run_with_limits(
    arguments: Sequence[str], limits: ProcessLimits, pass_fds: Sequence[int]
) -> CommandResult:
    """Run a process until it ends or exceeds a limit.

    The process must take its descendants with it when it is killed, as bubblewrap does.
    """
    started = time.monotonic()
    timeout = math.inf if limits.seconds is None else limits.seconds
    poll_seconds = min(limits.poll_seconds, timeout)
    output = limits.output

    process, stream = await _start_process(arguments, pass_fds)
    ended = asyncio.create_task(_read_until_exit(process, stream, output))
    stopped = asyncio.create_task(limits.stop.wait())
    notice = ""
    code_if_stopped = KILLED
    try:
        while not notice:
            await asyncio.wait([ended, stopped], timeout=poll_seconds, return_when=asyncio.FIRST_COMPLETED)
            if ended.done():
                break
            if stopped.done():
                notice = "stopped"
            elif time.monotonic() - started >= timeout:
                notice = f"stopped after {timeout:g} s"
                code_if_stopped = TIMED_OUT
            elif output.is_flooded:
                notice = "stopped: too much output"
            elif measure_memory(process.pid, limits.memory_bytes) > limits.memory_bytes:
                notice = "stopped: out of memory"
            else:
                notice = limits.check_disk()
    finally:
        stopped.cancel()
        if not ended.done():
            kill_tree(process.pid)
        own_exit_code = await asyncio.shield(ended)

    notice = notice or limits.check_disk()
    exit_code = code_if_stopped if notice else own_exit_code
    return output.result(exit_code, time.monotonic() - started, notice)


def kill_tree(pid: int) -> None:
    """Kill a process and each descendant: one that has just started has not yet asked to die with it."""
    for process in _list_process_tree(pid):
        with contextlib.suppress(psutil.Error):
            process.kill()


def measure_memory(pid: int, stop_above: int) -> int:
    """Return the memory of a process tree, less what it shares with files such as programs and libraries."""
    total = 0
    for process in _list_process_tree(pid):
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            total += memory.rss - memory.shared
        if total > stop_above:
            break
    return total


async def _start_process(
    arguments: Sequence[str], pass_fds: Sequence[int]
) -> tuple[Process, asyncio.StreamReader]:
    """Start a process, and return it with one stream for its standard output and error."""
    read_fd, write_fd = os.pipe()
    # `> /dev/stderr` opens the pipe anew, which a process under another user could not otherwise do.
    os.fchmod(write_fd, 0o622)
    stream = _stream_pipe(read_fd)
    with os.fdopen(write_fd, "wb") as write_end:
        process = await asyncio.create_subprocess_exec(
            *arguments,
            stdin=DEVNULL,
            stdout=write_end,
            stderr=write_end,
            env={},
            pass_fds=pass_fds,
            start_new_session=True,
        )
    return process, stream


def _stream_pipe(pipe: int) -> asyncio.StreamReader:
    """Return a stream that reads a pipe to its end, and then closes it.

    uvloop's `connect_read_pipe` closes a pipe twice, and so can close a file that another thread has opened.
    """
    loop = asyncio.get_running_loop()
    stream = asyncio.StreamReader()

    def read() -> None:
        chunk = os.read(pipe, _READ_BYTES)
        if chunk:
            stream.feed_data(chunk)
            return
        loop.remove_reader(pipe)
        os.close(pipe)
        stream.feed_eof()

    loop.add_reader(pipe, read)
    return stream


async def _read_until_exit(process: Process, stream: asyncio.StreamReader, output: OutputBuffer) -> int:
    while chunk := await stream.read(_READ_BYTES):
        output.add(chunk)
    return await process.wait()


def _list_process_tree(pid: int) -> list[psutil.Process]:
    """List a process and its descendants.

    psutil reads every process on the machine to do that, so the kernel's own lists are used where they exist.
    """
    try:
        parent = psutil.Process(pid)
        if not _KERNEL_LISTS_CHILDREN:
            return [parent, *parent.children(recursive=True)]
    except psutil.Error:
        return []

    tree = [parent]
    for process in tree:
        for child in _list_children(process.pid):
            with contextlib.suppress(psutil.Error):
                tree.append(psutil.Process(child))
    return tree


def _list_children(pid: int) -> list[int]:
    children: list[int] = []
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                children += map(int, (thread / "children").read_bytes().split())
    return children
