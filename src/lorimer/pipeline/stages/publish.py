"""The publish stage: the model, its tasks, the summary, the report, MLflow's version, and the series."""

from lorimer.core.errors import LorimerError
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.publishing.model_card import build_card, render_card_page
from lorimer.pipeline.publishing.output_files import publish_model, publish_summary, publish_tasks
from lorimer.report.page import render_report, write_report
from lorimer.runs import outputs
from lorimer.runs.run import configured_tracking_uri
from lorimer.runs.series.promotion import record_outcome
from lorimer.runs.series.retention import prune
from lorimer.runs.series.state import find_series
from lorimer.runs.series.webhook import notify
from lorimer.runs.tracking.sync import sync_run
from lorimer.store.checksums import HTML_COMMENT, append_checksum_line
from lorimer.store.documents import serialize

PRODUCTS = {"train": outputs.MODEL, "synthesize": outputs.NEW_TASKS, "evaluate": outputs.SUMMARY}


def publish(context: RunContext) -> None:
    run = context.run
    run.own_files.clear(outputs.FAILURE)
    if not all(map(run.store.exists, (PRODUCTS[run.file.goal], outputs.SUMMARY, outputs.REPORT))):
        run.own_files.clear_step(run.graph.publish.key)
    run.ledger.run_once(run.graph.publish, lambda: _publish(context))
    series = find_series(run) if run.file.goal != "evaluate" else None
    if series:
        record_outcome(run, series, context.progress)
    try:
        sync_run(
            run,
            context.progress,
            render_report,
            only_if_behind=configured_tracking_uri(run.config) is not None,
        )
    except LorimerError as error:
        remedy = (
            f"`lorimer sync {run.location}`{', or the next run of the series,' if series else ''} "
            "brings it up to date"
        )
        context.progress.warn(f"{error}; {remedy}")
        if series:
            notify(
                run.config,
                "untracked",
                run.location,
                f"MLflow is behind, and its aliases have not moved; {remedy}",
                context.progress,
            )
    if series:
        prune(run, series, context.progress)


def _publish(context: RunContext) -> None:
    run, last = context.run, context.run.graph.checkpoints[-1]
    if run.file.goal == "train":
        key, card = (
            context.checkpoints.key(last),
            build_card(run, last, context.checkpoints.tokenizer.template),
        )
        context.engine.verify(key)
        run.own_files.write(f"{key}/{outputs.CARD}", serialize(card, indent=1))
        run.own_files.write(
            f"{key}/{outputs.CARD_PAGE}", append_checksum_line(render_card_page(run, card), HTML_COMMENT)
        )
        publish_model(run, key)
    if run.graph.rounds:
        publish_tasks(run)
    publish_summary(run)
    write_report(run)
    if run.tracking_uri:
        run.save(outputs.UNTRACKED, outputs.Notice(text="MLflow has not got all of it yet"))
