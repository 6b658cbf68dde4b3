"""This module samples from model servers: the user's at `engine.url`, or the run's own."""

import os
import uuid
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import tenacity

from lorimer.core.errors import InfrastructureError, InputError, LorimerError
from lorimer.core.progress import Progress
from lorimer.inference.server.lease import Lease, find_lease
from lorimer.inference.server.logs import LOGS_FOLDER
from lorimer.inference.settings import KEY_VARIABLE
from lorimer.inference.surviving_replicas import fetch_statuses
from lorimer.inference.weight_sync import (
    CannotReload,
    ServerUnreachable,
    WeightsRef,
    WeightSyncClient,
    split_replica_urls,
)
from lorimer.model.rope_scaling import SCALABLE_TYPES, choose_rope_scaling
from lorimer.pipeline.context.checkpoints import Checkpoints
from lorimer.pipeline.context.own_servers import OwnServers
from lorimer.pipeline.context.platforms import Platform
from lorimer.pipeline.context.replica_keeper import ReplicaKeeper, ServerGroup, find_replica_urls
from lorimer.runs.run import Run

if TYPE_CHECKING:  # it imports transformers, which several stages never need
    from lorimer.rollout.samplers import RemoteSampler, ServerEndpoint

_RESTART_ATTEMPTS = 8
_RESTART_BACKOFF = tenacity.wait_exponential(max=60)  # about two minutes in all


class ModelServers:
    """A ModelServers object keeps the wanted weights loaded on the run's model servers.

    Without `engine.url` it adopts or starts servers when they are first needed. They stay until `release` or
    `hand_over`.
    """

    def __init__(self, run: Run, checkpoints: Checkpoints, platform: Platform, progress: Progress) -> None:
        self._run = run
        self._checkpoints = checkpoints
        self._own_servers = OwnServers(run, platform, progress)
        self._progress = progress
        self._started_servers = ExitStack()
        self._endpoint: ServerEndpoint | None = None
        self._loaded: WeightsRef | None = None
        self._keeper: ReplicaKeeper | None = None

    def sampler(self, key: str) -> "RemoteSampler":
        return self.sampler_for(self._checkpoints.weights(key))

    def sampler_for(self, weights: WeightsRef) -> "RemoteSampler":
        from lorimer.rollout.samplers import RemoteSampler

        return RemoteSampler(self.load(weights), self._checkpoints.tokenizer)

    def verify(self, key: str) -> None:
        pass  # a server checked the files when it loaded them for their evaluation

    def release(self) -> None:
        self._endpoint = None
        self._loaded = None
        self._keeper = None
        self._started_servers.close()

    def hand_over(self) -> None:
        self._own_servers.keep()
        self.release()

    def start(self, weights: WeightsRef) -> "ServerEndpoint":
        """Start servers on these weights' model unless there are some, and return once they are ready."""
        if self._endpoint is None:
            self._endpoint = self._connect(weights)
        return self._endpoint

    def load(self, weights: WeightsRef) -> "ServerEndpoint":
        """Have the servers load these weights, and return their address."""
        lease = None if self._endpoint or self._run.config.engine.url else self._own_servers.find_waiting()
        if lease:
            try:
                self._adopt(lease)
                return self._load(weights)
            except LorimerError as error:
                self._progress.say(f"the model server {lease.server} cannot be used again: {error}")
                self.release()
        return self._load(weights)

    def _adopt(self, lease: Lease) -> None:
        group = self._started_servers.enter_context(self._own_servers.adopt(lease))
        self._endpoint = self._attach(",".join(group.list_urls()), group)
        # Only the servers know which model they have. A load also replaces their adapter, version and mark.
        self._loaded = WeightsRef(model=None)

    def _load(self, weights: WeightsRef) -> "ServerEndpoint":
        endpoint = self.start(weights)

        # Weights with a version are in training, so the trainer may have replaced them since.
        if self._loaded != weights or weights.version is not None:
            # A server repeats the mark in each reply. One that has restarted no longer does.
            mark = uuid.uuid4().hex
            changes = {"keeps_model": self._loaded is not None, "mark": mark}
            url = self._send(endpoint, weights.model_copy(update=changes))
            endpoint = replace(endpoint, url=url, mark=mark)
            self._endpoint = endpoint
            self._check_same_rope(endpoint)
            self._loaded = weights
        return endpoint

    def _check_same_rope(self, endpoint: "ServerEndpoint") -> None:
        """Refuse a user's server whose context has given it another rope scaling than the trainer's."""
        config = self._run.config
        if self._loaded or not config.engine.url or self._run.file.goal != "train":
            return
        from lorimer.model.tokenizer import load_model_config

        model_config = load_model_config(self._checkpoints.base_files)
        if model_config.get_text_config().model_type not in SCALABLE_TYPES:
            return
        context_tokens = config.episode.context_tokens
        our_scaling = choose_rope_scaling(model_config, context_tokens)
        client = WeightSyncClient(endpoint.url, endpoint.key)
        for replica in client.replicas:
            served_tokens = client.call(replica, "GET", "/v1/models")["data"][0].get("max_model_len")
            if choose_rope_scaling(model_config, served_tokens) != our_scaling:
                raise InputError(
                    f"engine.url: {replica} has a context of {served_tokens} tokens, so it scales the rope "
                    f"differently from this run; start it with --set episode.context_tokens={context_tokens}"
                )

    def _connect(self, weights: WeightsRef) -> "ServerEndpoint":
        url = self._run.config.engine.url
        if url:
            return self._attach(url, None)
        group = self._started_servers.enter_context(self._own_servers.start(weights))
        self._loaded = WeightsRef(model=weights.model, revision=weights.revision)
        return self._attach(",".join(group.list_urls()), group)

    def _attach(self, url: str, group: ServerGroup | None) -> "ServerEndpoint":
        """Return the endpoint of these servers, and look after them if there are several."""
        endpoint = resolve_endpoint(self._run, url)
        if endpoint.find_urls:
            servers = WeightSyncClient(endpoint.url, endpoint.key)
            self._keeper = ReplicaKeeper(self._run, self._progress, servers, group)
            self._started_servers.enter_context(self._keeper.running())
        return endpoint

    def _send(self, endpoint: "ServerEndpoint", weights: WeightsRef) -> str:
        """Have the servers load the weights, and return the URLs of those that did."""

        def warn_once(state: tenacity.RetryCallState) -> None:
            if state.attempt_number == 1 and state.outcome:
                self._progress.warn(f"{state.outcome.exception()}; waiting for it")

        # The user's server answered at start-up, so it is probably restarting. Nothing restarts our own.
        attempts = _RESTART_ATTEMPTS if self._run.config.engine.url else 1
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(ServerUnreachable),
            wait=_RESTART_BACKOFF,
            stop=tenacity.stop_after_attempt(attempts),
            before_sleep=warn_once,
            reraise=True,
        )
        try:
            if self._keeper:
                return retrying(self._keeper.load, weights)
            retrying(WeightSyncClient(endpoint.url, endpoint.key).load, weights)
        except CannotReload as error:
            if self._run.file.goal == "train" or self._run.file.earlier:
                raise InputError(f"engine.url: {error}") from error
            self._progress.warn(f"engine.url cannot load weights, so its model stands for {weights.model}")
        return endpoint.url


def check_server_answers(url: str) -> None:
    """Raise at once unless every replica at this URL answers. Any answer will do, even an error."""
    client = WeightSyncClient(url, None)
    for replica in client.replicas:
        try:
            client.call(replica, "GET", "/health")
        except ServerUnreachable as error:
            raise InfrastructureError(f"engine.url: {error}") from error
        except (LorimerError, ValueError):
            continue


def resolve_endpoint(run: Run, url: str) -> "ServerEndpoint":
    """Return the servers at this URL with their API key, which is in the lease if the run started them."""
    from lorimer.rollout.samplers import ServerEndpoint

    engine = run.config.engine
    lease = None if engine.url else find_lease(run.store)
    replica_count = len(set(split_replica_urls(engine.url))) if engine.url else engine.replicas
    return ServerEndpoint(
        url,
        lease.key if lease else os.environ.get(KEY_VARIABLE),
        run.config.model,
        find_urls=partial(find_replica_urls, run, url) if replica_count > 1 else None,
        logs=run.store.locate(LOGS_FOLDER) if lease else None,
    )


def find_working_replicas(run: Run, url: str, mark: str | None) -> str:
    """Return the URLs of the replicas that can take an update, of those that were announced at `url`.

    One without the `mark` has restarted, and the rollout stage has yet to prepare it. If none can, this
    returns `url`, so that sending to it fails with the cause.
    """
    endpoint = resolve_endpoint(run, url)
    if endpoint.find_urls is None:
        return url
    statuses = fetch_statuses(WeightSyncClient(",".join(endpoint.find_urls()), endpoint.key))
    working = [replica for replica, status in statuses.items() if not status.has_other_mark(mark)]
    return ",".join(working) or url
