"""This module finds out whether a task's image would show the agent its solution or its hidden tests."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lorimer.core.text import decode, read_text
from lorimer.tasks.docker.build_plan import list_build_inputs
from lorimer.tasks.docker.dockerignore import read_ignore_rules
from lorimer.tasks.docker.errors import NeedsContainer
from lorimer.tasks.docker.syntax import iter_instructions, split_listed_words
from lorimer.tasks.files.listing import iter_files
from lorimer.tasks.scripts import strip_header
from lorimer.tasks.task import Task

_MAX_SCRIPT_BYTES = 1 << 20
# A shorter script could be quoted by chance, as in a README, so only a file that equals it is a leak.
_MIN_QUOTED_LENGTH = 60
_RESERVED_DESTINATION = re.compile(r"""["']?/(tests|solution|logs/verifier)(/|["'\]]|$)""")
_TEST_FILE = re.compile(r"test_.*\.py")
_TEST_FOLDER = re.compile(r"\w*test\w*")
# Harbor's template calls the verifier's own tests test_outputs.py.
_HIDDEN_TEST_PATH = re.compile(r"hidden|(^|/)changed/|(^|/)test_outputs\.py$", re.IGNORECASE)
_PROMISE_OF_HIDDEN_TESTS = re.compile(r"\bhidden tests?\b", re.IGNORECASE)
_IMPORT = re.compile(r"^\s*(?:from|import) (\w+)", re.MULTILINE)


@dataclass(frozen=True)
class _HiddenScript:
    """A hidden script is an oracle or a test that the agent must not see."""

    path: Path
    body: str
    longest_word: bytes  # Looking for this word first is much quicker than decoding every file.


def find_leaks(task: Task) -> Iterator[str]:
    """Yield a problem for each file of the image that holds a hidden script, and for each reserved COPY."""
    image_files = _list_image_files(task)
    hidden_scripts = _load_hidden_scripts(task, image_files)
    for path in image_files:
        script = _find_script_in(path, hidden_scripts)
        if script:
            leak = path.relative_to(task.folder)
            source = script.path.relative_to(task.folder)
            yield f"{leak} puts {source} into the image, where the agent could read it"
    yield from _find_copies_into_reserved_folders(task)


def _find_copies_into_reserved_folders(task: Task) -> Iterator[str]:
    dockerfile = task.folder / "environment/Dockerfile"
    # A separate verifier has a /tests of its own, so the agent's image may use that name.
    if not dockerfile.is_file() or all(step.separate_verifier for step in task.steps):
        return
    for keyword, arguments in iter_instructions(read_text(dockerfile)):
        if keyword not in ("COPY", "ADD") or not arguments:
            continue
        reserved = _RESERVED_DESTINATION.match(arguments.split()[-1])
        if reserved:
            yield f"the Dockerfile copies into /{reserved[1]}, which must stay out of the image"


def _load_hidden_scripts(task: Task, image_files: list[Path]) -> list[_HiddenScript]:
    tests = _list_test_scripts(task)
    public_tests = _find_public_tests(task, tests, image_files)
    paths = [step.oracle for step in task.steps if step.oracle.is_file()]
    paths += [path for path in tests if path not in public_tests]

    scripts = []
    for path in dict.fromkeys(paths):
        body = _read_normalized_body(path)
        if body:
            longest_word = max(re.findall(r"[!-~]+", body), key=len, default="")
            scripts.append(_HiddenScript(path, body, longest_word.encode()))
    return scripts


def _list_test_scripts(task: Task) -> list[Path]:
    """Return the verifier's scripts. Its data and helpers are left out: they may rightly be in the image."""
    folders = dict.fromkeys(folder for step in task.steps for folder in step.tests)
    return [path for path in iter_files(folders) if path.name == "test.sh" or _TEST_FILE.fullmatch(path.name)]


def _find_public_tests(task: Task, tests: list[Path], image_files: list[Path]) -> set[Path]:
    """Return the copies of the project's own tests, which a task brings to undo the agent's edits to them."""
    entry_points = {folder / "test.sh" for step in task.steps for folder in step.tests}
    candidates = [path for path in tests if path not in entry_points]
    image_files_by_name: dict[str, list[Path]] = {path.name: [] for path in candidates}
    for path in image_files:
        if path.name in image_files_by_name:
            image_files_by_name[path.name].append(path)

    public_tests = set()
    for test in candidates:
        if any(_is_projects_own_test(task, test, original) for original in image_files_by_name[test.name]):
            public_tests.add(test)

    # If the instruction promises hidden tests, they cannot all be public.
    if public_tests == set(candidates) and _PROMISE_OF_HIDDEN_TESTS.search(task.instruction):
        return set()
    return public_tests


def _is_projects_own_test(task: Task, test: Path, original: Path) -> bool:
    """Return whether a file of the image is this test, in a place where a project would keep its tests."""
    is_identical = test.read_bytes() == original.read_bytes()
    if not is_identical and _read_normalized_body(test) != _read_normalized_body(original):
        return False
    if re.search(rf"(?<!\w){re.escape(test.name)}", task.instruction):
        return True
    if any(_HIDDEN_TEST_PATH.search(path.relative_to(task.folder).as_posix()) for path in (test, original)):
        return False
    if any(map(_TEST_FOLDER.fullmatch, original.relative_to(task.folder).parts[:-1])):
        return True
    if test.parent.name == original.parent.name:
        return True  # tests/ holds a copy of the project's tree.

    # Otherwise it must lie in a package, or beside a module that it imports.
    sibling_modules = {path.stem for path in original.parent.iterdir()}
    imported_modules = _IMPORT.findall(decode(original.read_bytes()))
    return "__init__" in sibling_modules or not sibling_modules.isdisjoint(imported_modules)


def _list_image_files(task: Task) -> list[Path]:
    """Return the task's files that reach the agent's sandbox, through the build, a mount or a step."""
    context = task.folder / "environment"
    dockerfile = context / "Dockerfile"
    if dockerfile.is_file():
        files = _expand_folders([dockerfile, *list_build_inputs(read_text(dockerfile), context)])
        with suppress(NeedsContainer):  # Rules that only a real build can read hide nothing here.
            is_ignored = read_ignore_rules(context)
            files = [path for path in files if not is_ignored(path)]
    else:
        files = _expand_folders([context])  # Without a Dockerfile, the whole folder is copied in.

    # A mount from outside the task is an unmet need, and is never looked into.
    mounts = () if task.unmet_needs else iter_instructions(task.compose.extra_lines)
    mounted = [context / split_listed_words(arguments)[0] for _, arguments in mounts]
    uploaded = [step.files for step in task.steps if step.files]
    return list(dict.fromkeys(files + _expand_folders(mounted + uploaded)))


def _expand_folders(paths: list[Path]) -> list[Path]:
    """Return the paths that are files, and all the files under the others."""
    return list(dict.fromkeys([*filter(Path.is_file, paths), *iter_files(paths, left_out=())]))


def _find_script_in(path: Path, scripts: list[_HiddenScript]) -> _HiddenScript | None:
    """Return the first hidden script that this file equals or quotes."""
    size = path.stat().st_size
    if size > _MAX_SCRIPT_BYTES:
        return None
    data = path.read_bytes().replace(b"\0", b"")  # Without the NULs, a word is found in UTF-16 too.
    suspects = [script for script in scripts if len(script.body) <= size and script.longest_word in data]
    if not suspects:
        return None

    body = _read_normalized_body(path)
    for script in suspects:
        is_quoted = len(script.body) >= _MIN_QUOTED_LENGTH and script.body in body
        if script.body == body or is_quoted:
            return script
    return None


def _read_normalized_body(path: Path) -> str:
    """Return a script without its opening comments, and with single spaces in place of its layout."""
    if path.stat().st_size > _MAX_SCRIPT_BYTES:
        return ""
    return " ".join(strip_header(decode(path.read_bytes())).split())
