"""This module takes optimizer steps. Every rank is given the whole batch, and computes its share of it."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lorimer.core.errors import InputError
from lorimer.core.memory import explain_out_of_memory, release_freed_memory
from lorimer.core.records.calls import count_prompt_tokens
from lorimer.core.records.episodes import is_flat
from lorimer.core.records.steps import StepMetrics
from lorimer.core.tokens import BatchTokens, EpisodeTokens
from lorimer.model.architecture import find_expert_blocks
from lorimer.model.linear_attention import explain_slow_kernels
from lorimer.model.loading.layout import ModelLayout
from lorimer.model.policy import Policy
from lorimer.model.splitting import check_splittable
from lorimer.training.algorithms.registry import choose_algorithm
from lorimer.training.distributed.ranks import Ranks
from lorimer.training.distributed.zero import ZeroEngine, shard_while_loading
from lorimer.training.images import pack_images, unfreeze_image_encoder
from lorimer.training.loss import SUMMED_TOTALS, Totals, compute_rl_loss, compute_supervised_loss
from lorimer.training.memory import estimate_spare_gpu_bytes, measure_dimensions
from lorimer.training.minibatch import (
    Minibatch,
    build_demonstration_minibatch,
    build_sequence_minibatch,
    split_batch,
)
from lorimer.training.packing import FILLER, Pack, assign_passes, build_chains, pack_chains
from lorimer.training.routing import count_recorded_tokens, pack_routing
from lorimer.training.scorer import Scorer, TokenScores
from lorimer.training.settings import TrainConfig

_LossFunction = Callable[[Minibatch, Tensor, TokenScores, Totals], Tensor]
_OUT_OF_MEMORY_ADVICE = (
    "lower train.micro_batch_tokens or episode.context_tokens, or set train.offload, train.lora_rank or "
    "train.sequence_parallel. `lorimer doctor CONFIG` estimates what each saves"
)


def load_trainable_policy(folder: Path, settings: TrainConfig, context_tokens: int) -> Policy:
    """Load a model for a trainer. Under ZeRO-3 it is sharded as it loads, so create the `Ranks` first."""
    layout = ModelLayout(folder)
    layout.check_trainable()
    check_splittable(layout.skeleton, settings.sequence_parallel, context_tokens)
    with shard_while_loading(layout.skeleton, settings):
        return Policy(folder, context_tokens, settings.precision, layout)


class Trainer:
    """A Trainer changes a policy's weights in place.

    A KL term needs a `reference` model, unless the trainer trains a LoRA adapter. The reference is then the
    policy without its adapter.
    """

    def __init__(
        self,
        policy: Policy,
        settings: TrainConfig,
        ranks: Ranks | None = None,
        reference: Policy | None = None,
    ) -> None:
        self.policy = policy
        self.settings = settings
        self.ranks = ranks or Ranks()
        has_experts = bool(find_expert_blocks(policy.model))
        self.algorithm = choose_algorithm(settings.algorithm, has_experts)(settings)
        self.expects_routing = has_experts and settings.replay_routing

        if settings.lora_rank:
            from lorimer.model.adapters import add_adapter

            add_adapter(policy.model, settings.lora_rank, settings.lora_alpha)
        if settings.image_encoder:
            unfreeze_image_encoder(policy.image_encoder)

        on_gpu = policy.device.type == "cuda"
        is_compiled = settings.uses_compile(on_gpu) and not policy.no_tree_reason
        self._is_checkpointed = settings.uses_activation_checkpointing(on_gpu)
        self._micro_batch_tokens = settings.resolve_micro_batch_tokens(on_gpu, policy.context_tokens)
        self._dimensions = measure_dimensions(policy.model.config) if on_gpu else None

        sequence_group = self.ranks.join_sequence_group(settings.sequence_parallel)
        # The ranks that share a pass all get its scores, so only the first of them may add those to a sum.
        self._reports_passes = self.ranks.rank % settings.sequence_parallel == 0

        self.scorer = Scorer(
            policy, self.algorithm.needs_value_head, self._is_checkpointed, is_compiled, sequence_group
        )
        self.optimizer = self._create_optimizer()
        with explain_out_of_memory(_OUT_OF_MEMORY_ADVICE):
            self.zero = ZeroEngine(self.scorer, self.optimizer, settings, policy.dtype, is_compiled)

        self._reference: nn.Module | None = None
        if reference:
            self._reference = Scorer(reference, sequence_group=sequence_group)
            if reference.is_sharded:
                self._reference = ZeroEngine(self._reference, None, settings, policy.dtype).engine

    def train_on_batch(
        self,
        batch: BatchTokens,
        temperature: float,
        weight_version: int = 0,
        shuffle: random.Random | None = None,
    ) -> StepMetrics:
        """Take one optimizer step for each minibatch. `weight_version` is that of the weights before them."""
        started = time.monotonic()
        minibatches = split_batch(batch.groups, self.algorithm, weight_version, shuffle)
        with explain_out_of_memory(_OUT_OF_MEMORY_ADVICE):
            self._score_before_update(minibatches, temperature)
            if self.algorithm.needs_value_head and minibatches:
                self.algorithm.apply_values(minibatches, shuffle)
            metrics = self._optimize(minibatches, temperature, partial(compute_rl_loss, self.algorithm))

        staleness = torch.cat([torch.zeros(0), *(minibatch.staleness for minibatch in minibatches)])
        figures = {
            "flat_groups": sum(is_flat([episode.reward for episode in group]) for group in batch.groups),
            "staleness": staleness.mean().item() if len(staleness) else 0,
            "stale_tokens": int((staleness > self.settings.max_staleness).sum()),
            "seconds": time.monotonic() - started,
        }
        return metrics.model_copy(update=figures)

    def train_on_demonstrations(self, demonstrations: Sequence[EpisodeTokens]) -> StepMetrics:
        """Take one optimizer step of supervised learning."""
        started = time.monotonic()
        minibatch = build_demonstration_minibatch(demonstrations)
        with explain_out_of_memory(_OUT_OF_MEMORY_ADVICE):
            metrics = self._optimize([minibatch], 1.0, compute_supervised_loss)
        return metrics.model_copy(update={"seconds": time.monotonic() - started})

    def score_sequences(self, sequences: Sequence[list[int]]) -> Tensor:
        """Return the logprobs of all but each sequence's first token, at a temperature of 1, end to end."""
        minibatch = build_sequence_minibatch(sequences)
        with explain_out_of_memory(_OUT_OF_MEMORY_ADVICE):
            logprobs, _ = self._score(self.zero.engine, minibatch, 1.0, replays=False)
        # ZeRO-3 has begun to gather weights for a backward pass, and nothing else could gather those.
        self.zero.engine.empty_partition_cache()
        return logprobs

    def take_empty_step(self) -> None:
        """Take a step with a gradient of 0. On a new optimizer, this only allocates AdamW's moments."""
        with explain_out_of_memory(_OUT_OF_MEMORY_ADVICE):
            self.zero.begin_pass(is_last=True)
            scores = TokenScores(*self.zero.engine(FILLER, 1.0))
            self.zero.backward(_zero_loss(scores))
            self.zero.step()

    def forget_image_features(self) -> None:
        """Call this after the weights have changed. A frozen encoder's features are still right, and stay."""
        if self.policy.image_encoder and self.settings.image_encoder:
            self.policy.image_encoder.clear_cache()

    def describe(self) -> str:
        """Return a phrase such as "GRPO in float32 on cpu with ZeRO-3 over 2 ranks"."""
        precision = str(self.policy.dtype).removeprefix("torch.")
        description = f"{self.algorithm.name.upper()} in {precision} on {self.policy.device.type}"
        if self.zero.stage:
            description += f" with ZeRO-{self.zero.stage}"
        if self.ranks.size > 1:
            description += f" over {self.ranks.size} ranks"
        if self.settings.sequence_parallel > 1:
            description += f", {self.settings.sequence_parallel} to a pass"
        if self.policy.no_tree_reason:
            description += f", on plain chains because {self.policy.no_tree_reason}"
        kernel_advice = explain_slow_kernels(self.policy.model) if self.policy.device.type == "cuda" else None
        if kernel_advice:
            description += f"; {kernel_advice}"
        return description

    @property
    def leaves_policy_reusable(self) -> bool:
        """Whether the policy is as good as a freshly loaded one, once this trainer has closed."""
        return not (self.zero.stage or self.settings.lora_rank or self._is_checkpointed)

    def close(self) -> None:
        """Free the optimizer's memory, or the next round's optimizer would come on top of it."""
        self.optimizer.state.clear()
        self.zero.engine.destroy()
        release_freed_memory()

    def _create_optimizer(self) -> torch.optim.AdamW:
        trainable = [parameter for parameter in self.policy.model.parameters() if parameter.requires_grad]
        groups: list[dict[str, Any]] = [{"params": trainable}]
        if self.scorer.value_head:
            head_parameters = list(self.scorer.value_head.parameters())
            groups.append({"params": head_parameters, "lr": self.settings.value_learning_rate})
        return torch.optim.AdamW(groups, self.settings.learning_rate, weight_decay=0, fused=True)

    def _score_before_update(self, minibatches: Sequence[Minibatch], temperature: float) -> None:
        """Fill in the logprobs and values that must be computed before the weights change."""
        for index, minibatch in enumerate(minibatches):
            # The first minibatch gets its old logprobs for free, from its own training pass.
            if index > 0 or self.algorithm.needs_value_head:
                minibatch.old_logprobs, minibatch.old_values = self._score(
                    self.zero.engine, minibatch, temperature
                )
            if self.settings.kl:
                # The reference is a fixed model, so it chooses its own experts.
                with self._use_reference() as reference:
                    minibatch.reference_logprobs, _ = self._score(
                        reference, minibatch, temperature, replays=False
                    )

    @contextmanager
    def _use_reference(self) -> Iterator[nn.Module]:
        if self._reference:
            yield self._reference
            return
        from lorimer.model.adapters import disable_adapter

        with disable_adapter(self.policy.model):
            yield self.zero.engine

    @torch.no_grad()
    def _score(
        self, model: nn.Module, minibatch: Minibatch, temperature: float, replays: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Return the logprobs and values of all of a minibatch's sampled tokens, gathered from all ranks."""
        results = torch.zeros(2, len(minibatch.loss_weights))
        for pack, _ in self._pack_own_share(minibatch, replays):
            logprobs, _, values = model(pack, temperature)
            count = len(pack.token_indices)  # 0 for the filler
            results[:, pack.token_indices] = torch.stack([logprobs, values])[:, :count].cpu()
        logprobs, values = self._sum_over_passes(results)
        return logprobs, values

    def _sum_over_passes(self, own_sums: Tensor) -> Tensor:
        """Add up what each rank has summed over its passes, and count a shared pass once."""
        return self.ranks.sum(own_sums if self._reports_passes else torch.zeros_like(own_sums))

    def _pack_own_share(self, minibatch: Minibatch, replays: bool = True) -> Iterator[tuple[Pack, bool]]:
        """Yield the pack for each of this rank's forward passes, and whether it is the last."""
        chains = build_chains(minibatch.episodes)
        as_trees = not self.policy.no_tree_reason
        sharing = self.settings.sequence_parallel
        passes_by_group = assign_passes(
            chains, self._micro_batch_tokens, self.ranks.size // sharing, as_trees
        )
        passes = passes_by_group[self.ranks.rank // sharing]
        routers = self.policy.routers if replays and self.settings.replay_routing else None
        for number, chains_of_pass in enumerate(passes, 1):
            pack = pack_chains(chains_of_pass)
            images = pack_images(chains_of_pass, self.policy.image_encoder)
            if images:
                pack = replace(pack, images=images)
            if routers and pack is not FILLER:
                pack = replace(pack, routing=pack_routing(chains_of_pass, routers.layout))
            yield pack, number == len(passes)

    def _optimize(
        self, minibatches: Sequence[Minibatch], temperature: float, compute_loss: _LossFunction
    ) -> StepMetrics:
        """Take a step for each minibatch. A step whose gradient is not finite changes nothing."""
        totals: Totals = defaultdict(float)
        gradient_norms = []
        for minibatch in minibatches:
            minibatch_totals = self._accumulate_gradient(minibatch, temperature, compute_loss)
            self._check_mismatch(minibatch_totals)
            gradient_norm = self.zero.step()
            self.forget_image_features()
            if math.isfinite(gradient_norm):
                gradient_norms.append(gradient_norm)
                for name in SUMMED_TOTALS:
                    totals[name] += minibatch_totals[name]
                totals["max_gap"] = max(totals["max_gap"], minibatch_totals["max_gap"])
        torch.cuda.empty_cache()  # a model server on the same GPU may need the spare memory to start again

        tokens = max(totals["tokens"], 1)
        episodes = [episode for minibatch in minibatches for episode in minibatch.episodes]
        return StepMetrics(
            loss=totals["loss"] / max(len(gradient_norms), 1),
            logprob_gap=totals["max_gap"],
            mismatch=_mean_mismatch(totals),
            entropy=totals["entropy"] / tokens,
            clip_rate=totals["clipped"] / tokens,
            capped_rate=totals["capped"] / tokens,
            replayed_rate=totals["replayed"] / max(totals["nodes"], 1),
            kl=totals["kl"] / tokens,
            value_loss=totals["value_loss"] / tokens,
            gradient_norm=max(gradient_norms, default=0),
            tokens_computed=round(totals["nodes"]),
            tokens_unpacked=sum(map(_count_unpacked_tokens, episodes)),
            skipped=len(gradient_norms) < len(minibatches),
        )

    def _accumulate_gradient(
        self, minibatch: Minibatch, temperature: float, compute_loss: _LossFunction
    ) -> Totals:
        """Run this rank's forward and backward passes, and return the totals over all ranks."""
        totals: Totals = defaultdict(float)
        for pack, is_last in self._pack_own_share(minibatch):
            self.zero.begin_pass(is_last)
            scores = TokenScores(*self.zero.engine(pack, temperature, self._estimate_spare_bytes(pack)))
            loss = _zero_loss(scores)
            if pack is not FILLER:
                loss = loss + compute_loss(minibatch, torch.from_numpy(pack.token_indices), scores, totals)
                totals["tokens"] += len(pack.token_indices)
                totals["nodes"] += len(pack.tokens)
                totals["replayed"] += count_recorded_tokens(pack.routing)

            loss_value = loss.item()
            totals["loss"] += loss_value
            if not math.isfinite(loss_value):
                loss = loss * math.nan  # a gradient that is not finite makes every rank skip the step
            self.zero.backward(loss)
            if not is_last:
                self.zero.engine.step()  # DeepSpeed only counts the pass

        own_sums = torch.tensor([totals[name] for name in SUMMED_TOTALS], dtype=torch.float64)
        totals.update(zip(SUMMED_TOTALS, self._sum_over_passes(own_sums).tolist(), strict=True))
        totals["max_gap"] = self.ranks.max(totals["max_gap"])
        return totals

    def _estimate_spare_bytes(self, pack: Pack) -> float:
        if self._dimensions is None:
            return 0
        return estimate_spare_gpu_bytes(self._dimensions, self.settings, len(pack.tokens))

    def _check_mismatch(self, totals: Totals) -> None:
        mismatch = _mean_mismatch(totals)
        if mismatch is not None and math.isfinite(totals["loss"]) and mismatch > self.settings.max_mismatch:
            raise InputError(
                f"with the same weights, the engine's logprobs are {mismatch:.3g} from the trainer's "
                "on average. The engine must serve this model, unquantised, and give logprobs after "
                "temperature; if that gap is expected, raise train.max_mismatch"
            )


def _mean_mismatch(totals: Totals) -> float | None:
    if not totals["on_policy_tokens"]:
        return None
    return totals["mismatch"] / totals["on_policy_tokens"]


def _zero_loss(scores: TokenScores) -> Tensor:
    """Return a loss of 0 that reaches every weight. Ranks would hang if one had no gradient for a weight."""
    return (scores.logprobs.sum() + scores.values.sum()) * 0


def _count_unpacked_tokens(episode: EpisodeTokens) -> int:
    """Return how many tokens would be computed if each model call were a sequence of its own."""
    completion_tokens = sum(len(call.completion_token_ids) - 1 for call in episode.calls)
    return sum(count_prompt_tokens(episode.calls)) + completion_tokens
