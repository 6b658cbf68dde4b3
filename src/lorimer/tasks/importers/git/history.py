"""This module reads a repository with git's plumbing commands, which the user's settings do not change."""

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
from lorimer.tasks.sources.git import check_tree_size, make_git_environment


@dataclass(frozen=True)
class Commit:
    """A Commit holds the hashes of a commit and of its only parent."""

    id: str
    parent: str


class History:
    """A History reads the commits, trees and files of a local git repository, and never changes it."""

    def __init__(self, folder: Path) -> None:
        if not shutil.which("git"):
            raise InputError("reading a repository needs git, which is not installed")
        if not folder.is_dir():
            raise InputError(f"there is no folder {folder}")
        self.folder = folder
        if self._run_for_text("rev-parse", "--show-prefix"):
            top = self._run_for_text("rev-parse", "--show-toplevel")
            raise InputError(f"{folder} is only a folder of the repository {top}; name that instead")
        if not self._run_for_text("rev-list", "--all", "--max-count=1"):
            raise InputError(f"{folder} has no commits")
        self.head = self._run_for_text("rev-parse", "--verify", "HEAD^{commit}")
        check_tree_size(folder, self.head, str(folder))

    @property
    def is_shallow(self) -> bool:
        return self._run_for_text("rev-parse", "--is-shallow-repository") == "true"

    def iter_commits(self) -> Iterator[Commit]:
        """Yield the commits that have one parent, newest first."""
        listing = self._run_for_text("rev-list", "--min-parents=1", "--max-parents=1", "--parents", self.head)
        for line in listing.splitlines():
            yield Commit(*line.split())

    def count_ancestors(self, commit: Commit) -> int:
        """Count a commit and its ancestors. The number is higher for it than for any of those."""
        return int(self._run_for_text("rev-list", "--count", commit.id))

    def read_message(self, commit: Commit) -> str:
        output = self._run_git("rev-list", "--max-count=1", "--encoding=UTF-8", "--format=%B", commit.id)
        return output.decode(errors="replace").partition("\n")[2].strip()

    def list_changed_paths(self, commit: Commit) -> list[str]:
        names = self._run_git(
            "diff-tree", "-r", "-z", "--no-renames", "--name-only", commit.parent, commit.id
        )
        return os.fsdecode(names).split("\0")[:-1]

    def read_patch(self, commit: Commit, paths: Sequence[str]) -> bytes:
        """Return a commit's changes to some files, in the form that `git apply` takes."""
        patch = self._run_git(
            "diff-tree", "-p", "--binary", "--no-renames", commit.parent, commit.id, "--", *paths
        )
        # Only a binary patch needs the hashes, and a model should not learn to make them up.
        return re.sub(rb"(?m)^index \w+\.\.\w+( \d+)?\n(?=--- )", b"", patch)

    def read_tree(self, revision: str) -> dict[str, TreeFile]:
        """Return the files and links of a commit, by path. Submodules are left out."""
        files = {}
        listing = os.fsdecode(self._run_git("ls-tree", "-r", "-z", "--long", revision))
        for entry in listing.split("\0")[:-1]:
            header, _, path = entry.partition("\t")
            mode, kind, blob, size = header.split()
            if not {"", ".", "..", ".git"}.isdisjoint(path.split("/")):
                raise InputError(f"commit {revision} holds the path {path!r}, which git would not check out")
            if kind == "blob":
                if not size.isdecimal():
                    raise InputError(
                        f"{self.folder} lacks the content of {path} at {revision[:8]}; clone it again"
                    )
                files[path] = TreeFile(path, int(mode, 8), int(size), blob)
        return files

    def read_files(self, files: Sequence[TreeFile]) -> list[bytes]:
        """Return the contents of some files, in order, with one call to git."""
        request = "".join(f"{file.source}\n" for file in files)
        response = io.BytesIO(self._run_git("cat-file", "--batch", stdin=request.encode()))
        contents = []
        for file in files:
            # Git prints a header line, the content, and a newline.
            response.readline()
            contents.append(response.read(file.size))
            response.readline()
        return contents

    def find_last_change(self, revision: str, paths: Sequence[str]) -> str:
        """Return the newest commit up to `revision` that changed any of the paths, or else the first one."""
        if paths:
            return self._run_for_text("rev-list", "--max-count=1", revision, "--", *paths)
        return self._run_for_text("rev-list", "--first-parent", "--max-parents=0", revision)

    def _run_for_text(self, *arguments: str) -> str:
        return os.fsdecode(self._run_git(*arguments)).strip()

    def _run_git(self, *arguments: str, stdin: bytes = b"") -> bytes:
        result = subprocess.run(
            ["git", "--literal-pathspecs", *arguments],
            cwd=self.folder,
            env=make_git_environment(os.environ),
            input=stdin,
            capture_output=True,
            check=False,
        )
        if result.returncode:
            cause = result.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise InputError(f"git cannot read {self.folder}: {cause}")
        return result.stdout
