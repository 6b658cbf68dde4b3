"""`lorimer status` shows how far a run has come, and its scores so far."""

from argparse import Namespace
from typing import TYPE_CHECKING

from lorimer.cli.arguments import Commands, add_command, add_json_flag
from lorimer.core.terminal import escape_unprintable, print_json

if TYPE_CHECKING:
    from lorimer.api.runs import RunStatus


def register(commands: Commands) -> None:
    command = add_command(commands, "status", status, "show a run's progress so far")
    command.add_argument("run", metavar="RUN")
    add_json_flag(command)


def status(arguments: Namespace) -> None:
    from lorimer.api.runs import RunStatus, read_status
    from lorimer.store.locations import open_store

    run_status = read_status(arguments.run)
    if not isinstance(run_status, RunStatus):
        if arguments.json:
            print_json({"finished": False, "skipped": run_status.text})
        else:
            print(f"{open_store(arguments.run).locate()}: skipped: {run_status.text}")
    elif arguments.json:
        _print_as_json(run_status)
    else:
        _print_as_text(run_status)


def _print_as_json(run_status: "RunStatus") -> None:
    earlier = run_status.run.file.earlier
    print_json(
        {
            "finished": not run_status.pending,
            "done": run_status.done,
            "steps": run_status.steps,
            "planned_steps": run_status.planned_steps,
            "gpu_hours": run_status.gpu_hours,
            "cutoff": run_status.cutoff,
            "failure": run_status.failure,
            "continues_from": earlier.location if earlier else None,
            "evaluations": [row.model_dump() for row in run_status.run.evaluations()],
        }
    )


def _print_as_text(run_status: "RunStatus") -> None:
    from lorimer.cli.tables import print_run_results
    from lorimer.runs.continuation.parts import describe_continuation

    state = f"next is {run_status.pending[0]}" if run_status.pending else "finished"
    steps = f"{run_status.steps} of {run_status.planned_steps} optimizer steps taken"
    print(f"{run_status.run.store.locate()}: {state}; {steps}")
    for notice in (*describe_continuation(run_status.run), run_status.cutoff, run_status.failure):
        if notice:
            print("\n".join(escape_unprintable(line) for line in notice.split("\n")))
    print_run_results(run_status.run)
