"""This module computes given tokens' logprobs, with the attention that the embedded engine samples by."""

from collections.abc import Sequence

import torch

from lorimer.model.attention.cached import KeyValuePool, compute_tree_logits
from lorimer.model.policy import Policy
from lorimer.model.token_tree import Span, TokenTree


@torch.inference_mode()
def score_tokens(policy: Policy, tokens: Sequence[int]) -> list[float]:
    """Return the logprob of each token but the first, at a temperature of 1."""
    inputs = list(tokens[:-1])
    if policy.no_tree_reason:
        input_ids = torch.tensor([inputs], device=policy.device)
        logits = policy.model(input_ids=input_ids, use_cache=False).logits[0].float()
    else:
        tree = TokenTree()
        path: list[int] = []
        new_count = tree.grow(path, inputs, len(inputs))
        span = Span(path, new_count)
        logits = compute_tree_logits(policy.model, inputs, [span], path, KeyValuePool(len(inputs)))

    targets = torch.tensor(tokens[1:], device=policy.device)
    logprobs: list[float] = logits.log_softmax(-1).gather(-1, targets[:, None])[:, 0].tolist()
    return logprobs
