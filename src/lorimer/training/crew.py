"""Giving orders to a trainer's ranks. A failure in any of them is raised, so none can hang."""

import json
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from lorimer.core import errors
from lorimer.core.records import StepMetrics

# A rank, and what it said or its exit code.
News = tuple[int, dict[str, Any]]

_CHECK_SECONDS = 0.5
# When one rank fails, the others soon fail for want of it. Its own words are the ones to pass on.
_LAST_WORDS_SECONDS = 2.0
_KILLED = (
    "was killed, probably for want of memory; lower train.micro_batch_tokens, or see what "
    "`lorimer doctor CONFIG` estimates"
)


class Team(Protocol):
    news: SimpleQueue[News]

    def tell(self, line: bytes) -> None:
        """To the first rank."""


class Crew:
    """Has the methods of `Worker`. `check` may raise, to give up."""

    def __init__(self, team: Team, check: Callable[[], None] = lambda: None) -> None:
        self._team, self._news, self._check = team, team.news, check

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._order, name)

    def _order(self, name: str, *arguments: object) -> Any:
        self._team.tell(json.dumps([name, arguments]).encode() + b"\n")
        while "code" in (news := self._next(may_end=name == "close")):
            pass
        return StepMetrics.model_validate(news["update"]) if "update" in news else news["result"]

    def _next(self, may_end: bool) -> dict[str, Any]:
        while True:
            with suppress(Empty):
                rank, news = self._news.get(timeout=_CHECK_SECONDS)
                if "error" in news or news.get("code", 0) or ("code" in news and not may_end):
                    raise self._failure([(rank, news)])
                return news
            self._check()

    def _failure(self, heard: list[News]) -> Exception:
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
