"""Reading a repository with git's plumbing commands, which the user's settings do not change."""

import io
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lorimer.core.errors import InputError
from lorimer.tasks.files.archives import TreeFile
from lorimer.tasks.sources.git import check_tree, git_variables


@dataclass(frozen=True)
class Commit:
    id: str
    parent: str


class History:
    def __init__(self, folder: Path) -> None:
        if not shutil.which("git"):
            raise InputError("reading a repository needs git, which is not installed")
        if not folder.is_dir():
            raise InputError(f"there is no folder {folder}")
        self.folder = folder
        if self._text("rev-parse", "--show-prefix"):
            top = self._text("rev-parse", "--show-toplevel")
            raise InputError(f"{folder} is only a folder of the repository {top}; name that instead")
        if not self._text("rev-list", "--all", "--max-count=1"):
            raise InputError(f"{folder} has no commits")
        self.head = self._text("rev-parse", "--verify", "HEAD^{commit}")
        check_tree(folder, self.head, str(folder))

    @property
    def is_shallow(self) -> bool:
        return self._text("rev-parse", "--is-shallow-repository") == "true"

    def commits(self) -> Iterator[Commit]:
        """Yield the commits that have one parent, newest first."""
        listing = self._text("rev-list", "--min-parents=1", "--max-parents=1", "--parents", self.head)
        for line in listing.splitlines():
            yield Commit(*line.split())

    def number_of(self, commit: Commit) -> int:
        """Count the commit and its ancestors, which gives it a higher number than any of those."""
        return int(self._text("rev-list", "--count", commit.id))

    def message(self, commit: Commit) -> str:
        shown = self._git("rev-list", "--max-count=1", "--encoding=UTF-8", "--format=%B", commit.id)
        return shown.decode(errors="replace").partition("\n")[2].strip()

    def changed_paths(self, commit: Commit) -> list[str]:
        names = self._git("diff-tree", "-r", "-z", "--no-renames", "--name-only", commit.parent, commit.id)
        return os.fsdecode(names).split("\0")[:-1]

    def patch(self, commit: Commit, paths: Sequence[str]) -> bytes:
        patch = self._git(
            "diff-tree", "-p", "--binary", "--no-renames", commit.parent, commit.id, "--", *paths
        )
        # Only a binary patch needs the hashes, and a model should not learn to make them up.
        return re.sub(rb"(?m)^index \w+\.\.\w+( \d+)?\n(?=--- )", b"", patch)

    def tree(self, revision: str) -> dict[str, TreeFile]:
        """Return the files and links of a commit, by path. Submodules are left out."""
        files = {}
        for entry in os.fsdecode(self._git("ls-tree", "-r", "-z", "--long", revision)).split("\0")[:-1]:
            facts, _, path = entry.partition("\t")
            mode, kind, blob, size = facts.split()
            if not {"", ".", "..", ".git"}.isdisjoint(path.split("/")):
                raise InputError(f"commit {revision} holds the path {path!r}, which git would not check out")
            if kind == "blob":
                if not size.isdecimal():
                    raise InputError(
                        f"{self.folder} lacks the content of {path} at {revision[:8]}; clone it again"
                    )
                files[path] = TreeFile(path, int(mode, 8), int(size), blob)
        return files

    def read(self, files: Sequence[TreeFile]) -> list[bytes]:
        wanted = "".join(f"{file.source}\n" for file in files)
        answer = io.BytesIO(self._git("cat-file", "--batch", given=wanted.encode()))
        contents = []
        for file in files:
            answer.readline()
            contents.append(answer.read(file.size))
            answer.readline()
        return contents

    def last_change(self, revision: str, paths: Sequence[str]) -> str:
        """Return the newest commit up to `revision` that changed any of the paths, or else the first one."""
        if paths:
            return self._text("rev-list", "--max-count=1", revision, "--", *paths)
        return self._text("rev-list", "--first-parent", "--max-parents=0", revision)

    def _text(self, *words: str) -> str:
        return os.fsdecode(self._git(*words)).strip()

    def _git(self, *words: str, given: bytes = b"") -> bytes:
        result = subprocess.run(
            ["git", "--literal-pathspecs", *words],
            cwd=self.folder,
            env=git_variables(os.environ),
            input=given,
            capture_output=True,
            check=False,
        )
        if result.returncode:
            said = result.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise InputError(f"git cannot read {self.folder}: {said}")
        return result.stdout
