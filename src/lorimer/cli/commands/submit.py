"""`lorimer submit` starts a run on a cluster, schedules runs there, or estimates what one would take."""

from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from lorimer.cli.arguments import (
    Commands,
    add_command,
    add_json_flag,
    add_set_flag,
    create_progress,
    get_flag_names,
)
from lorimer.cli.commands.compile import add_pipeline_flags, read_pipeline_options
from lorimer.cli.commands.doctor import print_checks
from lorimer.cli.orchestrator import add_host_flag, choose_namespace, find_host, require_host
from lorimer.core.errors import InputError
from lorimer.core.terminal import print_json, print_table

if TYPE_CHECKING:
    from lorimer.api.pipelines import PendingSubmission, PipelineOptions
    from lorimer.deploy.duration import Duration
    from lorimer.deploy.estimate import Estimate


def register(commands: Commands) -> None:
    command = add_command(commands, "submit", submit, "start a run on a cluster, or schedule runs")
    what = command.add_mutually_exclusive_group(required=True)
    what.add_argument("config", nargs="?", type=Path, metavar="CONFIG", help="a TOML file")
    what.add_argument(
        "--smoke", action="store_true", help="train a tiny model without a GPU, wait, and say what is wrong"
    )
    command.add_argument(
        "--cron", metavar="EXPR", help="like '0 2 * * sat', in UTC; each run goes on from the last"
    )
    add_host_flag(command)
    command.add_argument("--namespace", help="Argo's, your Kubeflow profile, or a standalone Kubeflow's own")
    command.add_argument("--out", metavar="RUN", help="s3://bucket/folder; the same again resumes")
    command.add_argument(
        "--dry-run", action="store_true", help="check it, and estimate episodes, tokens, storage and hours"
    )
    command.add_argument(
        "--unchecked", action="store_true", help="do not check the cluster or the tasks first"
    )
    add_set_flag(command)
    add_json_flag(command)
    add_pipeline_flags(command)


def submit(arguments: Namespace) -> int:
    from lorimer.api.pipelines import PendingSubmission
    from lorimer.config.loading import load_config

    options = read_pipeline_options(arguments)
    if options.cron and arguments.out:
        raise InputError("--out names one run, and a schedule makes many; each goes under LORIMER_STORE")
    if arguments.out and not arguments.out.startswith("s3://"):
        raise InputError(f"--out {arguments.out}: on a cluster, a run is like s3://bucket/folder")
    if arguments.smoke:
        return _run_smoke(arguments, options)

    loaded = load_config(arguments.config, arguments.set, get_flag_names("submit").settings)
    submission = PendingSubmission(loaded, options, choose_namespace(arguments), create_progress())
    if arguments.dry_run:
        if not arguments.unchecked:
            _check_cluster(submission, find_host(arguments) if arguments.host else None, arguments)
        _print_estimate(submission.estimate, arguments.json)
        return 0

    host = require_host(arguments)
    _require_image(options)
    if not arguments.unchecked:
        _check_cluster(submission, host, arguments)
        submission.check_tasks()
    receipt = submission.submit(host, arguments.out)
    if arguments.json:
        print_json(asdict(receipt))
    else:
        print(receipt.url)
    return 0


def _run_smoke(arguments: Namespace, options: "PipelineOptions") -> int:
    from lorimer.api.smoke import SmokeRequest, run_smoke

    if options.cron or options.goal != "train" or arguments.dry_run or arguments.out:
        raise InputError(
            "--smoke makes one new training run, so it takes no --cron, --goal, --dry-run or --out"
        )
    host = require_host(arguments)
    _require_image(options)
    request = SmokeRequest(options, host, choose_namespace(arguments), arguments.set, not arguments.unchecked)
    return print_checks(run_smoke(request, create_progress()), arguments.json, name_width=12)


def _require_image(options: "PipelineOptions") -> None:
    if not options.image:
        raise InputError("name the stage image that `make images` pushed, with --image or LORIMER_IMAGE")


def _check_cluster(submission: "PendingSubmission", host: str | None, arguments: Namespace) -> None:
    from lorimer.api.pipelines import MissingKubeconfig, MissingRegistry, NamespaceNotReady

    try:
        submission.check_cluster(host, arguments.out, arguments.dry_run)
    except MissingKubeconfig as error:
        raise InputError(f"{error}, or add --unchecked") from error
    except MissingRegistry as error:
        raise InputError(f"{error}, or add --unchecked if the nodes have it") from error
    except NamespaceNotReady as error:
        raise InputError(f"{error} (if your kubeconfig is for another cluster, add --unchecked)") from error


def _print_estimate(estimate: "Estimate", as_json: bool) -> None:
    if as_json:
        print_json(estimate.model_dump())
        return

    episodes = ", ".join(f"{kind} {count:,}" for kind, count in estimate.episodes.items() if count)
    storage = ", ".join(
        f"{kind} {_format_size(size)}" for kind, size in estimate.storage_bytes.items() if size
    )
    rows = [
        ("episodes", f"{sum(estimate.episodes.values()):,}", episodes),
        (
            "sandboxes for the gate",
            f"{estimate.gate_sandboxes:,}",
            f"{estimate.tasks:,} tasks and their rewrites",
        ),
        ("tokens sampled", f"{estimate.sampled_tokens:,}", "if every reply is as long as it may be"),
        ("tokens of context", f"{estimate.context_tokens:,}", "if every episode fills one context"),
        ("storage", _format_size(sum(estimate.storage_bytes.values())), storage),
        ("GPUs at once", str(estimate.gpus), ""),
    ]
    print_table(["one run takes", "at most", ""], rows)
    if estimate.duration:
        _print_duration(estimate.duration)
    print("\nNothing was uploaded or submitted.")


def _print_duration(duration: "Duration") -> None:
    from lorimer.deploy.duration import format_range

    cases = duration.cases
    rows = [
        (stage, *(format_range(case.stage_hours[stage]) for case in cases)) for stage in cases[0].stage_hours
    ]
    rows.append(("the whole run", *(format_range(case.hours) for case in cases)))
    rows.append(("GPU-hours", *(format_range(case.gpu_hours) for case in cases)))
    print()
    print_table(["hours", *(f"episodes of {case.episode_tokens:,} tokens" for case in cases)], rows)
    print("\nThe hours rest on these assumptions:")
    for assumption in duration.assumptions:
        print(f"- {assumption}")


def _format_size(size: int) -> str:
    if size >= 1e10:
        return f"{size / 1e9:,.0f} GB"
    if size >= 1e8:
        return f"{size / 1e9:,.1f} GB"
    return f"{size / 1e6:.0f} MB"
