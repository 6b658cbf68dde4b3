"""A task in the form in which it is compared with others: its question, solution, tests and data.

The question and the solution are read at once. The data may be a whole repository, so it is read only when
a comparison gets that far.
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
from lorimer.tasks.task import Task

SHINGLE_WORDS = 4
_LARGEST_TEXT_BYTES = 1 << 20
_LINES_OF_A_WHOLE_FILE = 6
# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")
_SENTENCE_END = re.compile(r"\n|(?<=[.?!:])\s+|(?<=[\u3002\uff01\uff1f])")
_HUNK_HEADER = re.compile(r"@@ -\d+(?:,(\d+))? \+\d+(?:,(\d+))? @@")
_PLACES_FILES = re.compile(r"(?i)(FROM|WORKDIR|COPY|ADD|LABEL|CMD|EXPOSE) ")


@dataclass(frozen=True)
class Files:
    """Some files of a task, by a hash of their contents, and the settings that go with them."""

    paths: dict[str, Path]
    settings: frozenset[str]

    @cached_property
    def identity(self) -> int:
        return hash((frozenset(self.paths), self.settings))


class Features:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.question = words_in(task.instruction)
        self.question_shingles = shingles(self.question)
        self.question_set = frozenset(self.question_shingles)
        self.question_hash = hash(("question", *self.question))
        self._read_solution()

    @property
    def solution_hash(self) -> int:
        return hash(("solution", *self.solution_lines))

    @property
    def setting_hash(self) -> int:
        return hash((self.tests.identity, self.image))

    @property
    def index_keys(self) -> frozenset[int]:
        """Return all that the task can be looked up by."""
        wholes = {self.question_hash, self.solution_hash, self.setting_hash, *map(hash, self.sentences)}
        return self.question_set | self.solution_set | wholes

    @cached_property
    def sentences(self) -> list[str]:
        sentences = (" ".join(text.lower().split()) for text in _SENTENCE_END.split(self.task.instruction))
        return [sentence for sentence in sentences if sentence]

    @cached_property
    def tests(self) -> Files:
        folders = dict.fromkeys(folder for step in self.task.steps for folder in step.tests)
        settings = {
            f"{name}={value}" for step in self.task.steps for name, value in step.verifier.env.items()
        }
        return Files({_digest(path): path for path in iter_files(folders)}, frozenset(settings))

    @cached_property
    def test_script_shingles(self) -> frozenset[int]:
        """Return the shingles of each test.sh, which is where tasks from one generator are most alike."""
        scripts = [path for path in self.tests.paths.values() if path.name == "test.sh"]
        lines = [line for path in scripts for line in code_lines(text_of(path) or "")]
        return frozenset(shingles(words_in("\n".join(lines))))

    @cached_property
    def data(self) -> Files:
        """Return what the agent finds in its sandbox, apart from the base image."""
        dockerfile = self.task.folder / "environment" / "Dockerfile"
        paths = {_digest(path): path for path in iter_files(self._data_folders) if path != dockerfile}
        settings = {line for line in self._dockerfile_lines if not _PLACES_FILES.match(line)}
        settings |= {f"{name}={value}" for name, value in self.task.env.items()}
        return Files(paths, frozenset(settings))

    @cached_property
    def image(self) -> str:
        """Return the base image, with any working folder, since one image may hold many tasks."""
        lines = iter_instructions("\n".join(self._dockerfile_lines))
        bases = [split_flags(arguments)[1].split()[:1] for keyword, arguments in lines if keyword == "FROM"]
        return f"{self.task.image or bases} {self.task.workdir}"

    @cached_property
    def _dockerfile_lines(self) -> list[str]:
        dockerfile = self.task.folder / "environment" / "Dockerfile"
        return code_lines(text_of(dockerfile) or "") if dockerfile.is_file() else []

    @property
    def _data_folders(self) -> list[Path]:
        return [self.task.folder / "environment", *(step.files for step in self.task.steps if step.files)]

    def _read_solution(self) -> None:
        """Keep what the solution changes, and leave out what it only repeats of the task's files."""
        lines: list[str] = []
        added: list[str] = []
        removed: list[str] = []
        for path in iter_files(dict.fromkeys(step.oracle.parent for step in self.task.steps)):
            text = text_of(path)
            if text is None:
                lines.append(_digest(path))
            else:
                _sort_lines(text, lines, added, removed)
        self.is_patch = bool(added or removed)
        self.edits_files = self.is_patch
        if self.is_patch:
            lines = added
        elif len(lines) >= _LINES_OF_A_WHOLE_FILE:
            given = self._lines_of_files_named_in("\n".join(lines))
            new_lines = [line for line in lines if line not in given]
            self.edits_files = len(new_lines) < len(lines) / 2
            lines = new_lines
        # A removed line is marked, so that a commit is not taken for the one that it reverts.
        self.solution_lines = lines + [f"- {line}" for line in removed]
        words = words_in("\n".join(lines)) + [f"-{word}" for word in words_in("\n".join(removed))]
        self.solution_set = frozenset(shingles(words))

    def _lines_of_files_named_in(self, script: str) -> set[str]:
        names = set(re.findall(r"[\w.-]+", script))
        paths = [path for path in iter_files(self._data_folders) if path.name in names]
        return {line for path in paths for line in code_lines(text_of(path) or "")}


def words_in(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def shingles(words: Sequence[str]) -> list[int]:
    """Return a hash of each run of four words, in order. A shorter text is one shingle."""
    if 0 < len(words) < SHINGLE_WORDS:
        return [hash(tuple(words))]
    shifted = [words[start:] for start in range(SHINGLE_WORDS)]
    return list(map(hash, zip(*shifted, strict=False)))


def code_lines(text: str) -> list[str]:
    """Return a file's lines without their layout, and without blank lines and comment lines."""
    lines = (" ".join(line.split()) for line in text.split("\n"))
    return [line for line in lines if line and not line.startswith("#")]


def text_of(path: Path) -> str | None:
    """Return a file's text, or None if it is binary or very large."""
    with path.open("rb") as file:
        data = file.read(_LARGEST_TEXT_BYTES + 1)
    if len(data) > _LARGEST_TEXT_BYTES:
        return None
    text = decode(data)
    return None if "\0" in text else text


def _digest(path: Path) -> str:
    if is_shared_archive(path):
        return path.name  # its name is its hash
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 16):
            digest.update(block)
    return digest.hexdigest()


def _sort_lines(text: str, plain: list[str], added: list[str], removed: list[str]) -> None:
    """Append each line of a script or a diff to its list. A hunk's unchanged lines go in none."""
    old_left = 0
    new_left = 0
    for line in text.split("\n"):
        if header := _HUNK_HEADER.match(line):
            old_left = int(header[1] or 1)
            new_left = int(header[2] or 1)
        elif old_left <= 0 and new_left <= 0:
            plain += code_lines(line)
        elif line.startswith("+"):
            added += code_lines(line[1:])
            new_left -= 1
        elif line.startswith("-"):
            removed += code_lines(line[1:])
            old_left -= 1
        elif not line.startswith("\\"):
            old_left -= 1
            new_left -= 1
