"""This module defines `lorimer.run` and `lorimer.evaluate`, and the results that they return."""

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import tomlkit

from lorimer.api.evaluation.models import TokenModel
from lorimer.api.evaluation.scoring import evaluate_model
from lorimer.api.evaluation.suite import EvaluationRequest
from lorimer.api.runs import SkippedRun, start_run
from lorimer.config.loading import flatten_settings
from lorimer.core.errors import Busy, InputError
from lorimer.core.live_progress import LiveProgress
from lorimer.core.progress import Progress
from lorimer.evaluation.summary import HarnessScore
from lorimer.inference.engine import Engine
from lorimer.reward.function.worker import IN_WORKER_VARIABLE
from lorimer.runs import outputs
from lorimer.sandbox.protocol import Sandboxes
from lorimer.store.locations import make_absolute
from lorimer.synthesis.writers.base import Writer

_Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Score:
    """A score sums up one checkpoint's episodes under one harness, like a row of `summary.json`.

    `reward` is their mean reward, and `parts` has the mean of each of its parts.
    """

    checkpoint: str
    harness: str
    seen: bool
    episodes: int
    passed: int
    reward: float = 0.0
    parts: dict[str, float] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Result:
    """A result describes a finished run. `model` and `report` are paths, or addresses in the run's store."""

    model: str
    report: str
    evaluations: list[Score]


def run(
    config: _Location,
    out: _Location,
    *,
    settings: Mapping[str, object] | None = None,
    sandboxes: Callable[[], Sandboxes] | None = None,
    writer: Writer | None = None,
    quiet: bool = False,
) -> Result:
    """Train a model, or resume training, as `lorimer run` does.

    `settings` override keys of the config file, like `{"train.steps": 5}`.
    """
    _refuse_reward_worker("run")
    _refuse_running_event_loop("run")
    _check_argument_types(sandboxes, config=config, out=out)

    finished = start_run(
        Path(config).expanduser(),
        os.fspath(out),
        _format_overrides(settings),
        _create_progress(quiet),
        sandboxes=sandboxes,
        writer=writer,
    )
    if isinstance(finished, SkippedRun):
        raise Busy(f"the last run of the series {finished.series} is still going")

    report = make_absolute(finished.store.locate(outputs.REPORT))
    return Result(finished.last_model, report, _convert_scores(finished.evaluations()))


def evaluate(
    model: _Location,
    tasks: _Location,
    harnesses: Sequence[_Location],
    *,
    attempts: int = 1,
    space: _Location | None = None,
    settings: Mapping[str, object] | None = None,
    trust_reward: bool = False,
    engine: Engine | None = None,
    sandboxes: Callable[[], Sandboxes] | None = None,
    quiet: bool = False,
) -> list[Score]:
    """Score a model on tasks under each harness, as `lorimer eval` does.

    With an `engine`, `model` supplies only the tokenizer and the chat template.
    If `tasks` is a run, `trust_reward` lets its stored reward function run and its judge be asked.
    """
    _refuse_reward_worker("evaluate")
    _refuse_running_event_loop("evaluate")
    _check_argument_types(sandboxes, model=model, tasks=tasks)
    if attempts < 1 or not harnesses:
        raise InputError("evaluate needs at least one attempt and one harness")
    if isinstance(harnesses, str):
        harnesses = [harnesses]

    request = EvaluationRequest(
        tasks=os.fspath(tasks),
        harnesses=[os.fspath(harness) for harness in harnesses],
        progress=_create_progress(quiet),
        attempts=attempts,
        space=os.fspath(space) if space else None,
        overrides=_format_overrides(settings),
        trusts_reward=trust_reward,
        sandboxes=sandboxes,
    )
    result = evaluate_model(TokenModel(os.fspath(model), engine=engine), request)
    seen_first = sorted(result.scores, key=lambda score: (not score.seen, score.harness))
    return _convert_scores(seen_first)


def _convert_scores(rows: Iterable[HarnessScore]) -> list[Score]:
    return [
        Score(row.checkpoint, row.harness, row.seen, row.episodes, row.passed, row.reward or 0.0, row.parts)
        for row in rows
    ]


def _create_progress(quiet: bool) -> Progress:
    return Progress() if quiet else LiveProgress()


def _format_overrides(settings: Mapping[str, object] | None) -> list[str]:
    """Write each setting as `KEY=VALUE`, with its value in TOML."""
    overrides = []
    for key, value in flatten_settings(settings or {}).items():
        # Inside an array, tomlkit writes even a table on one line.
        array = tomlkit.array()
        try:
            array.append(os.fspath(value) if isinstance(value, os.PathLike) else value)
        except (TypeError, ValueError) as error:
            raise InputError(f"settings: {key} cannot be {value!r}") from error
        without_brackets = array.as_string()[1:-1]
        overrides.append(f"{key}={without_brackets}")
    return overrides


def _check_argument_types(sandboxes: object, **locations: object) -> None:
    for name, location in locations.items():
        if not isinstance(location, str | os.PathLike):
            raise InputError(f"{name} should be a path or an address, not a {type(location).__name__}")
    if sandboxes is not None and not callable(sandboxes):
        raise InputError("sandboxes should be a function that makes them, since each phase needs its own")


def _refuse_reward_worker(function: str) -> None:
    """A script that holds its own reward function is loaded again by each worker, and would never end."""
    if os.environ.get(IN_WORKER_VARIABLE):
        raise InputError(
            f"the reward function's file calls lorimer.{function} whenever it is loaded; "
            'put that call under `if __name__ == "__main__":`'
        )


def _refuse_running_event_loop(function: str) -> None:
    """Lorimer starts event loops of its own, which cannot be done in a thread that is running one."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return
    raise InputError(f"in a notebook or a coroutine, write: await asyncio.to_thread(lorimer.{function}, ...)")
