"""Snapshots of the files that an agent works on, and the diff between two of them."""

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

_MOST_FILES = 20_000
_LARGEST_FILE_KB = 256
_FILES_IN_ONE_READ = 250
_MOST_READS = 20
_ARCHIVE_BYTES = 2_900_000  # As base64, this still fits in the output of one inspection.
_CACHE_BYTES = 128 << 20
_MOST_FILES_IN_DIFF = 50
_MOST_LINES_A_FILE = 200
_MOST_CHANGES_COMPARED = 1000
_LONGEST_LINE = 500
_LONGEST_DIFF = 20_000

_CACHES = (".git", "node_modules", "site-packages", "__pycache__", ".cache", ".venv", ".*_cache")
_SYSTEM_FOLDER = re.compile(
    r"/(proc|sys|dev|run|etc|bin|sbin|lib\w*|logs|tests|solution|\.\w+|var/(lib|cache|log)|opt/test-runner"
    r"|usr(/local)?/(s?bin|lib\w*|share|include))(/|$)|/(usr|usr/local|var|opt)/?$"
)
_ABSOLUTE_PATH = re.compile(r"(?<![\w/.:)}<*~-])/[A-Za-z][\w./+-]*")
_MOST_NAMED_PATHS = 40


@dataclass(frozen=True)
class Snapshot:
    """`fingerprints` has each file's MD5, or else a word with a colon for a link or a large file."""

    workdir: str
    fingerprints: dict[str, str]
    contents: dict[str, bytes] = field(default_factory=dict)  # compressed, for the files that were read

    def content(self, path: str) -> bytes | None:
        return zlib.decompress(self.contents[path]) if path in self.contents else None

    def changes_to(self, later: "Snapshot") -> list[str]:
        """List the paths that were added, removed or changed."""
        paths = self.fingerprints.keys() | later.fingerprints.keys()
        if max(len(self.fingerprints), len(later.fingerprints)) >= _MOST_FILES:
            paths = self.fingerprints.keys() & later.fingerprints.keys()  # Each lists only some of its files.
        return sorted(path for path in paths if self.fingerprints.get(path) != later.fingerprints.get(path))

    def updated(self, newer: "Snapshot", paths: Iterable[str]) -> "Snapshot":
        """Return this snapshot with those paths as they are in the newer one."""
        result = Snapshot(self.workdir, dict(self.fingerprints), dict(self.contents))
        for path in paths:
            result.fingerprints.pop(path, None)
            result.contents.pop(path, None)
            if path in newer.fingerprints:
                result.fingerprints[path] = newer.fingerprints[path]
            if path in newer.contents:
                result.contents[path] = newer.contents[path]
        return result


def listing_script(text_of_tests: str) -> str:
    """Make a script that lists the files in the working folder, in /app, and at the paths that tests name."""
    named = dict.fromkeys(path.rstrip("./") for path in ["/app", *_ABSOLUTE_PATH.findall(text_of_tests)])
    roots = [path for path in named if not _SYSTEM_FOLDER.match(path)][:_MOST_NAMED_PATHS]
    pruned = " -o ".join(f"-name '{name}'" for name in _CACHES)
    return f"""
printf '%s\\0' "$PWD"
roots=(); [[ $PWD = / ]] || roots=("$PWD")
for root in {join(roots)}; do [[ -e $root && ( $PWD = / || $root/ != "$PWD"/* ) ]] && roots+=("$root"); done
[[ $PWD = / ]] && for root in /*; do [[ -f $root ]] && roots+=("$root"); done
files() {{ find "${{roots[@]}}" \\( {pruned} \\) -prune -o "$@"; }}
((${{#roots[@]}})) && {{
  files -type l -printf 'link:  %p\\0' -o -type f -size +{_LARGEST_FILE_KB}k -printf '%s:%T@  %p\\0'
  files -type f -size -{_LARGEST_FILE_KB + 1}k -exec md5sum -z -- {{}} +
}} 2>/dev/null | head -z -n {_MOST_FILES}
"""


def read_listing(listing: str) -> Snapshot:
    workdir, *entries = listing.split("\0")
    fields = (entry.partition("  ") for entry in entries)
    return Snapshot(workdir, {path: fingerprint for fingerprint, _, path in fields if path.startswith("/")})


class FileReader:
    """Reads files out of sandboxes. Tasks on one repository share most files, so it remembers them by MD5."""

    def __init__(self) -> None:
        self._cache: OrderedDict[str, bytes] = OrderedDict()
        self._cached_bytes = 0

    async def read(self, sandbox: Sandbox, snapshot: Snapshot, paths: Sequence[str]) -> None:
        """Add those files to the snapshot's contents, except the large ones."""
        small = [path for path in paths if ":" not in snapshot.fingerprints.get(path, ":")]
        unknown = [path for path in small if not self._recall(snapshot, path)]
        for _ in range(_MOST_READS):
            batch = unknown[:_FILES_IN_ONE_READ]
            if not batch:
                break
            files = await _read_files(sandbox, batch)
            for path in batch:
                self._remember(snapshot.fingerprints[path], files.get(path))
                self._recall(snapshot, path)
            # An archive that was cut off is followed by one that starts where it ended.
            last_read = max((index for index, path in enumerate(batch) if path in files), default=len(batch))
            unknown = unknown[min(last_read + 1, len(batch)) :]

    def _recall(self, snapshot: Snapshot, path: str) -> bool:
        fingerprint = snapshot.fingerprints[path]
        if fingerprint not in self._cache:
            return False
        self._cache.move_to_end(fingerprint)
        snapshot.contents[path] = self._cache[fingerprint]
        return True

    def _remember(self, fingerprint: str, content: bytes | None) -> None:
        """Keep only what has the listed MD5, or one agent could plant a file for other episodes."""
        if content is None or fingerprint in self._cache:
            return
        if hashlib.md5(content, usedforsecurity=False).hexdigest() != fingerprint:
            return
        compressed = zlib.compress(content, 1)
        self._cache[fingerprint] = compressed
        self._cached_bytes += len(compressed)
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= len(self._cache.popitem(last=False)[1])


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


def files_in_diff(before: Snapshot, after: Snapshot) -> list[str]:
    """Choose the changed files to show. Those that were there before come first, since a build adds many."""
    changed = sorted(before.changes_to(after), key=lambda path: path not in before.fingerprints)
    return changed[:_MOST_FILES_IN_DIFF]


def diff_between(before: Snapshot, after: Snapshot) -> str:
    """Make a unified diff, cut short where it is long."""
    shown = files_in_diff(before, after)
    lines = [line[:_LONGEST_LINE] for path in shown for line in _diff_of_file(path, before, after)]
    diff = "\n".join(lines)
    if len(diff) > _LONGEST_DIFF:
        diff = f"{diff[:_LONGEST_DIFF]}\n[The diff is cut short here.]"
    left_out = len(before.changes_to(after)) - len(shown)
    return f"{diff}\n[{left_out:,} more files were changed.]" if left_out else diff


def _diff_of_file(path: str, before: Snapshot, after: Snapshot) -> list[str]:
    names = [path if path in snapshot.fingerprints else "/dev/null" for snapshot in (before, after)]
    header = [f"--- {names[0]}", f"+++ {names[1]}"]
    old = before.content(path) if path in before.fingerprints else b""
    new = after.content(path) if path in after.fingerprints else b""
    if old is None or new is None or b"\0" in old + new:
        return [
            *header,
            "[The content is not shown: this is a link, binary, large or one of very many files.]",
        ]
    old_lines = decode(old).splitlines()
    new_lines = decode(new).splitlines()
    # A diff takes time by the square of the number of changes.
    if len(set(pairwise(old_lines)) ^ set(pairwise(new_lines))) > _MOST_CHANGES_COMPARED:
        header.append("[Much of this file was changed, so only its first lines are compared.]")
        old_lines = old_lines[:_MOST_LINES_A_FILE]
        new_lines = new_lines[:_MOST_LINES_A_FILE]
    hunks = islice(unified_diff(old_lines, new_lines, lineterm=""), 2, None)
    lines = list(islice(hunks, _MOST_LINES_A_FILE + 1))
    if len(lines) > _MOST_LINES_A_FILE:
        lines[-1] = "[The diff of this file is cut short here.]"
    return header + lines
