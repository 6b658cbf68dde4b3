"""This module makes a task easier by a hint: how a solution begins, or which programs it uses."""

import re
from pathlib import Path

from lorimer.core.errors import InputError
from lorimer.core.text import read_text
from lorimer.synthesis.writers.base import Desk, Draft
from lorimer.tasks.editing import add_to_instruction
from lorimer.tasks.lineage import read_lineage
from lorimer.tasks.scripts import find_programs, strip_header
from lorimer.tasks.task import Task

_OPENING_HINT = "Hint: one solution begins like this."
_PROGRAMS_HINT = "Hint: it can be done with"
_FENCE = "~~~~~"
_MAX_OPENING_CHARACTERS = 3000
_MAX_OPENING_HINTS = 3
_MAX_PROGRAMS = 8
_MAX_LAUNCHER_LINES = 10
_OBVIOUS_PROGRAMS = {"cat", "echo", "printf", "bash", "sh", "ls"}
# These commands at a script's start do none of its work.
_PREAMBLE = re.compile(r"(?:(?:cd|set|shopt|umask)\s[^\n;&]*(?:&&|;|\n)\s*)*")
_APPLIES_A_PATCH = re.compile(r"\bgit (?:-C \S+ )?(?:apply|am)\b|(?:^|[;&|] *)patch\s", re.MULTILINE)
_BASE64_OR_BINARY = re.compile(r"[A-Za-z\d+/]{60}|\0")


def choose_opening(task: Task) -> str | None:
    """Return the start of the solution to show as a hint, or None if it would be no help.

    The first hint shows half of the solution. Each later one adds half of what is left.
    """
    earlier_hints = sum(entry.technique == "opening" for entry in read_lineage(task.folder))
    try:
        solution = strip_header(read_text(_find_solution_file(task)))
    except InputError:  # The solution is not text.
        return None

    work = _PREAMBLE.sub("", solution, count=1)
    preamble = solution.removesuffix(work)
    # A long solution is cut between lines, and a short one between words.
    pieces = work.splitlines(keepends=True) if work.count("\n") >= 3 else re.findall(r"\S+\s*", work)
    share = 1 - 0.5 ** (earlier_hints + 1)
    start_of_work = "".join(pieces[: int(len(pieces) * share)])
    opening = (preamble + start_of_work)[:_MAX_OPENING_CHARACTERS].rstrip()

    is_helpful = start_of_work and not _BASE64_OR_BINARY.search(opening)
    is_new = earlier_hints < _MAX_OPENING_HINTS and f"\n{opening}\n{_FENCE}" not in task.instruction
    return opening if is_helpful and is_new else None


def draft_opening_hint(task: Task, desk: Desk) -> list[Draft]:
    """Return a draft that shows how the solution begins, in place of any earlier such hint, or no draft."""
    opening = choose_opening(task)
    if not opening:
        return []
    earlier_hint = rf"\n*{re.escape(_OPENING_HINT)}\n{_FENCE}\n.*?\n{_FENCE}"
    folder = desk.new_folder(task)
    add_to_instruction(folder, f"{_OPENING_HINT}\n{_FENCE}\n{opening}\n{_FENCE}", earlier_hint)
    return [Draft(folder, "opening")]


def choose_programs(task: Task) -> list[str]:
    """Return the oracle's programs that are worth naming in a hint.

    There are none if the oracle applies a patch or runs a hidden file: those programs give nothing away.
    """
    oracle = task.steps[0].oracle
    script = read_text(oracle)
    if _PROGRAMS_HINT in task.instruction:
        return []
    if _APPLIES_A_PATCH.search(script) or _find_solution_file(task) != oracle:
        return []
    programs = [name for name in find_programs(script) if name not in _OBVIOUS_PROGRAMS]
    return programs[:_MAX_PROGRAMS]


def draft_programs_hint(task: Task, desk: Desk) -> list[Draft]:
    """Return a draft that names the solution's programs, or no draft."""
    programs = choose_programs(task)
    if not programs:
        return []
    folder = desk.new_folder(task)
    add_to_instruction(folder, f"{_PROGRAMS_HINT} {', '.join(programs)}.")
    return [Draft(folder, "programs")]


def _find_solution_file(task: Task) -> Path:
    """Return the file that does the oracle's work.

    A short oracle may only run, copy or apply a file that lies beside it, which the agent cannot see.
    """
    oracle = task.steps[0].oracle
    script = read_text(oracle)
    other_files = [path for path in sorted(oracle.parent.rglob("*")) if path.is_file() and path != oracle]
    used_files = [path for path in other_files if f"/{path.relative_to(oracle.parent)}" in script]
    is_launcher = used_files and len(strip_header(script).splitlines()) <= _MAX_LAUNCHER_LINES
    if not is_launcher:
        return oracle
    return max(used_files, key=lambda path: path.stat().st_size)
