"""`lorimer status` and `lorimer report`, and the table that ends a run."""

import shlex
from argparse import Namespace

from lorimer.cli.output import print_json, print_table
from lorimer.report.page import write_report
from lorimer.report.results import Results, compare, percent, points
from lorimer.stages import outputs
from lorimer.stages.run import Run, named_tracking_uri
from lorimer.store.locations import open_store


def status(arguments: Namespace) -> None:
    run = Run(open_store(arguments.run))
    steps = run.graph.steps
    done = [step.key for step in steps if run.ledger.is_done(step)]
    waiting = [step.key for step in steps if step.key not in done]
    rounds = run.graph.rounds if run.file.goal == "train" else 0
    trained = sum(len(run.updates(run.graph.step("train", at + 1))) for at in range(rounds))
    planned = rounds * run.config.train.steps
    if arguments.json:
        evaluations = [row.model_dump() for row in run.evaluations()]
        progress = {"finished": not waiting, "done": done, "steps": trained, "planned_steps": planned}
        print_json(progress | {"evaluations": evaluations})
        return
    state = f"next is {waiting[0]}" if waiting else "finished"
    print(f"{run.store.locate()}: {state}; {trained} of {planned} optimizer steps taken")
    print_results(run)


def report(arguments: Namespace) -> None:
    run = Run(open_store(arguments.run))
    write_report(run)
    print(run.store.locate(outputs.REPORT))


def print_results(run: Run) -> None:
    if (results := compare(run.scores(), run.seen_harnesses)).scores:
        _print_scores(results)
    if run.ledger.is_done(run.graph.publish):
        print(f"\nReport  {run.store.locate(outputs.REPORT)}")
        if run.file.goal == "train":
            print(f"Model   {run.store.locate(outputs.MODEL)}")
        if run.file.goal == "synthesize":
            print(f"Tasks   {run.store.locate(outputs.NEW_TASKS)}")
        if run.tracking_uri and not named_tracking_uri(run.config):
            print(f"MLflow  mlflow ui --backend-store-uri {shlex.quote(run.tracking_uri)}")


def _print_scores(results: Results) -> None:
    table = [
        [name, *(f"{score.passed}/{score.episodes}  {percent(score.rate)}" for score in by_side.values())]
        for name, by_side in results.scores.items()
    ]
    if results.gains:
        table.append([f"RL's gain over {results.start}", *map(points, results.gains.values())])
    print("\nPassed on held-out tasks, with 95% intervals\n")
    print_table(["checkpoint", *(f"{side} harnesses" for side in results.sides)], table)
