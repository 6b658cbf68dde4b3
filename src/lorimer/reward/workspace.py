"""This module takes snapshots of the files that an agent works on, and makes the diff between two."""

import base64
import hashlib
import io
import re
import tarfile
import zlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import unified_diff
from itertools import islice, pairwise
from shlex import join

from lorimer.core.text import decode
from lorimer.sandbox.protocol import Sandbox

_MAX_FILES = 20_000
_MAX_FILE_KB = 256
_FILES_PER_READ = 250
_MAX_READS = 20
_ARCHIVE_BYTES = 2_900_000  # As base64, this still fits in the output of one inspection.
_CACHE_BYTES = 128 << 20

_MAX_FILES_IN_DIFF = 50
_MAX_LINES_PER_FILE = 200
_MAX_CHANGES_COMPARED = 1000
_MAX_LINE_CHARACTERS = 500
_MAX_DIFF_CHARACTERS = 20_000

# A snapshot leaves out folders with these names, and the system's own folders.
_IGNORED_FOLDERS = (".git", "node_modules", "site-packages", "__pycache__", ".cache", ".venv", ".*_cache")
_SYSTEM_FOLDER = re.compile(
    r"/(proc|sys|dev|run|etc|bin|sbin|lib\w*|logs|tests|solution|\.\w+|var/(lib|cache|log)|opt/test-runner"
    r"|usr(/local)?/(s?bin|lib\w*|share|include))(/|$)|/(usr|usr/local|var|opt)/?$"
)
_ABSOLUTE_PATH = re.compile(r"(?<![\w/.:)}<*~-])/[A-Za-z][\w./+-]*")
_MAX_NAMED_PATHS = 40


@dataclass(frozen=True)
class Snapshot:
    """A Snapshot lists the files of a sandbox's workspace at one moment, and holds some of their contents."""

    workdir: str
    fingerprints: dict[str, str]
    """Each file's MD5, by its path. A link or a large file has a word with a colon in it instead."""
    contents: dict[str, bytes] = field(default_factory=dict)
    """The compressed content of each file that has been read."""

    def get_content(self, path: str) -> bytes | None:
        """Return a file's content, or None if it has not been read."""
        return zlib.decompress(self.contents[path]) if path in self.contents else None

    def list_changes(self, later: "Snapshot") -> list[str]:
        """List the paths that were added, removed or changed in a later snapshot."""
        paths = self.fingerprints.keys() | later.fingerprints.keys()
        if max(len(self.fingerprints), len(later.fingerprints)) >= _MAX_FILES:
            paths = self.fingerprints.keys() & later.fingerprints.keys()  # Each lists only some of its files.
        return sorted(path for path in paths if self.fingerprints.get(path) != later.fingerprints.get(path))

    def merge(self, newer: "Snapshot", paths: Iterable[str]) -> "Snapshot":
        """Return a copy of this snapshot, with those paths as they are in the newer one."""
        result = Snapshot(self.workdir, dict(self.fingerprints), dict(self.contents))
        for path in paths:
            result.fingerprints.pop(path, None)
            result.contents.pop(path, None)
            if path in newer.fingerprints:
                result.fingerprints[path] = newer.fingerprints[path]
            if path in newer.contents:
                result.contents[path] = newer.contents[path]
        return result


def build_listing_script(test_source: str) -> str:
    """Return a script that lists the files in the working folder, in /app, and at paths that tests name."""
    named_paths = dict.fromkeys(path.rstrip("./") for path in ["/app", *_ABSOLUTE_PATH.findall(test_source)])
    roots = [path for path in named_paths if not _SYSTEM_FOLDER.match(path)][:_MAX_NAMED_PATHS]
    pruned = " -o ".join(f"-name '{name}'" for name in _IGNORED_FOLDERS)
    return f"""
printf '%s\\0' "$PWD"
roots=(); [[ $PWD = / ]] || roots=("$PWD")
for root in {join(roots)}; do [[ -e $root && ( $PWD = / || $root/ != "$PWD"/* ) ]] && roots+=("$root"); done
[[ $PWD = / ]] && for root in /*; do [[ -f $root ]] && roots+=("$root"); done
files() {{ find "${{roots[@]}}" \\( {pruned} \\) -prune -o "$@"; }}
((${{#roots[@]}})) && {{
  files -type l -printf 'link:  %p\\0' -o -type f -size +{_MAX_FILE_KB}k -printf '%s:%T@  %p\\0'
  files -type f -size -{_MAX_FILE_KB + 1}k -exec md5sum -z -- {{}} +
}} 2>/dev/null | head -z -n {_MAX_FILES}
"""


def parse_listing(listing: str) -> Snapshot:
    """Return the snapshot that the listing script has printed. It has no contents yet."""
    workdir, *entries = listing.split("\0")
    fingerprints = {}
    for entry in entries:
        fingerprint, _, path = entry.partition("  ")
        if path.startswith("/"):
            fingerprints[path] = fingerprint
    return Snapshot(workdir, fingerprints)


class FileReader:
    """A FileReader reads files out of sandboxes. It caches them by MD5, since tasks often share files."""

    def __init__(self) -> None:
        self._cache: OrderedDict[str, bytes] = OrderedDict()
        self._cached_bytes = 0

    async def read(self, sandbox: Sandbox, snapshot: Snapshot, paths: Sequence[str]) -> None:
        """Add those files to the snapshot's contents, except links and large files."""
        unread = []
        for path in paths:
            has_md5 = ":" not in snapshot.fingerprints.get(path, ":")
            if has_md5 and not self._fill_from_cache(snapshot, path):
                unread.append(path)

        for _ in range(_MAX_READS):
            batch = unread[:_FILES_PER_READ]
            if not batch:
                break
            files = await _read_files(sandbox, batch)
            for path in batch:
                self._add_to_cache(snapshot.fingerprints[path], files.get(path))
                self._fill_from_cache(snapshot, path)

            # An archive that was cut off is followed by one that starts where it ended.
            last_read = max((index for index, path in enumerate(batch) if path in files), default=len(batch))
            unread = unread[min(last_read + 1, len(batch)) :]

    def _fill_from_cache(self, snapshot: Snapshot, path: str) -> bool:
        """Put a file's content into the snapshot if it is cached, and tell whether it was."""
        fingerprint = snapshot.fingerprints[path]
        if fingerprint not in self._cache:
            return False
        self._cache.move_to_end(fingerprint)
        snapshot.contents[path] = self._cache[fingerprint]
        return True

    def _add_to_cache(self, fingerprint: str, content: bytes | None) -> None:
        """Cache a file only if it has the listed MD5, or one agent could plant it for other episodes."""
        if content is None or fingerprint in self._cache:
            return
        if hashlib.md5(content, usedforsecurity=False).hexdigest() != fingerprint:
            return

        compressed = zlib.compress(content, 1)
        self._cache[fingerprint] = compressed
        self._cached_bytes += len(compressed)
        while self._cached_bytes > _CACHE_BYTES:
            _, evicted = self._cache.popitem(last=False)
            self._cached_bytes -= len(evicted)


async def _read_files(sandbox: Sandbox, paths: Sequence[str]) -> dict[str, bytes]:
    script = (
        f"tar -cPf - --hard-dereference --no-recursion -- {join(paths)} | head -c {_ARCHIVE_BYTES} | base64"
    )
    result = await sandbox.inspect(f"{{ {script}; }} 2>/dev/null")

    files = {}
    # An archive that was cut off still gives its first files.
    with (
        suppress(tarfile.TarError, ValueError),
        tarfile.open(fileobj=io.BytesIO(base64.b64decode(result.output)), mode="r:") as archive,
    ):
        for member in archive:
            file = archive.extractfile(member) if member.isreg() and not member.issparse() else None
            if file:
                files[member.name] = file.read()
    return files


def choose_files_for_diff(before: Snapshot, after: Snapshot) -> list[str]:
    """Choose the changed files to show. Those that were there before come first, since a build adds many."""
    changed = sorted(before.list_changes(after), key=lambda path: path not in before.fingerprints)
    return changed[:_MAX_FILES_IN_DIFF]


def make_diff(before: Snapshot, after: Snapshot) -> str:
    """Return a unified diff between two snapshots, cut short where it is long."""
    shown = choose_files_for_diff(before, after)
    lines = [line[:_MAX_LINE_CHARACTERS] for path in shown for line in _make_file_diff(path, before, after)]
    diff = "\n".join(lines)
    if len(diff) > _MAX_DIFF_CHARACTERS:
        diff = f"{diff[:_MAX_DIFF_CHARACTERS]}\n[The diff is cut short here.]"

    left_out = len(before.list_changes(after)) - len(shown)
    return f"{diff}\n[{left_out:,} more files were changed.]" if left_out else diff


def _make_file_diff(path: str, before: Snapshot, after: Snapshot) -> list[str]:
    old_name = path if path in before.fingerprints else "/dev/null"
    new_name = path if path in after.fingerprints else "/dev/null"
    header = [f"--- {old_name}", f"+++ {new_name}"]

    old = before.get_content(path) if path in before.fingerprints else b""
    new = after.get_content(path) if path in after.fingerprints else b""
    if old is None or new is None or b"\0" in old + new:
        return [
            *header,
            "[The content is not shown: this is a link, binary, large or one of very many files.]",
        ]

    old_lines = decode(old).splitlines()
    new_lines = decode(new).splitlines()
    # The time that a diff takes grows with the square of the number of changes, so that is estimated first.
    changed_pairs = set(pairwise(old_lines)) ^ set(pairwise(new_lines))
    if len(changed_pairs) > _MAX_CHANGES_COMPARED:
        header.append("[Much of this file was changed, so only its first lines are compared.]")
        old_lines = old_lines[:_MAX_LINES_PER_FILE]
        new_lines = new_lines[:_MAX_LINES_PER_FILE]

    hunks = islice(unified_diff(old_lines, new_lines, lineterm=""), 2, None)  # without its own header
    lines = list(islice(hunks, _MAX_LINES_PER_FILE + 1))
    if len(lines) > _MAX_LINES_PER_FILE:
        lines[-1] = "[The diff of this file is cut short here.]"
    return header + lines
