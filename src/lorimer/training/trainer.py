"""Optimizer steps, on one rank of however many. Each is given the whole batch, and takes its share."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from lorimer.core.errors import InputError
from lorimer.core.memory import explain_out_of_memory, release_freed_memory
from lorimer.core.records import Batch, Episode, StepMetrics, count_prompt_tokens, is_flat
from lorimer.model.architecture import expert_blocks
from lorimer.model.policy import Policy
from lorimer.training.distributed.ranks import Ranks
from lorimer.training.distributed.zero import Backend
from lorimer.training.memory import measure_dimensions
from lorimer.training.minibatch import Lesson, lesson_of
from lorimer.training.objective import SUMS, Objective, Sums, imitation_loss
from lorimer.training.packing import FILLER, Pack, assign_passes, build_chains, pack_chains
from lorimer.training.scorer import Scorer, Scores
from lorimer.training.settings import TrainConfig
from lorimer.training.spare_memory import spare_gpu_bytes

_Loss = Callable[[Lesson, Tensor, Scores, Sums], Tensor]
TOO_MUCH = (
    "lower train.micro_batch_tokens or episode.context_tokens, or set train.activation_checkpointing, "
    "train.offload or train.lora_rank. `lorimer doctor CONFIG` estimates what each saves"
)


class Trainer:
    """Changes the policy's weights in place. A KL term needs a `reference`, unless there is an adapter."""

    def __init__(
        self,
        policy: Policy,
        settings: TrainConfig,
        ranks: Ranks | None = None,
        reference: Policy | None = None,
    ) -> None:
        self.policy, self.ranks, self._settings = policy, ranks or Ranks(), settings
        self._objective = Objective(settings, bool(expert_blocks(policy.model)))
        self.algorithm, self.adapter = self._objective.algorithm, None
        if settings.lora_rank:
            from lorimer.model.adapters import add_adapter

            self.adapter = add_adapter(policy.model, settings.lora_rank, settings.lora_alpha)
        on_gpu = policy.device.type == "cuda"
        is_compiled = settings.uses_compile(on_gpu) and not policy.no_tree_reason
        self.scorer = Scorer(
            policy, self.algorithm == "ppo", settings.uses_activation_checkpointing(on_gpu), is_compiled
        )
        self._shape = measure_dimensions(policy.model.config) if on_gpu else None
        self._pass_tokens = settings.resolve_micro_batch_tokens(on_gpu, policy.context_tokens)
        groups = [{"params": [one for one in policy.model.parameters() if one.requires_grad]}]
        if head := self.scorer.value_head:
            groups.append({"params": list(head.parameters()), "lr": settings.value_learning_rate})  # type: ignore[dict-item]
        self.optimizer = torch.optim.AdamW(groups, settings.learning_rate, weight_decay=0, fused=True)
        with explain_out_of_memory(TOO_MUCH):
            self.backend = Backend(self.scorer, self.optimizer, settings, policy.dtype, is_compiled)
        self._reference = Scorer(reference) if reference else None
        if reference and reference.is_sharded:
            self._reference = Backend(Scorer(reference), None, settings, policy.dtype).engine

    def reinforce(
        self, batch: Batch, temperature: float, version: int = 0, shuffle: random.Random | None = None
    ) -> StepMetrics:
        """`version` is that of the weights as they are now."""
        started, settings = time.monotonic(), self._settings
        lessons = self._objective.lessons(batch.groups, version, shuffle)
        with explain_out_of_memory(TOO_MUCH):
            self._look_ahead(lessons, temperature, shuffle)
            update = self._learn(lessons, temperature, self._objective.loss)
        ages = torch.cat([torch.zeros(0), *(lesson.ages for lesson in lessons)])
        figures = {
            "flat_groups": sum(is_flat([one.reward for one in group]) for group in batch.groups),
            "staleness": ages.mean().item() if len(ages) else 0,
            "stale_tokens": int((ages > settings.max_staleness).sum()),
            "seconds": time.monotonic() - started,
        }
        return update.model_copy(update=figures)

    def imitate(self, demonstrations: Sequence[Episode]) -> StepMetrics:
        started, lesson = time.monotonic(), lesson_of(demonstrations, [1] * len(demonstrations))
        with explain_out_of_memory(TOO_MUCH):
            update = self._learn([lesson], 1.0, imitation_loss)
        return update.model_copy(update={"seconds": time.monotonic() - started})

    def step_in_place(self) -> None:
        """With no gradient. While the moments are 0, that changes nothing but makes room for them."""
        self.backend.begin_pass(is_last=True)
        self.backend.backward(_nothing(Scores(*self.backend.engine(FILLER, 1.0))))
        self.backend.step()

    def close(self) -> None:
        self.optimizer.state.clear()
        self.backend.engine.destroy()
        release_freed_memory()  # or the next round's optimizer state would come on top of it

    def _look_ahead(
        self, lessons: Sequence[Lesson], temperature: float, shuffle: random.Random | None
    ) -> None:
        """What must be known before the weights move."""
        has_values, values = self.algorithm == "ppo", []
        for at, lesson in enumerate(lessons):
            if at or has_values:
                lesson.old, own = self._survey(self.backend.engine, lesson, temperature)
                values.append(own)
            if self._settings.kl:
                with self._as_it_began() as reference:
                    lesson.reference, _ = self._survey(reference, lesson, temperature)
        if has_values and lessons:
            self._objective.estimate_advantages(lessons, values, shuffle)

    @contextmanager
    def _as_it_began(self) -> Iterator[torch.nn.Module]:
        if self._reference:
            yield self._reference
            return
        from lorimer.model.adapters import without_adapter

        with without_adapter(self.policy.model):
            yield self.backend.engine

    @torch.no_grad()
    def _survey(self, model: torch.nn.Module, lesson: Lesson, temperature: float) -> tuple[Tensor, Tensor]:
        found = torch.zeros(2, len(lesson.shares))
        for pack, _ in self._packs(lesson):
            logprobs, _, values = model(pack, temperature)
            found[:, pack.places] = torch.stack([logprobs, values])[:, : len(pack.places)].cpu()
        logprobs, values = self.ranks.sum(found)
        return logprobs, values

    def _packs(self, lesson: Lesson) -> Iterator[tuple[Pack, bool]]:
        """This rank's, each with whether it is the last."""
        as_trees = not self.policy.no_tree_reason
        hand = assign_passes(build_chains(lesson.episodes), self._pass_tokens, self.ranks.size, as_trees)[
            self.ranks.rank
        ]
        return ((pack_chains(chains), at == len(hand)) for at, chains in enumerate(hand, 1))

    def _learn(self, lessons: Sequence[Lesson], temperature: float, loss_of: _Loss) -> StepMetrics:
        totals: Sums = defaultdict(float)
        norms = []
        for lesson in lessons:
            sums = self._accumulate(lesson, temperature, loss_of)
            self._check_agreement(sums)
            norms.append(self.backend.step())
            if math.isfinite(norms[-1]):
                gap = max(totals["gap"], sums["gap"])
                totals.update({name: totals[name] + value for name, value in sums.items()} | {"gap": gap})
        torch.cuda.empty_cache()  # a model server on the same GPU may need the spare memory to start again
        taken, tokens = list(filter(math.isfinite, norms)), max(totals["tokens"], 1)
        episodes = [episode for lesson in lessons for episode in lesson.episodes]
        return StepMetrics(
            loss=totals["loss"] / max(len(taken), 1),
            logprob_gap=totals["gap"],
            mismatch=totals["mismatch"] / max(totals["fresh"], 1),
            entropy=totals["entropy"] / tokens,
            clip_rate=totals["clipped"] / tokens,
            capped_rate=totals["capped"] / tokens,
            kl=totals["kl"] / tokens,
            value_loss=totals["value_loss"] / tokens,
            gradient_norm=max(taken, default=0),
            tokens_computed=round(totals["nodes"]),
            tokens_unpacked=sum(map(_tokens_unpacked, episodes)),
            skipped=len(taken) < len(norms),
        )

    def _accumulate(self, lesson: Lesson, temperature: float, loss_of: _Loss) -> Sums:
        """The lesson's gradient, and its figures over all ranks."""
        sums: Sums = defaultdict(float)
        for pack, is_last in self._packs(lesson):
            self.backend.begin_pass(is_last)
            scores = Scores(*self.backend.engine(pack, temperature, self._spare_bytes(pack)))
            loss = _nothing(scores)
            if pack is not FILLER:
                loss = loss + loss_of(lesson, torch.from_numpy(pack.places), scores, sums)
                sums["tokens"] += len(pack.places)
                sums["nodes"] += len(pack.tokens)
            sums["loss"] += (value := loss.item())
            # A gradient that is not finite makes every rank skip the step.
            self.backend.backward(loss if math.isfinite(value) else loss * math.nan)
            if not is_last:
                self.backend.engine.step()
        names = (*SUMS, "nodes")
        added = self.ranks.sum(torch.tensor([sums[name] for name in names], dtype=torch.float64)).tolist()
        return defaultdict(float, zip(names, added, strict=True), gap=self.ranks.max(sums["gap"]))

    def _spare_bytes(self, pack: Pack) -> float:
        return spare_gpu_bytes(self._shape, self._settings, len(pack.tokens)) if self._shape else 0

    def _check_agreement(self, sums: Sums) -> None:
        mismatch = sums["mismatch"] / max(sums["fresh"], 1)
        if math.isfinite(sums["loss"]) and mismatch > self._settings.max_mismatch:
            raise InputError(
                f"with the same weights, the engine's logprobs are {mismatch:.3g} from the trainer's "
                "on average. It must serve this model, unquantised, and give logprobs after temperature; "
                "if that gap is expected, raise train.max_mismatch"
            )


def _nothing(scores: Scores) -> Tensor:
    """A loss of 0 that reaches every weight, as each rank's must."""
    return (scores.logprobs.sum() + scores.values.sum()) * 0


def _tokens_unpacked(episode: Episode) -> int:
    completions = sum(len(call.completion_token_ids) - 1 for call in episode.calls)
    return sum(count_prompt_tokens(episode.calls)) + completions
