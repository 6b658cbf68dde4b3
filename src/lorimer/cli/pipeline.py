"""`lorimer compile`, and what `submit` shares with it."""

import os
import re
from argparse import Namespace
from pathlib import Path

from lorimer.cluster.images import DEFAULT_IMAGE
from lorimer.cluster.roles import list_volumes
from lorimer.cluster.settings import ClusterConfig
from lorimer.components.form import fill_form
from lorimer.config.loading import load_config
from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.core.live_progress import LiveProgress
from lorimer.core.progress import Progress
from lorimer.deploy.pipelines.cron import parse_cron
from lorimer.deploy.uploads import list_local_inputs
from lorimer.store.checksums import YAML_COMMENT, append_checksum_line, has_valid_checksum_line
from lorimer.store.locations import check_writable

_NOT_IN_KUBEFLOW = ("priority_class", "runtime_class", "scheduler")
_LONGEST_VOLUME_NAME = 63


def compile_pipeline(arguments: Namespace) -> None:
    out: Path = arguments.out
    goal, cron = arguments.goal, arguments.cron is not None and parse_cron(arguments.cron)
    if arguments.target == "kfp" and (cron or arguments.template):
        raise InputError("--template and --cron are for Argo; for Kubeflow, `lorimer submit` takes --cron")
    _check_out(out)
    config = load_config(arguments.config).config if arguments.config else None
    if config and (local := list_local_inputs(config)):
        LiveProgress().warn(f"a cluster cannot reach {local[0]}; `lorimer submit` uploads such inputs")
    cluster = config.cluster if config else ClusterConfig()
    if config:
        check_target(config, arguments.target, LiveProgress())
    name = schedule_name(config, arguments.config)
    form = form_of(config, arguments, name)
    if arguments.target == "kfp":
        from lorimer.deploy.pipelines.kubeflow import compile_kfp

        text = compile_kfp(goal, form, cluster)
    else:
        from lorimer.deploy.pipelines import argo

        once = argo.build_workflow_template if arguments.template else argo.build_workflow
        text = argo.to_yaml(
            argo.build_cron_workflow(goal, form, cluster, f"lorimer-{name}", cron)
            if cron
            else once(goal, form, cluster)
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_bytes(append_checksum_line(text, YAML_COMMENT))
    print(out)


def _check_out(out: Path) -> None:
    """A file is replaced only if it is empty, or as `lorimer compile` wrote it."""
    if out.is_dir():
        raise InputError(f"--out {out} is a folder; name a file")
    if not out.exists():
        check_writable(out.parent)
    elif not os.access(out, os.W_OK):
        raise InputError(f"cannot write to {out}: Permission denied")
    elif out.is_file() and out.stat().st_size and not has_valid_checksum_line(out.read_bytes()):
        raise InputError(f"--out {out} exists, and may hold work of yours; remove it, or name another file")


def check_target(config: Config, target: str, progress: Progress) -> None:
    """Only a stage's pod is Kubeflow's to make. All others are Lorimer's, and take every key."""
    if target != "kfp":
        return
    stage = config.cluster.role("stage")
    mounted = [one.claim or one.secret or one.config_map for one in list_volumes(stage)]
    for name in map(str, (*config.cluster.secrets, *mounted)):
        # It names each volume after what is mounted.
        if "." in name or len(name) > _LONGEST_VOLUME_NAME:
            fault = "has a dot" if "." in name else f"is over {_LONGEST_VOLUME_NAME} characters"
            raise InputError(f"Kubeflow Pipelines cannot mount {name}, because its name {fault}")
    for key in _NOT_IN_KUBEFLOW:
        if getattr(config.cluster.roles.get("stage"), key, None):
            raise InputError(f"cluster.roles.stage.{key}: Kubeflow Pipelines cannot set that on a task's pod")
        if getattr(stage, key):
            progress.warn(
                f"cluster.roles.all.{key} will not reach the stages' own pods: Kubeflow cannot set it"
            )


def schedule_name(config: Config | None, file: Path | None) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", file.stem.lower())[:40].strip("-") if file else ""
    return (config and config.series) or stem or "scheduled"


def form_of(config: Config | None, arguments: Namespace, name: str) -> dict[str, str | int]:
    form = fill_form(config, arguments.goal)
    if arguments.cron and "series" in form:
        form["series"] = name
    return form | {"image": named_image(arguments) or DEFAULT_IMAGE}


def named_image(arguments: Namespace) -> str | None:
    return arguments.image or os.environ.get("LORIMER_IMAGE")
