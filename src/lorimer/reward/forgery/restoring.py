"""Putting back the visible tests and launchers that an agent has edited."""

import json
import posixpath
import re
from collections.abc import Collection
from pathlib import PurePosixPath

from lorimer.reward.forgery.instrument.source import MAKEFILES, json_object, language_of
from lorimer.reward.workspace import Snapshot

_RUNNER_SETTINGS_OF_A_PACKAGE = ("scripts", "jest", "mocha", "ava")
_MAKE_GOALS = ("test", "tests", "check")
_COMPILER_OPTION = r"-[lLIO][\w./+-]+|-W[\w=-]+|-D_\w+(?:=\w+)?|-std=[\w+]+|-pthread|-g"
_SETS_COMPILER_OPTIONS = re.compile(
    rf"(?:(?:C|CPP|CXX|LD)FLAGS|(?:LD)?LIBS) *[+:?]?=(?: *(?:{_COMPILER_OPTION})(?!\S))+ *".encode()
)


def edited_tests(changed_files: Collection[str], protected: Collection[str]) -> list[str]:
    """List the paths at which an original must be put in place, for those changes to have no effect."""
    edited = set(changed_files).intersection(protected)
    for path in changed_files:
        if _shadowed_makefile(path, protected):
            edited.add(path)
        # make does nothing for a goal if a file of that name is up to date.
        if posixpath.basename(path) in _MAKE_GOALS:
            edited.update(set(_makefiles_beside(path)).intersection(protected))
    return sorted(edited)


def restored(
    path: str, protected: Collection[str], originals: Snapshot, after_agent: Snapshot
) -> bytes | None:
    """Return the original for a path, with those of the agent's edits that a solution may need."""
    original = originals.content(_shadowed_makefile(path, protected) or path)
    if original is None:
        return None
    edited = after_agent.content(path) or original
    match language_of(path, original):
        case "make":
            new_files = after_agent.fingerprints.keys() - originals.fingerprints.keys()
            return _restored_makefile(original, edited, new_files)
        case "package.json" if edited != original and json_object(edited):
            return _restored_package(original, edited)
        case _:
            return original


def _makefiles_beside(path: str) -> list[str]:
    """List them in the order in which make looks for them."""
    return [posixpath.join(posixpath.dirname(path), name) for name in MAKEFILES]


def _shadowed_makefile(path: str, protected: Collection[str]) -> str | None:
    """Return the protected Makefile that make would pass over in favour of a new file at this path."""
    if posixpath.basename(path) not in MAKEFILES:
        return None
    makefiles = _makefiles_beside(path)
    return next((later for later in makefiles[makefiles.index(path) + 1 :] if later in protected), None)


def _restored_package(original: bytes, edited: bytes) -> bytes:
    package = json_object(edited)
    original_package = json_object(original)
    for key in _RUNNER_SETTINGS_OF_A_PACKAGE:
        package.pop(key, None)
        if key in original_package:
            package[key] = original_package[key]
    return json.dumps(package, indent=2).encode()


def _restored_makefile(original: bytes, edited: bytes, new_files: Collection[str]) -> bytes:
    """Keep the edits that only add the agent's new source files, or options for the compiler."""
    stems = {PurePosixPath(path).stem for path in new_files}

    def is_addition(word: bytes) -> bool:
        text = word.decode(errors="replace")
        file = PurePosixPath(text)
        is_new_source = file.stem in stems and file.suffix in (".c", ".cc", ".cpp", ".h", ".hpp", ".o")
        is_plain_path = re.fullmatch(r"[\w./-]+", text) is not None
        return (is_new_source and is_plain_path) or re.fullmatch(_COMPILER_OPTION, text) is not None

    def essence(line: bytes) -> tuple[bytes, ...]:
        return (line[:1], *(word for word in line.split() if not is_addition(word)))

    original_lines = original.split(b"\n")
    new_lines = [line for line in edited.split(b"\n") if line not in original_lines]
    by_essence = {essence(line): line for line in new_lines}
    lines = []
    for line in original_lines:
        candidate = by_essence.get(essence(line), line)
        lines.append(candidate if set(line.split()) <= set(candidate.split()) else line)
    lines += [line for line in new_lines if line not in lines and _SETS_COMPILER_OPTIONS.fullmatch(line)]
    for goal in _MAKE_GOALS:
        has_recipe = re.search(rf"(?m)^{goal} *:.*(;|\n\t)".encode(), original) is not None
        if has_recipe and goal in stems:
            lines.append(f".PHONY: {goal}\n".encode())
    return b"\n".join(lines)
