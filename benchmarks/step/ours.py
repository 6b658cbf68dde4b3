"""This is Lorimer's side. `python -m benchmarks.step.ours MODE OUT` writes its timings to OUT."""

import json
import sys
import time
from pathlib import Path

from benchmarks.step import work
from lorimer.model.loading.source import locate_model
from lorimer.model.policy import Policy
from lorimer.rollout.demonstrations import demonstrate_oracle
from lorimer.rollout.rollouts import Rollouts
from lorimer.rollout.samplers import EmbeddedSampler
from lorimer.training.checkpoints.model_files import write_model
from lorimer.training.settings import TrainConfig
from lorimer.training.trainer import Trainer

_DEMONSTRATIONS = 36
_DEMONSTRATION_BATCH = 6
_WARM_START_RATE = 1e-4


def warm_start() -> None:
    """The base model fails every task. All its groups would be flat, and Lorimer would skip the update."""
    policy = Policy(locate_model(work.BASE_MODEL))
    rollouts = Rollouts(EmbeddedSampler(policy), work.EPISODE, work.SANDBOX)
    episodes = rollouts.run(
        work.groups("warm start", _DEMONSTRATIONS, 1), demonstrator=demonstrate_oracle
    ).episodes
    trainer = Trainer(policy, TrainConfig(learning_rate=_WARM_START_RATE))
    for start in range(0, len(episodes), _DEMONSTRATION_BATCH):
        trainer.train_on_demonstrations(episodes[start : start + _DEMONSTRATION_BATCH])
    partial = work.MODEL.with_suffix(".partial")
    partial.mkdir(parents=True, exist_ok=True)
    list(write_model(policy, partial))
    partial.rename(work.MODEL)


def time_steps(skip_flat: bool) -> list[dict[str, object]]:
    policy = Policy(work.MODEL, precision="float32")
    rollouts = Rollouts(EmbeddedSampler(policy), work.EPISODE, work.SANDBOX)
    trainer = Trainer(
        policy,
        TrainConfig(learning_rate=work.LEARNING_RATE, skip_flat=skip_flat, activation_checkpointing=False),
    )
    steps: list[dict[str, object]] = []
    for groups in work.steps():
        started = time.perf_counter()
        batch = rollouts.run(groups)
        update = trainer.train_on_batch(batch, work.EPISODE.temperature)
        steps.append(
            {
                "seconds": time.perf_counter() - started,
                "sampling_seconds": batch.seconds,
                "flat_groups": update.flat_groups,
                "passed": sum(episode.passed for episode in batch.episodes),
                "prompts": [group[0].calls[0].added_token_ids for group in batch.groups],
            }
        )
    return steps


if __name__ == "__main__":
    mode, out = sys.argv[1:]
    if mode == "warm-start":
        warm_start()
    else:
        Path(out).write_text(json.dumps(time_steps(skip_flat=mode == "skip-flat")))
