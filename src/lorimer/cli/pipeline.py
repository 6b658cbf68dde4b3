"""`lorimer compile` and `lorimer submit`."""

import os
import re
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from lorimer.cli.live_progress import LiveProgress
from lorimer.cli.output import print_json
from lorimer.cluster.images import DEFAULT_IMAGE
from lorimer.cluster.mounts import STORE_VARIABLE
from lorimer.components.form import filled_in
from lorimer.config import Config
from lorimer.config_file import load_config
from lorimer.errors import InputError
from lorimer.harness.roster import roster_for
from lorimer.pipelines.cron import checked_cron
from lorimer.redaction import has_password
from lorimer.submit.inputs import local_inputs, uploaded
from lorimer.submit.request import Submission

_HOST_VARIABLES = {"kfp": "KF_PIPELINES_ENDPOINT", "argo": "ARGO_SERVER"}


def compile_pipeline(arguments: Namespace) -> None:
    out: Path = arguments.out
    goal, cron = arguments.pipeline, arguments.cron is not None and checked_cron(arguments.cron)
    if arguments.target == "kfp" and (cron or arguments.template):
        raise InputError("--template and --cron are for Argo; for Kubeflow, `lorimer submit` takes --cron")
    if out.is_dir():
        raise InputError(f"--out {out} is a folder; name a file")
    config = load_config(arguments.config).config if arguments.config else None
    if config and (local := local_inputs(config)):
        LiveProgress().warn(f"a cluster cannot reach {local[0]}; `lorimer submit` uploads such inputs")
    name = _name(config, arguments.config)
    form = _form(config, arguments, name)
    if arguments.target == "kfp":
        from lorimer.pipelines.kubeflow import compile_kfp

        text = compile_kfp(goal, form)
    else:
        from lorimer.pipelines import argo

        once = argo.workflow_template if arguments.template else argo.workflow
        text = argo.to_yaml(
            argo.cron_workflow(goal, form, f"lorimer-{name}", cron) if cron else once(goal, form)
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(text, encoding="utf-8")
    print(out)


def submit(arguments: Namespace) -> None:
    cron = None if arguments.cron is None else checked_cron(arguments.cron)
    if cron and arguments.out:
        raise InputError("--out names one run, and a schedule makes many; each goes under LORIMER_STORE")
    if arguments.out and not arguments.out.startswith("s3://"):
        raise InputError(f"--out {arguments.out}: on a cluster, a run is like s3://bucket/folder")
    config, host = load_config(arguments.config, arguments.set).config, _host(arguments)
    if not (arguments.image or os.environ.get("LORIMER_IMAGE")):
        raise InputError("name the stage image that `make images` pushed, with --image or LORIMER_IMAGE")
    roster_for(config)
    config = uploaded(config, os.environ.get(STORE_VARIABLE), LiveProgress().say)
    name = _name(config, arguments.config)
    form = _form(config, arguments, name) | {"run": arguments.out or ""}
    if arguments.target == "kfp":
        from lorimer.submit.kubeflow import submit as send

        namespace = arguments.namespace
    else:
        from lorimer.submit.argo import submit as send

        namespace = arguments.namespace or os.environ.get("ARGO_NAMESPACE")
    receipt = send(Submission(arguments.pipeline, form, name, cron, host, namespace))
    if arguments.json:
        print_json(asdict(receipt))
    else:
        print(receipt.url)


def _name(config: Config | None, file: Path | None) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", file.stem.lower())[:40].strip("-") if file else ""
    return (config and config.series) or stem or "scheduled"


def _form(config: Config | None, arguments: Namespace, name: str) -> dict[str, str | int]:
    form = filled_in(config, arguments.pipeline)
    if arguments.cron and "series" in form:
        form["series"] = name
    return form | {"image": arguments.image or os.environ.get("LORIMER_IMAGE") or DEFAULT_IMAGE}


def _host(arguments: Namespace) -> str:
    """Never a default: kfp's would be whichever cluster kubectl last used."""
    variable = _HOST_VARIABLES[arguments.target]
    if not (host := (arguments.host or os.environ.get(variable, "")).strip().rstrip("/")):
        raise InputError(f"name the engine's server with --host or {variable}")
    if "://" not in host:
        host = f"{'http' if os.environ.get('ARGO_SECURE') == 'false' else 'https'}://{host}"
    if not re.match(r"https?://[\w\[]", host) or has_password(host):
        raise InputError("--host should be like https://host/pipeline, with no password")
    return host
