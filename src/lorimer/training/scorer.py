"""This module holds the torch module that DeepSpeed trains, which scores the sampled tokens of a pack."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from lorimer.model.architecture import find_decoder_layers
from lorimer.model.attention.plan import TREE_ATTENTION
from lorimer.model.images.inputs import Stretch, describe_pass
from lorimer.model.policy import Policy
from lorimer.model.splitting import find_delta_rule_layers, refuse_to_split
from lorimer.training.compilation import compile_layers
from lorimer.training.lm_head import (
    LogitTransform,
    LogprobRequest,
    bypass_head,
    make_test_logits,
    patch_head_for_chunked_logprobs,
)
from lorimer.training.packing import FILLER, Integers, Pack
from lorimer.training.sequence_parallel.delta_rule import check_kernels_were_split, make_kernels_splittable
from lorimer.training.sequence_parallel.plan import SplitPlan
from lorimer.training.sequence_parallel.share import PassShare


class TokenScores(NamedTuple):
    """TokenScores hold three tensors of [targets]. Without a value head, the values are 0."""

    logprobs: Tensor
    entropies: Tensor
    values: Tensor


class Scorer(nn.Module):
    """A Scorer wraps the policy's model, and a value head if the algorithm needs one.

    The ranks of a `sequence_group` get the same pack. Each computes a share, and returns all the scores.
    """

    def __init__(
        self,
        policy: Policy,
        has_value_head: bool = False,
        is_checkpointed: bool = False,
        is_compiled: bool = False,
        sequence_group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        self.model = policy.model
        self._policy = policy
        self._is_compiled = is_compiled
        if is_compiled:
            compile_layers(self.model)

        self._sequence_group = sequence_group
        self._delta_rule_layers = find_delta_rule_layers(self.model)
        if sequence_group and policy.no_tree_reason:
            if not self._delta_rule_layers:
                refuse_to_split(policy.no_tree_reason)
            make_kernels_splittable(self._delta_rule_layers)
            self.model.set_attn_implementation(TREE_ATTENTION)  # to its other layers, a chain is a tree

        head = self.model.get_output_embeddings()
        patch_head_for_chunked_logprobs(head)
        self._test_logits = make_test_logits(head.out_features, policy.device)
        self._transform: LogitTransform | None = None

        self.value_head = nn.Linear(head.in_features, 1, dtype=policy.dtype) if has_value_head else None
        if self.value_head:
            for parameter in self.value_head.parameters():
                nn.init.zeros_(parameter)

        self._checkpointed_layers = find_decoder_layers(self.model) if is_checkpointed else []
        if self._checkpointed_layers:
            # Later versions of transformers 5 have renamed this method, and warn of the old name.
            enable = getattr(self.model, "activation_checkpointing_enable", None)
            enable = enable or self.model.gradient_checkpointing_enable
            # Non-reentrant checkpointing fails on frozen weights that ZeRO-3 has released.
            enable({"use_reentrant": True})

    def forward(
        self, pack: Pack, temperature: float, spare_bytes: float = 0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the fields of `TokenScores` for the pack's targets."""
        share = PassShare(len(pack.tokens), self._sequence_group)
        hidden = self._compute_hidden_states(pack, share, spare_bytes)[0]

        own_targets, predicting_nodes = share.find_own_targets(pack.predicting_nodes)
        if len(own_targets):
            scores = self._score_targets(hidden, predicting_nodes, pack.targets[own_targets], temperature)
        else:  # This rank must still run the heads, and the backward pass of every layer.
            scores = self._score_targets(hidden, FILLER.predicting_nodes, FILLER.targets, temperature)

        indices = self._to_device(own_targets)
        logprobs, entropies, values = (
            share.gather_scores(own_scores[: len(indices)], indices, len(pack.targets))
            for own_scores in scores
        )
        return logprobs, entropies, values

    def _score_targets(
        self, hidden: Tensor, predicting_nodes: Integers, targets: Integers, temperature: float
    ) -> TokenScores:
        scored_nodes, row_of_target = np.unique(predicting_nodes, return_inverse=True)
        hidden = hidden[self._to_device(scored_nodes)]
        assert self._transform

        # The head wants the targets in the order of their rows in `hidden`.
        order = np.argsort(row_of_target, kind="stable")
        request = LogprobRequest(
            rows=self._to_device(row_of_target[order]),
            targets=self._to_device(targets[order]),
            temperature=temperature,
            transform=self._transform,
            is_compiled=self._is_compiled,
        )
        sorted_logprobs, sorted_entropies = self.model.get_output_embeddings()(hidden, request)
        original_order = self._to_device(np.argsort(order))
        logprobs = sorted_logprobs[original_order]
        entropies = sorted_entropies[original_order]

        if self.value_head:
            values = self.value_head(hidden)[self._to_device(row_of_target), 0].float()
        else:
            values = logprobs.detach() * 0
        return TokenScores(logprobs, entropies, values)

    def _compute_hidden_states(self, pack: Pack, share: PassShare, spare_bytes: float) -> Tensor:
        """Return the input of the LM head, [1, this rank's nodes, hidden].

        The whole model runs, with only its head bypassed, so that whatever it does before the head is
        included and whatever it does after the head can be measured.
        """
        nodes = share.own_nodes
        tokens = self._to_device(pack.tokens[nodes])[None]
        tree_inputs: dict[str, Any] = {}
        if self._sequence_group or not self._policy.no_tree_reason:
            usable_bytes = spare_bytes if self._checkpointed_layers else 0
            tree_inputs["position_ids"] = self._to_device(pack.positions[nodes])[None]
            plan = self._policy.plan_attention(pack.ends, usable_bytes)
            tree_inputs["tree_plan"] = SplitPlan(plan, share) if self._sequence_group else plan
        if pack.routing is not None:
            # torch has few kernels for unsigned 16-bit integers.
            tree_inputs["routing"] = self._to_device(pack.routing[nodes].astype(np.int16))
        if pack.images:
            tree_inputs["position_ids"] = self._to_device(pack.images.positions[..., nodes]).unsqueeze(-2)

        head = self.model.get_output_embeddings()
        with (
            self._activate_checkpointing(),
            self._show_images(pack, nodes),
            bypass_head(head, self._test_logits) as head_inputs,
        ):
            output = self.model(input_ids=tokens, use_cache=False, **tree_inputs)
        if self._sequence_group:
            check_kernels_were_split(self._delta_rule_layers, tree_inputs["tree_plan"])
        if self._transform is None:
            self._transform = LogitTransform.measure(self._test_logits, output.logits)
        return head_inputs[0]

    def _show_images(self, pack: Pack, nodes: Integers) -> AbstractContextManager[None]:
        encoder = self._policy.image_encoder
        if encoder is None or not (pack.images or encoder.is_trained):
            return nullcontext()
        images = pack.images or describe_pass(encoder.processor, [Stretch(range(len(pack.tokens)), ())])
        return encoder.show(images.select(nodes), self._policy.device, uses_cache=not encoder.is_trained)

    def _to_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._policy.device)

    @contextmanager
    def _activate_checkpointing(self) -> Iterator[None]:
        """Put the layers in training mode, in which they checkpoint, but not their parts, which drop out."""
        for layer in self._checkpointed_layers:
            layer.training = torch.is_grad_enabled()
        try:
            yield
        finally:
            for layer in self._checkpointed_layers:
                layer.training = False
