"""This module counts episodes and their model calls."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, Protocol, TypeVar

from prometheus_client import Counter, Gauge, Histogram

from lorimer.core.records.episodes import EpisodeOutcome
from lorimer.metrics.registry import REGISTRY, SECONDS_BUCKETS


class _Reply(Protocol):
    @property
    def prompt_tokens(self) -> int: ...

    @property
    def completion_tokens(self) -> int: ...

    @property
    def finish(self) -> str: ...


P = ParamSpec("P")
E = TypeVar("E", bound=EpisodeOutcome)
R = TypeVar("R", bound=_Reply)


class _Activity:
    """An _Activity counts things of one kind: those under way, those that have ended, and their durations."""

    def __init__(self, name: str, outcomes: tuple[str, ...]) -> None:
        words = name.replace("_", " ")
        self._running = Gauge(f"lorimer_{name}s_running", f"The {words}s under way.", registry=REGISTRY)
        self._ended = Counter(
            f"lorimer_{name}s", f"The {words}s that have ended.", ["outcome"], registry=REGISTRY
        )
        self._durations = Histogram(
            f"lorimer_{name}_duration_seconds",
            f"How long each completed {words} took.",
            buckets=SECONDS_BUCKETS,
            registry=REGISTRY,
        )
        for outcome in (*outcomes, "cancelled", "error"):  # so that a rate includes the first of each
            self._ended.labels(outcome)

    def start(self) -> float:
        self._running.inc()
        return time.monotonic()

    def complete(self, outcome: str, started: float) -> None:
        self._durations.observe(time.monotonic() - started)
        self._end(outcome)

    @contextmanager
    def count_failure(self, refusals: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        try:
            yield
        except asyncio.CancelledError:
            self._end("cancelled")
            raise
        except BaseException as error:
            self._end("refused" if isinstance(error, refusals) else "error")
            raise

    def _end(self, outcome: str) -> None:
        self._running.dec()
        self._ended.labels(outcome).inc()


_EPISODES = _Activity("episode", ("passed", "not_passed"))
_CALLS = _Activity("model_call", ("complete", "truncated", "refused"))
_PROMPT_TOKENS = Counter("lorimer_prompt_tokens", "The tokens in model calls' prompts.", registry=REGISTRY)
_REPLY_TOKENS = Counter("lorimer_completion_tokens", "The tokens in the model's replies.", registry=REGISTRY)


def start_episode() -> float:
    """Count an episode as running, and return the time to pass to `finish_episode`."""
    return _EPISODES.start()


def finish_episode(passed: bool, started: float) -> None:
    _EPISODES.complete("passed" if passed else "not_passed", started)


def count_episodes(run: Callable[P, Awaitable[E]]) -> Callable[P, Coroutine[Any, Any, E]]:
    """Decorate a function that runs and scores an episode."""

    @wraps(run)
    async def run_and_count(*arguments: P.args, **keywords: P.kwargs) -> E:
        started = start_episode()
        with _EPISODES.count_failure():
            episode = await run(*arguments, **keywords)
        finish_episode(episode.passed, started)
        return episode

    return run_and_count


async def count_model_call(call: Callable[[], Awaitable[R]], refusals: tuple[type[Exception], ...]) -> R:
    """Make a model call and count it. `refusals` are the errors that mean the episode has reached a limit."""
    started = _CALLS.start()
    with _CALLS.count_failure(refusals):
        reply = await call()
    _CALLS.complete("truncated" if reply.finish == "length" else "complete", started)
    _PROMPT_TOKENS.inc(reply.prompt_tokens)
    _REPLY_TOKENS.inc(reply.completion_tokens)
    return reply
