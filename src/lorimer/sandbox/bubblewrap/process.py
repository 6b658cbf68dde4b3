"""Running one process tree under limits on time, memory and output."""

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
class Limits:
    seconds: float | None
    memory_bytes: int
    output: OutputBuffer
    disk: Callable[[], str]  # gives a notice once that is used up
    watch_seconds: float = 0.1
    stop: asyncio.Event = field(default_factory=asyncio.Event)


async def run_limited(arguments: Sequence[str], limits: Limits, pass_fds: Sequence[int]) -> CommandResult:
    """The process must take its descendants with it when killed, as bubblewrap does."""
    started, timeout = time.monotonic(), math.inf if limits.seconds is None else limits.seconds
    process, stream = await _start(arguments, pass_fds)
    output = limits.output
    ended = asyncio.create_task(_drain(process, stream, output))
    stopped = asyncio.create_task(limits.stop.wait())
    notice, exit_code = "", KILLED
    try:
        while not notice:
            pause = min(limits.watch_seconds, timeout)
            await asyncio.wait([ended, stopped], timeout=pause, return_when=asyncio.FIRST_COMPLETED)
            if ended.done():
                break
            if stopped.done():
                notice = "stopped"
            elif time.monotonic() - started >= timeout:
                notice, exit_code = f"stopped after {timeout:g} s", TIMED_OUT
            elif output.is_flooded:
                notice = "stopped: too much output"
            elif memory_used(process.pid, limits.memory_bytes) > limits.memory_bytes:
                notice = "stopped: out of memory"
            else:
                notice = limits.disk()
    finally:
        stopped.cancel()
        if not ended.done():
            kill_tree(process.pid)
        returned = await asyncio.shield(ended)
    notice = notice or limits.disk()
    return output.result(exit_code if notice else returned, time.monotonic() - started, notice)


async def _start(arguments: Sequence[str], pass_fds: Sequence[int]) -> tuple[Process, asyncio.StreamReader]:
    reading, writing = os.pipe()
    # `> /dev/stderr` opens the pipe anew, which a process under another user could not otherwise do.
    os.fchmod(writing, 0o622)
    stream = _stream_from(reading)
    with os.fdopen(writing, "wb") as end:
        process = await asyncio.create_subprocess_exec(
            *arguments,
            stdin=DEVNULL,
            stdout=end,
            stderr=end,
            env={},
            pass_fds=pass_fds,
            start_new_session=True,
        )
    return process, stream


def _stream_from(pipe: int) -> asyncio.StreamReader:
    """Read a pipe to its end, and close it.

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


async def _drain(process: Process, stream: asyncio.StreamReader, output: OutputBuffer) -> int:
    while chunk := await stream.read(_READ_BYTES):
        output.add(chunk)
    return await process.wait()


def _family(pid: int) -> list[psutil.Process]:
    """Where the kernel lists each thread's children, the machine's other processes need not be read."""
    try:
        parent = psutil.Process(pid)
        if not _KERNEL_LISTS_CHILDREN:
            return [parent, *parent.children(recursive=True)]
    except psutil.Error:
        return []
    family = [parent]
    for member in family:
        for child in _children(member.pid):
            with contextlib.suppress(psutil.Error):
                family.append(psutil.Process(child))
    return family


def _children(pid: int) -> list[int]:
    children: list[int] = []
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                children += map(int, (thread / "children").read_bytes().split())
    return children


def kill_tree(pid: int) -> None:
    # Children too: one that has only just started has not yet asked to die with its parent.
    for process in _family(pid):
        with contextlib.suppress(psutil.Error):
            process.kill()


def memory_used(pid: int, enough: int) -> int:
    """Memory of the whole tree, less what it shares with files such as programs and libraries."""
    total = 0
    for process in _family(pid):
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            total += memory.rss - memory.shared
        if total > enough:
            break
    return total
