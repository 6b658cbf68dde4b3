"""The first process of a container, and our end of the line to it.

It is a loop in the image's own bash, which reads scripts from descriptor 3 and answers on 4. It ends
when the line does, so no container outlives us.
"""

import asyncio
import io
import secrets
import time
from contextlib import suppress
from shlex import quote
from typing import IO

from lorimer.sandbox.commands import KILLED, TIMED_OUT, OutputBuffer
from lorimer.sandbox.container.processes import SPARE
from lorimer.sandbox.protocol import CommandResult

LINE_LOST = 5
_SILENCE_SECONDS = 90
_BEAT_SECONDS = 10
_CHORE_SECONDS = 300
_READ_BYTES = 1 << 16
_WRITE_BYTES = 1 << 20
# A server that outlives its command must neither write into later answers nor die of a closed pipe.
_RELAY = (
    "{{ trap 'kill $own' USR1; cat <&0 >&4 & own=$!; wait $own; wait $own; "
    "exec {} >/dev/null 4>&-; }} 3>&- & lorimer_relay=$!; disown"
)
_CUT_RELAY = (
    "kill -USR1 $lorimer_relay; for ((look = 0; look < 99999; "
    "look++)); do [[ -e /proc/$lorimer_relay/fd/4 ]] || break; done"
)


def loop(connect: str) -> str:
    """Kubernetes would expand $(...) and $$ here. Only process 1 is safe from signals, and may kill -1."""
    return f"""
[ "$BASHPID" = 1 ] || exit 3
{connect}
set -m
while IFS= read -r -d '' -t {_SILENCE_SECONDS} lorimer_script <&3; do eval "$lorimer_script"; done
exit {LINE_LOST}
"""


class LineLost(Exception):
    """The container's first process is gone, or no longer answers."""


class Shell:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.sweep = "kill -9 -1 2>/dev/null; wait"  # run after each command
        self.drain: str | None = (
            None  # if set, what a command leaves running stays, and this reads its output
        )
        self._unread = b""
        self._is_sending_files = False
        self._beating = asyncio.create_task(self._beat())

    async def _beat(self) -> None:
        while not self._writer.is_closing():
            if not self._is_sending_files:
                self._writer.write(b"\0")
            await asyncio.sleep(_BEAT_SECONDS)

    def hang_up(self) -> None:
        self._beating.cancel()
        if not self._writer.is_closing():
            self._writer.transport.abort()

    async def chore(self, script: str, output_bytes: int = 2000) -> CommandResult:
        """Run in the first process itself, so its builtins are as the image had them."""
        return await self._chore(f"{{ {script}\n}} >&4 2>&4", output_bytes)

    async def unpack(self, archive: bytes | IO[bytes], folder: str) -> CommandResult:
        """If the archive is not read to its end, the loop exits: the rest would be taken for scripts."""
        file = io.BytesIO(archive) if isinstance(archive, bytes) else archive
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        extract = f'tar -xof - -C {quote(folder)}; code=$?; cat >/dev/null; exit "$code"'
        script = f'head -c {size} <&3 | ({extract}) >&4 2>&4; codes=("${{PIPESTATUS[@]}}"); '
        self._is_sending_files = True  # some `head` programs read ahead
        sending = asyncio.create_task(self._send_file(file))  # It begins once the script has been sent.
        try:
            return await self._chore(script + "((codes[0])) && exit 4; ((codes[1] == 0))", 2000)
        finally:
            sending.cancel()
            self._is_sending_files = False

    async def _send_file(self, file: IO[bytes]) -> None:
        with suppress(OSError):  # The reading side reports a lost line.
            while not self._writer.is_closing() and (chunk := file.read(_WRITE_BYTES)):
                self._writer.write(chunk)
                await self._writer.drain()

    async def command(
        self, script: str, seconds: float | None, output: OutputBuffer, stop: asyncio.Event | None = None
    ) -> CommandResult:
        """Without a `drain`, every process that it started has been killed when this returns."""
        started = time.monotonic()
        mark = _new_mark()
        # Through a pipe, since /dev/stderr cannot be opened on a socket.
        relay = "cat >&4 &" if self.drain is None else _RELAY.format(self.drain)
        self._send(
            f"{{ set -m; ({script}\n) </dev/null 2>&1; {_report(mark)}; }} 3>&- 4>&- 2>/dev/null | {relay}"
        )
        reading = asyncio.create_task(self._read_until(mark, output))
        stopped = asyncio.create_task((stop or asyncio.Event()).wait())
        try:
            await asyncio.wait([reading, stopped], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            took = time.monotonic() - started
            if not reading.done():
                output.add(self._unread)
                notice, code = (
                    ("stopped", KILLED) if stopped.done() else (f"stopped after {seconds:g} s", TIMED_OUT)
                )
            elif (returned := reading.result()) is None:
                notice, code = "stopped: too much output", KILLED
            else:
                notice, code = "", returned
        finally:
            reading.cancel()
            stopped.cancel()
            await asyncio.wait([reading])
        await self._chore(self.sweep if notice or self.drain is None else f"{_CUT_RELAY}; {SPARE}", 2)
        return output.result(code, took, notice)

    async def _chore(self, script: str, output_bytes: int) -> CommandResult:
        mark, output = _new_mark(), OutputBuffer(output_bytes)
        self._send(f"{script}; {_report(mark)} >&4")
        try:
            code = await asyncio.wait_for(self._read_until(mark, output), _CHORE_SECONDS)
        except TimeoutError as error:
            raise LineLost from error
        if code is None:
            raise LineLost
        return output.result(code)

    def _send(self, script: str) -> None:
        if self._writer.is_closing():
            raise LineLost
        self._writer.write(script.replace("\0", "").encode(errors="replace") + b"\0")

    async def _read_until(self, mark: str, output: OutputBuffer) -> int | None:
        """The exit code that follows the mark, or None if the output floods."""
        whole = len(mark) + 3
        while not output.is_flooded:
            at = self._unread.find(mark.encode())
            if at >= 0 and len(self._unread) >= at + whole:
                output.add(self._unread[:at])
                code, self._unread = self._unread[at + len(mark) : at + whole], self._unread[at + whole :]
                return int(code) if code.isdigit() else KILLED
            output.add(self._unread[:-whole])
            self._unread = self._unread[-whole:]
            try:
                chunk = await self._reader.read(_READ_BYTES)
            except OSError as error:
                raise LineLost from error
            if not chunk:
                raise LineLost
            self._unread += chunk
        return None


def _new_mark() -> str:
    return secrets.token_hex(16)


def _report(mark: str) -> str:
    return f'printf {mark}%03d "$?"'
