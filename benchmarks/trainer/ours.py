"""This is Lorimer's side. `python -m benchmarks.trainer.ours COPIES` trains on copies of the batch."""

import json
import resource
import statistics
import sys
import time

import torch
from safetensors.torch import save_file

from benchmarks import recorded
from benchmarks.trainer import work
from benchmarks.trainer.arithmetic import matrix_rate, operations_in
from lorimer.core.records.episodes import Batch, Episode
from lorimer.model.policy import Policy
from lorimer.training.settings import TrainConfig
from lorimer.training.trainer import Trainer


def _copy(episode: Episode, number: int) -> Episode:
    """Return a copy with another first token, so that it shares no prefix with the other copies."""
    calls = [
        call
        if call.parent is not None
        else call.model_copy(
            update={"added_token_ids": [call.added_token_ids[0] + number, *call.added_token_ids[1:]]}
        )
        for call in episode.calls
    ]
    return episode.model_copy(update={"calls": calls})


def measure(copies: int) -> dict[str, float]:
    policy = Policy(recorded.MODEL, precision="float32")
    recorded_batch = work.batch()
    settings = TrainConfig(learning_rate=work.LEARNING_RATE, activation_checkpointing=False, max_mismatch=99)
    trainer = Trainer(policy, settings)
    work.GRADIENTS.mkdir(exist_ok=True)
    hook = trainer.optimizer.register_step_pre_hook(
        lambda *_: save_file({"gradient": work.sample_of_gradient(policy.model)}, work.GRADIENTS / "ours")
    )
    operations = operations_in(lambda: trainer.train_on_batch(recorded_batch, 1.0)) if copies == 1 else 0
    hook.remove()
    trainer.train_on_batch(recorded_batch, 1.0)
    batch = Batch(
        groups=[
            [_copy(episode, number) for episode in group]
            for number in range(copies)
            for group in recorded_batch.groups
        ]
    )
    seconds = []
    rates = []
    for _ in range(work.TIMED_STEPS + 1 if copies == 1 else 1):
        started = time.perf_counter()
        update = trainer.train_on_batch(batch, 1.0)
        work.wait_for_device()
        seconds.append(time.perf_counter() - started)
        rates.append(matrix_rate(policy.device))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "seconds": statistics.fmean(seconds),
        "tokens": update.tokens_computed,
        "operations": operations,
        "matrix_rate": statistics.fmean(rates),
        "peak": torch.cuda.max_memory_allocated() if policy.device.type == "cuda" else peak,
    }


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]))))
