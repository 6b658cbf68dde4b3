"""What a family of built-in tasks is made of."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from shlex import quote

from lorimer.tasks.builtin.families.content import Content

MAX_DEPTH = 2
MAX_BREADTH = 2


@dataclass(frozen=True)
class Job:
    """Expected values in `checks` are worked out in Python, so the gate really tests the `solution`."""

    phrasings: Sequence[str]
    solution: Sequence[str]  # one command for each turn of a demonstration
    checks: Sequence[str]
    product: str  # a file that exists afterwards, for follow-up requirements to refer to
    files: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Family:
    name: str
    skills: tuple[str, ...]
    make: Callable[[Content, int], Job]  # from content and a depth
    look_first: bool = False


def lines(items: Iterable[object]) -> str:
    return "\n".join(map(str, items))


def prints(command: str, expected: object) -> str:
    return f'[ "$({command})" = {quote(str(expected))} ]'


def holds(path: str, expected: object) -> str:
    return f"[ -f {path} ] && {prints(f'cat {path}', expected)}"


def absent(path: str) -> str:
    return f"[ ! -e {path} ]"


def intact(files: Mapping[str, str], *but: str) -> list[str]:
    return [holds(path, text) for path, text in files.items() if path not in but]


def derived(
    phrasings: Sequence[str], files: Mapping[str, str], command: str, target: str, expected: object
) -> Job:
    """A job that saves one command's output and leaves its inputs alone."""
    return Job(phrasings, [f"{command} > {target}"], [holds(target, expected), *intact(files)], target, files)


def saving(what: str, target: str) -> tuple[str, ...]:
    return (f"Save {what} to {target}.", f"Write {what} to {target}.", f"{target} should hold {what}.")
