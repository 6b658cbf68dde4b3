"""Every command and flag. Those of `lorimer tasks` are in task_arguments.py."""

import argparse
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lorimer.cli.argument_parts import (
    add_command,
    add_group,
    add_json,
    add_overrides,
    add_space,
    http_url,
    port_number,
    positive_number,
    whole_number,
)
from lorimer.cli.task_arguments import add_task_commands
from lorimer.curriculum.actions import METHODS
from lorimer.runs.names import GOALS, STAGES

EPISODE_KINDS = ("demonstration", "training", "evaluation")
_MODEL = "a folder, a Hugging Face name, RUN or RUN@CHECKPOINT"
_HARNESS = "a name like S0T1O2C0W1, claude-code, codex:compact or openclaw, or a recipe file"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lorimer",
        description="Train open models by reinforcement learning to be good agents in any harness.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version("lorimer"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_starting(commands)
    _add_runs(commands)
    _add_eval(commands)
    _add_serve(commands)
    _add_engine(commands)
    add_task_commands(add_group(commands, "tasks", "check, rewrite, generate or import tasks"))
    _add_curriculum(add_group(commands, "curriculum", "plan rewrites from pass rates"))
    _add_harness(add_group(commands, "harness", "choose harnesses, look at one, or check a recipe"))
    _add_pipeline(commands)
    _add_series(add_group(commands, "series", "look at scheduled runs, approve a model or roll one back"))
    _add_stage(commands)
    _add_doctor(commands)
    _add_helps(commands)
    return parser


def _add_starting(commands: Any) -> None:
    init = add_command(commands, "init", "starting:init", "write a starting config and an example task")
    init.add_argument("folder", nargs="?", default=Path(), type=Path, metavar="DIR", help="default: here")


def _add_helps(commands: Any) -> None:
    add_command(commands, "schema", "starting:schema", "print the config's JSON Schema, for editors")
    completion = add_command(
        commands, "completion", "starting:completion", "print a shell's completion script"
    )
    completion.add_argument("shell", choices=["bash", "zsh", "tcsh"])


def _add_runs(commands: Any) -> None:
    run = add_command(commands, "run", "runs:run", "run the whole pipeline on this machine, or resume it")
    run.add_argument("config", type=Path, metavar="CONFIG", help="a TOML file")
    run.add_argument("--out", required=True, metavar="RUN", help="a folder, or s3://bucket/folder")
    run.add_argument("--goal", choices=GOALS, default="train", help="synthesize only rewrites the tasks")
    add_overrides(run)
    status = add_command(commands, "status", "inspect:status", "show a run's progress so far")
    status.add_argument("run", metavar="RUN")
    add_json(status)
    report = add_command(commands, "report", "inspect:report", "write RUN/report.html from what is finished")
    report.add_argument("run", metavar="RUN")
    sync = add_command(
        commands, "sync", "inspect:sync", "give MLflow what it missed of a run while it was down"
    )
    sync.add_argument("run", metavar="RUN")
    export = add_command(commands, "export", "export:export", "write a run's episodes as ATIF or Parquet")
    export.add_argument("run", metavar="RUN", help="a run, or an eval's --out")
    export.add_argument("--format", required=True, choices=["atif", "parquet"])
    export.add_argument(
        "--out", required=True, metavar="PATH", help="a new folder for atif, a new file for parquet"
    )
    export.add_argument("--kind", action="append", choices=EPISODE_KINDS, help="repeatable (default: all)")
    export.add_argument("--passed", action="store_true", help="only episodes that passed")


def _add_eval(commands: Any) -> None:
    command = add_command(commands, "eval", "evaluation:evaluate", "score a model on tasks, under harnesses")
    command.add_argument("--model", required=True, help=f"{_MODEL}; with --endpoint, its name there")
    _exam(command, is_required=True)
    command.add_argument(
        "--k", type=positive_number, metavar="K", help="for pass@K and pass^K (default: all attempts)"
    )
    command.add_argument(
        "--seen",
        nargs="+",
        action="extend",
        default=[],
        metavar="H",
        help="harnesses that it was trained under",
    )
    server = command.add_mutually_exclusive_group()
    server.add_argument("--endpoint", metavar="URL", help="a chat API, like http://host:8000/v1")
    server.add_argument(
        "--engine-url", type=http_url, metavar="URL", help="a vLLM server, sampled as in training"
    )
    command.add_argument("--api", choices=["openai", "anthropic"], help="the endpoint's (default: openai)")
    command.add_argument("--api-key-env", metavar="NAME", help="the variable that holds the endpoint's key")
    command.add_argument(
        "--out",
        metavar="DIR",
        help="a new folder, for a report and for `lorimer compare`; the same again resumes",
    )
    compare = add_command(commands, "compare", "compare:compare", "set runs or checkpoints side by side")
    compare.add_argument(
        "models",
        nargs="+",
        metavar="WHAT",
        help="RUN, RUN@CHECKPOINT or an eval's --out; with --tasks, any model. The first is the baseline",
    )
    _exam(compare, is_required=False)


def _exam(command: argparse.ArgumentParser, is_required: bool) -> None:
    command.add_argument(
        "--tasks",
        required=is_required,
        metavar="PATH",
        help="a task, a folder of them, or a run for its held-out tasks",
    )
    command.add_argument(
        "--harness",
        required=is_required,
        nargs="+",
        action="extend",
        metavar="H",
        help=f"{_HARNESS}; or the sets train, held-out and all",
    )
    command.add_argument(
        "--attempts", type=positive_number, default=1, metavar="N", help="per task and harness"
    )
    add_space(command)
    add_overrides(command, "episode.max_turns=6")
    add_json(command)


def _add_serve(commands: Any) -> None:
    command = add_command(
        commands, "serve", "serve:serve", "run the gateway alone, for a trainer of your own"
    )
    command.add_argument("--model", required=True, help=_MODEL)
    command.add_argument(
        "--engine-url", type=http_url, metavar="URL", help="a vLLM server (default: load the model here)"
    )
    command.add_argument("--engine-model", metavar="NAME", help="which of its models, if it has several")
    command.add_argument("--port", required=True, type=port_number, metavar="P", help="0 takes any free one")
    command.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: loopback)")
    command.add_argument(
        "--keep-finished",
        type=whole_number,
        default=64,
        metavar="N",
        help="how many finished episodes stay readable (default: 64)",
    )
    command.add_argument(
        "--plain", action="store_true", help="an ordinary endpoint, with one key and no episodes"
    )
    add_overrides(command, "episode.max_calls=50")


def _add_curriculum(commands: Any) -> None:
    plan = add_command(commands, "plan", "curriculum:plan", "choose an action for each seed task")
    plan.add_argument(
        "file", type=Path, metavar="FILE", help="CSV or JSON Lines: task, attempts, passes, skills"
    )
    plan.add_argument("--method", choices=METHODS, default="posterior", help="default: posterior")
    plan.add_argument(
        "--select", type=whole_number, metavar="N", help="how many to rewrite: at most, or for paper exactly"
    )
    plan.add_argument(
        "--budget", type=whole_number, metavar="N", help="the most that rewrites may cost, by the column cost"
    )
    plan.add_argument("--cover", action="append", default=[], metavar="SKILL=COUNT", help="repeatable")
    add_json(plan)


def _add_harness(commands: Any) -> None:
    select = add_command(commands, "select", "harness:select", "list training and held-out harnesses")
    select.add_argument(
        "--size", type=positive_number, metavar="N", help="how many to train on (default: the paper's 18)"
    )
    select.add_argument("--subset", choices=["balanced", "random", "all"], default="balanced")
    select.add_argument("--seed", type=int, default=0, help="for a random subset")
    select.add_argument(
        "--levels",
        nargs="+",
        action="extend",
        default=[],
        metavar="LEVEL",
        help="like C0 W0 W1: a factor that is named takes only those",
    )
    show = add_command(commands, "show", "harness_show:show", "print what a model would see under a harness")
    show.add_argument("name", metavar="NAME", help=_HARNESS)
    show.add_argument("--task", type=Path, metavar="PATH", help="default: a built-in one")
    form = show.add_mutually_exclusive_group()
    form.add_argument("--model", help=f"to show the very text, in its chat template: {_MODEL}")
    for command, formats in ((select, select), (show, form)):
        add_space(command)
        add_json(formats)
    check = add_command(
        commands, "check", "harness_check:check", "play one scripted episode, and say what to fix"
    )
    check.add_argument("recipe", metavar="RECIPE", help="a recipe file, or claude-code, codex or openclaw")
    check.add_argument("--model", help=f"whose tokens to count (default: the quickstart's): {_MODEL}")
    add_overrides(check, "episode.context_tokens=32768")
    add_json(check)


def _add_engine(commands: Any) -> None:
    command = add_command(commands, "engine", "engine:engine", "run a model server, for a run's engine.url")
    command.add_argument("--model", required=True, help="a folder, a Hugging Face name or s3://bucket/folder")
    command.add_argument("--port", required=True, type=port_number, metavar="P", help="0 takes any free one")
    command.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: loopback)")
    add_overrides(command, "engine.gpus=2")
    # For the server that a run starts itself.
    command.add_argument("--run", help=argparse.SUPPRESS)
    command.add_argument("--lease", help=argparse.SUPPRESS)
    command.add_argument("--revision", help=argparse.SUPPRESS)


def _add_pipeline(commands: Any) -> None:
    build = add_command(commands, "compile", "pipeline:compile_pipeline", "write a pipeline for a cluster")
    build.add_argument("--config", type=Path, help="fills in the defaults of the pipeline's form")
    build.add_argument("--out", required=True, type=Path, metavar="FILE")
    kind = build.add_mutually_exclusive_group()
    kind.add_argument("--template", action="store_true", help="for Argo: a WorkflowTemplate")
    kind.add_argument("--cron", metavar="EXPR", help="for Argo: a CronWorkflow")
    submit = add_command(commands, "submit", "submit:submit", "start a run on a cluster, or schedule runs")
    submit.add_argument("config", type=Path, metavar="CONFIG", help="a TOML file")
    submit.add_argument(
        "--cron", metavar="EXPR", help="like '0 2 * * sat', in UTC; each run goes on from the last"
    )
    submit.add_argument("--host", metavar="URL", help="default: KF_PIPELINES_ENDPOINT or ARGO_SERVER")
    submit.add_argument("--namespace", help="Argo's namespace, or your profile in a multi-user Kubeflow")
    submit.add_argument("--out", metavar="RUN", help="s3://bucket/folder; the same again resumes")
    submit.add_argument(
        "--dry-run", action="store_true", help="check it, and estimate episodes, tokens and storage"
    )
    submit.add_argument(
        "--unchecked", action="store_true", help="do not look at the namespace or the tasks first"
    )
    add_overrides(submit)
    add_json(submit)
    for command in (build, submit):
        command.add_argument("--target", required=True, choices=["kfp", "argo"])
        command.add_argument("--goal", choices=GOALS, default="train", help="which pipeline")
        command.add_argument("--image", help="the CPU stage image (default: LORIMER_IMAGE)")


def _add_series(commands: Any) -> None:
    status = add_command(
        commands, "status", "series:status", "show its champion, and what became of each run"
    )
    approve = add_command(commands, "approve", "series:approve", "promote the model that is waiting")
    approve.add_argument("--run", metavar="NAME", help="refuse unless it is this run's")
    rollback = add_command(commands, "rollback", "series:rollback", "go back to the champion before this one")
    for command in (status, approve, rollback):
        command.add_argument("series", metavar="SERIES", help="its name under LORIMER_STORE, or FOLDER/NAME")
    add_json(status)


def _add_stage(commands: Any) -> None:
    stage = add_command(commands, "stage", "stage:stage", "run one stage, as a container does")
    stage.add_argument("name", choices=STAGES, metavar="NAME", help="one of %(choices)s")
    stage.add_argument("--run", required=True, metavar="RUN", help="a folder, or s3://bucket/folder")
    stage.add_argument("--round", type=positive_number, metavar="N", help="for the stages of a round")
    stage.add_argument("--worker", type=positive_number, default=1, metavar="N", help="for rollout")
    stage.add_argument(
        "--retries", type=whole_number, default=0, metavar="N", help="after a failure that may pass"
    )
    stage.add_argument("--config", type=Path, help="for start: a TOML file")
    stage.add_argument("--goal", choices=GOALS, default="train", help="for start")
    stage.add_argument(
        "--field", action="append", default=[], metavar="KEY=VALUE", help="for start, unless empty"
    )
    stage.add_argument("--settings", default="", metavar="TEXT", help="for start: KEY=VALUE KEY=VALUE ...")
    stage.add_argument("--output", action="append", default=[], metavar="NAME=FILE", help="repeatable")
    stage.add_argument("--kubeflow-input", help=argparse.SUPPRESS)


def _add_doctor(commands: Any) -> None:
    doctor = add_command(
        commands, "doctor", "doctor:doctor", "check what a run needs, and say how to mend it"
    )
    doctor.add_argument("config", nargs="?", type=Path, metavar="CONFIG", help="a TOML file")
    doctor.add_argument("--out", metavar="RUN", help="the store to try (default: LORIMER_STORE)")
    doctor.add_argument("--namespace", help="on the cluster of your kubeconfig (default: its own)")
    doctor.add_argument(
        "--gpu-memory",
        type=positive_number,
        metavar="GB",
        help="of one GPU (default: this machine's, else 80)",
    )
    doctor.add_argument("--image", help="with python3, to try NetworkPolicy with (default: LORIMER_IMAGE)")
    add_json(doctor)
