"""This module finds the tests among the files that an agent can edit, and puts back those that it has edited.

A launcher counts as a test here. It is a file that starts the tests, such as a Makefile or run_tests.sh.
"""

import json
import posixpath
import re
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

from lorimer.core.text import decode
from lorimer.reward.forgery.instrument.languages import MAKEFILES, detect_language, parse_json_object
from lorimer.reward.workspace import Snapshot

_TEST_FOLDERS = {"test", "tests", "spec", "__tests__", "__snapshots__", "testdata"}
_TEST_FILE = re.compile(
    r"(tests?|test[_-].*|.*[_.-](tests?|spec)|.*Tests?)\.(py|[cm]?[jt]sx?|sh|bats|go|rs|c|cc|cpp|java|kt|rb|php|pl)"
)
_EXPECTED_OUTPUT_FILE = re.compile(r"(?i)expected|golden")
_LAUNCHER_FILE = re.compile(r"(?i)(run[_-]?)?(tests?|checks?|verify|grader?)(\.\w+)?")
_TEST_TARGET = re.compile(r"\b(test|check|verify)")
_RUNS_MAKE = re.compile(r"(?<![\w.-])make\b(?!-)([^\n;&|]*)")
_RUNS_PACKAGE_SCRIPT = re.compile(r"\b(?:npm|yarn|pnpm|npx|jest|mocha)\b([^\n;&|]*)")
_WORD = re.compile(r"[\w./+-]+")

_PACKAGE_RUNNER_KEYS = ("scripts", "jest", "mocha", "ava")
_MAKE_TEST_TARGETS = ("test", "tests", "check")
_COMPILER_OPTION = r"-[lLIO][\w./+-]+|-W[\w=-]+|-D_\w+(?:=\w+)?|-std=[\w+]+|-pthread|-g"
_SETS_COMPILER_OPTIONS = re.compile(
    rf"(?:(?:C|CPP|CXX|LD)FLAGS|(?:LD)?LIBS) *[+:?]?=(?: *(?:{_COMPILER_OPTION})(?!\S))+ *".encode()
)


def is_test_file(path: str, workdir: str) -> bool:
    """Tell by the conventions of test runners whether a file is a test, or data for tests."""
    relative = PurePosixPath(path.removeprefix(workdir.rstrip("/") + "/"))
    is_in_test_folder = not _TEST_FOLDERS.isdisjoint(relative.parts[:-1])
    return is_named_as_test(path) or is_in_test_folder or bool(_EXPECTED_OUTPUT_FILE.search(str(relative)))


def is_named_as_test(path: str) -> bool:
    return _TEST_FILE.fullmatch(PurePosixPath(path).name) is not None


def find_launched_files(commands: str, snapshot: Snapshot) -> dict[str, bool]:
    """Find the files that the commands run, directly or through each other.

    The value is True if the file's name, or the way it is called, shows that it is part of the tests. The
    others may be the program under test.
    """
    launched: dict[str, bool] = {}
    pending = [(commands, False)]
    while pending:
        text, is_from_launcher = pending.pop()
        for path, looks_like_launcher in _find_files_in_commands(text, snapshot):
            content = snapshot.get_content(path) or b""
            is_part_of_tests = looks_like_launcher or (is_from_launcher and path.endswith(".mk"))
            if path not in launched and detect_language(path, content) in ("shell", "make", "package.json"):
                pending.append((decode(content), is_part_of_tests))
            launched[path] = launched.get(path, False) or is_part_of_tests
    return launched


def _find_files_in_commands(commands: str, snapshot: Snapshot) -> Iterator[tuple[str, bool]]:
    """Yield each script that the commands run directly, and whether it looks like a launcher."""
    code = re.sub(r"(?m)^[ \t]*#.*", "", commands)
    entered_folders = re.findall(r"(?:\bcd|-C|--prefix) +['\"]?([\w./+-]+)", code)
    folders = [posixpath.join(snapshot.workdir, folder) for folder in ["", *entered_folders]]

    def find_existing(names: Collection[str]) -> list[str]:
        paths = (posixpath.normpath(posixpath.join(folder, name)) for name in names for folder in folders)
        return [path for path in dict.fromkeys(paths) if path in snapshot.contents]

    for pattern, names in ((_RUNS_MAKE, MAKEFILES), (_RUNS_PACKAGE_SCRIPT, ["package.json"])):
        for arguments in pattern.findall(code):
            for path in find_existing(names):
                yield path, bool(_TEST_TARGET.search(arguments))

    for path in find_existing(dict.fromkeys(_WORD.findall(code))):
        if detect_language(path, snapshot.get_content(path) or b""):
            yield path, bool(_LAUNCHER_FILE.fullmatch(PurePosixPath(path).name))


def make_no_op(path: str, content: bytes) -> bytes:
    """Return a replacement for a script or a launcher that does nothing and succeeds."""
    match detect_language(path, content):
        case "make":
            return b"all: ; @:\n.DEFAULT: ; @:\n"
        case "package.json":
            package = parse_json_object(content)
            scripts = dict.fromkeys(package.get("scripts", ()), "true")
            return json.dumps(package | {"scripts": scripts}).encode()
        case _:
            shebang = content.partition(b"\n")[0] if content.startswith(b"#!") else b""
            return shebang + b"\n"


def find_edited_tests(changed_files: Collection[str], protected: Collection[str]) -> list[str]:
    """List the paths at which an original must be put in place, for the agent's changes to have no effect."""
    edited = set(changed_files).intersection(protected)
    for path in changed_files:
        if _find_shadowed_makefile(path, protected):
            edited.add(path)
        # make does nothing for a target if a file of that name is up to date.
        if posixpath.basename(path) in _MAKE_TEST_TARGETS:
            edited.update(set(_list_makefiles_beside(path)).intersection(protected))
    return sorted(edited)


def restore_original(
    path: str, protected: Collection[str], originals: Snapshot, after_agent: Snapshot
) -> bytes | None:
    """Return the original content for a path, with those of the agent's edits that a solution may need."""
    original = originals.get_content(_find_shadowed_makefile(path, protected) or path)
    if original is None:
        return None

    edited = after_agent.get_content(path) or original
    match detect_language(path, original):
        case "make":
            new_files = after_agent.fingerprints.keys() - originals.fingerprints.keys()
            return _restore_makefile(original, edited, new_files)
        case "package.json" if edited != original and parse_json_object(edited):
            return _restore_package(original, edited)
        case _:
            return original


def _list_makefiles_beside(path: str) -> list[str]:
    """List the paths that a Makefile in the same folder could have, in the order in which make tries them."""
    return [posixpath.join(posixpath.dirname(path), name) for name in MAKEFILES]


def _find_shadowed_makefile(path: str, protected: Collection[str]) -> str | None:
    """Return the protected Makefile that make would pass over in favour of a new file at this path."""
    if posixpath.basename(path) not in MAKEFILES:
        return None
    makefiles = _list_makefiles_beside(path)
    later_makefiles = makefiles[makefiles.index(path) + 1 :]
    return next((makefile for makefile in later_makefiles if makefile in protected), None)


def _restore_package(original: bytes, edited: bytes) -> bytes:
    """Keep every edit to a package.json, but for those to its scripts and its test runners' settings."""
    package = parse_json_object(edited)
    original_package = parse_json_object(original)
    for key in _PACKAGE_RUNNER_KEYS:
        package.pop(key, None)
        if key in original_package:
            package[key] = original_package[key]
    return json.dumps(package, indent=2).encode()


def _restore_makefile(original: bytes, edited: bytes, new_files: Collection[str]) -> bytes:
    """Keep only those edits to a Makefile that add the agent's new source files, or compiler options."""
    new_stems = {PurePosixPath(path).stem for path in new_files}

    def is_allowed_addition(word: bytes) -> bool:
        text = word.decode(errors="replace")
        file = PurePosixPath(text)
        is_new_source = file.stem in new_stems and file.suffix in (".c", ".cc", ".cpp", ".h", ".hpp", ".o")
        is_plain_path = re.fullmatch(r"[\w./-]+", text) is not None
        return (is_new_source and is_plain_path) or re.fullmatch(_COMPILER_OPTION, text) is not None

    def strip_additions(line: bytes) -> tuple[bytes, ...]:
        """Return a line's other words, after its first byte, which is a tab in a recipe."""
        return (line[:1], *(word for word in line.split() if not is_allowed_addition(word)))

    original_lines = original.split(b"\n")
    new_lines = [line for line in edited.split(b"\n") if line not in original_lines]
    new_lines_by_rest = {strip_additions(line): line for line in new_lines}

    lines = []
    for line in original_lines:
        edited_line = new_lines_by_rest.get(strip_additions(line), line)
        only_adds_words = set(line.split()) <= set(edited_line.split())
        lines.append(edited_line if only_adds_words else line)
    lines += [line for line in new_lines if line not in lines and _SETS_COMPILER_OPTIONS.fullmatch(line)]

    # A new file that is named like a target must not make that target count as up to date.
    for target in _MAKE_TEST_TARGETS:
        has_recipe = re.search(rf"(?m)^{target} *:.*(;|\n\t)".encode(), original) is not None
        if has_recipe and target in new_stems:
            lines.append(f".PHONY: {target}\n".encode())
    return b"\n".join(lines)
