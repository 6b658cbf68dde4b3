"""This module finds the files that a solution writes in a sandbox, and corrupts them to test the tests."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from shlex import join, quote

from lorimer.sandbox.protocol import Sandbox

HELPER_TIMEOUT_SECONDS = 120  # for Lorimer's own commands in the sandbox
MAX_FILES_PER_COMMAND = 200

_TIMESTAMP_FILE = "/logs/.mark"
_SYSTEM = "/proc /sys /dev /run /logs /.host /.harness /bin /sbin /lib* /var/lib /var/cache /opt/test-runner"
_PROGRAMS = "/usr/bin /usr/sbin /usr/share /usr/include /usr/lib* /usr/local/lib /usr/local/share"
_CACHES = "*/__pycache__ */.cache */node_modules */site-packages"
_SKIPPED_PATHS = f"{_SYSTEM} {_PROGRAMS} {_CACHES}".split()
_SCRATCH_FOLDERS = ("/tmp/", "/var/tmp/", "/var/log/")
_MAX_LISTING_BYTES = 1 << 18


@dataclass(frozen=True)
class WrittenFiles:
    """These are the absolute paths of the files that some work wrote, and the folder that it ran in."""

    workdir: str
    paths: list[str]


async def track_written_files(
    sandbox: Sandbox, work: Awaitable[object], include_moved: bool = False
) -> WrittenFiles:
    """Await `work`, and return the files that it wrote in the sandbox.

    `include_moved` adds the files that were only moved, unpacked or given another mode.
    """
    # The sleep is needed because file times are coarse.
    await sandbox.run(f": >{_TIMESTAMP_FILE}; sleep 0.02", HELPER_TIMEOUT_SECONDS)
    await work

    is_newer = "-cnewer" if include_moved else "-newer"
    is_skipped = " -o ".join(f"-path {quote(path)}" for path in _SKIPPED_PATHS)
    find = f'find "$PWD" / \\( {is_skipped} \\) -prune -o -type f {is_newer} {_TIMESTAMP_FILE} -print0'
    command = f'printf "%s\\0" "$PWD"; {find} 2>/dev/null'
    listing = await sandbox.run(command, HELPER_TIMEOUT_SECONDS, _MAX_LISTING_BYTES)

    workdir, *entries = listing.output.split("\0")
    paths = {entry for entry in entries if entry.startswith("/") and "\n" not in entry}
    return WrittenFiles(workdir, sorted(paths))


def choose_files_to_corrupt(written: WrittenFiles, instruction: str) -> dict[str, list[str]]:
    """Return groups of files, by a label, whose corruption the tests ought to notice.

    Each file name that the instruction mentions is one group. The other files may be scratch files, which
    tests are right to ignore. If the instruction mentions none, all persistent files form one group.
    """
    works_in_tmp = written.workdir.startswith("/tmp")
    persistent = [path for path in written.paths if works_in_tmp or not path.startswith(_SCRATCH_FOLDERS)]

    groups: dict[str, list[str]] = defaultdict(list)
    for path in written.paths:
        if "/.git/" in path:
            continue
        name = posixpath.basename(path)
        # A name without a dot, in some other folder, could be an ordinary word of the instruction.
        is_distinctive = "." in name or posixpath.dirname(path) == written.workdir
        is_mentioned_by_name = is_distinctive and path in persistent and _mentions(instruction, name)
        if is_mentioned_by_name or _mentions(instruction, path):
            groups[name].append(path)
    if persistent and not groups:
        groups["the files that it wrote"] = persistent
    return {label: paths[:MAX_FILES_PER_COMMAND] for label, paths in groups.items()}


def _mentions(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-]|\.\w)", text))


async def all_exist(sandbox: Sandbox, paths: Sequence[str]) -> bool:
    result = await sandbox.run(f"ls -d -- {join(paths)}", HELPER_TIMEOUT_SECONDS)
    return result.exit_code == 0


async def corrupt_files(sandbox: Sandbox, paths: Sequence[str], fill_empty_files: bool) -> bool:
    """Overwrite these files with other contents, and return whether any of them could be changed.

    An empty file is removed instead, unless `fill_empty_files` is set.
    """
    test = "-f" if fill_empty_files else "-s"
    each = f'if [ {test} "$f" ]; then [ -w "$f" ] || chmod u+w "$f"; echo spoilt >"$f"; else rm -f "$f"; fi'
    script = f'code=1; for f in {join(paths)}; do [ -f "$f" ] && {each} && code=0; done; exit $code'
    result = await sandbox.run(script, HELPER_TIMEOUT_SECONDS)
    return result.exit_code == 0
