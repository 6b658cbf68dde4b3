"""This module holds what every kind of sandbox does alike with commands, their output and scripts."""

from pathlib import Path
from typing import IO

from lorimer.core.errors import TaskError
from lorimer.core.text import convert_to_utf8, decode
from lorimer.sandbox.protocol import CommandResult
from lorimer.tasks.task import Phase

# The exit codes of a command that was stopped, as `timeout` and a shell would report them.
TIMED_OUT = 124
KILLED = 137

# How much output is kept of a harness, an oracle or a setup script.
SCRIPT_OUTPUT_BYTES = 4000
# The limits of one call of `Sandbox.inspect`.
INSPECT_BYTES = 4 << 20
INSPECT_SECONDS = 120
# A command that prints this much is not going to stop.
_FLOOD_BYTES = 64 << 20
# Linux refuses an argument of over 128 KiB.
_MAX_COMMAND_BYTES = 100_000

# This bash script runs its first argument as a command, which sees no arguments of its own.
EVAL_FIRST_ARGUMENT = 'eval "set --; $1"'
# Harbor gives an oracle these variables.
ORACLE_ENV = {"DEBIAN_FRONTEND": "noninteractive"}


class OutputBuffer:
    """An OutputBuffer keeps the start and the end of a command's output, `kept_bytes` in all.

    It also copies the whole output to `copy_to`, if that is given. A sandbox stops the command once it has
    printed over `max_bytes`.
    """

    def __init__(
        self, kept_bytes: int, copy_to: IO[bytes] | None = None, max_bytes: int = _FLOOD_BYTES
    ) -> None:
        self.total = 0
        self._copy_to = copy_to
        self._max_bytes = max_bytes
        self._half = kept_bytes // 2
        self._head = b""
        self._tail = b""

    @property
    def is_flooded(self) -> bool:
        return self.total > self._max_bytes

    def add(self, chunk: bytes) -> None:
        self.total += len(chunk)
        if self._copy_to and not self.is_flooded:
            self._copy_to.write(chunk)

        room_in_head = self._half - len(self._head)
        self._head += chunk[:room_in_head]
        self._tail = (self._tail + chunk[room_in_head:])[-self._half :]

    def result(self, exit_code: int, seconds: float = 0.0, notice: str = "") -> CommandResult:
        """Return the command's result. A `notice`, such as why it was stopped, follows its output."""
        cut_bytes = self.total - len(self._head) - len(self._tail)
        gap = f"\n[{cut_bytes} bytes cut]\n".encode() if cut_bytes else b""
        text = (self._head + gap + self._tail).decode(errors="replace")
        if notice:
            text = f"{text}\n[{notice}]".lstrip()
        return CommandResult(text, exit_code, seconds)


def refuse_if_too_long(command: str) -> CommandResult | None:
    """Return a failed result for a command that is too long to start, and None for any other."""
    if len(command.encode(errors="replace")) > _MAX_COMMAND_BYTES:
        return CommandResult("the command is too long", exit_code=126)
    return None


def select_path_variable(phase: Phase) -> dict[str, str]:
    """Return only the PATH among a phase's variables, if it sets one."""
    return {name: value for name, value in phase.env.items() if name == "PATH"}


def is_script(path: Path) -> bool:
    """Tell whether a file of a task's tests or solution is a script, to be normalized and made executable."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix == ".sh" or decode(file.read(8)).startswith("#!")


def normalize_script(script: bytes) -> bytes:
    """Fix the encoding and newlines of a script that was saved on Windows, and change no other byte."""
    try:
        script = convert_to_utf8(script)
    except UnicodeDecodeError as error:
        raise TaskError(f"one of its scripts is damaged UTF-16 ({error.reason}); save it as UTF-8") from error

    first_line = script.partition(b"\n")[0]
    if b"\r" in first_line:
        return script.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return script
