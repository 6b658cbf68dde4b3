"""This benchmark times one episode under bubblewrap and under Podman: start, five commands, verify, remove.

Run it as an ordinary user who has Podman. IMAGE names a local image with bash; without it, Debian's is
pulled. The output ends with one line of JSON.
"""

import asyncio
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.peer import print_result
from lorimer.sandbox.bubblewrap.sandboxes import BubblewrapSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.reader import load_task

_EPISODES = 20
_COMMANDS = ("ls", "echo pear > a", "echo fig >> a", "sort a > b", "cat b")
_TEST = '#!/bin/bash\n[ "$(head -1 /app/b)" = fig ] && echo 1 > /logs/verifier/reward.txt\n'
_FILES = {
    "task.toml": "",
    "instruction.md": "Sort a into b.",
    "environment/Dockerfile": "FROM debian:bookworm\nWORKDIR /app\n",
    "solution/solve.sh": "\n".join(_COMMANDS),
    "tests/test.sh": _TEST,
}


async def _run_in_bubblewrap(folder: Path) -> float | None:
    async with BubblewrapSandboxes(SandboxConfig()).open(load_task(folder)) as sandbox:
        for command in _COMMANDS:
            await sandbox.run(command, 10)
        return (await sandbox.verify()).reward


def _podman(*words: str) -> str:
    return subprocess.check_output(["podman", *words], text=True).strip()


def _run_in_podman(image: str) -> float:
    """Run the episode in as few calls as Podman allows: one call runs the test and reads its reward."""
    container = _podman(
        "run", "--detach", "--network=none", "--tmpfs=/app", "--workdir=/app", image, "sleep", "600"
    )
    try:
        for command in _COMMANDS:
            _podman("exec", container, "bash", "-c", command)
        script = f"mkdir -p /logs/verifier\n{_TEST}cat /logs/verifier/reward.txt"
        return float(_podman("exec", container, "bash", "-c", script))
    finally:
        _podman("rm", "--force", "--time=0", container)


def main() -> None:
    if os.geteuid() == 0 or not shutil.which("podman"):
        raise SystemExit("The peer is rootless Podman: install it, and run this as an ordinary user.")
    image = os.environ.get("IMAGE", "docker.io/library/debian:bookworm")
    seconds: list[list[float]] = [[], []]
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        for name, text in _FILES.items():
            Path(scratch, name).parent.mkdir(exist_ok=True)
            Path(scratch, name).write_text(text)
        sides = (lambda: asyncio.run(_run_in_bubblewrap(Path(scratch))), lambda: _run_in_podman(image))
        for _ in range(1 + _EPISODES):
            for side, timings in zip(sides, seconds, strict=True):
                started = time.perf_counter()
                if side() != 1:
                    raise SystemExit("an episode did not score 1")
                timings.append(time.perf_counter() - started)
    ours_s, peer_s = (statistics.median(timings[1:]) for timings in seconds)
    print_result("sandbox", f"rootless {_podman('--version')}", ours_s, peer_s)


if __name__ == "__main__":
    main()
