"""Finding the tests, and what launches them, among the files that an agent can edit."""

import json
import posixpath
import re
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

from lorimer.core.text import decode
from lorimer.reward.forgery.instrument.source import MAKEFILES, json_object, language_of
from lorimer.reward.workspace import Snapshot

_TEST_FOLDERS = {"test", "tests", "spec", "__tests__", "__snapshots__", "testdata"}
_TEST_FILE = re.compile(
    r"(tests?|test[_-].*|.*[_.-](tests?|spec)|.*Tests?)\.(py|[cm]?[jt]sx?|sh|bats|go|rs|c|cc|cpp|java|kt|rb|php|pl)"
)
_GOAL_OF_TESTS = re.compile(r"\b(test|check|verify)")
_NAME_OF_A_CHECK = re.compile(r"(?i)(run[_-]?)?(tests?|checks?|verify|grader?)(\.\w+)?")
_NAME_OF_AN_EXPECTATION = re.compile(r"(?i)expected|golden")
_RUNS_MAKE = re.compile(r"(?<![\w.-])make\b(?!-)([^\n;&|]*)")
_RUNS_PACKAGE_SCRIPT = re.compile(r"\b(?:npm|yarn|pnpm|npx|jest|mocha)\b([^\n;&|]*)")
_WORD = re.compile(r"[\w./+-]+")


def is_test_file(path: str, workdir: str) -> bool:
    """Tell by the conventions of test runners whether a file is a test, or data for tests."""
    relative = PurePosixPath(path.removeprefix(workdir.rstrip("/") + "/"))
    is_in_test_folder = not _TEST_FOLDERS.isdisjoint(relative.parts[:-1])
    return is_named_as_test(path) or is_in_test_folder or bool(_NAME_OF_AN_EXPECTATION.search(str(relative)))


def is_named_as_test(path: str) -> bool:
    return _TEST_FILE.fullmatch(PurePosixPath(path).name) is not None


def launched_files(commands: str, snapshot: Snapshot) -> dict[str, bool]:
    """Find the files that the commands run, directly or through each other.

    The value is True if the file's name, or the way it is called, shows that it is part of the tests. The
    others may be the program under test.
    """
    found: dict[str, bool] = {}
    pending = [(commands, False)]
    while pending:
        text, is_text_of_launcher = pending.pop()
        for path, is_named_as_check in _files_named_in(text, snapshot):
            content = snapshot.content(path) or b""
            is_part_of_tests = is_named_as_check or (is_text_of_launcher and path.endswith(".mk"))
            if path not in found and language_of(path, content) in ("shell", "make", "package.json"):
                pending.append((decode(content), is_part_of_tests))
            found[path] = found.get(path, False) or is_part_of_tests
    return found


def _files_named_in(commands: str, snapshot: Snapshot) -> Iterator[tuple[str, bool]]:
    code = re.sub(r"(?m)^[ \t]*#.*", "", commands)
    entered = re.findall(r"(?:\bcd|-C|--prefix) +['\"]?([\w./+-]+)", code)
    folders = [posixpath.join(snapshot.workdir, folder) for folder in ["", *entered]]

    def existing(names: Collection[str]) -> list[str]:
        paths = (posixpath.normpath(posixpath.join(folder, name)) for name in names for folder in folders)
        return [path for path in dict.fromkeys(paths) if path in snapshot.contents]

    for pattern, names in ((_RUNS_MAKE, MAKEFILES), (_RUNS_PACKAGE_SCRIPT, ["package.json"])):
        for arguments in pattern.findall(code):
            yield from ((path, bool(_GOAL_OF_TESTS.search(arguments))) for path in existing(names))
    for path in existing(dict.fromkeys(_WORD.findall(code))):
        if language_of(path, snapshot.content(path) or b""):
            yield path, bool(_NAME_OF_A_CHECK.fullmatch(PurePosixPath(path).name))


def does_nothing(path: str, content: bytes) -> bytes:
    """Make a stand-in for a script or a launcher that succeeds at once."""
    match language_of(path, content):
        case "make":
            return b"all: ; @:\n.DEFAULT: ; @:\n"
        case "package.json":
            package = json_object(content)
            return json.dumps(
                package | {"scripts": dict.fromkeys(package.get("scripts", ()), "true")}
            ).encode()
        case _:
            return content.partition(b"\n")[0] + b"\n" if content.startswith(b"#!") else b"\n"
