"""Reading a shell script without running it."""

import re
import subprocess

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


def body_of(script: str) -> str:
    """Less the comments and blank lines at its start, its shebang and canaries among them."""
    return re.sub(r"\A(?:[ \t]*(?:#[^\n]*)?\n)+", "", script + "\n").strip()


def programs_in(script: str) -> list[str]:
    code = _HERE_DOCUMENT.sub(r"\3", script[:_MOST_SEARCHED])
    code = _QUOTED_OR_COMMENT.sub(lambda found: found[0] if found[0].startswith('"$(') else '""', code)
    return [name for name in dict.fromkeys(_COMMAND.findall(code)) if name not in _NOT_PROGRAMS]


def statements(script: str) -> list[str]:
    """Its top-level commands, by what bash can parse alone. `bash -n` runs nothing."""
    lines = body_of(script).split("\n")
    if len(lines) > _MOST_LINES or (script.startswith("#!") and "sh" not in script.partition("\n")[0]):
        return ["\n".join(lines)]
    found, pending = [], ""
    for line in lines:
        pending += line + "\n"
        if not body_of(pending):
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
