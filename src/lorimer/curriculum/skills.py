"""This module finds the skills that a task exercises, such as `git` or `csv`.

The curriculum's coverage targets count these. They have nothing to do with Agent Skills (SKILL.md folders).
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import permutations

from lorimer.core.text import read_text
from lorimer.tasks.files.listing import list_task_entries
from lorimer.tasks.scripts import find_programs
from lorimer.tasks.task import Task

_RELATED_PER_TASK = 2
_RELATED_PER_SKILL = 4 * _RELATED_PER_TASK
_SEPARATOR = re.compile("[,;|\n\u3001\uff0c\uff1b]")
_FILE_EXTENSION = re.compile(r"\w\.(\w+)")
_PROGRAMS_BY_SKILL = {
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
_SKILL_BY_EXTENSION = {
    "py": "python",
    "csv": "csv",
    "json": "json",
    "jsonl": "json",
    "log": "logs",
    "sql": "database",
    "yaml": "configuration",
    "yml": "configuration",
    "toml": "configuration",
    "ini": "configuration",
}


def find_skills(task: Task) -> frozenset[str]:
    """Return the skills that a task declares. If a folder declares none, infer them from its files."""
    declared = list(task.keywords)
    for key in ("skills", "tags", "category"):
        value = task.metadata.get(key)
        if isinstance(value, list):
            declared += map(str, value)
        else:
            declared += _SEPARATOR.split(str(value or ""))
    skills = frozenset(filter(None, map(normalize_skill, declared)))
    if task.is_row:
        return skills
    return skills or _infer_skills(task)


def normalize_skill(text: str) -> str:
    """Return one name for a skill, whatever its case, its letters' width, and the marks typed around it."""
    plain = unicodedata.normalize("NFKC", text).lower()
    return "-".join(plain.split()).strip("'\"`*").rstrip(".")


def parse_skills(cell: object) -> tuple[str, ...]:
    """Return the skills in a table's cell: a list, or names between commas, semicolons, bars or spaces."""
    if isinstance(cell, list):
        items = [str(item) for item in cell if item is not None]
        names = [name for item in items for name in _SEPARATOR.split(item)]
    else:
        # A data frame writes a list into a cell as ['git', 'csv'], and a database as {git,csv}.
        text = str(cell or "").strip().strip("[]{}")
        names = _SEPARATOR.split(text) if _SEPARATOR.search(text) else text.split()
    return tuple(dict.fromkeys(filter(None, map(normalize_skill, names))))


def _infer_skills(task: Task) -> frozenset[str]:
    scripts = [read_text(step.oracle) for step in task.steps if step.oracle.is_file()]
    programs = {program for script in scripts for program in find_programs(script)}
    skills = {skill for skill, names in _PROGRAMS_BY_SKILL.items() if not programs.isdisjoint(names.split())}

    file_names = [path.name for path in list_task_entries(task.folder / "environment")]
    extensions = _FILE_EXTENSION.findall(" ".join([task.instruction, *file_names]))
    skills |= {_SKILL_BY_EXTENSION[extension] for extension in extensions if extension in _SKILL_BY_EXTENSION}
    return frozenset(skills or {"shell"})


def find_related_skills(skills_by_task: Sequence[frozenset[str]]) -> list[frozenset[str]]:
    """Return, for each task, the skills that other tasks most often have together with its own."""
    co_occurrences: dict[str, Counter[str]] = defaultdict(Counter)
    for skills, task_count in Counter(skills_by_task).items():
        for skill, other in permutations(sorted(skills), 2):
            co_occurrences[skill][other] += task_count
    closest = {skill: counts.most_common(_RELATED_PER_SKILL) for skill, counts in co_occurrences.items()}

    related: dict[frozenset[str], frozenset[str]] = {}
    for skills in set(skills_by_task):
        votes: Counter[str] = Counter()
        for skill in sorted(skills):
            votes.update({other: count for other, count in closest.get(skill, ()) if other not in skills})
        related[skills] = frozenset(other for other, _ in votes.most_common(_RELATED_PER_TASK))
    return [related[skills] for skills in skills_by_task]
