"""This module defines a family of built-in tasks, and the shell checks from which its tests are made."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from shlex import quote

from lorimer.tasks.builtin.families.content import ContentSampler

MAX_DEPTH = 2
MAX_BREADTH = 2


@dataclass(frozen=True)
class Job:
    """A Job is the core of one built-in task: its instruction, oracle, tests and input files."""

    phrasings: Sequence[str]
    """Equivalent instructions, of which the task gets one."""
    solution: Sequence[str]
    """One command for each turn of a demonstration."""
    checks: Sequence[str]
    """Shell conditions. Their expected values are computed in Python, so the gate really tests `solution`."""
    result_file: str
    """A file that exists once the job is done, for follow-up requirements to refer to."""
    files: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Family:
    """A Family is one kind of job, which comes in three depths."""

    name: str
    skills: tuple[str, ...]
    make_job: Callable[[ContentSampler, int], Job]
    """This function makes a job of the given depth."""
    look_first: bool = False
    """Whether the agent must read a file first, because the instruction does not say enough."""


def join_lines(items: Iterable[object]) -> str:
    return "\n".join(map(str, items))


def expect_output(command: str, expected: object) -> str:
    """Return a check that a command prints this text."""
    return f'[ "$({command})" = {quote(str(expected))} ]'


def expect_content(path: str, expected: object) -> str:
    """Return a check that a file holds this text."""
    return f"[ -f {path} ] && {expect_output(f'cat {path}', expected)}"


def expect_absent(path: str) -> str:
    """Return a check that a path does not exist."""
    return f"[ ! -e {path} ]"


def expect_unchanged(files: Mapping[str, str], *exceptions: str) -> list[str]:
    """Return a check for each of the files, apart from the exceptions, that it still holds its text."""
    return [expect_content(path, text) for path, text in files.items() if path not in exceptions]


def make_output_job(
    phrasings: Sequence[str], files: Mapping[str, str], command: str, target: str, expected: object
) -> Job:
    """Return a job that saves one command's output to `target`, and leaves its input files unchanged."""
    checks = [expect_content(target, expected), *expect_unchanged(files)]
    return Job(phrasings, [f"{command} > {target}"], checks, target, files)


def phrase_saving(what: str, target: str) -> tuple[str, ...]:
    """Return three ways to ask that something be saved to a file."""
    return (f"Save {what} to {target}.", f"Write {what} to {target}.", f"{target} should hold {what}.")
