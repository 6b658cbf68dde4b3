"""This module extracts the parts by which tasks are compared: the question, solution, tests and data.

The question (the instruction) and the solution are read at once. The data may be a whole repository, so it is
read only when a comparison gets that far.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lorimer.core.text import decode
from lorimer.tasks.docker.syntax import iter_instructions, split_flags
from lorimer.tasks.files.archives import is_shared_archive
from lorimer.tasks.files.listing import iter_files
from lorimer.tasks.miniwob.families import read_page_spec
from lorimer.tasks.task import Task

SHINGLE_WORDS = 4
_MAX_TEXT_BYTES = 1 << 20
# A solution with at least this many lines may be rewriting a whole file of the task.
_MIN_WHOLE_FILE_LINES = 6
# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")
_SENTENCE_END = re.compile(r"\n|(?<=[.?!:])\s+|(?<=[\u3002\uff01\uff1f])")
_HUNK_HEADER = re.compile(r"@@ -\d+(?:,(\d+))? \+\d+(?:,(\d+))? @@")
# These Dockerfile lines only say where files go, so they are not compared.
_LAYOUT_LINE = re.compile(r"(?i)(FROM|WORKDIR|COPY|ADD|LABEL|CMD|EXPOSE) ")


@dataclass(frozen=True)
class FileSet:
    """A FileSet holds a task's tests or its data: files by the hash of their content, and their settings."""

    paths: dict[str, Path]
    settings: frozenset[str]

    @cached_property
    def identity(self) -> int:
        return hash((frozenset(self.paths), self.settings))


@dataclass(frozen=True)
class SolutionFeatures:
    """SolutionFeatures holds what an oracle changes, without what it only repeats of the task's files."""

    lines: list[str]
    shingles: frozenset[int]
    is_patch: bool
    edits_files: bool
    """Whether it is a patch, or writes out a file that mostly equals one of the task's."""


class TaskFeatures:
    """TaskFeatures holds one task in the form in which it is compared with others."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.question_words = split_words(task.instruction)
        self.ordered_question_shingles = make_shingles(self.question_words)
        self.question_shingles = frozenset(self.ordered_question_shingles)
        self.question_hash = hash(("question", *self.question_words))
        self.solution = self._read_solution()
        page = read_page_spec(task)
        self.page_fingerprint = page.fingerprint if page else ""

    @property
    def solution_hash(self) -> int:
        return hash(("solution", *self.solution.lines))

    @property
    def setup_hash(self) -> int:
        """Return a hash of the task's tests and its image."""
        return hash((self.tests.identity, self.image))

    @property
    def index_keys(self) -> frozenset[int]:
        """Return every key by which the task can be looked up: its shingles, and hashes of whole parts."""
        whole_parts = {self.question_hash, self.solution_hash, self.setup_hash, *map(hash, self.sentences)}
        if self.page_fingerprint:
            whole_parts.add(hash(self.page_fingerprint))
        return self.question_shingles | self.solution.shingles | whole_parts

    @cached_property
    def sentences(self) -> list[str]:
        sentences = (" ".join(text.lower().split()) for text in _SENTENCE_END.split(self.task.instruction))
        return [sentence for sentence in sentences if sentence]

    @cached_property
    def tests(self) -> FileSet:
        folders = dict.fromkeys(folder for step in self.task.steps for folder in step.tests)
        settings = {
            f"{name}={value}" for step in self.task.steps for name, value in step.verifier.env.items()
        }
        return FileSet({_hash_content(path): path for path in iter_files(folders)}, frozenset(settings))

    @cached_property
    def test_script_shingles(self) -> frozenset[int]:
        """Return the shingles of each test.sh, which is where tasks from one generator are most alike."""
        scripts = [path for path in self.tests.paths.values() if path.name == "test.sh"]
        lines = [line for path in scripts for line in _read_code_lines(path)]
        return frozenset(make_shingles(split_words("\n".join(lines))))

    @cached_property
    def data(self) -> FileSet:
        """Return what the agent finds in its sandbox, apart from the base image."""
        dockerfile = self._dockerfile
        paths = {_hash_content(path): path for path in iter_files(self._data_folders) if path != dockerfile}
        settings = {line for line in self._dockerfile_lines if not _LAYOUT_LINE.match(line)}
        settings |= {f"{name}={value}" for name, value in self.task.env.items()}
        return FileSet(paths, frozenset(settings))

    @cached_property
    def image(self) -> str:
        """Return the base image with the working folder, since one image may hold many tasks."""
        lines = iter_instructions("\n".join(self._dockerfile_lines))
        bases = [split_flags(arguments)[1].split()[:1] for keyword, arguments in lines if keyword == "FROM"]
        return f"{self.task.image or bases} {self.task.workdir}"

    @property
    def _dockerfile(self) -> Path:
        return self.task.folder / "environment" / "Dockerfile"

    @cached_property
    def _dockerfile_lines(self) -> list[str]:
        return _read_code_lines(self._dockerfile) if self._dockerfile.is_file() else []

    @property
    def _data_folders(self) -> list[Path]:
        return [self.task.folder / "environment", *(step.files for step in self.task.steps if step.files)]

    def _read_solution(self) -> SolutionFeatures:
        lines: list[str] = []
        added: list[str] = []
        removed: list[str] = []
        for path in iter_files(dict.fromkeys(step.oracle.parent for step in self.task.steps)):
            text = read_small_text(path)
            if text is None:
                lines.append(_hash_content(path))
            else:
                _classify_lines(text, lines, added, removed)

        is_patch = bool(added or removed)
        edits_files = is_patch
        if is_patch:
            lines = added
        elif len(lines) >= _MIN_WHOLE_FILE_LINES:
            existing_lines = self._read_files_named_in("\n".join(lines))
            new_lines = [line for line in lines if line not in existing_lines]
            edits_files = len(new_lines) < len(lines) / 2
            lines = new_lines

        # A removed line is marked, so that a commit is not taken for the one that it reverts.
        words = split_words("\n".join(lines)) + [f"-{word}" for word in split_words("\n".join(removed))]
        return SolutionFeatures(
            lines=lines + [f"- {line}" for line in removed],
            shingles=frozenset(make_shingles(words)),
            is_patch=is_patch,
            edits_files=edits_files,
        )

    def _read_files_named_in(self, script: str) -> set[str]:
        """Return the lines of those data files whose names a script mentions."""
        names = set(re.findall(r"[\w.-]+", script))
        paths = [path for path in iter_files(self._data_folders) if path.name in names]
        return {line for path in paths for line in _read_code_lines(path)}


def split_words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def make_shingles(words: Sequence[str]) -> list[int]:
    """Return a hash of each run of four words, in order. A shorter text is one shingle."""
    if 0 < len(words) < SHINGLE_WORDS:
        return [hash(tuple(words))]
    shifted = [words[start:] for start in range(SHINGLE_WORDS)]
    return list(map(hash, zip(*shifted, strict=False)))


def split_code_lines(text: str) -> list[str]:
    """Return a file's lines with their spacing normalized, and without blank lines and comment lines."""
    lines = (" ".join(line.split()) for line in text.split("\n"))
    return [line for line in lines if line and not line.startswith("#")]


def read_small_text(path: Path) -> str | None:
    """Return a file's text, or None if it is binary or very large."""
    with path.open("rb") as file:
        data = file.read(_MAX_TEXT_BYTES + 1)
    if len(data) > _MAX_TEXT_BYTES:
        return None
    text = decode(data)
    return None if "\0" in text else text


def _read_code_lines(path: Path) -> list[str]:
    return split_code_lines(read_small_text(path) or "")


def _hash_content(path: Path) -> str:
    if is_shared_archive(path):
        return path.name  # Its name is its hash.
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 16):
            digest.update(block)
    return digest.hexdigest()


def _classify_lines(text: str, plain: list[str], added: list[str], removed: list[str]) -> None:
    """Append each line of a script or a diff to its list. A hunk's unchanged lines go in none."""
    # These count the lines of the current hunk that are still to come, on each side.
    old_remaining = 0
    new_remaining = 0
    for line in text.split("\n"):
        header = _HUNK_HEADER.match(line)
        if header:
            old_remaining = int(header[1] or 1)
            new_remaining = int(header[2] or 1)
        elif old_remaining <= 0 and new_remaining <= 0:
            plain += split_code_lines(line)
        elif line.startswith("+"):
            added += split_code_lines(line[1:])
            new_remaining -= 1
        elif line.startswith("-"):
            removed += split_code_lines(line[1:])
            old_remaining -= 1
        elif not line.startswith("\\"):
            old_remaining -= 1
            new_remaining -= 1
