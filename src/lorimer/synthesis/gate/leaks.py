"""Whether a task's image would show its solution or its hidden tests to the agent."""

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

_LONGEST_SCRIPT_BYTES = 1 << 20
# A shorter script could be quoted by chance, as in a README.
_TELLING_LENGTH = 60
_RESERVED = re.compile(r"""["']?/(tests|solution|logs/verifier)(/|["'\]]|$)""")
_TEST_FILE = re.compile(r"test_.*\.py")
_TEST_FOLDER = re.compile(r"\w*test\w*")
# Harbor's template calls the verifier's own tests test_outputs.py.
_SAYS_HIDDEN = re.compile(r"hidden|(^|/)changed/|(^|/)test_outputs\.py$", re.IGNORECASE)
_IMPORT = re.compile(r"^\s*(?:from|import) (\w+)", re.MULTILINE)


@dataclass(frozen=True)
class _Secret:
    """`clue` is a word of it to look for first, which is much quicker than decoding a file."""

    path: Path
    body: str
    clue: bytes


def leaks(task: Task) -> Iterator[str]:
    image = _files_in_image(task)
    tests = _test_files(task)
    existing = _existing_tests(task, tests, image)
    scripts = [step.oracle for step in task.steps if step.oracle.is_file()]
    scripts += [path for path in tests if path not in existing]
    secrets = [secret for secret in map(_as_secret, dict.fromkeys(scripts)) if secret.body]
    for path in image:
        if secret := _secret_in(path, secrets):
            leak = path.relative_to(task.folder)
            source = secret.path.relative_to(task.folder)
            yield f"{leak} puts {source} into the image, where the agent could read it"
    dockerfile = task.folder / "environment/Dockerfile"
    # A separate verifier has a /tests of its own, so the agent's image may use that name.
    if dockerfile.is_file() and not all(step.separate_verifier for step in task.steps):
        for keyword, rest in iter_instructions(read_text(dockerfile)):
            if keyword in ("COPY", "ADD") and rest and (found := _RESERVED.match(rest.split()[-1])):
                yield f"the Dockerfile copies into /{found[1]}, which must stay out of the image"


def _test_files(task: Task) -> list[Path]:
    """Return the test scripts. Data and helpers may rightly be in the image too."""
    folders = dict.fromkeys(folder for step in task.steps for folder in step.tests)
    return [path for path in iter_files(folders) if path.name == "test.sh" or _TEST_FILE.fullmatch(path.name)]


def _existing_tests(task: Task, tests: list[Path], image: list[Path]) -> set[Path]:
    """Return the copies of the project's own tests, which a task brings to undo any edits."""
    launchers = {folder / "test.sh" for step in task.steps for folder in step.tests}
    others = [path for path in tests if path not in launchers]
    namesakes: dict[str, list[Path]] = {path.name: [] for path in others}
    for path in image:
        if path.name in namesakes:
            namesakes[path.name].append(path)
    existing = {
        test
        for test in others
        if any(_is_projects_own(task, test, original) for original in namesakes[test.name])
    }
    # If the instruction promises hidden tests, some test must be one.
    if existing == set(others) and re.search(r"\bhidden tests?\b", task.instruction, re.IGNORECASE):
        return set()
    return existing


def _is_projects_own(task: Task, test: Path, original: Path) -> bool:
    """Tell whether a file of the image is this test, in a place where a project would keep it."""
    if test.read_bytes() != original.read_bytes() and _body(test) != _body(original):
        return False
    if re.search(rf"(?<!\w){re.escape(test.name)}", task.instruction):
        return True
    if any(_SAYS_HIDDEN.search(path.relative_to(task.folder).as_posix()) for path in (test, original)):
        return False
    if any(map(_TEST_FOLDER.fullmatch, original.relative_to(task.folder).parts[:-1])):
        return True
    if test.parent.name == original.parent.name:
        return True  # tests/ holds a copy of the project's tree
    neighbours = {path.stem for path in original.parent.iterdir()}
    imported = _IMPORT.findall(decode(original.read_bytes()))
    return "__init__" in neighbours or not neighbours.isdisjoint(imported)


def _files_in_image(task: Task) -> list[Path]:
    context = task.folder / "environment"
    dockerfile = context / "Dockerfile"
    sources = [context]
    if dockerfile.is_file():
        sources = [dockerfile, *list_build_inputs(read_text(dockerfile), context)]
    files = list(dict.fromkeys([*filter(Path.is_file, sources), *iter_files(sources, left_out=())]))
    # Without a Dockerfile the whole folder is copied in. Rules that only a build can read hide nothing here.
    if dockerfile.is_file():
        with suppress(NeedsContainer):
            is_ignored = read_ignore_rules(context)
            files = [path for path in files if not is_ignored(path)]
    # A mount from outside the task is an unmet need, and is never looked into.
    mounts = () if task.unmet_needs else iter_instructions(task.compose.extra_lines)
    others = [context / split_listed_words(arguments)[0] for _, arguments in mounts]
    others += [step.files for step in task.steps if step.files]
    return list(dict.fromkeys([*files, *filter(Path.is_file, others), *iter_files(others, left_out=())]))


def _as_secret(path: Path) -> _Secret:
    body = _body(path)
    clue = max(re.findall(r"[!-~]+", body), key=len, default="")
    return _Secret(path, body, clue.encode())


def _secret_in(path: Path, secrets: list[_Secret]) -> _Secret | None:
    size = path.stat().st_size
    if size > _LONGEST_SCRIPT_BYTES:
        return None
    data = path.read_bytes().replace(b"\0", b"")  # so that a clue is found in UTF-16 too
    suspects = [secret for secret in secrets if len(secret.body) <= size and secret.clue in data]
    seen = _body(path) if suspects else ""
    for secret in suspects:
        if secret.body == seen or (len(secret.body) >= _TELLING_LENGTH and secret.body in seen):
            return secret
    return None


def _body(path: Path) -> str:
    """Return a script without its opening comments and its layout."""
    if path.stat().st_size > _LONGEST_SCRIPT_BYTES:
        return ""
    return " ".join(strip_header(decode(path.read_bytes())).split())
