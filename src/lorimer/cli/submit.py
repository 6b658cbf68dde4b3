"""`lorimer submit`."""

import os
import re
from argparse import Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING

from lorimer.cli.pipeline import check_target, form_of, named_image, schedule_name
from lorimer.config.loading import LoadedConfig, load_config
from lorimer.config.whole import Config
from lorimer.core.credentials import detect_credential
from lorimer.core.errors import InputError
from lorimer.core.live_progress import LiveProgress
from lorimer.core.mounts import STORE_VARIABLE
from lorimer.core.progress import Progress
from lorimer.core.terminal import print_json, print_table
from lorimer.deploy.pipelines.cron import parse_cron
from lorimer.deploy.submission import Submission
from lorimer.deploy.uploads import upload_inputs
from lorimer.harness.harness_set import HarnessSet, resolve_harnesses
from lorimer.model.loading.source import locate_model
from lorimer.runs.names import Goal
from lorimer.tasks.builtin.settings import BUILTIN
from lorimer.tasks.sources import git
from lorimer.tasks.sources.seeds import is_local, open_seed_tasks

if TYPE_CHECKING:
    from lorimer.deploy.estimate import Estimate

_HOST_VARIABLES = {"kfp": "KF_PIPELINES_ENDPOINT", "argo": "ARGO_SERVER"}


def submit(arguments: Namespace) -> None:
    cron, progress = None if arguments.cron is None else parse_cron(arguments.cron), LiveProgress()
    if cron and arguments.out:
        raise InputError("--out names one run, and a schedule makes many; each goes under LORIMER_STORE")
    if arguments.out and not arguments.out.startswith("s3://"):
        raise InputError(f"--out {arguments.out}: on a cluster, a run is like s3://bucket/folder")
    loaded = load_config(arguments.config, arguments.set)
    config, name = loaded.config, schedule_name(loaded.config, arguments.config)
    host = "" if arguments.dry_run else _host(arguments)
    if not (arguments.dry_run or named_image(arguments)):
        raise InputError("name the stage image that `make images` pushed, with --image or LORIMER_IMAGE")
    check_target(config, arguments.target, progress)
    form_of(config, arguments, name)
    roster = resolve_harnesses(config.harness, config.seed, config.promotion.targets)
    namespace = arguments.namespace or (
        os.environ.get("ARGO_NAMESPACE") if arguments.target == "argo" else None
    )
    theirs = {} if arguments.unchecked else _checked(config, roster, namespace, arguments, progress)
    if arguments.dry_run:
        scheduled = config.model_copy(update={"series": name}) if cron else config
        _show(
            _estimate(scheduled, arguments.goal, roster, _count_tasks(loaded, theirs, progress)),
            arguments.json,
        )
        return
    if not (
        arguments.unchecked
        or is_local(config.tasks)
        or (config.tasks.startswith("s3://") and not os.environ.get(STORE_VARIABLE))
    ):
        _count_tasks(loaded, theirs, progress)
    if cron and config.tasks != BUILTIN and is_local(config.tasks):
        progress.warn(
            "every run gets the tasks as they are now; to have new ones picked up, keep them in S3 or git"
        )
    config = upload_inputs(config, os.environ.get(STORE_VARIABLE), progress.say)
    form = form_of(config, arguments, name) | {"run": arguments.out or ""}
    if arguments.target == "kfp":
        from lorimer.deploy.kubeflow import submit as send
    else:
        from lorimer.deploy.argo import submit as send
    receipt = send(Submission(arguments.goal, form, config.cluster, name, cron, host, namespace))
    print_json(asdict(receipt)) if arguments.json else print(receipt.url)


def _checked(
    config: Config, roster: HarnessSet, namespace: str | None, arguments: Namespace, progress: Progress
) -> dict[str, str]:
    """The variables that the run's stages will have."""
    from lorimer.cluster.api import connect_as_user
    from lorimer.deploy.preflight import check_namespace, needs_namespace_check

    is_needed = needs_namespace_check(config, roster)
    if not (is_needed or arguments.cron or git.Repository.parse(config.tasks)):
        return {}
    if (api := connect_as_user(namespace)) is None:
        if is_needed and not arguments.dry_run:
            raise InputError(
                "checking its Secrets and roles takes a kubeconfig; set KUBECONFIG, or add --unchecked"
            )
        progress.warn("there is no kubeconfig, so the namespace is not checked")
        return {}
    try:
        return check_namespace(api, config, roster, progress.warn)
    except InputError as error:
        raise InputError(f"{error} (if your kubeconfig is for another cluster, add --unchecked)") from error


def _count_tasks(loaded: LoadedConfig, theirs: dict[str, str], progress: Progress) -> int:
    """With the cluster's git credentials, if those could be read, since the run will have no others."""
    if (config := loaded.config).tasks == BUILTIN:
        return config.builtin.count + config.builtin.held_out
    variables = dict(os.environ)
    if theirs and (repository := git.Repository.parse(config.tasks)):
        if re.match(r"ssh://|[^/]*@", repository.url) and not all(
            map(theirs.get, ("GIT_SSH_KEY", "GIT_KNOWN_HOSTS"))
        ):
            raise loaded.error_at(
                "tasks", "a run needs GIT_SSH_KEY and GIT_KNOWN_HOSTS in one of cluster.secrets"
            )
        variables |= {name: theirs.get(name, "") for name in git.CREDENTIAL_VARIABLES}
        variables |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_ASKPASS": "", "SSH_AUTH_SOCK": ""}
    try:
        with open_seed_tasks(config.tasks, variables=variables) as seeds:
            for line in seeds.refused[:10]:
                progress.warn(f"{line.name} will be skipped: {line.problems[0]}")
            return len(seeds.folders)
    except InputError as error:
        raise loaded.error_at("tasks", error) from error


def _estimate(config: Config, goal: Goal, roster: HarnessSet, tasks: int) -> "Estimate":
    from lorimer.deploy.estimate import estimate_run
    from lorimer.training.memory import read_dimensions

    return estimate_run(
        config, goal, roster, tasks, read_dimensions(locate_model(config.model, weights=False))
    )


def _show(found: "Estimate", as_json: bool) -> None:
    if as_json:
        print_json(found.model_dump())
        return
    stored = found.storage_bytes
    rows = [
        (
            "episodes",
            f"{sum(found.episodes.values()):,}",
            ", ".join(f"{kind} {count:,}" for kind, count in found.episodes.items() if count),
        ),
        ("sandboxes for the gate", f"{found.gate_sandboxes:,}", f"{found.tasks:,} tasks and their rewrites"),
        ("tokens sampled", f"{found.sampled_tokens:,}", "if every reply is as long as it may be"),
        ("tokens of context", f"{found.context_tokens:,}", "if every episode fills one context"),
        (
            "storage",
            _size(sum(stored.values())),
            ", ".join(f"{kind} {_size(size)}" for kind, size in stored.items() if size),
        ),
        ("GPUs at once", found.gpus, ""),
    ]
    print_table(["one run takes", "at most", ""], rows)
    print("\nNothing was uploaded or submitted.")


def _size(count: int) -> str:
    return f"{count / 1e9:,.{0 if count >= 1e10 else 1}f} GB" if count >= 1e8 else f"{count / 1e6:.0f} MB"


def _host(arguments: Namespace) -> str:
    """Never a default: kfp's would be whichever cluster kubectl last used."""
    variable = _HOST_VARIABLES[arguments.target]
    if not (host := (arguments.host or os.environ.get(variable, "")).strip().rstrip("/")):
        raise InputError(f"name the engine's server with --host or {variable}")
    if "://" not in host:
        host = f"{'http' if os.environ.get('ARGO_SECURE') == 'false' else 'https'}://{host}"
    if not re.match(r"https?://[\w\[]", host) or detect_credential(host):
        raise InputError("--host should be like https://host/pipeline, with no password")
    return host
