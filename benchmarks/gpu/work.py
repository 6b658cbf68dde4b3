"""Batches of random tokens, and the arithmetic that training on them cannot avoid."""

import random
from collections.abc import Sequence

from transformers import PreTrainedModel

from lorimer.core.records.calls import ModelCall
from lorimer.core.records.episodes import Batch, Episode
from lorimer.training.packing import assign_passes, build_chains, pack_chains

_GROUP_SIZE = 8
_TURNS = 10
# Claude Code's first request has 12,400 tokens, which is this share of an episode of 16,384.
_PROMPT_SHARE = 12_400 / 16_384
_REPLY_SHARE_OF_TURN = 0.4
_VOCABULARY = range(2, 1000)


def plain_sequences(rng: random.Random, length: int) -> Batch:
    """Return two sequences that share nothing, and whose every token is trained on."""
    calls = [_call(None, [first], rng.choices(_VOCABULARY, k=length)) for first in _VOCABULARY[:2]]
    return _group([[call] for call in calls])


def multi_turn_group(rng: random.Random, length: int) -> Batch:
    """Return episodes of about that length, which share their first prompt. Only replies are trained on."""
    prompt = rng.choices(_VOCABULARY, k=round(length * _PROMPT_SHARE))
    mean_turn = (length - len(prompt)) / _TURNS

    def tokens(share_of_turn: float) -> list[int]:
        return rng.choices(_VOCABULARY, k=round(mean_turn * share_of_turn * rng.uniform(0.5, 1.5)))

    def episode() -> list[ModelCall]:
        # Replies often begin with the same words, which gives the tree some very short stretches.
        opening = rng.choices(_VOCABULARY[:2], k=3)
        calls = [_call(None, prompt, opening + tokens(1))]
        for parent in range(_TURNS - 1):
            calls.append(_call(parent, tokens(1 - _REPLY_SHARE_OF_TURN), tokens(_REPLY_SHARE_OF_TURN)))
        return calls

    return _group([episode() for _ in range(_GROUP_SIZE)])


def _call(parent: int | None, added: list[int], sampled: list[int]) -> ModelCall:
    return ModelCall(parent=parent, added_token_ids=added, completion_token_ids=sampled, logprobs=[])


def _group(episodes: Sequence[list[ModelCall]]) -> Batch:
    group = [
        Episode(task="task", harness="harness", reward=number % 2, ending="", calls=calls, transcript=[])
        for number, calls in enumerate(episodes)
    ]
    return Batch(groups=[group])


def tokens_in(batch: Batch) -> int:
    """Count each episode as one sequence, as a trainer does that merges turns but shares no prefixes."""
    return sum(len(chain.inputs) for chain in build_chains(batch.episodes))


def model_operations(model: PreTrainedModel, batch: Batch, pass_tokens: int, as_trees: bool) -> float:
    """Count the forward and backward passes, without what checkpointing computes again or the mask hides."""
    config = model.config

    def operations_a_token(weights: Sequence[tuple[int, bool]]) -> int:
        return sum(size * (6 if is_trained else 4) for size, is_trained in weights)

    in_layers = [(one.numel(), one.requires_grad) for one in model.base_model.layers.parameters()]  # type: ignore[union-attr]
    in_head = [(one.numel(), one.requires_grad) for one in model.get_output_embeddings().parameters()]
    # A score takes part in two products on the way forward, and in four on the way back.
    operations_a_score = 12 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
    operations = 0
    (passes,) = assign_passes(build_chains(batch.episodes), pass_tokens, 1, as_trees)
    for pack in map(pack_chains, passes):
        operations += operations_a_token(in_layers) * len(pack.tokens)
        operations += operations_a_token(in_head) * len(set(pack.predicting_nodes))
        operations += operations_a_score * int((pack.positions + 1).sum())
    return operations
