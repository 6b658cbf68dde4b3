"""What is kept of a command's output."""

from pathlib import Path
from typing import IO

from lorimer.core.errors import TaskError
from lorimer.core.text import convert_to_utf8, decode
from lorimer.sandbox.protocol import CommandResult
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.scripts import read_test_scripts
from lorimer.tasks.task import Phase, Step, Task

# A command that prints this much is not going to stop.
FLOOD_BYTES = 64 << 20
TIMED_OUT = 124
KILLED = 137


class OutputBuffer:
    """Keeps the start and the end of a stream, and copies the whole of it to any file that is given.

    A command is stopped once it has printed over `most` bytes.
    """

    def __init__(self, limit: int, copy_to: IO[bytes] | None = None, most: int = FLOOD_BYTES) -> None:
        self.total = 0
        self._copy_to = copy_to
        self._most = most
        self._half = limit // 2
        self._head = b""
        self._tail = b""

    @property
    def is_flooded(self) -> bool:
        return self.total > self._most

    def add(self, chunk: bytes) -> None:
        self.total += len(chunk)
        if self._copy_to and not self.is_flooded:
            self._copy_to.write(chunk)
        room = self._half - len(self._head)
        self._head += chunk[:room]
        self._tail = (self._tail + chunk[room:])[-self._half :]

    def result(self, exit_code: int, seconds: float = 0.0, notice: str = "") -> CommandResult:
        cut = self.total - len(self._head) - len(self._tail)
        gap = f"\n[{cut} bytes cut]\n".encode() if cut else b""
        text = (self._head + gap + self._tail).decode(errors="replace")
        return CommandResult(f"{text}\n[{notice}]".lstrip() if notice else text, exit_code, seconds)


SCRIPT_OUTPUT_BYTES = 4000
# The limits of one call of `Sandbox.inspect`.
INSPECT_BYTES = 4 << 20
INSPECT_SECONDS = 120
UNPACK_SECONDS = 300
_LONGEST_COMMAND_BYTES = 100_000  # Linux refuses one argument over 128 KiB
# The command is bash's first argument, and sees none of its own.
EVALUATE = 'eval "set --; $1"'

# As in Harbor.
ORACLE_ENV = {"DEBIAN_FRONTEND": "noninteractive"}
_TESTS_STDOUT = "test-stdout.txt"


def tests_command(step: Step) -> str:
    """Harbor sends the tests' output to a file, which some of them go on to read."""
    if _TESTS_STDOUT in read_test_scripts(step):
        return f"/tests/test.sh >/logs/verifier/{_TESTS_STDOUT} 2>&1; cat /logs/verifier/{_TESTS_STDOUT}"
    return "/tests/test.sh"


def refusal_of(command: str) -> CommandResult | None:
    is_too_long = len(command.encode(errors="replace")) > _LONGEST_COMMAND_BYTES
    return CommandResult("the command is too long", exit_code=126) if is_too_long else None


def is_script(path: Path) -> bool:
    """Of a task's tests or solution. Such a file gets its run bit, and is mended."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix == ".sh" or decode(file.read(8)).startswith("#!")


def normalize_script(script: bytes) -> bytes:
    """Return a script that was saved on Windows in a form that starts. Its other bytes stay as they are."""
    try:
        script = convert_to_utf8(script)
    except UnicodeDecodeError as error:
        raise TaskError(f"one of its scripts is damaged UTF-16 ({error.reason}); save it as UTF-8") from error
    has_windows_newlines = b"\r" in script.partition(b"\n")[0]
    return script.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if has_windows_newlines else script


def limits_for(task: Task, limits: SandboxConfig) -> SandboxConfig:
    """A task that says how much storage it needs may use it for one file."""
    changes = {
        "memory_mb": task.memory_mb or limits.memory_mb,
        "disk_mb": task.storage_mb or limits.disk_mb,
        "file_mb": max(task.storage_mb or 0, limits.file_mb),
    }
    return limits.model_copy(update=changes)


def refuse_gpus(task: Task) -> None:
    if task.gpus:
        raise TaskError("it asks for a GPU (environment.gpus), which only a pod on a cluster can be given")


def path_of(phase: Phase) -> dict[str, str]:
    return {name: value for name, value in phase.env.items() if name == "PATH"}
