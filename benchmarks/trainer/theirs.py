"""This is TRL's side. Its GRPOTrainer is given the recorded tokens in place of sampling its own.

`python -m benchmarks.trainer.theirs chains` has a row for each episode, with the tools' output masked.
With `calls`, each model call is a row; that takes so long that its one step is timed.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import pad

from benchmarks import recorded
from benchmarks.trainer import work
from lorimer.core.records.episodes import Episode
from lorimer.training.algorithms.grpo import GRPO
from lorimer.training.minibatch import compute_batch_advantages
from lorimer.training.packing import build_chains
from lorimer.training.settings import TrainConfig

# A prompt, what follows it, which of that was sampled, and the advantage.
_Row = tuple[list[int], list[int], list[bool], float]
_ROWS_A_PASS = 8


def _rows(episode: Episode, advantage: float, is_merged: bool) -> list[_Row]:
    if not is_merged:
        pairs = zip(episode.prompts(), (call.completion_token_ids for call in episode.calls), strict=True)
        return [(prompt, reply, [True] * len(reply), advantage) for prompt, reply in pairs]
    rows: list[_Row] = []
    for chain in build_chains([episode]):
        start = chain.predicting_positions[0] + 1
        tokens = chain.tokens.tolist()
        is_sampled = np.isin(np.arange(start, len(tokens)), chain.predicting_positions + 1).tolist()
        rows.append((tokens[:start], tokens[start:], is_sampled, advantage))
    return rows


def _inputs(rows: Sequence[_Row], total: int) -> dict[str, torch.Tensor]:
    prompts, completions, masks, advantages = (
        [torch.tensor(value) for value in column] for column in zip(*rows, strict=True)
    )
    return {
        "prompt_ids": pad(prompts, padding_side="left"),
        "prompt_mask": pad(list(map(torch.ones_like, prompts)), padding_side="left"),
        "completion_ids": pad(completions),
        "completion_mask": pad(list(map(torch.ones_like, completions))),
        "tool_mask": pad(masks).long(),
        "advantages": torch.stack(advantages),
        "num_items_in_batch": torch.tensor(total),
    }


class _Stopwatch(TrainerCallback):
    def __init__(self, name: str) -> None:
        self.seconds: list[float] = []
        self._name = name

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_pre_optimizer_step(self, *_: Any, **given: Any) -> None:
        if not self.seconds:
            save_file({"gradient": work.sample_of_gradient(given["model"])}, work.GRADIENTS / self._name)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        work.wait_for_device()
        self.seconds.append(time.perf_counter() - self._started)


def measure(layout: str) -> dict[str, float]:
    groups = work.batch().groups
    advantages = compute_batch_advantages(groups, GRPO(TrainConfig()))
    by_group = [
        [
            row
            for episode, advantage in zip(*pair, strict=True)
            for row in _rows(episode, advantage, layout == "chains")
        ]
        for pair in zip(groups, advantages, strict=True)
    ]
    total = sum(sum(row[2]) for rows in by_group for row in rows)
    # Rows of like length go together, which spares TRL most of its padding.
    by_group = [sorted(rows, key=lambda row: len(row[0]) + len(row[1])) for rows in by_group]
    passes = [
        _inputs(rows[start : start + _ROWS_A_PASS], total)
        for rows in by_group
        for start in range(0, len(rows), _ROWS_A_PASS)
    ]
    next_passes = cycle(passes)
    stopwatch = _Stopwatch(layout)

    class Replaying(GRPOTrainer):  # type: ignore[misc]
        def _prepare_inputs(self, _: Any) -> dict[str, torch.Tensor]:
            return {name: tensor.to(self.model.device) for name, tensor in next(next_passes).items()}

    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        settings = GRPOConfig(
            output_dir=scratch,
            use_cpu=not torch.cuda.is_available(),
            bf16=False,
            gradient_checkpointing=False,
            num_generations=_ROWS_A_PASS,
            per_device_train_batch_size=_ROWS_A_PASS,
            gradient_accumulation_steps=len(passes),
            learning_rate=work.LEARNING_RATE,
            max_steps=1 + (work.TIMED_STEPS if layout == "chains" else 0),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        Replaying(
            model=AutoModelForCausalLM.from_pretrained(recorded.MODEL, dtype=torch.float32),
            processing_class=AutoTokenizer.from_pretrained(recorded.MODEL),
            reward_funcs=lambda completions, **_: [0] * len(completions),
            args=settings,
            train_dataset=Dataset.from_dict({"prompt": [""] * 1000}),
            callbacks=[stopwatch],
        ).train()
    tokens = sum(inputs["prompt_ids"].numel() + inputs["completion_ids"].numel() for inputs in passes)
    return {"seconds": statistics.fmean(stopwatch.seconds[-work.TIMED_STEPS :]), "tokens": tokens}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
