"""Making a task easier by a hint in its instruction: how a solution begins, or which programs it uses."""

import re
from pathlib import Path

from lorimer.core.errors import InputError
from lorimer.core.text import read_text
from lorimer.synthesis.writers.base import Desk, Draft
from lorimer.tasks.editing import add_to_instruction
from lorimer.tasks.lineage import read_lineage
from lorimer.tasks.scripts import find_programs, strip_header
from lorimer.tasks.task import Task

_OPENING = "Hint: one solution begins like this."
_FENCE = "~~~~~"
_PROGRAMS = "Hint: it can be done with"
_LONGEST_OPENING = 3000
_MOST_OPENINGS = 3
_MOST_PROGRAMS = 8
_LINES_OF_A_LAUNCHER = 10
_TOO_PLAIN = {"cat", "echo", "printf", "bash", "sh", "ls"}
# Commands at a script's start that do none of its work.
_PREAMBLE = re.compile(r"(?:(?:cd|set|shopt|umask)\s[^\n;&]*(?:&&|;|\n)\s*)*")
_APPLIES_A_PATCH = re.compile(r"\bgit (?:-C \S+ )?(?:apply|am)\b|(?:^|[;&|] *)patch\s", re.MULTILINE)
_UNREADABLE = re.compile(r"[A-Za-z\d+/]{60}|\0")


def opening_of(task: Task) -> str | None:
    """Return half of the solution, and each time again half of what is left. Return None if it is no help."""
    earlier_hints = sum(descent.technique == "opening" for descent in read_lineage(task.folder))
    try:
        solution = strip_header(read_text(_file_with_the_work(task)))
    except InputError:  # it is not text
        return None
    work = _PREAMBLE.sub("", solution, count=1)
    preamble = solution.removesuffix(work)
    pieces = work.splitlines(keepends=True) if work.count("\n") >= 3 else re.findall(r"\S+\s*", work)
    share = 1 - 0.5 ** (earlier_hints + 1)
    start_of_work = "".join(pieces[: int(len(pieces) * share)])
    opening = (preamble + start_of_work)[:_LONGEST_OPENING].rstrip()
    helps = start_of_work and not _UNREADABLE.search(opening)
    is_new = earlier_hints < _MOST_OPENINGS and f"\n{opening}\n{_FENCE}" not in task.instruction
    return opening if helps and is_new else None


def _file_with_the_work(task: Task) -> Path:
    """An oracle may only run, copy or apply a file that lies beside it, which the agent cannot see."""
    oracle = task.steps[0].oracle
    script = read_text(oracle)
    neighbours = [path for path in sorted(oracle.parent.rglob("*")) if path.is_file() and path != oracle]
    used = [path for path in neighbours if f"/{path.relative_to(oracle.parent)}" in script]
    if not used:
        return oracle
    largest = max(used, key=lambda path: path.stat().st_size)
    return largest if len(strip_header(script).splitlines()) <= _LINES_OF_A_LAUNCHER else oracle


def with_opening(task: Task, desk: Desk) -> list[Draft]:
    opening = opening_of(task)
    if not opening:
        return []
    earlier = rf"\n*{re.escape(_OPENING)}\n{_FENCE}\n.*?\n{_FENCE}"
    folder = desk.new_folder(task)
    add_to_instruction(folder, f"{_OPENING}\n{_FENCE}\n{opening}\n{_FENCE}", earlier)
    return [Draft(folder, "opening")]


def programs_to_name(task: Task) -> list[str]:
    """The program that applies a patch, or runs a hidden file, says nothing about the solution."""
    oracle = task.steps[0].oracle
    script = read_text(oracle)
    if (
        _PROGRAMS in task.instruction
        or _APPLIES_A_PATCH.search(script)
        or _file_with_the_work(task) != oracle
    ):
        return []
    return [name for name in find_programs(script) if name not in _TOO_PLAIN][:_MOST_PROGRAMS]


def with_programs(task: Task, desk: Desk) -> list[Draft]:
    programs = programs_to_name(task)
    if not programs:
        return []
    folder = desk.new_folder(task)
    add_to_instruction(folder, f"{_PROGRAMS} {', '.join(programs)}.")
    return [Draft(folder, "programs")]
