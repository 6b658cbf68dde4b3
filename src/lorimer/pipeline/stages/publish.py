"""The publish stage writes a run's results, and then updates its series and MLflow."""

from lorimer.core.errors import LorimerError
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.publishing.model_card import build_card, render_card_page
from lorimer.pipeline.publishing.output_files import publish_model, publish_summary, publish_tasks
from lorimer.report.page import render_report, write_report
from lorimer.runs import outputs
from lorimer.runs.run import configured_tracking_uri
from lorimer.runs.series.promotion import record_outcome
from lorimer.runs.series.retention import prune
from lorimer.runs.series.state import Series, find_series
from lorimer.runs.series.webhook import notify
from lorimer.runs.tracking.sync import sync_run
from lorimer.store.checksums import HTML_COMMENT, append_checksum_line
from lorimer.store.documents import serialize

# By goal, the main thing that a run gives its user.
PRODUCTS = {"train": outputs.MODEL, "synthesize": outputs.NEW_TASKS, "evaluate": outputs.SUMMARY}


def publish(context: RunContext) -> None:
    run = context.run
    run.own_files.clear(outputs.FAILURE)

    results = (PRODUCTS[run.file.goal], outputs.SUMMARY, outputs.REPORT)
    if not all(run.store.exists(key) for key in results):  # so that a deleted result is written again
        run.own_files.clear_unit(run.graph.publish.key)
    run.ledger.run_once(run.graph.publish, lambda: _write_results(context))

    series = find_series(run) if run.file.goal != "evaluate" else None
    if series:
        record_outcome(run, series, context.progress)
    _sync_mlflow(context, series)
    if series:
        prune(run, series, context.progress)


def _write_results(context: RunContext) -> None:
    run = context.run
    if run.file.goal == "train":
        _write_model(context)
    if run.graph.rounds and not any(entry.is_row for entry in run.load_pool(0)):  # Rows are never new.
        publish_tasks(run)
    publish_summary(run)
    write_report(run)
    if run.tracking_uri:  # a successful sync removes this
        run.save(outputs.UNTRACKED, outputs.Notice(text="MLflow has not got all of it yet"))


def _write_model(context: RunContext) -> None:
    """Add a model card to the last checkpoint, and copy both to RUN/model."""
    run = context.run
    checkpoint = run.graph.checkpoints[-1]
    key = context.checkpoints.key(checkpoint)
    card = build_card(run, checkpoint, context.checkpoints.tokenizer.template)
    context.engine.verify(key)

    page = append_checksum_line(render_card_page(run, card, context.checkpoints.rope_scaling), HTML_COMMENT)
    run.own_files.write(f"{key}/{outputs.CARD}", serialize(card, indent=1))
    run.own_files.write(f"{key}/{outputs.CARD_PAGE}", page)
    publish_model(run, key)


def _sync_mlflow(context: RunContext, series: Series | None) -> None:
    """Bring MLflow up to date. If that fails, the run still succeeds, and says how to catch up."""
    run = context.run
    is_users_mlflow = configured_tracking_uri(run.config) is not None
    try:
        sync_run(run, context.progress, render_report, only_if_behind=is_users_mlflow)
    except LorimerError as error:
        alternative = ", or the next run of the series," if series else ""
        remedy = f"`lorimer sync {run.location}`{alternative} brings it up to date"
        context.progress.warn(f"{error}; {remedy}")
        if series:
            text = f"MLflow is behind, and its aliases have not moved; {remedy}"
            notify(run.config, "untracked", run.location, text, context.progress)
