"""A trainer's ranks on this machine, as processes. A failure in any of them ends all, so none can hang."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from queue import Empty, SimpleQueue
from types import TracebackType
from typing import Any

from lorimer import errors
from lorimer.records import Record, Update
from lorimer.training.brief import Brief

_CHECK_SECONDS = 0.5
# When one rank fails, the others soon fail for want of it. Its own words are the ones to pass on.
_LAST_WORDS_SECONDS = 2.0
_KILLED = (
    "was killed, probably for want of memory; lower train.micro_batch_tokens, or see what "
    "`lorimer doctor CONFIG` estimates"
)


class Place(Record):
    """Ranks meet at the first one's `port`, or without one in the file `address`."""

    address: str
    port: int | None = None
    rank: int = 0
    patience: timedelta = timedelta(hours=1)


class Crew:
    """Has the methods of `Worker`. `place` is that of its first rank. `check` may raise, to give up."""

    def __init__(
        self,
        brief: Brief,
        place: Place,
        variables: Mapping[str, str],
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self._check, self._ranks = check, dict[int, subprocess.Popen[bytes]]()
        self._news: SimpleQueue[tuple[int, dict[str, Any]]] = SimpleQueue()
        for rank in range(place.rank, place.rank + brief.settings.ranks_per_pod):
            own = place.model_copy(update={"rank": rank})
            self._ranks[rank] = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "lorimer.training.rank",
                    brief.model_dump_json(),
                    own.model_dump_json(),
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | dict(variables),
                start_new_session=True,  # Ctrl-C is for the stage, which then stops them
            )
            threading.Thread(target=self._listen, args=[rank], daemon=True).start()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._order, name)

    def __enter__(self) -> "Crew":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        for process in self._ranks.values():
            process.kill()
            with suppress(BrokenPipeError):
                assert process.stdin
                process.stdin.close()
            process.wait()

    def join(self) -> None:
        """For ranks that take their orders from another machine."""
        for _ in self._ranks:
            self._next(may_end=True)

    def _order(self, name: str, *arguments: object) -> Any:
        with suppress(BrokenPipeError):  # the news will say why
            orders = self._ranks[0].stdin
            assert orders
            orders.write(json.dumps([name, arguments]).encode() + b"\n")
            orders.flush()
        while "code" in (news := self._next(may_end=name == "close")):
            pass
        return Update.model_validate(news["update"]) if "update" in news else news["result"]

    def _listen(self, rank: int) -> None:
        process = self._ranks[rank]
        assert process.stdout
        with process.stdout:
            for line in process.stdout:
                self._news.put((rank, json.loads(line)))
        self._news.put((rank, {"code": process.wait()}))

    def _next(self, may_end: bool) -> dict[str, Any]:
        while True:
            with suppress(Empty):
                rank, news = self._news.get(timeout=_CHECK_SECONDS)
                if "error" in news or news.get("code", 0) or ("code" in news and not may_end):
                    raise self._failure([(rank, news)])
                return news
            self._check()

    def _failure(self, heard: list[tuple[int, dict[str, Any]]]) -> Exception:
        deadline = time.monotonic() + _LAST_WORDS_SECONDS
        with suppress(Empty):
            while "kind" not in heard[-1][1]:
                heard.append(self._news.get(timeout=max(deadline - time.monotonic(), 0)))
        if "kind" in (last := heard[-1][1]):
            failure: Exception = getattr(errors, last["kind"], errors.LorimerError)(last["error"])
            return failure
        self._check()
        if killed := [rank for rank, news in heard if news.get("code") == -signal.SIGKILL]:
            return errors.LorimerError(f"the trainer's rank {killed[0]} {_KILLED}")
        rank, news = heard[0]
        cause = news.get("error") or f"exit code {news['code']}"
        return errors.LorimerError(f"the trainer's rank {rank} failed: {cause}")
