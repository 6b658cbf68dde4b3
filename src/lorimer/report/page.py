"""report.html: one file with nothing to fetch. The answer and the charts need no script."""

import base64
import hashlib
import math
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from lorimer.config.loading import flatten_settings
from lorimer.core.progress import Progress
from lorimer.core.redaction import redact_settings
from lorimer.core.wording import format_count, format_list
from lorimer.evaluation import formatting
from lorimer.evaluation.analysis import analyse_checkpoint
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.evaluation.effects import estimate_factor_effects
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint, StoredEvaluation
from lorimer.evaluation.similarity import measure_similarity
from lorimer.harness.whitebox.space import parse_levels
from lorimer.report import charts
from lorimer.report.answer import Answer, answer_from
from lorimer.report.costs import cost_of, costs_of
from lorimer.report.episodes import Shelf, sampled_episodes
from lorimer.report.heat import heat_rows
from lorimer.report.packing import pack
from lorimer.report.rounds import Round, choice_rows, rejections, rounds_of
from lorimer.runs import outputs
from lorimer.runs.own_files import OwnFiles
from lorimer.runs.run import Run
from lorimer.runs.series.judgement import Judgement
from lorimer.store.base import Store
from lorimer.store.checksums import HTML_COMMENT, append_checksum_line
from lorimer.store.documents import load, load_if_exists
from lorimer.tasks.builtin.families.content import list_numbers, list_words
from lorimer.tasks.builtin.settings import BUILTIN

# With the page around them, these stay under 10 MB.
_HEAT_BYTES, _CHOICES_BYTES, _EPISODES_BYTES = 1_500_000, 3_500_000, 3_500_000
_MOST_CHECKPOINTS_SHOWN, _MOST_BATCHES_SHOWN = 4, 16
_SCRIPTS = ("common", "episodes", "heat", "map", "choices", "start")


def render_report(run: Run) -> str:
    """From whatever has finished, so it works on a run that is still going."""
    config, models, rounds = run.config, run.scored(), rounds_of(run)
    answer, choices = answer_from(models), choice_rows(run, rounds)
    waiting = [step.key for step in run.graph.steps[:-1] if not run.ledger.is_done(step)]
    training = [sheet for one in rounds for sheet in one.sheets]
    return _render(
        "run.html.jinja",
        **_scores(models, answer, k=1),
        **_episodes(
            run.store,
            _shelves(run, models, answer, rounds),
            [*training, *(one.sheet for one in models.values())],
        ),
        model=config.model,
        limits=config.episode,
        settings=redact_settings(flatten_settings(config.model_dump())),
        config=config,
        file=run.file,
        cutoff=run.cutoff,
        judgement=run.graph.judge
        and load_if_exists(run.store, run.graph.judge / outputs.JUDGEMENT, Judgement),
        next_step=waiting[0] if waiting else None,
        split=run.split() if run.ledger.is_done(run.graph.tasks) else None,
        held_out_content=list_words("held-out") + list_numbers("held-out")
        if config.tasks == BUILTIN
        else None,
        rounds=rounds,
        reward_chart=charts.reward_chart([one.rewards for one in rounds]),
        rejections=rejections(rounds),
        choices=pack(choices, _CHOICES_BYTES),
        choice_count=len(choices),
        costs=costs_of(run, rounds, (one.sheet for one in models.values())),
    )


def write_report(run: Run) -> None:
    _write(run.own_files, render_report(run))


def write_evaluation_report(store: Store, progress: Progress | None = None) -> None:
    """In a folder that `lorimer eval --out` has filled."""
    evaluation = load(store, outputs.EVALUATION, StoredEvaluation)
    models, sheet = {evaluation.checkpoint: evaluation}, evaluation.sheet
    page = _render(
        "evaluation.html.jinja",
        **_scores(models, answer_from(models), evaluation.k),
        **_episodes(store, [Shelf(evaluation.checkpoint, outputs.EPISODES, sheet, True)], [sheet]),
        model=evaluation.model,
        limits=evaluation.episode,
        settings=flatten_settings(evaluation.model_dump(include={"model", "seed", "episode", "sandbox"})),
        skipped=evaluation.skipped,
        costs=[cost_of("evaluation", [sheet])],
    )
    _write(OwnFiles(store, progress), page)


def _scores(models: Mapping[str, ScoredCheckpoint], answer: Answer | None, k: int) -> dict[str, Any]:
    if answer is None:
        return {"answer": None}
    last, alike = models[answer.last], measure_similarity(list(models.values()))
    rows = heat_rows(models, [name for panel in answer.panels for name in panel.harnesses])
    white = [one for model in models.values() for one in model.sheet.episodes if parse_levels(one.harness)]
    return {
        "answer": answer,
        "space": last.space,
        "builds": last.builds,
        "analysis": analyse_checkpoint(last, k),
        "effects_before": estimate_factor_effects(models[answer.start].sheet.episodes, last.space)
        if answer.start != answer.last
        else [],
        "never_compacted": bool(white) and not any(one.compactions for one in white),
        "score_chart": charts.score_chart(answer),
        "alike": alike,
        "map": alike and charts.similarity_map(alike, answer),
        "heat": pack(rows, _HEAT_BYTES),
        "heat_tasks": len(rows),
    }


def _episodes(store: Store, shelves: Sequence[Shelf], sheets: Sequence[BatchScores]) -> dict[str, Any]:
    return {
        "episodes": pack(sampled_episodes(store, shelves), _EPISODES_BYTES),
        "episode_count": sum(len(sheet.episodes) for sheet in sheets),
        "shelves": [shelf.title for shelf in shelves],
    }


def _shelves(
    run: Run, models: Mapping[str, ScoredCheckpoint], answer: Answer | None, rounds: Sequence[Round]
) -> list[Shelf]:
    wanted = (
        list(dict.fromkeys([answer.last, answer.start, *models]))[:_MOST_CHECKPOINTS_SHOWN] if answer else []
    )
    keys = {one.name: one.scored_by / outputs.EPISODES for one in run.graph.checkpoints}
    steps = [(one.number, at, sheet) for one in rounds for at, sheet in enumerate(one.sheets, 1)]
    return [
        *(
            Shelf(name, keys[name], models[name].sheet, True)
            for name in reversed(list(models))
            if name in wanted
        ),
        *(
            Shelf(f"training, round {number}, step {at}", run.batch_key(number, at), sheet, False)
            for number, at, sheet in steps[:: -(math.ceil(len(steps) / _MOST_BATCHES_SHOWN) or 1)]
        ),
    ]


def _render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("lorimer.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    words = (
        formatting.format_rate,
        formatting.format_change,
        formatting.format_mean,
        formatting.format_duration,
        formatting.describe_paired_test,
        formatting.describe_reliability,
    )
    environment.filters |= {function.__name__: function for function in (*words, format_count, format_list)}
    environment.filters["number"] = "{:,}".format
    environment.tests["reliable"] = formatting.is_reliable
    folder = files("lorimer.report") / "scripts"
    script = "\n".join((folder / f"{name}.js").read_text(encoding="utf-8") for name in _SCRIPTS)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.get_template(template).render(script=script, script_digest=digest, **values)


def _write(files: OwnFiles, page: str) -> None:
    files.write(outputs.REPORT, append_checksum_line(page, HTML_COMMENT))
