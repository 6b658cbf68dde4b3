"""This module tries the largest step that a trainer could be given, to find out whether it fits in memory."""

import math
import random

import torch

from lorimer.core.records.calls import ModelCall
from lorimer.core.records.episodes import Episode
from lorimer.training.trainer import Trainer

# Only from a step's second pass on do the gradients take memory beside the activations.
_PASSES = 2
# CUDA's context and libraries take about this much, which torch does not count.
_BYTES_OUTSIDE_TORCH = 1.5e9


def try_largest_step(trainer: Trainer, context_tokens: int) -> None:
    """Take a step whose passes are as full as the settings allow. It learns noise, so discard the weights."""
    settings = trainer.settings
    policy = trainer.policy
    tokens_per_pass = context_tokens
    if not policy.no_tree_reason:
        on_gpu = policy.device.type == "cuda"
        tokens_per_pass = max(settings.resolve_micro_batch_tokens(on_gpu, context_tokens), context_tokens)
    episodes_per_pass = math.ceil(tokens_per_pass / context_tokens)

    rng = random.Random(0)  # every rank must make the same episodes
    episodes = []
    for _ in range(_PASSES * episodes_per_pass * settings.data_parallel):
        tokens = rng.choices(range(policy.tokenizer.vocab_size), k=tokens_per_pass // episodes_per_pass)
        call = ModelCall(
            parent=None, added_token_ids=tokens[:1], completion_token_ids=tokens[1:], logprobs=[]
        )
        episodes.append(Episode(task="", harness="", reward=0, ending="", calls=[call], transcript=[]))

    trainer.take_empty_step()  # so that the optimizer's state is there, as in every step but the first
    trainer.train_on_demonstrations(episodes)


def limit_gpu_memory(share: float) -> None:
    """Make this process run out of memory once it needs more than that share of its GPU."""
    _, total = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction(max(share - _BYTES_OUTSIDE_TORCH / total, 0.0))


def describe_peak_memory(trainer: Trainer) -> str:
    """Say that the trial fitted, and on GPUs how much the fullest one took. Every rank must call this."""
    if trainer.policy.device.type != "cuda":
        return "the trial step fits in memory"
    peak = trainer.ranks.max(torch.cuda.max_memory_allocated() + _BYTES_OUTSIDE_TORCH)
    _, total = torch.cuda.mem_get_info()
    return f"the trial step fits in memory: it took about {peak / 1e9:.0f} GB of a GPU's {total / 1e9:.0f} GB"
