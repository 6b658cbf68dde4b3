"""Sampling from model servers: those at `engine.url`, or else ones that the stage starts."""

import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import tenacity

from lorimer.cluster.stage_pod import get_stage_pod
from lorimer.core.errors import InfrastructureError, InputError
from lorimer.core.progress import Progress
from lorimer.inference.server.lease import find_lease, grant_lease, linking_reported_damage
from lorimer.inference.server.local import run_local_servers
from lorimer.inference.settings import KEY_VARIABLE
from lorimer.inference.weight_sync import CannotReload, WeightsRef, WeightSyncClient
from lorimer.pipeline.devices import engine_variables
from lorimer.pipeline.limits import metered
from lorimer.rollout.samplers import ServerEndpoint
from lorimer.runs.run import Run

_RESTART_ATTEMPTS = 8
_RESTART_BACKOFF = tenacity.wait_exponential(max=60)  # about two minutes in all


class Serving:
    def __init__(self, run: Run, progress: Progress, stack: ExitStack) -> None:
        """Servers that it starts are removed when `stack` closes."""
        self._run, self._progress, self._stack = run, progress, stack
        self._endpoint: ServerEndpoint | None = None
        self._loaded: WeightsRef | None = None

    def endpoint(self, weights: WeightsRef) -> ServerEndpoint:
        """Has those weights loaded when it returns. If they have a version, a trainer will change them."""
        if self._endpoint is None and (url := self._run.config.engine.url):
            self._endpoint = endpoint_at(self._run, url)
        elif self._endpoint is None:
            self._endpoint = self._stack.enter_context(self._own_servers(weights))
            self._loaded = WeightsRef(model=weights.model, revision=weights.revision)
        if self._loaded != weights or weights.version is not None:
            self._endpoint = replace(self._endpoint, mark=uuid.uuid4().hex)
            changes = {"keeps_model": self._loaded is not None, "mark": self._endpoint.mark}
            self._load(self._endpoint, weights.model_copy(update=changes))
            self._loaded = weights
        return self._endpoint

    def _load(self, endpoint: ServerEndpoint, weights: WeightsRef) -> None:
        try:
            self._load_patiently(WeightSyncClient(endpoint.url, endpoint.key), weights)
        except CannotReload as error:
            if self._run.file.goal == "train" or self._run.file.earlier:
                raise InputError(f"engine.url: {error}") from error
            self._progress.warn(f"engine.url cannot load weights, so its model stands for {weights.model}")

    def _load_patiently(self, control: WeightSyncClient, weights: WeightsRef) -> None:
        """A server of the user's that has worked for this run may be starting again."""
        run = self._run
        has_worked = run.config.engine.url and run.ledger.is_done(run.graph.checkpoints[0].scored_by)

        def is_unreachable(error: BaseException) -> bool:
            return isinstance(error, InfrastructureError) and "did not answer" in str(error)

        def warn_once(state: tenacity.RetryCallState) -> None:
            if state.attempt_number == 1 and state.outcome:
                self._progress.warn(f"{state.outcome.exception()}; waiting for it")

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_unreachable),
            wait=_RESTART_BACKOFF,
            stop=tenacity.stop_after_attempt(_RESTART_ATTEMPTS if has_worked else 1),
            before_sleep=warn_once,
            reraise=True,
        )
        retrying(control.load, weights)

    @contextmanager
    def _own_servers(self, weights: WeightsRef) -> Iterator[ServerEndpoint]:
        run, name, say = self._run, f"lorimer-engine-{uuid.uuid4().hex[:12]}", self._progress.say
        arguments = [f"--model={weights.model}", f"--run={run.store.locate()}", f"--lease={name}"]
        arguments += [f"--revision={weights.revision}"] if weights.revision else []
        if site := get_stage_pod():
            from lorimer.cluster.model_servers import run_model_servers

            servers = run_model_servers(
                site,
                name,
                arguments,
                run.labels,
                run.config.engine,
                run.config.cluster.role("engine"),
                run.config.pending_timeouts,
                say,
            )
        else:
            variables = [
                engine_variables(run.config, replica) for replica in range(run.config.engine.replicas)
            ]
            servers = run_local_servers(arguments, variables, self._progress.warn)
        say(f"starting the model server {name}")
        with (
            linking_reported_damage(run.store, name),
            grant_lease(run.store, name) as key,
            servers as url,
            metered(run, run.config.engine.gpus * run.config.engine.replicas),
        ):
            yield ServerEndpoint(url, key, run.config.model)


def endpoint_at(run: Run, url: str) -> ServerEndpoint:
    lease = None if run.config.engine.url else find_lease(run.store)
    return ServerEndpoint(url, lease.key if lease else os.environ.get(KEY_VARIABLE), run.config.model)
