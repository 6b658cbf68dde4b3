"""The commits that could make a task: those that change both code and tests."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from lorimer.core.errors import TaskError
from lorimer.core.text import decode
from lorimer.tasks.files.archives import TreeFile
from lorimer.tasks.importers.git.history import Commit, History
from lorimer.tasks.importers.git.roles import FileRoles

_MOST_CHANGED_FILES = 1000


@dataclass(frozen=True)
class Change:
    """One file's text before and after a commit. It is empty where the file does not exist."""

    path: str
    before: str
    after: str

    @property
    def added_lines(self) -> list[str]:
        old_lines = {line.strip() for line in self.before.splitlines()}
        return [line.strip() for line in self.after.splitlines() if line.strip() not in old_lines]


@dataclass(frozen=True)
class Fix:
    """`patch` is the commit's change to the code, without its tests, their configuration and prose."""

    commit: Commit
    message: str
    before: Mapping[str, TreeFile]
    after: Mapping[str, TreeFile]
    patch: bytes
    code: list[Change]
    tests: list[Change]


def iter_fixing_commits(history: History, roles: FileRoles) -> Iterator[Commit]:
    for commit in history.commits():
        paths = history.changed_paths(commit)
        if any(map(roles.is_code, paths)) and any(map(roles.is_test, paths)):
            yield commit


def read_fix(history: History, roles: FileRoles, commit: Commit) -> Fix:
    paths = history.changed_paths(commit)
    code_paths = [path for path in paths if roles.is_code(path)]
    if len(code_paths) > _MOST_CHANGED_FILES:
        raise TaskError(f"its fix changes over {_MOST_CHANGED_FILES:,} files")
    before = history.tree(commit.parent)
    after = history.tree(commit.id)

    def text_in(tree: Mapping[str, TreeFile], path: str) -> str:
        return decode(history.read([tree[path]])[0]) if path in tree else ""

    def change_of(path: str) -> Change:
        return Change(path, text_in(before, path), text_in(after, path))

    return Fix(
        commit=commit,
        message=history.message(commit),
        before=before,
        after=after,
        patch=history.patch(commit, code_paths),
        code=[change_of(path) for path in code_paths],
        tests=[change_of(path) for path in paths if roles.is_test(path)],
    )


def make_empty_fix(history: History) -> Fix:
    """Return the newest commit as a fix that changes nothing, to try the test command on."""
    tree = history.tree(history.head)
    return Fix(Commit(history.head, history.head), "", tree, tree, b"", [], [])
