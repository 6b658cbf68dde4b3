"""This module is the trainer's side of the weight sync. It decides when to send weights, and sends them."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lorimer.core.errors import InfrastructureError
from lorimer.core.records.steps import StepMetrics
from lorimer.inference.surviving_replicas import SurvivingReplicas
from lorimer.inference.weight_check.client import announce_check
from lorimer.inference.weight_sync import WeightSyncClient
from lorimer.pipeline.context.model_servers import find_working_replicas, resolve_endpoint
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.loop import weight_sync
from lorimer.pipeline.loop.peers import live_key
from lorimer.pipeline.loop.weight_checker import WeightChecker
from lorimer.pipeline.loop.weight_sync import ServerAnnouncement
from lorimer.runs import outputs
from lorimer.training.checkpoints.model_files import save_lora_adapter
from lorimer.training.distributed.weight_sender import WeightSender
from lorimer.training.trainer import Trainer


class WeightPublisher:
    """A WeightPublisher gives a round's model servers new weights. Every rank must make the same calls.

    Full weights go straight to the servers. A LoRA adapter is small, so it goes through the store.
    """

    def __init__(self, context: RunContext, round_number: int, trainer: Trainer) -> None:
        self._context = context
        self._run = context.run
        self._round = round_number
        self._trainer = trainer
        self._ranks = trainer.ranks
        self._sender = WeightSender(trainer, context.config.engine.is_vllm)
        self._served_adapter_key: str | None = None
        self._checker: WeightChecker | None = None

    def start_checking(self, steps_done: int) -> None:
        """Check the servers' weights from now on, unless the settings say not to."""
        if self._trainer.settings.weight_check:
            self._checker = WeightChecker(self._context, self._round, self._trainer, steps_done)

    def record_step(self, metrics: StepMetrics) -> StepMetrics:
        """On rank 0, return a step's metrics with the figures of the weight check that came before it."""
        return self._checker.record_step(metrics) if self._checker else metrics

    def publish_if_needed(self, steps_done: int) -> bool:
        """Send the weights if the servers need them, and return whether they did.

        If none of the servers takes them, that is reported to the rollout stage, which replaces them all.
        """
        if self._checker:
            self._ranks.run_on_first(self._checker.check_initial_weights)

        with ExitStack() as stack:
            target = self._ranks.run_on_first(lambda: self._claim_servers(steps_done, stack))
            if target is None:
                return False
            servers = ServerAnnouncement(id=target["id"], url=target["url"])
            client = SurvivingReplicas(target["replicas"], target["key"], self._context.progress.warn)

            problem: str | None = "the trainer failed while sending them"
            try:
                problem = self._send_and_check(servers, client, steps_done)
            finally:
                if self._ranks.is_first:
                    self._record_outcome(servers, steps_done, problem)
        return True

    def save_adapter(self, key: str) -> None:
        base_key = weight_sync.key_of_model_to_train(self._context, self._round)
        save_lora_adapter(self._trainer, self._run.store, key, self._context.checkpoints.weights(base_key))

    def _claim_servers(self, steps_done: int, stack: ExitStack) -> dict[str, Any] | None:
        """Return the servers that need these weights, if any. They keep running until `stack` closes."""
        run = self._run
        settings = self._trainer.settings
        servers = weight_sync.find_announcement(run, self._round)
        if servers is None or weight_sync.count_synced_steps(run, self._round, servers) >= steps_done:
            return None

        batch_count = run.batch_count(self._round)
        has_batches_to_sample = batch_count < settings.steps
        # After a restart the trainer relearns stored batches. Until it has caught up, its weights are too
        # old to sample the next batch with, so sending them would be wasted.
        is_catching_up = steps_done + settings.max_staleness < batch_count
        if is_catching_up or not has_batches_to_sample:
            return None

        stack.enter_context(weight_sync.sync_in_progress(run, self._round))
        if weight_sync.find_announcement(run, self._round) != servers:
            return None
        return {
            "id": servers.id,
            "url": servers.url,
            "replicas": find_working_replicas(run, servers.url, servers.mark),
            "key": resolve_endpoint(run, servers.url).key,
        }

    def _send_and_check(
        self, servers: ServerAnnouncement, client: WeightSyncClient, steps_done: int
    ) -> str | None:
        """Send the weights as `_send` does, and raise WeightCheckError if a server pretends to take them."""
        checker = self._checker
        if checker is None:
            return self._send(client, steps_done)

        # The trainer scores first, because the servers sample nothing between an update and its check.
        logprobs = checker.score_trainer()
        version = weight_sync.weight_version_after(self._run, self._round, steps_done)
        problem = self._ranks.run_on_first(lambda: _catch_outage(lambda: announce_check(client, version)))
        if problem is None:
            problem = self._send(client, steps_done)
        if problem is None and self._ranks.is_first:
            problem = _catch_outage(lambda: checker.check_update(servers, client, steps_done, logprobs))
        return problem

    def _send(self, client: WeightSyncClient, steps_done: int) -> str | None:
        """Send the weights. On rank 0, return why the servers did not take them, if they did not."""
        version = weight_sync.weight_version_after(self._run, self._round, steps_done)
        if not self._trainer.settings.lora_rank:
            return self._sender.send(client, version)

        key = self._run.graph.unit("train", self._round) / f"{outputs.ADAPTER}-{steps_done}"
        self.save_adapter(key)
        if not self._ranks.is_first:
            return None

        changes = {
            "adapter": self._context.checkpoints.location(key),
            "version": version,
            "keeps_model": True,
        }
        try:
            client.load(weight_sync.initial_weights(self._context, self._round).model_copy(update=changes))
        except InfrastructureError as error:
            return str(error)
        if self._served_adapter_key and self._served_adapter_key != key:
            self._run.own_files.clear(self._served_adapter_key)
        self._served_adapter_key = key
        return None

    def _record_outcome(self, servers: ServerAnnouncement, steps_done: int, problem: str | None) -> None:
        if weight_sync.find_server_failure(self._run, self._round, servers):
            return  # such as a failed weight check, whose report must stand
        if problem:
            text = f"the new weights did not arrive: {problem}"
            weight_sync.report_server_failure(self._run, self._round, servers, text)
        else:
            receipt = weight_sync.SyncReceipt(cue=servers.id, steps=steps_done)
            self._run.save(live_key(self._round, weight_sync.RECEIPT), receipt)


def _catch_outage(call_servers: Callable[[], None]) -> str | None:
    """Return why the servers failed a call, if they did. That is no reason for the trainer to stop."""
    try:
        call_servers()
    except InfrastructureError as error:
        return str(error)
    return None
