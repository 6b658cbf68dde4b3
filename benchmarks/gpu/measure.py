"""`python -m benchmarks.gpu.measure MODEL FOLDER SIDE` prints a line of JSON for each case of one side."""

import json
import random
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.gpu.cases import CASES, LORA_RANKS, MICRO_BATCH_TOKENS, Case
from benchmarks.gpu.work import model_operations, tokens_in
from benchmarks.trainer.work import wait_for_device
from lorimer.model.policy import Policy
from lorimer.training.settings import TrainConfig
from lorimer.training.trainer import Trainer

_FEWEST_SECONDS = 8
_REHEARSAL_SHRINKS_BY = 64


def load_policy(folder: Path, side: str) -> Policy:
    """The side called transformers has plain sequences, under the attention that torch picks by default."""
    policy = Policy(folder, precision="bfloat16")
    if side == "transformers":
        policy.no_tree_reason = "it is the benchmark's baseline"
        policy.model.set_attn_implementation("sdpa")
        torch.backends.cuda.enable_cudnn_sdp(True)
    return policy


def measure(trainer: Trainer, case: Case) -> dict[str, float]:
    """Each step has a new batch, so whatever a new shape costs is in the time. The first is timed apart."""
    rng = random.Random(0)
    policy = trainer.policy

    def step() -> tuple[float, int, float]:
        batch = case.make_batch(rng, case.length)
        started = time.perf_counter()
        update = trainer.train_on_batch(batch, 1.0)
        wait_for_device()
        seconds = time.perf_counter() - started
        if update.skipped or not update.gradient_norm:
            raise SystemExit(f"the step on {case.name} had no usable gradient")
        as_trees = not policy.no_tree_reason
        operations = model_operations(policy.model, batch, MICRO_BATCH_TOKENS, as_trees)
        return seconds, tokens_in(batch), operations

    on_gpu = policy.device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    first_seconds, _, _ = step()
    steps = [step()]
    while on_gpu and sum(seconds for seconds, _, _ in steps) < _FEWEST_SECONDS:
        steps.append(step())
    seconds, tokens, operations = map(sum, zip(*steps, strict=True))
    return {
        "first_step_seconds": first_seconds,
        "steps": len(steps),
        "step_seconds": seconds / len(steps),
        "tokens_a_second": tokens / seconds,
        "operations_a_second": operations / seconds,
        "peak_bytes": torch.cuda.max_memory_reserved() if on_gpu else 0,
    }


def main(model: str, folder: Path, side: str) -> None:
    policy = load_policy(folder, side)
    # The tokens are random, so no engine's logprobs come with them.
    settings = TrainConfig(
        lora_rank=LORA_RANKS[model], micro_batch_tokens=MICRO_BATCH_TOKENS, importance="none", max_mismatch=99
    )
    trainer = Trainer(policy, settings)
    for case in CASES[model]:
        name = case.name
        if policy.device.type == "cpu":
            case = replace(case, length=case.length // _REHEARSAL_SHRINKS_BY)
        labels = {"model": model, "case": name, "side": side, "published": case.published}
        print(json.dumps(labels | measure(trainer, case)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
