"""`lorimer doctor`."""

import asyncio
import os
import tempfile
import uuid
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from lorimer.cluster.settings import ClusterConfig
from lorimer.config.loading import load_config
from lorimer.config.whole import Config
from lorimer.core.errors import InputError, LorimerError
from lorimer.core.mounts import STORE_VARIABLE
from lorimer.core.redaction import redact
from lorimer.core.terminal import escape_unprintable, print_json
from lorimer.core.wording import format_count
from lorimer.harness.harness_set import resolve_harnesses
from lorimer.inference.settings import KEY_VARIABLE
from lorimer.model.loading.source import locate_model
from lorimer.runs.run import configured_tracking_uri
from lorimer.sandbox.bubblewrap.sandboxes import BubblewrapSandboxes
from lorimer.sandbox.local import find_container_program
from lorimer.sandbox.settings import SandboxConfig
from lorimer.store.locations import is_remote, open_store
from lorimer.tasks.builtin.settings import BUILTIN
from lorimer.tasks.sources.seeds import open_seed_tasks

if TYPE_CHECKING:
    from lorimer.cluster.api import KubernetesApi

_ANY_PYTHON = "python:3.12-slim-bookworm"


class _Skipped(Exception):
    pass


def doctor(arguments: Namespace) -> int:
    config = load_config(arguments.config).config if arguments.config else None
    checks: dict[str, Callable[[], str]] = {
        "sandbox": lambda: _sandbox(config),
        "store": lambda: _store(arguments.out or os.environ.get(STORE_VARIABLE)),
        "tracking": lambda: _tracking(config),
        "model": lambda: _model(_needed(config)),
        "memory": lambda: _memory(_needed(config), arguments.gpu_memory),
        "tasks": lambda: _tasks(_needed(config)),
        "cluster": lambda: _cluster(arguments.namespace, config),
        "network": lambda: _network(arguments.namespace, arguments.image, config),
    }
    results = []
    for name, check in checks.items():
        try:
            status, detail = "ok", check()
        except _Skipped as reason:
            status, detail = "skipped", str(reason)
        except (LorimerError, OSError) as error:
            status, detail = "failed", str(error)
        results.append({"check": name, "status": status, "detail": redact(detail)})
        if not arguments.json:
            print(f"{name:9}{status:9}{escape_unprintable(redact(detail))}", flush=True)
    if arguments.json:
        print_json({"checks": results})
    return int(any(result["status"] == "failed" for result in results))


def _needed(config: Config | None) -> Config:
    if config is None:
        raise _Skipped("name a config to check this")
    return config


def _sandbox(config: Config | None) -> str:
    asyncio.run(BubblewrapSandboxes(config.sandbox if config else SandboxConfig()).check())
    program = find_container_program(config.sandbox if config else SandboxConfig())
    others = f"go to {program}" if program else "are skipped: install Podman or Docker"
    return f"bubblewrap starts on this machine; tasks that need a container {others}"


def _store(location: str | None) -> str:
    if not location:
        raise _Skipped(f"name one with --out or {STORE_VARIABLE}")
    store = open_store(location)
    if not is_remote(location):
        folder = Path(location).expanduser().absolute()
        tempfile.TemporaryFile(dir=next(one for one in (folder, *folder.parents) if one.exists())).close()
        return f"{location} can be written"
    key = f".doctor-{uuid.uuid4().hex}"
    store.write(key, b"")
    store.read(key)
    store.remove(key)
    return f"wrote, read and deleted a file in {location}"


def _tracking(config: Config | None) -> str:
    uri = configured_tracking_uri(config) if config else os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        raise _Skipped("no tracking.uri or MLFLOW_TRACKING_URI: a run in a folder keeps its own database")
    from lorimer.runs.tracking.client import check_tracking

    check_tracking(uri)
    return f"MLflow answers at {uri}"


def _model(config: Config) -> str:
    from lorimer.model.loading.layout import inspect_model_folder
    from lorimer.rollout.samplers import RemoteSampler, ServerEndpoint, TokenizerOnlySampler

    tokenizer = TokenizerOnlySampler(locate_model(config.model, weights=False))
    if Path(config.model).expanduser().is_dir():  # other weights would have to be downloaded
        inspect_model_folder(locate_model(config.model))
    found = f"{config.model} has a tokenizer, and takes {tokenizer.longest_context or 'any number of'} tokens"
    if not config.engine.url:
        return found
    served = RemoteSampler(
        ServerEndpoint(config.engine.url, os.environ.get(KEY_VARIABLE), config.model), tokenizer
    )

    async def connect() -> None:
        async with served.open_engine(config.episode):
            pass

    asyncio.run(connect())
    return f"{found}; {config.engine.url} answers"


def _memory(config: Config, gpu_gb: int | None) -> str:
    from lorimer.cli.memory_check import check_memory

    return check_memory(config, gpu_gb)


def _tasks(config: Config) -> str:
    recipes = resolve_harnesses(config.harness, config.seed, config.promotion.targets).recipes
    if config.tasks == BUILTIN:
        return f"built-in tasks and {format_count(len(recipes), 'recipe')}"
    with open_seed_tasks(config.tasks) as seeds:
        revision = f" at {seeds.revision}" if seeds.revision else ""
        return (
            f"{format_count(len(seeds.folders), 'task')}{revision} and {format_count(len(recipes), 'recipe')}"
        )


def _api(namespace: str | None) -> "KubernetesApi":
    from lorimer.cluster.api import connect_as_user

    if (api := connect_as_user(namespace)) is None:
        raise (InputError if namespace else _Skipped)("there is no kubeconfig; KUBECONFIG names one")
    return api


def _cluster(namespace: str | None, config: Config | None) -> str:
    from lorimer.cluster.checks import find_namespace_problems
    from lorimer.deploy.preflight import check_namespace

    if problems := find_namespace_problems(api := _api(namespace)):
        raise InputError(f"in the namespace {api.namespace}: {'. Also, '.join(problems)}")
    notes: list[str] = []
    if config:
        check_namespace(
            api,
            config,
            resolve_harnesses(config.harness, config.seed, config.promotion.targets),
            notes.append,
        )
    return "; ".join(
        [
            f"the namespace {api.namespace} has Lorimer's rights, NetworkPolicy, settings and credentials",
            *notes,
        ]
    )


def _network(namespace: str | None, image: str | None, config: Config | None) -> str:
    from lorimer.cluster.api import NotFoundError
    from lorimer.cluster.network_check import is_network_policy_enforced

    try:
        (api := _api(namespace)).get("networkpolicies", "lorimer-sandbox")
    except (NotFoundError, InputError):
        raise _Skipped("it takes a namespace with Lorimer's NetworkPolicy") from None
    image = image or os.environ.get("LORIMER_IMAGE") or _ANY_PYTHON
    if not is_network_policy_enforced(api, image, config.cluster if config else ClusterConfig()):
        raise InputError(
            "NetworkPolicy is not enforced: "
            "a pod labelled as a rollout pod reached another pod. So an agent can reach "
            "whatever any pod can. The cluster needs a network plugin "
            "that enforces it, and no policy that allows all egress"
        )
    return "NetworkPolicy is enforced: a pod labelled as a rollout pod could not reach another pod"
