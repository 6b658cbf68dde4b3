"""This module compiles the pipeline for an orchestrator, and submits or schedules a run of it."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from lorimer.cluster.images import DEFAULT_IMAGE
from lorimer.cluster.roles import list_volumes
from lorimer.cluster.settings import ClusterConfig
from lorimer.components.form import fill_form
from lorimer.config.loading import LoadedConfig, load_config
from lorimer.config.whole import Config
from lorimer.core.errors import InfrastructureError, InputError, LorimerError
from lorimer.core.mounts import STORE_VARIABLE
from lorimer.core.progress import Progress
from lorimer.deploy.orchestrator import Kind, Orchestrator, Target
from lorimer.deploy.submission import Client, Receipt, Submission
from lorimer.deploy.uploads import list_local_inputs, upload_inputs
from lorimer.harness.harness_set import resolve_harnesses
from lorimer.model.loading.source import locate_model
from lorimer.pipeline.task_pool.opening import check_tasks_suit, open_tasks
from lorimer.runs.names import Goal
from lorimer.tasks.builtin.settings import BUILTIN
from lorimer.tasks.sources import git
from lorimer.tasks.sources.seeds import is_local

if TYPE_CHECKING:
    from lorimer.cluster.api import KubernetesApi
    from lorimer.deploy.estimate import Estimate

_ROLE_KEYS_UNSUPPORTED_BY_KUBEFLOW = ("priority_class", "runtime_class", "scheduler", "patch")
_MAX_VOLUME_NAME_LENGTH = 63
_MAX_SCHEDULE_NAME_LENGTH = 40
_MAX_SKIPPED_TASKS_SHOWN = 10


class MissingKubeconfig(InputError):
    """The namespace has to be checked, but there is no kubeconfig to reach it with."""


class MissingRegistry(InputError):
    """The stage image's name has no registry, so only a node that already has it could run it."""


class NamespaceNotReady(InputError):
    """The namespace of the user's kubeconfig lacks something that the run needs."""


@dataclass(frozen=True)
class PipelineOptions:
    """Pipeline options say which pipeline to build, and for which orchestrator."""

    target: Target
    goal: Goal
    config_file: Path | None
    image: str | None
    cron: str | None
    """A schedule, as `parse_cron` returns it. Without one, the pipeline runs once."""


def compile_pipeline(options: PipelineOptions, as_template: bool, progress: Progress) -> str:
    """Return the pipeline as YAML. The config file, if there is one, fills in the defaults of its form."""
    config = load_config(options.config_file).config if options.config_file else None
    if config:
        local_inputs = list_local_inputs(config)
        if local_inputs:
            progress.warn(f"a cluster cannot reach {local_inputs[0]}; `lorimer submit` uploads such inputs")
        _check_target(config, options, progress)
    image = options.image or DEFAULT_IMAGE
    if _lacks_registry(image):
        progress.warn(_explain_missing_registry(image))
    cluster = config.cluster if config else ClusterConfig()
    form = _build_form(config, options)

    # Each orchestrator's library is slow to import.
    if options.target == "kfp":
        from lorimer.deploy.pipelines.kubeflow import compile_kfp

        return compile_kfp(options.goal, form, cluster)

    from lorimer.deploy.pipelines import argo

    if options.cron:
        name = f"lorimer-{_choose_schedule_name(config, options)}"
        return argo.to_yaml(argo.build_cron_workflow(options.goal, form, cluster, name, options.cron))
    if as_template:
        return argo.to_yaml(argo.build_workflow_template(options.goal, form, cluster))
    return argo.to_yaml(argo.build_workflow(options.goal, form, cluster))


def load_client(target: Target) -> Client:
    """Import the client of one orchestrator. Each one's library is slow to import."""
    if target == "kfp":
        from lorimer.deploy import kubeflow

        return kubeflow

    from lorimer.deploy import argo

    return argo


class PendingSubmission:
    """A pending submission is a config that is about to be sent to a cluster.

    Call `check_cluster` and `check_tasks` unless the user declines them. Then read `estimate`, or call
    `submit`.
    """

    def __init__(
        self, loaded: LoadedConfig, options: PipelineOptions, namespace: str | None, progress: Progress
    ) -> None:
        """Refuse what can be refused without reaching the cluster."""
        self._loaded = loaded
        self._config = loaded.config
        self._options = options
        self._namespace = namespace
        self._progress = progress
        self._schedule_name = _choose_schedule_name(self._config, options)
        # These are the variables that the run's stages will have, once the namespace has been read.
        self._cluster_variables: dict[str, str] = {}
        # `check_cluster` sets these, as far as it can find them out.
        self.orchestrator: Orchestrator | None = None
        self.run_namespace: KubernetesApi | None = None

        _check_target(self._config, options, progress)
        _build_form(self._config, options)
        self._harnesses = resolve_harnesses(
            self._config.harness, self._config.seed, self._config.promotion.targets
        )

    def check_cluster(self, host: str | None, out: str | None, is_dry_run: bool = False) -> None:
        """Find out which orchestrator the run is for, say so, and refuse what cannot work there.

        Only a dry run may have no `host`. It leaves the cluster alone unless it has a reason to look.
        """
        from lorimer.cluster.api import connect_as_user
        from lorimer.deploy.preflight import needs_namespace_check

        image = self._options.image
        if image and _lacks_registry(image):
            raise MissingRegistry(_explain_missing_registry(image))

        is_required = needs_namespace_check(self._config, self._harnesses)
        if not (host or self._namespace or is_required or self._options.cron or self._find_repositories()):
            return
        reason = "there is no kubeconfig"
        try:
            api = connect_as_user(self._namespace)
        except InputError as error:
            if is_required:
                raise
            api = None
            reason = str(error)
        if api is None and is_required and not is_dry_run:
            raise MissingKubeconfig("checking its Secrets and roles takes a kubeconfig; set KUBECONFIG")

        if host:
            self.orchestrator = load_client(self._options.target).identify(host, self._namespace)
            self._progress.say(f"{host} is {self.orchestrator}")
            self.orchestrator.check_release(self._progress.warn)

        if api is None:
            self._warn_of_unchecked_namespace(reason)
        else:
            try:
                self._check_namespace(api, out)
            except InputError as error:
                raise NamespaceNotReady(str(error)) from error
            except InfrastructureError as error:
                if is_required:
                    raise
                self._warn_of_unchecked_namespace(str(error))

        if host:
            load_client(self._options.target).check_accepted(self._describe(self._config, host, out))

    def check_tasks(self) -> None:
        """Check that the run will be able to read the tasks and shared files that it fetches by itself."""
        locations = self._locate_task_inputs().values()
        is_in_s3 = any(location.startswith("s3://") for location in locations)
        is_in_unknown_bucket = is_in_s3 and not os.environ.get(STORE_VARIABLE)
        if not all(map(is_local, locations)) and not is_in_unknown_bucket:
            self._count_tasks()

    @cached_property
    def estimate(self) -> "Estimate":
        """The episodes, tokens, storage and hours of one run. Working them out uploads nothing."""
        task_count, are_rows = self._count_tasks()

        from lorimer.deploy.estimate import estimate_run
        from lorimer.pipeline.startup.model_checks import check_model_suits

        config = self._config
        if self._options.cron:
            config = config.model_copy(update={"series": self._schedule_name})
        folder = locate_model(config.model, weights=False)
        check_model_suits(config, folder, self._options.goal == "train", self._progress.warn)
        takes_turns = config.train.trains_after_rollouts
        return estimate_run(
            config, self._options.goal, self._harnesses, task_count, folder, takes_turns, are_rows
        )

    def submit(self, host: str, out: str | None) -> Receipt:
        """Upload the inputs that are on this machine, and start or schedule the run."""
        options = self._options
        if options.cron and self._config.tasks != BUILTIN and is_local(self._config.tasks):
            self._progress.warn(
                "every run gets the tasks as they are now; to have new ones picked up, keep them in S3 or git"
            )
        config = upload_inputs(self._config, os.environ.get(STORE_VARIABLE), self._progress.say, options.goal)
        return load_client(options.target).submit(self._describe(config, host, out))

    def _describe(self, config: Config, host: str, out: str | None) -> Submission:
        options = self._options
        form = _build_form(config, options)
        if out:
            form["run"] = out
        return Submission(
            options.goal, form, config.cluster, self._schedule_name, options.cron, host, self._namespace
        )

    def _check_namespace(self, api: "KubernetesApi", out: str | None) -> None:
        from lorimer.cluster.api import ForbiddenError
        from lorimer.cluster.checks import find_missing_policy
        from lorimer.deploy.installation import check_installation, enter_run_namespace, infer_orchestrator
        from lorimer.deploy.kubeflow_store import check_profile_prefixes, measure_kubeflow_volume
        from lorimer.deploy.preflight import check_namespace

        config = self._config
        warn = self._progress.warn
        orchestrator = self.orchestrator or infer_orchestrator(api, self._options.target)
        api = enter_run_namespace(api, orchestrator, self._namespace)
        check_installation(api, orchestrator, config.cluster, warn, has_location=bool(out))
        variables = check_namespace(api, config, self._harnesses, warn)

        # The stages write the run, and read what is uploaded from this machine.
        uploads = os.environ.get(STORE_VARIABLE) if list_local_inputs(config) else None
        check_profile_prefixes(api, variables, filter(None, (out or variables.get(STORE_VARIABLE), uploads)))

        self._cluster_variables = variables
        self.run_namespace = api
        account = orchestrator.choose_account(config.cluster)
        self._progress.say(f"the stages will run in the namespace {api.namespace}, as {account}")

        with suppress(ForbiddenError):
            missing_policy = find_missing_policy(api)
            if missing_policy:
                warn(missing_policy)
        volume_bytes = measure_kubeflow_volume(api, variables)
        if volume_bytes:
            self._warn_if_larger_than(volume_bytes)

    def _warn_of_unchecked_namespace(self, reason: str) -> None:
        self._progress.warn(f"the namespace is not checked, because {reason}")
        is_standalone = self.orchestrator and self.orchestrator.kind is Kind.STANDALONE
        if is_standalone and self._namespace not in (None, "kubeflow"):
            self._progress.warn(
                "standalone Kubeflow Pipelines runs every pipeline in its own namespace, usually kubeflow; "
                f"unless that is {self._namespace}, the run will not find what you prepared there"
            )

    def _warn_if_larger_than(self, volume_bytes: int) -> None:
        volume = f"the volume of Kubeflow's store holds {volume_bytes / 2**30:,.0f} GiB for all its users"
        try:
            needed_bytes = sum(self.estimate.storage_bytes.values())
        except LorimerError as error:  # The cluster may reach a model or tasks that this machine cannot.
            self._progress.warn(f"{volume}, and this run's storage could not be estimated: {error}")
            return
        if needed_bytes > volume_bytes:
            self._progress.warn(
                f"this run may store {needed_bytes / 2**30:,.0f} GiB, but {volume}; "
                "enlarge that volume, or use another store"
            )

    def _count_tasks(self) -> tuple[int, bool]:
        """Return the number of tasks, and whether they are rows."""
        config = self._config
        if config.tasks == BUILTIN:
            return config.builtin.count + config.builtin.held_out, False

        variables = {**os.environ, **self._choose_git_credentials()}
        try:
            with open_tasks(config, variables=variables) as source:
                check_tasks_suit(source, config, self._options.goal)
                for line in source.refused[:_MAX_SKIPPED_TASKS_SHOWN]:
                    self._progress.warn(f"{line.name} will be skipped: {line.problems[0]}")
                return source.count, bool(source.rows)
        except InputError as error:
            raise self._loaded.error_at("tasks", error) from error

    def _locate_task_inputs(self) -> dict[str, str]:
        """Return where the tasks and any shared files are, by their keys in the config."""
        locations = {"tasks": self._config.tasks, "rows.shared_files": self._config.rows.shared_files}
        return {key: location for key, location in locations.items() if location}

    def _find_repositories(self) -> dict[str, git.Repository]:
        """Return the git repositories that the run fetches, by their keys in the config."""
        parsed = {key: git.Repository.parse(location) for key, location in self._locate_task_inputs().items()}
        return {key: repository for key, repository in parsed.items() if repository}

    def _choose_git_credentials(self) -> Mapping[str, str]:
        """Return variables that make git use only the cluster's credentials, since the run has no others."""
        cluster = self._cluster_variables
        repositories = self._find_repositories()
        if not (cluster and repositories):
            return {}

        has_ssh_key = cluster.get("GIT_SSH_KEY") and cluster.get("GIT_KNOWN_HOSTS")
        for key, repository in repositories.items():
            uses_ssh = re.match(r"ssh://|[^/]*@", repository.url)
            if uses_ssh and not has_ssh_key:
                raise self._loaded.error_at(
                    key, "a run needs GIT_SSH_KEY and GIT_KNOWN_HOSTS in one of cluster.secrets"
                )

        credentials = {name: cluster.get(name, "") for name in git.CREDENTIAL_VARIABLES}
        return credentials | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_ASKPASS": "", "SSH_AUTH_SOCK": ""}


def _check_target(config: Config, options: PipelineOptions, progress: Progress) -> None:
    """Refuse what Kubeflow cannot give a stage's pod. Lorimer creates the other pods, which take any key."""
    if options.target != "kfp":
        return
    stage_role = config.cluster.role("stage")

    # Kubeflow names each volume after the thing that is mounted.
    mounted = [volume.claim or volume.secret or volume.config_map for volume in list_volumes(stage_role)]
    for name in map(str, (*config.cluster.secrets, *mounted)):
        if "." in name:
            raise InputError(f"Kubeflow Pipelines cannot mount {name}, because its name has a dot")
        if len(name) > _MAX_VOLUME_NAME_LENGTH:
            raise InputError(
                f"Kubeflow Pipelines cannot mount {name}, "
                f"because its name is over {_MAX_VOLUME_NAME_LENGTH} characters"
            )

    for key in _ROLE_KEYS_UNSUPPORTED_BY_KUBEFLOW:
        if getattr(config.cluster.roles.get("stage"), key, None):
            raise InputError(f"cluster.roles.stage.{key}: Kubeflow Pipelines cannot set that on a task's pod")
        if getattr(stage_role, key):
            progress.warn(
                f"cluster.roles.all.{key} will not reach the stages' own pods: Kubeflow cannot set it"
            )


def _lacks_registry(image: str) -> bool:
    """Tell whether a name would be one of Docker Hub's official images, which Lorimer's is not."""
    return "/" not in image


def _explain_missing_registry(image: str) -> str:
    return f"the image {image} names no registry; use the one that `make images REGISTRY=...` pushed"


def _choose_schedule_name(config: Config | None, options: PipelineOptions) -> str:
    """Name a schedule after its series, or else after its config file."""
    if config and config.series:
        return config.series
    file_stem = options.config_file.stem.lower() if options.config_file else ""
    name = re.sub(r"[^a-z0-9]+", "-", file_stem)[:_MAX_SCHEDULE_NAME_LENGTH].strip("-")
    return name or "scheduled"


def _build_form(config: Config | None, options: PipelineOptions) -> dict[str, str | int]:
    form = fill_form(config, options.goal)
    if options.cron and "series" in form:
        form["series"] = _choose_schedule_name(config, options)
    return form | {"image": options.image or DEFAULT_IMAGE}
