"""Podman or Docker on this machine, as a builder of images."""

import asyncio
import json
import tempfile
from contextlib import suppress
from pathlib import Path

from lorimer.core.errors import TaskError
from lorimer.sandbox.container.images import REPOSITORY, ImageInfo, facts_of, failure_of, last_lines
from lorimer.tasks.docker.build_plan import BuildPlan

QUICK_SECONDS = 120


class LocalBuilder:
    def __init__(self, program: str) -> None:
        self._program = program

    async def have(self, source: BuildPlan | str, seconds: float) -> ImageInfo:
        tag = source if isinstance(source, str) else f"localhost/{REPOSITORY}:{source.digest}"
        if facts := await self._inspect(tag):
            return facts
        code, said = await ask(self._program, "info", seconds=QUICK_SECONDS)
        if code:
            raise TaskError(
                f"it needs a container, and {self._program} does not work here: {last_lines(said)}"
            )
        with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
            words = ["pull", "--", tag]
            if isinstance(source, BuildPlan):
                (file := Path(scratch, "Dockerfile")).write_text(source.built, encoding="utf-8")
                words = [
                    "build",
                    "--force-rm",
                    "--tag",
                    tag,
                    "--file",
                    str(file),
                    str(source.context.resolve()),
                ]
            code, said = await ask(self._program, *words, seconds=seconds)
        if code or (facts := await self._inspect(tag)) is None:
            raise failure_of(source, said)
        return facts

    async def _inspect(self, tag: str) -> ImageInfo | None:
        words = ("image", "inspect", "--format", "{{json .Config}}", "--", tag)
        code, said = await ask(self._program, *words, seconds=QUICK_SECONDS)
        if code:
            return None
        return facts_of(tag, json.loads(next(line for line in said.splitlines() if line.startswith("{"))))


async def ask(*command: str, seconds: float) -> tuple[int, str]:
    """Its exit code, and the end of what it said."""
    with tempfile.TemporaryFile() as log:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.DEVNULL, stdout=log, stderr=log
        )
        try:
            code = await asyncio.wait_for(process.wait(), seconds)
        except TimeoutError:
            return 1, f"it took over {seconds:g} s"
        finally:
            with suppress(ProcessLookupError):
                process.terminate()
            await process.wait()
        log.seek(max(log.seek(0, 2) - (1 << 20), 0))
        return code, log.read().decode(errors="replace")
