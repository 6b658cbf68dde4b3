"""A task's skills: those in its metadata, or else those that its solution and files show."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import permutations

from lorimer.core.text import read_text
from lorimer.tasks.files.listing import list_task_entries
from lorimer.tasks.scripts import find_programs
from lorimer.tasks.task import Task

_NEIGHBOURS = 2
_SEPARATOR = re.compile("[,;|\n\u3001\uff0c\uff1b]")
_BY_PROGRAM = {
    "text": "awk sed grep cut sort uniq tr wc head tail paste",
    "files": "cp mv rm mkdir find ln touch",
    "permissions": "chmod chown umask",
    "archives": "tar zip unzip gzip gunzip xz 7z",
    "python": "python python3 pip pip3 pytest uv",
    "git": "git",
    "json": "jq",
    "build": "make cmake gcc g++ cargo go javac",
    "network": "curl wget ssh nc nginx",
    "database": "sqlite3 psql mysql redis-cli",
    "cryptography": "openssl gpg base64 sha256sum",
    "packages": "apt apt-get npm conda",
    "processes": "kill pkill ps systemctl service crontab",
}
_BY_ENDING = {"py": "python", "csv": "csv", "json": "json", "jsonl": "json", "log": "logs", "sql": "database"}
_BY_ENDING |= {
    "yaml": "configuration",
    "yml": "configuration",
    "toml": "configuration",
    "ini": "configuration",
}


def find_skills(task: Task) -> frozenset[str]:
    declared = [*task.keywords]
    for value in map(task.metadata.get, ("skills", "tags", "category")):
        declared += map(str, value) if isinstance(value, list) else _SEPARATOR.split(str(value or ""))
    return frozenset(filter(None, map(normalize_skill, declared))) or _inferred(task)


def normalize_skill(text: str) -> str:
    """Return one name for a skill, whatever its case, its letters' width, and the marks typed around it."""
    plain = unicodedata.normalize("NFKC", text).lower()
    return "-".join(plain.split()).strip("'\"`*").rstrip(".")


def skills_in(value: object) -> tuple[str, ...]:
    """Return the skills in a table's cell: a list, or names between commas, semicolons, bars or spaces."""
    if isinstance(value, list):
        names = [name for one in value if one is not None for name in _SEPARATOR.split(str(one))]
    else:
        # A data frame writes a list into a cell as ['git', 'csv'], and a database as {git,csv}.
        text = str(value or "").strip().strip("[]{}")
        names = _SEPARATOR.split(text) if _SEPARATOR.search(text) else text.split()
    return tuple(dict.fromkeys(filter(None, map(normalize_skill, names))))


def _inferred(task: Task) -> frozenset[str]:
    scripts = [read_text(step.oracle) for step in task.steps if step.oracle.is_file()]
    programs = {program for script in scripts for program in find_programs(script)}
    names = " ".join(
        [task.instruction, *(path.name for path in list_task_entries(task.folder / "environment"))]
    )
    skills = {skill for skill, own in _BY_PROGRAM.items() if not programs.isdisjoint(own.split())}
    skills |= {_BY_ENDING[ending] for ending in re.findall(r"\w\.(\w+)", names) if ending in _BY_ENDING}
    return frozenset(skills or {"shell"})


def find_related_skills(pool: Sequence[frozenset[str]]) -> list[frozenset[str]]:
    """For each task, the skills that other tasks most often have beside its own."""
    beside: dict[str, Counter[str]] = defaultdict(Counter)
    for skills, count in Counter(pool).items():
        for skill, other in permutations(sorted(skills), 2):
            beside[skill][other] += count
    nearest = {skill: counts.most_common(4 * _NEIGHBOURS) for skill, counts in beside.items()}

    def near(skills: Iterable[str]) -> frozenset[str]:
        votes: Counter[str] = Counter()
        for skill in sorted(skills):
            votes.update({other: count for other, count in nearest.get(skill, ()) if other not in skills})
        return frozenset(other for other, _ in votes.most_common(_NEIGHBOURS))

    found = {skills: near(skills) for skills in set(pool)}
    return [found[skills] for skills in pool]
