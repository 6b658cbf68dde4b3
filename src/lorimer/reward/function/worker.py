"""This is the program of a worker process, which loads a reward function and then calls it on request.

It imports only the standard library, so it starts quickly. It reads pickled episodes, each after its length,
and writes one line of JSON for each event: "ready" whenever it can take a call, and then each call's "score"
or "problem". A plain function takes one call at a time. An async one takes another whenever it waits.

A watchdog ends the process if the function blocks it for too long, and writes where the function was. The
watchdog is faulthandler's, which works even in a regular expression's endless match, or once Lorimer is dead.
"""

import asyncio
import difflib
import faulthandler
import importlib.util
import inspect
import json
import os
import pickle
import sys
import traceback
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from lorimer.reward.episode import RewardEpisode
from lorimer.reward.function.returned import BadReturnValue, read_returned

LENGTH_BYTES = 8
# This variable is set in a worker, so that a script which holds its own reward function cannot recurse.
IN_WORKER_VARIABLE = "LORIMER_REWARD_WORKER"
_MAX_TRACEBACK_CHARACTERS = 6000
_HEARTBEATS_PER_LIMIT = 20


class _WrongFunction(Exception):
    """The file has loaded, but it lacks the function. The message begins with a verb."""


class _Worker:
    def __init__(self, seconds: float, crash_descriptor: int) -> None:
        self._seconds = seconds
        self._crash_descriptor = crash_descriptor
        self._loop = asyncio.new_event_loop()
        self._waiting_calls: set[asyncio.Task[None]] = set()

        # The pipes move out of the function's way, and what it prints goes to standard error.
        self._input = os.fdopen(os.dup(0), "rb")
        self._output = os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        faulthandler.enable(crash_descriptor)

    def serve(self, file: Path, name: str, load_seconds: float) -> None:
        """Load the function, and answer calls until Lorimer closes the pipe."""
        asyncio.set_event_loop(self._loop)
        self._reset_watchdog(load_seconds)
        try:
            function = _load_function(file, name)
        except BaseException as error:
            self._send(problem=_describe_failure(error))
            return

        requests = asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(requests)
        self._loop.run_until_complete(self._loop.connect_read_pipe(lambda: protocol, self._input))
        self._send_heartbeat()
        while True:
            try:
                call, episode = self._loop.run_until_complete(self._receive(requests))
            except asyncio.IncompleteReadError:
                return
            self._call(function, call, episode)

    async def _receive(self, requests: asyncio.StreamReader) -> Any:
        self._send(ready=True)
        length = int.from_bytes(await requests.readexactly(LENGTH_BYTES))
        return pickle.loads(await requests.readexactly(length))

    def _call(self, function: Callable[[RewardEpisode], object], call: int, episode: RewardEpisode) -> None:
        """Call the function while the event loop is stopped, so that a plain one may run a loop itself."""
        self._reset_watchdog(self._seconds)
        try:
            returned = function(episode)
            if inspect.isawaitable(returned):
                task = self._loop.create_task(self._await_call(call, returned))
                self._waiting_calls.add(task)
                task.add_done_callback(self._waiting_calls.discard)
            else:
                self._send(call=call, score=read_returned(returned))
        except BaseException as error:
            self._send(call=call, problem=_describe_failure(error))

    async def _await_call(self, call: int, awaitable: Awaitable[object]) -> None:
        timeout = asyncio.timeout(self._seconds)
        try:
            async with timeout:
                returned = await awaitable
            self._send(call=call, score=read_returned(returned))
        except BaseException as error:
            if timeout.expired():
                where = _format_traceback(error.__cause__ or error)
                self._send(call=call, problem=where, is_timeout=True)
            else:
                self._send(call=call, problem=_describe_failure(error))

    def _send_heartbeat(self) -> None:
        """Hold the watchdog off for as long as the event loop turns."""
        self._reset_watchdog(self._seconds)
        self._loop.call_later(self._seconds / _HEARTBEATS_PER_LIMIT, self._send_heartbeat)

    def _reset_watchdog(self, seconds: float) -> None:
        faulthandler.dump_traceback_later(seconds, exit=True, file=self._crash_descriptor)

    def _send(self, **event: object) -> None:
        print(json.dumps(event), file=self._output, flush=True)


def _load_function(file: Path, name: str) -> Callable[[RewardEpisode], object]:
    os.chdir(file.parent)
    sys.path.insert(0, str(file.parent))
    spec = importlib.util.spec_from_file_location(file.stem, file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(file.stem, module)  # Dataclasses and pickle look a module up by its name.
    spec.loader.exec_module(module)

    function: Callable[[RewardEpisode], object] | None = getattr(module, name, None)
    if function is None:
        names = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        closest = difflib.get_close_matches(name, names, n=1, cutoff=0)
        raise _WrongFunction("is not in that file" + (f"; did you mean {closest[0]}?" if closest else ""))
    if inspect.isclass(function) or not callable(function):
        raise _WrongFunction(f"is not a function, but has the type {type(function).__name__}")

    signature = inspect.signature(function, follow_wrapped=False)
    try:
        signature.bind(None)
    except TypeError:
        raise _WrongFunction(f"takes {signature}, but it is called with one argument, the episode") from None
    return function


def _describe_failure(error: BaseException) -> str:
    if isinstance(error, BadReturnValue | _WrongFunction):
        return str(error)
    description = f"raised {type(error).__name__}:\n{_format_traceback(error)}"
    if isinstance(error, FileNotFoundError):
        description += "\nThe function runs in a copy of its files, so list those it reads in reward.files."
    elif isinstance(error, ModuleNotFoundError):
        description += "\nA module must be beside the function's file, or installed where Lorimer runs."
    return description


def _format_traceback(error: BaseException) -> str:
    """Format a traceback from the user's first frame on."""
    report = traceback.TracebackException.from_exception(error)
    while report.stack and report.stack[0].filename.startswith((__file__, "<frozen importlib")):
        del report.stack[0]
    text = "".join(report.format()).rstrip()
    if len(text) <= _MAX_TRACEBACK_CHARACTERS:
        return text
    half = _MAX_TRACEBACK_CHARACTERS // 2
    return f"{text[:half]}\n[...]\n{text[-half:]}"


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    os.environ[IN_WORKER_VARIABLE] = "1"
    del sys.argv[1:]
    worker = _Worker(settings["seconds"], settings["crash_descriptor"])
    worker.serve(Path(settings["file"]), settings["name"], settings["load_seconds"])
