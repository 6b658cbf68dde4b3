"""`lorimer compile` writes the pipeline as a file for Kubeflow Pipelines or Argo."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from lorimer.cli.arguments import Commands, add_command, create_progress
from lorimer.core.errors import InputError
from lorimer.runs.names import GOALS

if TYPE_CHECKING:
    from lorimer.api.pipelines import PipelineOptions


def register(commands: Commands) -> None:
    command = add_command(commands, "compile", compile_, "write a pipeline for a cluster")
    command.add_argument("--config", type=Path, help="fills in the defaults of the pipeline's form")
    command.add_argument("--out", required=True, type=Path, metavar="FILE")
    kind = command.add_mutually_exclusive_group()
    kind.add_argument("--template", action="store_true", help="for Argo: a WorkflowTemplate")
    kind.add_argument("--cron", metavar="EXPR", help="for Argo: a CronWorkflow")
    add_pipeline_flags(command)


def add_pipeline_flags(command: ArgumentParser) -> None:
    """Add the flags that say which pipeline to build. `lorimer submit` has them too."""
    command.add_argument("--target", required=True, choices=["kfp", "argo"])
    command.add_argument("--goal", choices=GOALS, default="train", help="which pipeline")
    command.add_argument("--image", help="the CPU stage image (default: LORIMER_IMAGE)")


def read_pipeline_options(arguments: Namespace) -> "PipelineOptions":
    from lorimer.api.pipelines import PipelineOptions
    from lorimer.deploy.pipelines.cron import parse_cron

    return PipelineOptions(
        target=arguments.target,
        goal=arguments.goal,
        config_file=arguments.config,
        image=arguments.image or os.environ.get("LORIMER_IMAGE"),
        cron=None if arguments.cron is None else parse_cron(arguments.cron),
    )


def compile_(arguments: Namespace) -> None:
    from lorimer.api.pipelines import compile_pipeline
    from lorimer.store.checksums import YAML_COMMENT, append_checksum_line

    options = read_pipeline_options(arguments)
    if options.target == "kfp" and (options.cron or arguments.template):
        raise InputError("--template and --cron are for Argo; for Kubeflow, `lorimer submit` takes --cron")
    out: Path = arguments.out
    _check_replaceable(out)

    text = compile_pipeline(options, arguments.template, create_progress())
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_bytes(append_checksum_line(text, YAML_COMMENT))
    print(out)


def _check_replaceable(out: Path) -> None:
    """Refuse to replace a file, unless it is empty or exactly as this command wrote it."""
    from lorimer.store.checksums import has_valid_checksum_line
    from lorimer.store.locations import check_writable

    if out.is_dir():
        raise InputError(f"--out {out} is a folder; name a file")
    if not out.exists():
        check_writable(out.parent)
        return
    if not os.access(out, os.W_OK):
        raise InputError(f"cannot write to {out}: Permission denied")

    has_contents = out.is_file() and out.stat().st_size > 0
    if has_contents and not has_valid_checksum_line(out.read_bytes()):
        raise InputError(f"--out {out} exists, and may hold work of yours; remove it, or name another file")
