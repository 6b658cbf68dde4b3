"""This module checks what a run needs before it starts.

Each check returns a sentence about what it found, raises an error that says what to fix, or raises
`CheckSkipped` if it has nothing to look at.
"""

import asyncio
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from lorimer.cluster.settings import ClusterConfig
from lorimer.config.whole import Config
from lorimer.core.errors import InputError, LorimerError
from lorimer.core.mounts import STORE_VARIABLE
from lorimer.core.redaction import redact
from lorimer.core.wording import format_count
from lorimer.deploy.orchestrator import Target
from lorimer.harness.harness_set import resolve_harnesses
from lorimer.inference.settings import KEY_VARIABLE
from lorimer.model.loading.source import locate_model
from lorimer.pipeline.task_pool.opening import check_tasks_suit, open_tasks
from lorimer.reward.checks import load_function
from lorimer.reward.judge import checks as judge_checks
from lorimer.reward.judge.meter import JudgeMeter
from lorimer.runs.run import configured_tracking_uri
from lorimer.sandbox.bubblewrap.sandboxes import BubblewrapSandboxes
from lorimer.sandbox.local import find_container_program
from lorimer.sandbox.settings import SandboxConfig
from lorimer.store.locations import is_remote, open_store
from lorimer.tasks.builtin.settings import BUILTIN

if TYPE_CHECKING:
    from lorimer.cluster.api import KubernetesApi

_DEFAULT_PYTHON_IMAGE = "python:3.12-slim-bookworm"
# The only reason to give vLLM so little of a GPU is to leave the rest to the trainer.
_SHARED_GPU_SHARE = 0.6


class CheckSkipped(Exception):
    """A check has nothing to look at. The message says what it would need."""


@dataclass(frozen=True)
class CheckResult:
    """A check's result holds its name, how it went, and what it found, with any secret masked."""

    check: str
    status: Literal["ok", "skipped", "failed"]
    detail: str


def run_check(name: str, check: Callable[[], str]) -> CheckResult:
    try:
        return CheckResult(name, "ok", redact(check()))
    except CheckSkipped as reason:
        return CheckResult(name, "skipped", redact(str(reason)))
    except (LorimerError, OSError) as error:
        return CheckResult(name, "failed", redact(str(error)))


def check_sandbox(config: Config | None) -> str:
    sandbox = config.sandbox if config else SandboxConfig()
    asyncio.run(BubblewrapSandboxes(sandbox).check())
    program = find_container_program(sandbox)
    container_tasks = f"go to {program}" if program else "are skipped: install Podman or Docker"
    return f"bubblewrap starts on this machine; tasks that need a container {container_tasks}"


def check_store(location: str) -> str:
    store = open_store(location)
    if not is_remote(location):
        folder = Path(location).expanduser().absolute()
        nearest_existing = next(path for path in (folder, *folder.parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest_existing).close()
        return f"{location} can be written"

    key = f".doctor-{uuid.uuid4().hex}"
    store.write(key, b"")
    store.read(key)
    store.remove(key)
    return f"wrote, read and deleted a file in {location}"


def check_mlflow(config: Config | None) -> str:
    uri = configured_tracking_uri(config) if config else os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        raise CheckSkipped("no tracking.uri or MLFLOW_TRACKING_URI: a run in a folder keeps its own database")

    from lorimer.runs.tracking.client import check_tracking  # Importing MLflow is slow.

    check_tracking(uri)
    return f"MLflow answers at {uri}"


def check_model(config: Config | None) -> str:
    config = _require_config(config)

    from lorimer.model.loading.layout import inspect_model_folder  # This imports torch.
    from lorimer.pipeline.startup.model_checks import check_model_suits
    from lorimer.rollout.samplers import RemoteSampler, ServerEndpoint, TokenizerOnlySampler

    folder = locate_model(config.model, weights=False)
    tokenizer = TokenizerOnlySampler(folder)
    notes: list[str] = []
    check_model_suits(config, folder, trains=True, say=notes.append)
    if Path(config.model).expanduser().is_dir():  # Other weights would have to be downloaded.
        inspect_model_folder(locate_model(config.model))
    length = tokenizer.longest_context or "any number of"
    finding = "; ".join([f"{config.model} has a tokenizer, and takes {length} tokens", *notes])
    if not config.engine.url:
        return finding

    server = ServerEndpoint(config.engine.url, os.environ.get(KEY_VARIABLE), config.model)

    async def connect() -> None:
        async with RemoteSampler(server, tokenizer).open_engine(config.episode):
            pass

    asyncio.run(connect())
    return f"{finding}; {config.engine.url} answers"


def check_driver() -> str:
    if not shutil.which("nvidia-smi"):
        raise CheckSkipped("this machine has no nvidia-smi")

    from lorimer.pipeline.nvidia_driver import check_driver_version  # This imports torch.

    return check_driver_version()


def check_memory(config: Config | None, gpu_gb: int | None) -> str:
    config = _require_config(config)

    from lorimer.pipeline.memory_check import check_memory_fits  # This imports torch.

    return check_memory_fits(config, gpu_gb)


def check_time(config: Config | None) -> str:
    config = _require_config(config)

    from lorimer.deploy.duration import format_range, runs_on_gpus  # These import torch.
    from lorimer.deploy.estimate import estimate_run

    if not runs_on_gpus(config, "train"):
        raise CheckSkipped("hours are estimated only with train.gpus and engine.gpus")

    harnesses = resolve_harnesses(config.harness, config.seed, config.promotion.targets)
    folder = locate_model(config.model, weights=False)
    shares_gpus = bool(config.train.lora_rank) and config.engine.gpu_share <= _SHARED_GPU_SHARE
    task_count, are_rows = _count_tasks(config)
    duration = estimate_run(config, "train", harnesses, task_count, folder, shares_gpus, are_rows).duration
    assert duration
    cases = [
        f"{format_range(case.hours)} hours with episodes of {case.episode_tokens:,} tokens"
        for case in duration.cases
    ]
    return (
        f"the run takes {format_range(duration.hours)} hours, or {format_range(duration.gpu_hours)} "
        f"GPU-hours: {', and '.join(cases)}. {' '.join(duration.assumptions)}"
    )


def check_tasks(config: Config | None) -> str:
    config = _require_config(config)
    harnesses = resolve_harnesses(config.harness, config.seed, config.promotion.targets)
    recipes = format_count(len(harnesses.recipes), "recipe")
    if config.tasks == BUILTIN:
        return f"built-in tasks and {recipes}"
    with open_tasks(config) as source:
        check_tasks_suit(source, config)
        revision = f" at {source.revision}" if source.revision else ""
        finding = f"{format_count(source.count, 'row' if source.rows else 'task')}{revision} and {recipes}"
        if source.refused:
            first = source.refused[0]
            finding += f"; {len(source.refused):,} will be skipped, such as {first.name}: {first.problems[0]}"
        return finding


def check_reward(config: Config | None) -> str:
    reward = _require_config(config).reward
    notes: list[str] = []
    code = load_function(reward, notes.append)
    if code is None:
        raise CheckSkipped("the config has no reward.function")
    files = format_count(len(code.files), "file")
    return "; ".join([f"{code.reference} loads, and a run takes a copy of {files} with it", *notes])


def check_judge(config: Config | None) -> str:
    judge = _require_config(config).reward.judge
    if not judge.url:
        raise CheckSkipped("the config has no reward.judge")
    judge_checks.check_judge(judge, JudgeMeter())
    return f"{judge.model} at {judge.url} answers this machine, and gave a verdict on a tiny episode"


def check_cluster(
    config: Config | None, namespace: str | None, target: Target | None, host: str | None
) -> str:
    """Check the namespace for its orchestrator. Without a `host` to ask, the cluster's objects say which."""
    from lorimer.api.pipelines import load_client
    from lorimer.cluster.api import ForbiddenError
    from lorimer.cluster.checks import find_missing_policy
    from lorimer.deploy.installation import check_installation, enter_run_namespace, infer_orchestrator
    from lorimer.deploy.kubeflow_store import check_profile_prefixes
    from lorimer.deploy.preflight import check_namespace, read_stage_variables

    notes: list[str] = []
    api = _connect(namespace)
    if target and host:
        orchestrator = load_client(target).identify(host, api.namespace)
        orchestrator.check_release(notes.append)
    else:
        orchestrator = infer_orchestrator(api, target)
        notes.append("no server was asked, because that takes both a target and a host")

    cluster = config.cluster if config else ClusterConfig()
    api = enter_run_namespace(api, orchestrator, namespace)
    check_installation(api, orchestrator, cluster, notes.append)
    try:
        missing_policy = find_missing_policy(api)
    except ForbiddenError:
        notes.append("its NetworkPolicies are not checked: you may not read them")
    else:
        if missing_policy:
            raise InputError(f"in the namespace {api.namespace}: {missing_policy}")

    if config:
        harnesses = resolve_harnesses(config.harness, config.seed, config.promotion.targets)
        variables = check_namespace(api, config, harnesses, notes.append)
    else:
        variables = read_stage_variables(api, notes.append)
    check_profile_prefixes(api, variables, filter(None, [variables.get(STORE_VARIABLE)]))

    account = orchestrator.choose_account(cluster)
    return "; ".join(
        [f"the namespace {api.namespace} is ready for {orchestrator} to run stages as {account}", *notes]
    )


def check_network(config: Config | None, namespace: str | None, image: str | None) -> str:
    from lorimer.cluster.api import NotFoundError
    from lorimer.cluster.network_check import is_network_policy_enforced

    try:
        api = _connect(namespace)
        api.get("networkpolicies", "lorimer-sandbox")
    except (NotFoundError, InputError):
        raise CheckSkipped("it takes a namespace with Lorimer's NetworkPolicy") from None

    image = image or os.environ.get("LORIMER_IMAGE") or _DEFAULT_PYTHON_IMAGE
    if not is_network_policy_enforced(api, image, config.cluster if config else ClusterConfig()):
        raise InputError(
            "NetworkPolicy is not enforced: a pod labelled as a rollout pod reached another pod. "
            "So an agent can reach whatever any pod can. The cluster needs a network plugin "
            "that enforces it, and no policy that allows all egress"
        )
    return "NetworkPolicy is enforced: a pod labelled as a rollout pod could not reach another pod"


def _count_tasks(config: Config) -> tuple[int, bool]:
    """Return the number of tasks, and whether they are rows."""
    if config.tasks == BUILTIN:
        return config.builtin.count + config.builtin.held_out, False
    with open_tasks(config) as source:
        return source.count, bool(source.rows)


def _require_config(config: Config | None) -> Config:
    if config is None:
        raise CheckSkipped("name a config to check this")
    return config


def _connect(namespace: str | None) -> "KubernetesApi":
    """Connect to the user's cluster. Having none is a failure only if they named a namespace."""
    from lorimer.cluster.api import connect_as_user

    api = connect_as_user(namespace)
    if api is not None:
        return api
    problem = "there is no kubeconfig; KUBECONFIG names one"
    if namespace:
        raise InputError(problem)
    raise CheckSkipped(problem)
