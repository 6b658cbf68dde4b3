"""This module defines a container's first process, and the host's end of the connection to it.

That process is a loop in the image's own bash, which reads scripts from descriptor 3 and answers on 4. It
exits when the connection closes or the heartbeats stop, so no container outlives Lorimer.
"""

import asyncio
import io
import secrets
import time
from contextlib import suppress
from shlex import quote
from typing import IO

from lorimer.sandbox.commands import KILLED, TIMED_OUT, OutputBuffer
from lorimer.sandbox.container.processes import KILL_ALL, SPARE_RUNNING
from lorimer.sandbox.protocol import CommandResult

# The loop exits with this code when it has lost its connection.
DISCONNECTED_EXIT_CODE = 5
_HEARTBEAT_SECONDS = 10
_HEARTBEAT_TIMEOUT_SECONDS = 90
_SCRIPT_TIMEOUT_SECONDS = 300
_READ_BYTES = 1 << 16
_WRITE_BYTES = 1 << 20

# A server that outlives its command must neither write into later answers nor die of a closed pipe. So this
# relay forwards a command's output until it is detached, and then runs a program that discards the rest.
_RELAY = (
    "{{ trap 'kill $own' USR1; cat <&0 >&4 & own=$!; wait $own; wait $own; "
    "exec {} >/dev/null 4>&-; }} 3>&- & lorimer_relay=$!; disown"
)
_DETACH_RELAY = (
    "kill -USR1 $lorimer_relay; for ((look = 0; look < 99999; "
    "look++)); do [[ -e /proc/$lorimer_relay/fd/4 ]] || break; done"
)


def build_shell_loop(connect: str) -> str:
    """Return the first process's script. `connect` is the part that opens descriptors 3 and 4.

    The loop must be process 1, since only that is safe from signals, and may `kill -1`. It must not use
    $(...) or $$, which Kubernetes would expand.
    """
    return f"""
[ "$BASHPID" = 1 ] || exit 3
{connect}
set -m
while IFS= read -r -d '' -t {_HEARTBEAT_TIMEOUT_SECONDS} lorimer_script <&3; do eval "$lorimer_script"; done
exit {DISCONNECTED_EXIT_CODE}
"""


class ShellDisconnected(Exception):
    """The container's first process is gone, or no longer answers."""


class Shell:
    """A Shell sends scripts to a container's first process, one at a time, and reads their results."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # This script kills what a command has left running.
        self.cleanup_script = KILL_ALL
        # If this is set, what a command leaves running is spared instead, and this program reads its output.
        self.drain_command: str | None = None

        self._reader = reader
        self._writer = writer
        self._unread = b""
        self._is_sending_files = False
        self._heartbeats = asyncio.create_task(self._send_heartbeats())

    def close(self) -> None:
        """Close the connection, which ends the container."""
        self._heartbeats.cancel()
        if not self._writer.is_closing():
            self._writer.transport.abort()

    async def evaluate(self, script: str, output_bytes: int = 2000) -> CommandResult:
        """Run a trusted script in the first process itself, whose builtins the agent cannot have changed."""
        return await self._request(f"{{ {script}\n}} >&4 2>&4", output_bytes)

    async def unpack(self, archive: bytes | IO[bytes], folder: str) -> CommandResult:
        """Unpack a tar archive into a folder of the container."""
        file = io.BytesIO(archive) if isinstance(archive, bytes) else archive
        size = file.seek(0, io.SEEK_END)
        file.seek(0)

        extract = f'tar -xof - -C {quote(folder)}; code=$?; cat >/dev/null; exit "$code"'
        # If the archive is not read to its end, the loop exits: the rest would be taken for scripts.
        script = (
            f'head -c {size} <&3 | ({extract}) >&4 2>&4; codes=("${{PIPESTATUS[@]}}"); '
            "((codes[0])) && exit 4; ((codes[1] == 0))"
        )

        self._is_sending_files = True  # This pauses the heartbeats, since some `head` programs read ahead.
        sending = asyncio.create_task(self._send_file(file))  # It begins once the script has been sent.
        try:
            return await self._request(script, 2000)
        finally:
            sending.cancel()
            self._is_sending_files = False

    async def run(
        self, script: str, timeout: float | None, output: OutputBuffer, stop: asyncio.Event | None = None
    ) -> CommandResult:
        """Run a command in a subshell, until it ends, times out or `stop` is set.

        Without a `drain_command`, every process that it started has been killed when this returns.
        """
        started = time.monotonic()
        sentinel = _create_sentinel()
        # The output goes through a pipe, since /dev/stderr cannot be opened on a socket.
        relay = "cat >&4 &" if self.drain_command is None else _RELAY.format(self.drain_command)
        report = _build_exit_report(sentinel)
        self._send(f"{{ set -m; ({script}\n) </dev/null 2>&1; {report}; }} 3>&- 4>&- 2>/dev/null | {relay}")

        reading = asyncio.create_task(self._read_until(sentinel, output))
        stopped = asyncio.create_task((stop or asyncio.Event()).wait())
        try:
            await asyncio.wait([reading, stopped], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            seconds = time.monotonic() - started
            if reading.done():
                own_exit_code = reading.result()
                notice = "stopped: too much output" if own_exit_code is None else ""
                exit_code = KILLED if own_exit_code is None else own_exit_code
            else:
                output.add(self._unread)
                notice = "stopped" if stopped.done() else f"stopped after {timeout:g} s"
                exit_code = KILLED if stopped.done() else TIMED_OUT
        finally:
            reading.cancel()
            stopped.cancel()
            await asyncio.wait([reading])

        if notice or self.drain_command is None:
            await self._request(self.cleanup_script, 2)
        else:
            await self._request(f"{_DETACH_RELAY}; {SPARE_RUNNING}", 2)
        return output.result(exit_code, seconds, notice)

    async def _send_heartbeats(self) -> None:
        while not self._writer.is_closing():
            if not self._is_sending_files:
                self._writer.write(b"\0")  # an empty script
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    async def _send_file(self, file: IO[bytes]) -> None:
        with suppress(OSError):  # The reading side reports a lost connection.
            while not self._writer.is_closing() and (chunk := file.read(_WRITE_BYTES)):
                self._writer.write(chunk)
                await self._writer.drain()

    async def _request(self, script: str, output_bytes: int) -> CommandResult:
        """Send a script for the loop to run, and wait for its exit code."""
        sentinel = _create_sentinel()
        output = OutputBuffer(output_bytes)
        self._send(f"{script}; {_build_exit_report(sentinel)} >&4")
        try:
            exit_code = await asyncio.wait_for(self._read_until(sentinel, output), _SCRIPT_TIMEOUT_SECONDS)
        except TimeoutError as error:
            raise ShellDisconnected from error
        if exit_code is None:
            raise ShellDisconnected
        return output.result(exit_code)

    def _send(self, script: str) -> None:
        if self._writer.is_closing():
            raise ShellDisconnected
        self._writer.write(script.replace("\0", "").encode(errors="replace") + b"\0")

    async def _read_until(self, sentinel: str, output: OutputBuffer) -> int | None:
        """Read output up to the sentinel. Return the exit code that follows, or None if the output floods."""
        report_length = len(sentinel) + 3
        while not output.is_flooded:
            start = self._unread.find(sentinel.encode())
            end = start + report_length
            if start >= 0 and len(self._unread) >= end:
                output.add(self._unread[:start])
                digits = self._unread[start + len(sentinel) : end]
                self._unread = self._unread[end:]
                return int(digits) if digits.isdigit() else KILLED

            # The last bytes are held back, since they may be the start of the report.
            output.add(self._unread[:-report_length])
            self._unread = self._unread[-report_length:]
            try:
                chunk = await self._reader.read(_READ_BYTES)
            except OSError as error:
                raise ShellDisconnected from error
            if not chunk:
                raise ShellDisconnected
            self._unread += chunk
        return None


def _create_sentinel() -> str:
    return secrets.token_hex(16)


def _build_exit_report(sentinel: str) -> str:
    """Return a command that prints the sentinel, and then the last exit code in three digits."""
    return f'printf {sentinel}%03d "$?"'
