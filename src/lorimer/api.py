"""`lorimer.run` and `lorimer.evaluate`."""

import asyncio
import os
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from lorimer.cli.evaluation import sampler_of
from lorimer.cli.references import weights_at
from lorimer.config.loading import flatten_settings, load_config
from lorimer.core.errors import Busy, InputError
from lorimer.core.live_progress import LiveProgress
from lorimer.core.progress import Progress
from lorimer.evaluation.summary import HarnessScore, score_by_harness
from lorimer.inference.engine import Engine
from lorimer.pipeline.context.run_context import CustomParts
from lorimer.pipeline.drivers.whole_run import run_locally
from lorimer.pipeline.evaluator import Exam
from lorimer.rollout.samplers import TokenizerOnlySampler
from lorimer.runs import outputs
from lorimer.sandbox.protocol import Sandboxes
from lorimer.store.locations import make_absolute
from lorimer.synthesis.writers.base import Writer

_Place = str | os.PathLike[str]


@dataclass(frozen=True)
class Score:
    """A row of summary.json."""

    checkpoint: str
    harness: str
    seen: bool
    episodes: int
    passed: int


@dataclass(frozen=True)
class Result:
    """`model` and `report` are paths, or addresses in the store."""

    model: str
    report: str
    evaluations: list[Score]


def run(
    config: _Place,
    out: _Place,
    *,
    settings: Mapping[str, object] | None = None,
    sandboxes: Callable[[], Sandboxes] | None = None,
    writer: Writer | None = None,
    quiet: bool = False,
) -> Result:
    """As `lorimer run`: train, or resume. `settings` are like `{"train.steps": 5}`."""
    _check_no_loop("run")
    _check_kinds(sandboxes, config=config, out=out)
    loaded = load_config(Path(config).expanduser(), _overrides(settings))
    if writer and loaded.config.writer.is_model:
        raise InputError("the config names a writing model, so it cannot be given a writer too")
    done = run_locally(loaded, os.fspath(out), "train", _progress(quiet), CustomParts(sandboxes, writer))
    if done is None:
        raise Busy(f"the last run of the series {loaded.config.series} is still going")
    report = make_absolute(done.store.locate(outputs.REPORT))
    return Result(done.last_model, report, _scores(done.evaluations()))


def evaluate(
    model: _Place,
    tasks: _Place,
    harnesses: Sequence[_Place],
    *,
    attempts: int = 1,
    space: _Place | None = None,
    settings: Mapping[str, object] | None = None,
    engine: Engine | None = None,
    sandboxes: Callable[[], Sandboxes] | None = None,
    quiet: bool = False,
) -> list[Score]:
    """As `lorimer eval`. With an `engine`, `model` gives only the tokenizer and the chat template."""
    _check_no_loop("evaluate")
    _check_kinds(sandboxes, model=model, tasks=tasks)
    if attempts < 1 or not harnesses:
        raise InputError("evaluate needs at least one attempt and one harness")
    weights = weights_at(name := os.fspath(model), are_loaded=engine is None)
    asked = Namespace(
        model=name,
        tasks=os.fspath(tasks),
        harness=[os.fspath(one) for one in ([harnesses] if isinstance(harnesses, str) else harnesses)],
        attempts=attempts,
        space=os.fspath(space) if space else None,
        set=_overrides(settings),
    )
    exam = Exam("evaluate", asked, card := weights.card, {}, _progress(quiet), sandboxes)
    exam.check_tasks()
    sampler = (
        TokenizerOnlySampler(weights.folder, engine)
        if engine
        else sampler_of(weights, name, exam.config.episode)
    )
    scored, _ = exam.sit(sampler, card.checkpoint if card else "base", card.seen_harnesses if card else [])
    return _scores(score_by_harness(scored.checkpoint, scored.sheet.episodes, scored.seen, scored.builds))


def _scores(found: Iterable[HarnessScore]) -> list[Score]:
    return [Score(one.checkpoint, one.harness, one.seen, one.episodes, one.passed) for one in found]


def _progress(quiet: bool) -> Progress:
    return Progress() if quiet else LiveProgress()


def _overrides(settings: Mapping[str, object] | None) -> list[str]:
    overrides = []
    for key, value in flatten_settings(settings or {}).items():
        array = tomlkit.array()  # in which a table is written on one line
        try:
            array.append(os.fspath(value) if isinstance(value, os.PathLike) else value)
        except (TypeError, ValueError) as error:
            raise InputError(f"settings: {key} cannot be {value!r}") from error
        overrides.append(f"{key}={array.as_string()[1:-1]}")
    return overrides


def _check_kinds(sandboxes: object, **places: object) -> None:
    for name, place in places.items():
        if not isinstance(place, str | os.PathLike):
            raise InputError(f"{name} should be a path or an address, not a {type(place).__name__}")
    if sandboxes is not None and not callable(sandboxes):
        raise InputError("sandboxes should be a function that makes them, since each phase needs its own")


def _check_no_loop(name: str) -> None:
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        raise InputError(f"in a notebook or a coroutine, write: await asyncio.to_thread(lorimer.{name}, ...)")
