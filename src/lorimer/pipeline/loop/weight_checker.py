"""This module runs the weight check, which stops a run whose model servers lack the trainer's weights.

The trainer checks each update that it sends, while the servers wait. It may not be running yet when a round
begins. So the rollout stage has the servers score their first weights, and leaves the result in the store.
"""

from typing import TYPE_CHECKING

import numpy as np

from lorimer.core.errors import WeightCheckError
from lorimer.core.records import Document
from lorimer.core.records.steps import StepMetrics
from lorimer.inference.surviving_replicas import SurvivingReplicas
from lorimer.inference.weight_check.client import accept_weights, score_on_replicas
from lorimer.inference.weight_check.judge import Judge, Logprobs, Reading, Verdict
from lorimer.inference.weight_check.text import encode_passages
from lorimer.inference.weight_sync import WeightSyncClient
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.loop import weight_sync
from lorimer.pipeline.loop.peers import live_key
from lorimer.store.documents import load_if_exists

if TYPE_CHECKING:
    from lorimer.training.trainer import Trainer

_INITIAL_SCORES = "initial-scores"
# The model did not sample the text, so its gap is larger than the one that train.max_mismatch limits.
_MAX_GAP_IN_MISMATCHES = 10

_CAUSE_WITH_ADAPTER = "The likely cause is that the engine skips layers of the adapter whose names it lacks"
_CAUSE_WITH_FULL_WEIGHTS = "The likely cause is that the engine cannot reload some tensors of this model"


class InitialScores(Document):
    """InitialScores hold each replica's logprobs with the weights that a round begins with."""

    servers: weight_sync.ServerAnnouncement
    replicas: dict[str, list[float]]
    is_repeatable: bool
    """Every replica gave exactly the same logprobs when it was asked again."""


def record_initial_scores(
    context: RunContext, round_number: int, servers: weight_sync.ServerAnnouncement, key: str | None
) -> None:
    """Have the servers score the text, and store the result. They must be idle, so announce them later."""
    if not context.config.train.weight_check:
        return
    from lorimer.model.tokenizer import load_tokenizer

    client = SurvivingReplicas(servers.url, key, context.progress.warn)
    version = weight_sync.weight_version_after(context.run, round_number, 0)
    tokenizer = load_tokenizer(context.checkpoints.base_files)
    passages = encode_passages(tokenizer, context.config.episode.context_tokens)

    first = score_on_replicas(client, version, passages)
    second = score_on_replicas(client, version, passages)
    scores = InitialScores(
        servers=servers,
        replicas={replica: logprobs.tolist() for replica, logprobs in second.items()},
        is_repeatable=all(np.array_equal(first[replica], second[replica]) for replica in second),
    )
    context.run.save(live_key(round_number, _INITIAL_SCORES), scores)


class WeightChecker:
    """A WeightChecker is the trainer's side of the check. Every rank creates one, and calls `score_trainer`.

    Only rank 0 calls the methods that check.
    """

    def __init__(self, context: RunContext, round_number: int, trainer: "Trainer", steps_done: int) -> None:
        self._run = context.run
        self._round = round_number
        self._trainer = trainer
        self._passages = encode_passages(trainer.policy.tokenizer, context.config.episode.context_tokens)
        self._updates = 0
        self._initial_scores: InitialScores | None = None
        self._figures: dict[str, float | bool] = {}

        # A trainer that has resumed in the middle of a round no longer has that round's first weights.
        self._initial_logprobs = self.score_trainer() if steps_done == 0 else None
        precision = str(trainer.policy.dtype).removeprefix("torch.")
        max_gap = _MAX_GAP_IN_MISMATCHES * trainer.settings.max_mismatch
        self._judge = Judge(precision, max_gap, self._score_bare_model())

    def score_trainer(self) -> Logprobs:
        return self._trainer.score_sequences(self._passages).double().numpy()

    def check_initial_weights(self) -> None:
        """Check the weights that the rollout stage has loaded, once for each set of servers."""
        announced = weight_sync.find_announcement(self._run, self._round)
        if self._initial_scores and announced in (None, self._initial_scores.servers):
            return
        scores = load_if_exists(self._run.store, live_key(self._round, _INITIAL_SCORES), InitialScores)
        self._initial_scores = scores
        if scores and self._initial_logprobs is not None:
            replicas = {replica: np.array(logprobs) for replica, logprobs in scores.replicas.items()}
            reading = Reading(self._initial_logprobs, replicas, updates=0)
            self._examine(reading, scores.servers, f"the weights that round {self._round} begins with")

    def check_update(
        self,
        servers: weight_sync.ServerAnnouncement,
        client: WeightSyncClient,
        steps_done: int,
        trainer_logprobs: Logprobs,
    ) -> None:
        """Check the weights that the servers were just sent, and let them sample from those if they pass."""
        self.check_initial_weights()  # the servers may have been announced only just before the update
        version = weight_sync.weight_version_after(self._run, self._round, steps_done)
        replicas = score_on_replicas(client, version, self._passages)
        reading = Reading(trainer_logprobs, replicas, self._updates)
        verdict = self._examine(reading, servers, f"the update of round {self._round}, step {steps_done}")
        self._figures["update_confirmed"] = verdict.is_decisive
        accept_weights(client)

    def record_step(self, metrics: StepMetrics) -> StepMetrics:
        """Note a step, and return its metrics with the figures of the check that came before it."""
        if metrics.gradient_norm > 0:
            self._updates += 1
        figures = self._figures
        self._figures = {}
        return metrics.model_copy(update=figures)

    def _score_bare_model(self) -> Logprobs | None:
        if not self._trainer.settings.lora_rank:
            return None
        from lorimer.model.adapters import disable_adapter

        with disable_adapter(self._trainer.policy.model):
            return self.score_trainer()

    def _examine(self, reading: Reading, servers: weight_sync.ServerAnnouncement, weights: str) -> Verdict:
        """Return the verdict if every replica passes. Otherwise stop the rollout stage, and raise."""
        is_repeatable = self._initial_scores is not None and self._initial_scores.is_repeatable
        verdict = self._judge.examine(reading, is_repeatable)
        if not verdict.faults:
            self._figures = {"weight_gap": verdict.gap}
            return verdict

        replica, fault = next(iter(verdict.faults.items()))
        cause = _CAUSE_WITH_ADAPTER if self._trainer.settings.lora_rank else _CAUSE_WITH_FULL_WEIGHTS
        if len(verdict.faults) < len(reading.replicas):
            cause = "Other replicas passed, so this one was probably started with other settings"
        message = (
            f"the model server at {replica} did not take {weights}: {fault}. {cause}. The engine must also "
            "serve this model unquantised, in train.precision. To train regardless, set "
            "train.weight_check=false"
        )
        weight_sync.report_server_failure(self._run, self._round, servers, message, is_permanent=True)
        raise WeightCheckError(message)
