"""`lorimer status`, `report` and `sync`, and the table that ends a run."""

import shlex
from argparse import Namespace

from lorimer.core.errors import InputError
from lorimer.core.live_progress import LiveProgress
from lorimer.core.terminal import escape_unprintable, print_json, print_table
from lorimer.evaluation.formatting import format_change, format_rate
from lorimer.pipeline.loop.limits import count_gpu_hours
from lorimer.report.page import write_evaluation_report, write_report
from lorimer.report.results import HeldOutResults, PassCount, summarize_results
from lorimer.runs import outputs
from lorimer.runs.run import Run, configured_tracking_uri
from lorimer.store.documents import load_if_exists
from lorimer.store.locations import open_store


def status(arguments: Namespace) -> None:
    store = open_store(arguments.run)
    if skipped := load_if_exists(store, outputs.SKIPPED, outputs.Notice):
        print_json({"finished": False, "skipped": skipped.text}) if arguments.json else print(
            f"{store.locate()}: skipped: {skipped.text}"
        )
        return
    run, failure = Run(store), load_if_exists(store, outputs.FAILURE, outputs.Notice)
    notices = {
        "cutoff": run.cutoff.text if run.cutoff else None,
        "failure": failure.text if failure else None,
    }
    steps = run.graph.steps
    done = [step.key for step in steps if run.ledger.is_done(step)]
    waiting = [step.key for step in steps if step.key not in done]
    rounds = run.graph.rounds if run.file.goal == "train" else 0
    trained = sum(len(run.updates(run.graph.step("train", at + 1))) for at in range(rounds))
    planned = run.config.rounds * run.config.train.steps if rounds else 0
    if arguments.json:
        evaluations = [row.model_dump() for row in run.evaluations()]
        progress = {"finished": not waiting, "done": done, "steps": trained, "planned_steps": planned}
        print_json(progress | {"gpu_hours": count_gpu_hours(run), **notices, "evaluations": evaluations})
        return
    state = f"next is {waiting[0]}" if waiting else "finished"
    print(f"{run.store.locate()}: {state}; {trained} of {planned} optimizer steps taken")
    for text in filter(None, notices.values()):
        print("\n".join(map(escape_unprintable, text.split("\n"))))
    print_results(run)


def report(arguments: Namespace) -> None:
    store = open_store(arguments.run)
    if store.exists(outputs.EVALUATION):
        write_evaluation_report(store, LiveProgress())
    else:
        run = Run(store)
        run.own_files.progress = LiveProgress()
        write_report(run)
    print(store.locate(outputs.REPORT))


def sync(arguments: Namespace) -> None:
    from lorimer.report.page import render_report
    from lorimer.runs.tracking.sync import sync_run

    if (run := Run(open_store(arguments.run))).tracking_uri is None:
        raise InputError("name the server in MLFLOW_TRACKING_URI")
    sync_run(run, LiveProgress(), render_report)
    print(f"MLflow has all of {run.location}")


def print_results(run: Run) -> None:
    if answer := summarize_results(run.scored()):
        _print_scores(answer)
    if run.ledger.is_done(run.graph.publish):
        print(f"\nReport  {run.store.locate(outputs.REPORT)}")
        if run.file.goal == "train":
            print(f"Model   {run.store.locate(outputs.MODEL)}")
        if run.file.goal == "synthesize":
            print(f"Tasks   {run.store.locate(outputs.NEW_TASKS)}")
        if run.tracking_uri and not configured_tracking_uri(run.config):
            print(f"MLflow  mlflow ui --backend-store-uri {shlex.quote(run.tracking_uri)}")


def _print_scores(answer: HeldOutResults) -> None:
    def cell(score: PassCount) -> str:
        dropped = f", {score.dropped} dropped" if score.dropped else ""
        caught = f", {score.caught} caught" if score.caught else ""
        return f"{score.passed}/{score.episodes}  {format_rate(score.rate)}{dropped}{caught}"

    table = [[name, *(cell(panel.scores[name]) for panel in answer.groups)] for name in answer.checkpoints]
    if answer.last.startswith("round"):
        gains = (format_change(panel.test.change if panel.test else None) for panel in answer.groups)
        table.append([f"RL's gain over {answer.start}", *gains])
    print("\nPassed on held-out tasks, with 95% intervals\n")
    print_table(["checkpoint", *(panel.title for panel in answer.groups)], table)
