"""This module reads a task's shell scripts and tests without running them."""

import re
import subprocess

from lorimer.core.text import decode
from lorimer.tasks.task import Step, Task

_HERE_DOCUMENT = re.compile(r"""<<-?[ \t]*\\?(['"]?)(\w++)\1([^\n]*)\n.*?^\t*\2$""", re.S | re.M)
_QUOTED_OR_COMMENT = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#[^\n]*""", re.S)
_COMMAND = re.compile(
    r"(?:^|[;|&(`]|\b(?:then|do|else|if|while|sudo|xargs) )[^\S\n]*(?:\w+=\S* +)*([a-z][\w+-]*)(?=\s|$)", re.M
)
_SHELL_WORDS = {
    *("if", "then", "else", "elif", "fi", "for", "while", "until", "do", "done", "case", "esac", "in"),
    *("function", "set", "cd", "exit", "export", "local", "return", "true", "false", "break", "continue"),
    *("read", "source"),
}
_SETS_STATE = re.compile(
    r"\s*((cd|set|export|source|shopt|umask|declare|readonly|function|\.)\s|\w+\+?=|\w+\s*\(\))"
)
_MAX_LINES_TO_SPLIT = 600
# An unclosed here-document is scanned to the end from each of its starts, which takes quadratic time.
_MAX_CHARACTERS_SEARCHED = 16_000

_TEST_SCRIPT_SUFFIXES = (".sh", ".py", ".js", ".bats")
_MAX_TEST_SCRIPTS = 20
_MAX_BYTES_PER_TEST_SCRIPT = 50_000
_LOOPBACK = r"(localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])"
# An address alone is not enough, because it may be sample data in a task about reading logs.
_CALLS_A_PROCESS = re.compile(
    r"(://|/dev/tcp/|\(\s*[\"']|(?i:host)\W{1,6}|\b(curl|wget|nc|ssh|psql|mysql|redis-cli)\b.{0,200})"
    rf"{_LOOPBACK}|\b(pgrep|pidof|AF_UNIX|unix-socket|redis-cli)\b"
)


def strip_header(script: str) -> str:
    """Return a script without its leading comments and blank lines, such as a shebang or a canary."""
    return re.sub(r"\A(?:[ \t]*(?:#[^\n]*)?\n)+", "", script + "\n").strip()


def find_programs(script: str) -> list[str]:
    """Return the names of the programs that a shell script calls, in the order of their first use."""

    def blank_out(match: re.Match[str]) -> str:
        is_command_substitution = match[0].startswith('"$(')
        return match[0] if is_command_substitution else '""'

    code = _HERE_DOCUMENT.sub(r"\3", script[:_MAX_CHARACTERS_SEARCHED])
    code = _QUOTED_OR_COMMENT.sub(blank_out, code)
    return [name for name in dict.fromkeys(_COMMAND.findall(code)) if name not in _SHELL_WORDS]


def split_statements(script: str) -> list[str]:
    """Split a shell script into its top-level statements, each of which bash can parse alone.

    A very long script, or one in another language, is returned as a single statement.
    """
    lines = strip_header(script).split("\n")
    is_other_language = script.startswith("#!") and "sh" not in script.partition("\n")[0]
    if len(lines) > _MAX_LINES_TO_SPLIT or is_other_language:
        return ["\n".join(lines)]

    statements = []
    pending = ""
    for line in lines:
        pending += line + "\n"
        if not strip_header(pending):
            pending = ""
        elif not line.endswith("\\") and _is_complete_statement(pending):
            statements.append(pending.rstrip("\n"))
            pending = ""
    return [*statements, pending] if pending else statements


def sets_state(statement: str) -> bool:
    """Return whether later commands may depend on the statement's variables, functions or folder."""
    return bool(_SETS_STATE.match(statement))


def _is_complete_statement(code: str) -> bool:
    """Return whether bash can parse the code. `bash -n` runs nothing."""
    result = subprocess.run(
        ["bash", "-n"], input=code.encode(), capture_output=True, env={"PATH": "/usr/bin:/bin"}, check=False
    )
    # An unclosed here-document only gives a warning.
    return not result.returncode and not result.stderr


def read_test_scripts(step: Step) -> str:
    """Return the text of a step's test scripts, without the data files beside them."""
    paths = [path for folder in step.tests for path in sorted(folder.glob("*"))]
    scripts = [path for path in paths if path.suffix in _TEST_SCRIPT_SUFFIXES]
    texts = []
    for path in scripts[:_MAX_TEST_SCRIPTS]:
        if path.is_file():
            with path.open("rb") as file:
                texts.append(decode(file.read(_MAX_BYTES_PER_TEST_SCRIPT)))
    return "\n".join(texts)


def keeps_processes(task: Task) -> bool:
    """Return whether the processes that an agent leaves running should stay alive for the tests.

    Unless the task's metadata decides, they stay only if the tests or a collect hook seem to call one.
    Otherwise they could only cheat.
    """
    if task.is_row:  # A row's fields are its user's data, and not settings.
        return False
    declared = task.metadata.get("keeps_processes")
    if isinstance(declared, bool):
        return declared
    if task.sidecars or task.healthcheck or task.is_verifier:
        return False

    texts = [read_test_scripts(step) for step in task.steps if not step.separate_verifier]
    texts += [hook.command for step in task.steps for hook in step.collect_hooks]
    return any(map(_CALLS_A_PROCESS.search, texts))
