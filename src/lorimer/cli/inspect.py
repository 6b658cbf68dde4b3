"""`lorimer status` and `lorimer report`, and the table that ends a run."""

import shlex
from argparse import Namespace

from lorimer.cli.output import print_json, print_table
from lorimer.report.page import write_report
from lorimer.report.results import compare, percent, points
from lorimer.stages import outputs
from lorimer.stages.run import Run
from lorimer.store.folder import FolderStore


def status(arguments: Namespace) -> None:
    run = Run(FolderStore(arguments.run))
    steps = run.graph.steps
    done = [step.key for step in steps if run.ledger.is_done(step)]
    waiting = [step.key for step in steps if step.key not in done]
    trained = sum(len(run.updates(run.graph.step("train", at + 1))) for at in range(run.config.rounds))
    planned = run.config.rounds * run.config.train.steps
    if arguments.json:
        evaluations = [row.model_dump() for row in run.evaluations()]
        progress = {"finished": not waiting, "done": done, "steps": trained, "planned_steps": planned}
        print_json(progress | {"evaluations": evaluations})
        return
    state = f"next is {waiting[0]}" if waiting else "finished"
    print(f"{run.store.locate()}: {state}; {trained} of {planned} optimizer steps taken")
    print_results(run)


def report(arguments: Namespace) -> None:
    run = Run(FolderStore(arguments.run))
    write_report(run)
    print(run.store.locate(outputs.REPORT))


def print_results(run: Run) -> None:
    results = compare(run.scores(), run.config.harness.train)
    if not results.scores:
        return
    table = [
        [name, *(f"{score.passed}/{score.episodes}  {percent(score.rate)}" for score in by_side.values())]
        for name, by_side in results.scores.items()
    ]
    if results.gains:
        table.append([f"RL's gain over {results.start}", *map(points, results.gains.values())])
    print("\nPassed on held-out tasks, with 95% intervals\n")
    print_table(["checkpoint", *(f"{side} harnesses" for side in results.sides)], table)
    if run.ledger.is_done(run.graph.publish):
        print(f"\nReport  {run.store.locate(outputs.REPORT)}\nModel   {run.store.locate(outputs.MODEL)}")
        if run.config.tracking.uri is None:
            print(f"MLflow  mlflow ui --backend-store-uri {shlex.quote(run.tracking_uri)}")
