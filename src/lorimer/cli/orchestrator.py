"""This module reads the flags and variables that name an orchestrator's server and namespace."""

import os
import re
from argparse import ArgumentParser, Namespace

from lorimer.core.credentials import detect_credential
from lorimer.core.errors import InputError

_HOST_VARIABLES = {"kfp": "KF_PIPELINES_ENDPOINT", "argo": "ARGO_SERVER"}


def add_host_flag(command: ArgumentParser) -> None:
    command.add_argument("--host", metavar="URL", help="default: KF_PIPELINES_ENDPOINT or ARGO_SERVER")


def find_host(arguments: Namespace) -> str | None:
    """Return the URL of the target's server, if the user has named one."""
    host: str = (arguments.host or os.environ.get(_HOST_VARIABLES[arguments.target], "")).strip().rstrip("/")
    if not host:
        return None
    if "://" not in host:
        scheme = "http" if os.environ.get("ARGO_SECURE") == "false" else "https"
        host = f"{scheme}://{host}"
    if not re.match(r"https?://[\w\[]", host) or detect_credential(host):
        raise InputError("--host should be like https://host/pipeline, with no password")
    return host


def require_host(arguments: Namespace) -> str:
    """Return the server's URL. There is no default, as kfp's is whichever cluster kubectl last used."""
    host = find_host(arguments)
    if host is None:
        raise InputError(f"name the orchestrator's server with --host or {_HOST_VARIABLES[arguments.target]}")
    return host


def choose_namespace(arguments: Namespace) -> str | None:
    default = os.environ.get("ARGO_NAMESPACE") if arguments.target == "argo" else None
    return arguments.namespace or default
