"""The files that a piece of work writes in a sandbox."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from shlex import join, quote
from typing import TypeVar

from lorimer.sandbox.protocol import Sandbox

T = TypeVar("T")

CHORE_SECONDS = 120
_MARK = "/logs/.mark"
_SYSTEM = "/proc /sys /dev /run /logs /.host /.harness /bin /sbin /lib* /var/lib /var/cache /opt/test-runner"
_PROGRAMS = "/usr/bin /usr/sbin /usr/share /usr/include /usr/lib* /usr/local/lib /usr/local/share"
_CACHES = "*/__pycache__ */.cache */node_modules */site-packages"
_SCRATCH = ("/tmp/", "/var/tmp/", "/var/log/")
MOST_FILES = 200  # in one command
_LISTING_BYTES = 1 << 18


@dataclass(frozen=True)
class Products:
    workdir: str
    paths: list[str]


async def watching(sandbox: Sandbox, work: Awaitable[T], with_moved: bool = False) -> tuple[T, Products]:
    """`with_moved` adds files that were only moved, unpacked or given another mode."""
    await sandbox.run(f": >{_MARK}; sleep 0.02", CHORE_SECONDS)  # file times are coarse
    result = await work
    test = "-cnewer" if with_moved else "-newer"
    pruned = " -o ".join(f"-path {quote(path)}" for path in f"{_SYSTEM} {_PROGRAMS} {_CACHES}".split())
    listing = await sandbox.run(
        f'printf "%s\\0" "$PWD"; '
        f'find "$PWD" / \\( {pruned} \\) -prune -o -type f {test} {_MARK} -print0 2>/dev/null',
        CHORE_SECONDS,
        _LISTING_BYTES,
    )
    workdir, *paths = listing.output.split("\0")
    found = sorted({path for path in paths if path.startswith("/") and "\n" not in path})
    return result, Products(workdir, found)


def worth_spoiling(products: Products, instruction: str) -> dict[str, list[str]]:
    """Each file that the instruction names, or if there is none, all together.

    The others may be scratch files, which tests are right to pass over.
    """
    named: dict[str, list[str]] = defaultdict(list)
    lasting = [
        path
        for path in products.paths
        if not path.startswith(_SCRATCH) or products.workdir.startswith("/tmp")
    ]
    for path in products.paths:
        name, folder = posixpath.basename(path), posixpath.dirname(path)
        is_telling = path in lasting and ("." in name or folder == products.workdir)
        if "/.git/" not in path and (
            mentions(instruction, path) or (is_telling and mentions(instruction, name))
        ):
            named[name].append(path)
    groups = named or ({"the files that it wrote": lasting} if lasting else {})
    return {name: paths[:MOST_FILES] for name, paths in groups.items()}


def mentions(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-]|\.\w)", text))


async def were_there(sandbox: Sandbox, paths: Sequence[str]) -> bool:
    return not (await sandbox.run(f"ls -d -- {join(paths)}", CHORE_SECONDS)).exit_code


async def spoil(sandbox: Sandbox, paths: Sequence[str], fills_empty_files: bool) -> bool:
    """A file gets other contents; an empty one is removed instead. False if none could be spoilt."""
    test = "-f" if fills_empty_files else "-s"
    each = f'if [ {test} "$f" ]; then [ -w "$f" ] || chmod u+w "$f"; echo spoilt >"$f"; else rm -f "$f"; fi'
    script = f'code=1; for f in {join(paths)}; do [ -f "$f" ] && {each} && code=0; done; exit $code'
    return not (await sandbox.run(script, CHORE_SECONDS)).exit_code
