"""Optimizer steps on DeepSpeed."""

import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from lorimer.errors import LorimerError
from lorimer.memory import release_freed_memory
from lorimer.records import Batch, Episode, Update
from lorimer.training.advantages import group_advantages, is_flat, shuffled
from lorimer.training.backend import start_deepspeed
from lorimer.training.losses import clipped_loss, imitation_loss, target_logprobs
from lorimer.training.packing import Pack, Sample, pack, samples_of

_OPTIMIZER_FORMAT = "1"


class Trainer:
    """Changes the model's weights in place."""

    def __init__(self, model: PreTrainedModel, learning_rate: float, micro_batch_tokens: int) -> None:
        self._model = model
        self._micro_batch_tokens = micro_batch_tokens
        self._optimizer = torch.optim.AdamW(model.parameters(), learning_rate, weight_decay=0, fused=True)
        self._deepspeed = start_deepspeed(model, self._optimizer)

    def reinforce(
        self, batch: Batch, temperature: float, shuffle: random.Random | None = None, skip_flat: bool = True
    ) -> Update:
        """One GRPO step. Skipping flat groups saves time and leaves the gradient as it is."""
        samples, flat_groups = [], 0
        for group in batch.groups:
            rewards = [episode.reward for episode in group]
            flat_groups += is_flat(rewards)
            if skip_flat and is_flat(rewards):
                continue
            advantages = group_advantages(rewards)
            advantages = shuffled(advantages, shuffle) if shuffle else advantages
            for episode, advantage in zip(group, advantages, strict=True):
                samples += samples_of(episode, advantage)
        update = self._step(samples, _sampled_tokens(batch.episodes), temperature, clipped_loss)
        return update.model_copy(update={"flat_groups": flat_groups})

    def imitate(self, demonstrations: Sequence[Episode]) -> Update:
        samples = [sample for episode in demonstrations for sample in samples_of(episode, 1.0)]
        return self._step(samples, _sampled_tokens(demonstrations), 1.0, imitation_loss)

    def save_optimizer(self, file: Path) -> None:
        state = self._optimizer.state_dict()["state"]
        tensors = {f"{index}.{name}": value for index in state for name, value in state[index].items()}
        save_file(tensors, file, metadata={"lorimer_format": _OPTIMIZER_FORMAT})

    def load_optimizer(self, file: Path) -> None:
        state: dict[int, dict[str, Tensor]] = {}
        for key, value in load_file(file).items():
            index, _, name = key.partition(".")
            state.setdefault(int(index), {})[name] = value
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})

    def close(self) -> None:
        """Free the optimizer's memory, and take DeepSpeed's hooks off the model."""
        self._optimizer.state.clear()
        self._deepspeed.destroy()
        release_freed_memory()  # or the next round's optimizer state would come on top of it

    def _step(
        self,
        samples: Sequence[Sample],
        batch_tokens: int,
        temperature: float,
        loss_of: Callable[[Tensor, Pack], Tensor],
    ) -> Update:
        started = time.monotonic()
        packs = list(pack(samples, self._micro_batch_tokens))
        loss, logprob_gap = 0.0, 0.0
        for micro_batch in packs:
            self._deepspeed.set_gradient_accumulation_boundary(micro_batch is packs[-1])
            logprobs = target_logprobs(self._model, micro_batch, temperature)
            share = loss_of(logprobs, micro_batch) / batch_tokens
            if not share.isfinite():
                raise LorimerError("the loss is not finite; try a lower learning rate")
            self._deepspeed.backward(share)
            self._deepspeed.step()
            loss += share.item()
            if micro_batch.sampled_logprobs:
                gaps = logprobs.detach() - logprobs.new_tensor(micro_batch.sampled_logprobs)
                logprob_gap = max(logprob_gap, gaps.abs().max().item())
        return Update(
            loss=loss,
            logprob_gap=logprob_gap,
            tokens_computed=sum(len(micro_batch.tree) for micro_batch in packs),
            tokens_unpacked=sum(len(sample.tokens) - 1 for sample in samples),
            seconds=time.monotonic() - started,
        )


def _sampled_tokens(episodes: Sequence[Episode]) -> int:
    return sum(len(call.completion_token_ids) for episode in episodes for call in episode.calls)
