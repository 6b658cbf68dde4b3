"""This module calls the `podman` or `docker` command on this machine, and builds images with it."""

import asyncio
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from lorimer.core.errors import TaskError
from lorimer.sandbox.container.images import (
    REPOSITORY,
    ImageInfo,
    make_image_error,
    parse_image_config,
    summarize_output,
)
from lorimer.sandbox.protocol import CommandResult
from lorimer.tasks.docker.build_plan import BuildPlan

_DEFAULT_TIMEOUT_SECONDS = 120
_KEPT_OUTPUT_BYTES = 1 << 20


class LocalBuilder:
    """A LocalBuilder is the `ImageBuilder` that uses Podman or Docker."""

    def __init__(self, program: str) -> None:
        self._program = program

    async def ensure_image(self, source: BuildPlan | str, timeout: float) -> ImageInfo:
        tag = source if isinstance(source, str) else f"localhost/{REPOSITORY}:{source.digest}"
        info = await self._inspect(tag)
        if info:
            return info

        result = await run_cli(self._program, "info")
        if result.exit_code:
            reason = summarize_output(result.output)
            raise TaskError(f"it needs a container, and {self._program} does not work here: {reason}")

        if isinstance(source, BuildPlan):
            result = await self._build(source, tag, timeout)
        else:
            result = await run_cli(self._program, "pull", "--", tag, timeout=timeout)
        info = None if result.exit_code else await self._inspect(tag)
        if info is None:
            raise make_image_error(source, result.output)
        return info

    async def _build(self, plan: BuildPlan, tag: str, timeout: float) -> CommandResult:
        with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
            dockerfile = Path(scratch, "Dockerfile")
            dockerfile.write_text(plan.built, encoding="utf-8")
            options = ["--force-rm", "--tag", tag, "--file", str(dockerfile)]
            context = str(plan.context.resolve())
            return await run_cli(self._program, "build", *options, context, timeout=timeout)

    async def _inspect(self, tag: str) -> ImageInfo | None:
        result = await run_cli(self._program, "image", "inspect", "--format", "{{json .Config}}", "--", tag)
        if result.exit_code:
            return None
        config_line = next(line for line in result.output.splitlines() if line.startswith("{"))
        return parse_image_config(tag, json.loads(config_line))


async def run_cli(*command: str, timeout: float = _DEFAULT_TIMEOUT_SECONDS) -> CommandResult:
    """Run a program on the host, and return its exit code and the end of its output."""
    with tempfile.TemporaryFile() as log:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.DEVNULL, stdout=log, stderr=log
        )
        try:
            exit_code = await asyncio.wait_for(process.wait(), timeout)
        except TimeoutError:
            return CommandResult(f"it took over {timeout:g} s", 1)
        finally:
            with suppress(ProcessLookupError):
                process.terminate()
            await process.wait()

        size = log.seek(0, os.SEEK_END)
        log.seek(max(size - _KEPT_OUTPUT_BYTES, 0))
        return CommandResult(log.read().decode(errors="replace"), exit_code)
