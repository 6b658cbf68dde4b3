"""This module finds and reads the commits that could make a task: those that change both code and tests."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from lorimer.core.errors import TaskError
from lorimer.core.text import decode
from lorimer.tasks.files.archives import TreeFile
from lorimer.tasks.importers.git.history import Commit, History
from lorimer.tasks.importers.git.roles import FileRoles

_MAX_CHANGED_FILES = 1000


@dataclass(frozen=True)
class ChangedFile:
    """A ChangedFile holds a file's text before and after a commit. A missing file's text is empty."""

    path: str
    before: str
    after: str

    @property
    def added_lines(self) -> list[str]:
        old_lines = {line.strip() for line in self.before.splitlines()}
        return [line.strip() for line in self.after.splitlines() if line.strip() not in old_lines]


@dataclass(frozen=True)
class Fix:
    """A Fix is a commit, with its changes divided into code and tests."""

    commit: Commit
    message: str
    before: Mapping[str, TreeFile]
    """The files of the commit's parent, by path."""
    after: Mapping[str, TreeFile]
    patch: bytes
    """The commit's change to the code, without tests, their configuration or documentation."""
    code: list[ChangedFile]
    tests: list[ChangedFile]


def iter_fixing_commits(history: History, roles: FileRoles) -> Iterator[Commit]:
    """Yield the commits that change both code and tests, newest first."""
    for commit in history.iter_commits():
        paths = history.list_changed_paths(commit)
        if any(map(roles.is_code, paths)) and any(map(roles.is_test, paths)):
            yield commit


def read_fix(history: History, roles: FileRoles, commit: Commit) -> Fix:
    """Read a commit's changes. Raise TaskError, before reading any file, if it changes too many."""
    paths = history.list_changed_paths(commit)
    code_paths = [path for path in paths if roles.is_code(path)]
    if len(code_paths) > _MAX_CHANGED_FILES:
        raise TaskError(f"its fix changes over {_MAX_CHANGED_FILES:,} files")
    before = history.read_tree(commit.parent)
    after = history.read_tree(commit.id)

    def read_text(tree: Mapping[str, TreeFile], path: str) -> str:
        return decode(history.read_files([tree[path]])[0]) if path in tree else ""

    def read_change(path: str) -> ChangedFile:
        return ChangedFile(path, read_text(before, path), read_text(after, path))

    return Fix(
        commit=commit,
        message=history.read_message(commit),
        before=before,
        after=after,
        patch=history.read_patch(commit, code_paths),
        code=[read_change(path) for path in code_paths],
        tests=[read_change(path) for path in paths if roles.is_test(path)],
    )


def make_empty_fix(history: History) -> Fix:
    """Return the newest commit as a fix that changes nothing, to try the test command on."""
    tree = history.read_tree(history.head)
    commit = Commit(id=history.head, parent=history.head)
    return Fix(commit, message="", before=tree, after=tree, patch=b"", code=[], tests=[])
