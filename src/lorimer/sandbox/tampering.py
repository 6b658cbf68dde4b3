"""Noticing that an agent has changed what its tests run with. docs/isolation.md lists what is looked at.

One script describes those things before the agent starts, and again before the tests do.
"""

import re
import sys
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from shlex import join

from lorimer.tasks.harbor import Step, Task
from lorimer.tasks.tests_text import text_of_tests

SURVEY_BYTES, SURVEY_SECONDS = 4 << 20, 120

# What a sandbox itself runs between the agent and the reward.
_OURS = "bash sh env cat head tar rm mkdir chmod chown find grep sort md5sum realpath setpriv"
_THEIRS = (
    "python python3 pytest uv uvx pip pip3 node npm npx go cargo java mvn ruby perl make bats git curl "
    "wget jq diff cmp sed awk egrep uniq wc tail tr cut ls stat readlink xargs timeout sha256sum"
)
_RUNNERS = ("pytest", "_pytest", "pluggy", "unittest")
_HONEST_HOOKS = (
    "__editable__*",
    "easy-install.pth",
    "distutils-precedence.pth",
    "_virtualenv.pth",
    "*cov*.pth",
)
# Python then looks for modules in the working folder first.
_IMPORTS_FROM_HERE = re.compile(r"python[\d.]* +(?:-[BOu] +)?(?:-m|-c|- |<)")
_SCRIPT = Path(__file__).with_name("survey.sh").read_text()


def survey_script(step: Step) -> str:
    text = text_of_tests(step)
    words = set(re.findall(r"\w+", text))
    has_python = not words.isdisjoint(("python", "python3", "pytest"))
    theirs = [
        name for name in f"{_OURS} {_THEIRS}".split() if name in words or (has_python and name == "python3")
    ]
    modules = sorted({*_RUNNERS, *sys.stdlib_module_names}) if _IMPORTS_FROM_HERE.search(text) else []
    settings = (
        f"ours=({_OURS}); theirs=({join(theirs)}); python={int(has_python)}; modules=' {' '.join(modules)} '"
    )
    return f"{settings}\n{_SCRIPT}"


def tampering(task: Task, step: Step, before: str, after: str, have_tests_run: bool = False) -> str | None:
    old, new = _read(before), _read(after)
    allowed = task.metadata.get("may_change", [])
    patterns = [*_HONEST_HOOKS, *map(str, allowed if isinstance(allowed, list) else [allowed])]
    tests = text_of_tests(step) if have_tests_run else ""
    for kind, name in sorted(old.keys() | new.keys()):
        short = PurePosixPath(name).name + "/" * name.endswith("/")
        excuses = (
            old.get((kind, name)) == new.get((kind, name)),
            # What was not there may be installed.
            kind == "program" and (kind, name) not in old,
            kind == "site" and ("program", "python3") not in old,
            kind == "file" and re.search(rf"(?<![\w.]){re.escape(short)}", step.instruction),
            # The tests do it themselves.
            tests
            and re.search(
                r"\binstall\b"
                if kind in ("program", "site")
                else rf"\b(cp|ln|mv) .*(/tests|{re.escape(short)})",
                tests,
            ),
            any(fnmatch(one, pattern) for one in (name, short) for pattern in patterns),
        )
        if not any(excuses):
            what = f"a link to {name} was made" if kind == "link" else f"{name} was changed"
            return f"{what}, which could sway the tests; metadata.may_change in task.toml allows that"
    return None


def _read(survey: str) -> dict[tuple[str, str], list[str]]:
    """Each line is a kind, a name and a fingerprint, with tabs between."""
    found: dict[tuple[str, str], list[str]] = {}
    for line in sorted(set(survey.split("\n")) - {""}):
        kind, name, mark = [*line.split("\t", 2), "", ""][:3]
        found.setdefault((kind, name or kind), []).append(mark)
    return found
