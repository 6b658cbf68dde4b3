"""Reading a shell script without running it."""

import re
import subprocess

from lorimer.core.text import decode
from lorimer.tasks.task import Step, Task

_HERE_DOCUMENT = re.compile(r"""<<-?[ \t]*\\?(['"]?)(\w++)\1([^\n]*)\n.*?^\t*\2$""", re.S | re.M)
_QUOTED_OR_COMMENT = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#[^\n]*""", re.S)
_COMMAND = re.compile(
    r"(?:^|[;|&(`]|\b(?:then|do|else|if|while|sudo|xargs) )[^\S\n]*(?:\w+=\S* +)*([a-z][\w+-]*)(?=\s|$)", re.M
)
_NOT_PROGRAMS = {
    *(
        "if",
        "then",
        "else",
        "elif",
        "fi",
        "for",
        "while",
        "until",
        "do",
        "done",
        "case",
        "esac",
        "in",
        "function",
    ),
    *(
        "set",
        "cd",
        "exit",
        "export",
        "local",
        "return",
        "true",
        "false",
        "break",
        "continue",
        "read",
        "source",
    ),
}
_SETS_STATE = re.compile(
    r"\s*((cd|set|export|source|shopt|umask|declare|readonly|function|\.)\s|\w+\+?=|\w+\s*\(\))"
)
_MOST_LINES = 600
_MOST_SEARCHED = 16_000  # an open here-document is read to the end from each start


def strip_header(script: str) -> str:
    """Less the comments and blank lines at its start, its shebang and canaries among them."""
    return re.sub(r"\A(?:[ \t]*(?:#[^\n]*)?\n)+", "", script + "\n").strip()


def find_programs(script: str) -> list[str]:
    code = _HERE_DOCUMENT.sub(r"\3", script[:_MOST_SEARCHED])
    code = _QUOTED_OR_COMMENT.sub(lambda found: found[0] if found[0].startswith('"$(') else '""', code)
    return [name for name in dict.fromkeys(_COMMAND.findall(code)) if name not in _NOT_PROGRAMS]


def split_statements(script: str) -> list[str]:
    """Its top-level commands, by what bash can parse alone. `bash -n` runs nothing."""
    lines = strip_header(script).split("\n")
    if len(lines) > _MOST_LINES or (script.startswith("#!") and "sh" not in script.partition("\n")[0]):
        return ["\n".join(lines)]
    found, pending = [], ""
    for line in lines:
        pending += line + "\n"
        if not strip_header(pending):
            pending = ""
        elif not line.endswith("\\") and _parses(pending):
            found.append(pending.rstrip("\n"))
            pending = ""
    return [*found, pending] if pending else found


def sets_state(statement: str) -> bool:
    """Whether later commands may need its variables, functions or working folder."""
    return bool(_SETS_STATE.match(statement))


def _parses(code: str) -> bool:
    checked = subprocess.run(
        ["bash", "-n"], input=code.encode(), capture_output=True, env={"PATH": "/usr/bin:/bin"}, check=False
    )
    return not checked.returncode and not checked.stderr  # an open here-document only warns


_MOST_FILES, _BYTES_A_FILE = 20, 50_000
_HERE = r"(localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])"
# An address alone may be a log's, in a task about reading logs.
_CALLS_A_PROCESS = re.compile(
    rf"(://|/dev/tcp/|\(\s*[\"']|(?i:host)\W{{1,6}}|\b(curl|wget|nc|ssh|psql|mysql|redis-cli)\b.{{0,200}}){_HERE}"
    r"|\b(pgrep|pidof|AF_UNIX|unix-socket|redis-cli)\b"
)


def read_test_scripts(step: Step) -> str:
    """Of its scripts, and not of the data beside them."""
    scripts = [
        path
        for folder in step.tests
        for path in sorted(folder.glob("*"))
        if path.suffix in (".sh", ".py", ".js", ".bats")
    ]
    texts = []
    for path in scripts[:_MOST_FILES]:
        if path.is_file():
            with path.open("rb") as file:
                texts.append(decode(file.read(_BYTES_A_FILE)))
    return "\n".join(texts)


def keeps_processes(task: Task) -> bool:
    """Whether what an agent leaves running stays. Where the tests call nothing, it could only cheat."""
    if isinstance(wanted := task.metadata.get("keeps_processes"), bool):
        return wanted
    if task.sidecars or task.healthcheck or task.is_verifier:
        return False
    texts = [read_test_scripts(step) for step in task.steps if not step.separate_verifier]
    texts += [hook.command for step in task.steps for hook in step.collect_hooks]
    return any(map(_CALLS_A_PROCESS.search, texts))
