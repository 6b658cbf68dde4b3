"""This module starts one worker process of a reward function, sends it calls, and explains how it failed."""

import asyncio
import itertools
import json
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorimer.core.records.texts import SourceScore
from lorimer.core.redaction import redact
from lorimer.reward.episode import RewardEpisode
from lorimer.reward.function import worker

# Importing a large library may take much longer than a call.
_MIN_LOAD_SECONDS = 120.0
# A worker keeps to the time limit by itself. One that has not done so this much later is killed.
_GRACE_SECONDS = 5.0
_EXIT_SECONDS = 0.5
_MAX_EVENT_BYTES = 1 << 20
_MAX_CRASH_BYTES = 6000


@dataclass(frozen=True)
class Failure:
    """A Failure says why a call gave no score. `problem` begins with a verb, and may hold a traceback."""

    problem: str
    is_timeout: bool = False


class WorkerProcess:
    """A WorkerProcess stands for one worker. It calls `on_change` when it gets ready, answers or ends."""

    def __init__(self, file: Path, name: str, seconds: float, on_change: Callable[[], None]) -> None:
        self.has_loaded = False
        self.failure: Failure | None = None
        """Why the process has ended, once it has."""
        self._file = file
        self._name = name
        self._seconds = seconds
        self._load_seconds = max(seconds, _MIN_LOAD_SECONDS)
        self._on_change = on_change
        self._is_listening = False
        self._is_reserved = False
        self._call_numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[SourceScore | Failure]] = {}
        self._process: asyncio.subprocess.Process | None = None
        self._lifetime = asyncio.create_task(self._run())

    def can_take_call(self, is_alone: bool) -> bool:
        """Tell whether a call would start at once. One that `is_alone` shares the process with no other."""
        is_shared_with_others = bool(self._calls) and (is_alone or self._is_reserved)
        return self._is_listening and not is_shared_with_others and not self.failure

    async def call(self, episode: RewardEpisode, is_alone: bool) -> SourceScore | Failure:
        """Make one call. Ask `can_take_call` first, and do not wait in between."""
        assert self._process and self._process.stdin
        number = next(self._call_numbers)
        request = pickle.dumps((number, episode))
        self._is_listening = False
        self._is_reserved = is_alone
        self._calls[number] = asyncio.get_running_loop().create_future()
        self._process.stdin.write(len(request).to_bytes(worker.LENGTH_BYTES) + request)
        try:
            async with asyncio.timeout(self._seconds + _GRACE_SECONDS):
                return await self._calls[number]
        except TimeoutError:
            self._kill()
            return self._describe_timeout("")
        finally:
            del self._calls[number]
            self._on_change()

    async def stop(self) -> None:
        """Give an idle process a moment to flush its files, and then end it and all that it has started."""
        try:
            if self._process and self._process.stdin and self._is_listening:
                self._process.stdin.close()
                await asyncio.wait([self._lifetime], timeout=_EXIT_SECONDS)
        finally:
            self._lifetime.cancel()
            await asyncio.wait([self._lifetime])

    async def _run(self) -> None:
        try:
            with tempfile.TemporaryFile() as crash_file:
                load_problem = await self._serve(crash_file.fileno())
                crash_file.seek(0)
                crash_report = crash_file.read(_MAX_CRASH_BYTES).decode(errors="replace")
            self.failure = self._describe(load_problem) if load_problem else self._explain_exit(crash_report)
        except OSError as error:
            self.failure = Failure(f"could not be started: {error}")
        for future in self._calls.values():
            if not future.done():
                future.set_result(self.failure)
        self._on_change()

    async def _serve(self, crash_descriptor: int) -> str | None:
        """Start the process, and pass on its events until it ends. Return why it could not load, if so."""
        settings = {
            "file": str(self._file),
            "name": self._name,
            "seconds": self._seconds,
            "load_seconds": self._load_seconds,
            "crash_descriptor": crash_descriptor,
        }
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-u", "-m", worker.__name__, json.dumps(settings)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            pass_fds=[crash_descriptor],
            start_new_session=True,
            limit=_MAX_EVENT_BYTES,
        )
        assert self._process.stdout
        try:
            async for line in self._process.stdout:
                if not line.endswith(b"\n"):
                    break
                event = json.loads(line)
                if "call" in event:
                    self._finish_call(event)
                elif "problem" in event:
                    return str(event["problem"])
                else:
                    self.has_loaded = True
                    self._is_listening = True
                    self._on_change()
            return None
        finally:
            self._kill()
            await self._process.wait()

    def _finish_call(self, event: dict[str, Any]) -> None:
        future = self._calls.get(event["call"])
        if future is None or future.done():  # Its episode was cancelled.
            return
        if "score" in event:
            future.set_result(SourceScore(**event["score"]))
        elif event.get("is_timeout"):
            future.set_result(self._describe_timeout(event["problem"]))
        else:
            future.set_result(self._describe(event["problem"]))

    def _kill(self) -> None:
        self._is_listening = False
        if self._process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _explain_exit(self, crash_report: str) -> Failure:
        assert self._process and self._process.returncode is not None
        frames = [line for line in crash_report.splitlines() if self._is_users_frame(line)]
        where = "\n".join(["Traceback (most recent call first):", *frames]) if frames else ""
        if crash_report.startswith("Timeout"):
            return self._describe_timeout(where)

        code = self._process.returncode
        if code >= 0:
            return self._describe(f"ended its process with the exit code {code}")
        cause = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
        return self._describe(
            f"lost its process to signal {-code} ({signal.strsignal(-code)}){cause}\n{where}"
        )

    @staticmethod
    def _is_users_frame(line: str) -> bool:
        is_ours = any(name in line for name in (worker.__file__, "<frozen ", "/asyncio/"))
        return line.startswith("  File ") and not is_ours

    def _describe_timeout(self, where: str) -> Failure:
        seconds = self._seconds if self.has_loaded else self._load_seconds
        problem = f"was stopped after {seconds:g} s; if it needs longer, raise reward.seconds\n{where}"
        return Failure(self._describe(problem).problem, is_timeout=True)

    def _describe(self, problem: str) -> Failure:
        """Name the user's files as they know them, and not by their temporary copies."""
        problem = problem.replace(f"{self._file.parent}/", "").encode(errors="replace").decode()
        return Failure(redact(problem.strip()))
