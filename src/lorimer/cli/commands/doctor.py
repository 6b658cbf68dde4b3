"""`lorimer doctor` checks what a run needs, on this machine and on a cluster, and says how to fix it."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from lorimer.cli.arguments import (
    Commands,
    add_command,
    add_json_flag,
    add_set_flag,
    get_flag_names,
    parse_positive_count,
)
from lorimer.cli.orchestrator import add_host_flag, choose_namespace, find_host
from lorimer.core.errors import InputError
from lorimer.core.mounts import STORE_VARIABLE
from lorimer.core.terminal import escape_unprintable, print_json

if TYPE_CHECKING:
    from lorimer.api.doctor import CheckResult


def register(commands: Commands) -> None:
    command = add_command(commands, "doctor", doctor, "check what a run needs, and say how to fix it")
    command.add_argument("config", nargs="?", type=Path, metavar="CONFIG", help="a TOML file")
    command.add_argument("--out", metavar="RUN", help="the store to try (default: LORIMER_STORE)")
    command.add_argument("--namespace", help="on the cluster of your kubeconfig (default: its own)")
    command.add_argument("--target", choices=["kfp", "argo"], help="default: what the namespace suggests")
    add_host_flag(command)
    command.add_argument(
        "--gpu-memory",
        type=parse_positive_count,
        metavar="GB",
        help="of one GPU (default: this machine's, else 80)",
    )
    command.add_argument("--image", help="with python3, to try NetworkPolicy with (default: LORIMER_IMAGE)")
    add_set_flag(command)
    add_json_flag(command)


def doctor(arguments: Namespace) -> int:
    from lorimer.api.doctor import run_check

    checks = _list_checks(arguments)
    return print_checks((run_check(name, check) for name, check in checks.items()), arguments.json)


def print_checks(checks: Iterable["CheckResult"], as_json: bool, name_width: int = 9) -> int:
    """Print the results of some checks, and return the command's exit code."""
    results = []
    for result in checks:
        results.append(result)
        if not as_json:  # Some checks are slow, so each result is shown as it comes.
            print(
                f"{result.check:{name_width}}{result.status:9}{escape_unprintable(result.detail)}", flush=True
            )

    if as_json:
        print_json({"checks": [asdict(result) for result in results]})
    return 1 if any(result.status == "failed" for result in results) else 0


def _list_checks(arguments: Namespace) -> dict[str, Callable[[], str]]:
    from lorimer.api import doctor as checks
    from lorimer.config.loading import load_config

    config = None
    if arguments.config:
        config = load_config(arguments.config, arguments.set, get_flag_names("doctor").settings).config
    elif arguments.set:
        raise InputError("--set changes a config, so name one")

    if arguments.host and not arguments.target:
        raise InputError("--host needs --target, to say whose server it is")
    host = find_host(arguments) if arguments.target else None
    namespace = choose_namespace(arguments)

    def check_store() -> str:
        location = arguments.out or os.environ.get(STORE_VARIABLE)
        if not location:
            raise checks.CheckSkipped(f"name one with --out or {STORE_VARIABLE}")
        return checks.check_store(location)

    return {
        "sandbox": lambda: checks.check_sandbox(config),
        "store": check_store,
        "tracking": lambda: checks.check_mlflow(config),
        "reward": lambda: checks.check_reward(config),
        "model": lambda: checks.check_model(config),
        "driver": checks.check_driver,
        "memory": lambda: checks.check_memory(config, arguments.gpu_memory),
        "tasks": lambda: checks.check_tasks(config),
        "judge": lambda: checks.check_judge(config),
        "time": lambda: checks.check_time(config),
        "cluster": lambda: checks.check_cluster(config, namespace, arguments.target, host),
        "network": lambda: checks.check_network(config, namespace, arguments.image),
    }
