"""The module that DeepSpeed trains: from a pack to the logprobs and values of its targets."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lorimer.model.architecture import decoder_layers
from lorimer.model.policy import Policy
from lorimer.training.compilation import compile_layers
from lorimer.training.lm_head import Choice, answering_with, teach_to_choose
from lorimer.training.logit_transform import LogitTransform, probe_logits
from lorimer.training.packing import Pack


class Scores(NamedTuple):
    """One entry for each target. Without a value head, the values are 0."""

    logprobs: Tensor
    entropies: Tensor
    values: Tensor


class Scorer(nn.Module):
    def __init__(
        self, policy: Policy, has_values: bool = False, checkpoints: bool = False, is_compiled: bool = False
    ) -> None:
        super().__init__()
        self.model, self._policy = policy.model, policy
        self._is_compiled = is_compiled
        if is_compiled:
            compile_layers(self.model)
        head = self.model.get_output_embeddings()
        teach_to_choose(head)
        self._probe = probe_logits(head.out_features, policy.device)
        self._transform: LogitTransform | None = None
        self.value_head = nn.Linear(head.in_features, 1, dtype=policy.dtype) if has_values else None
        for parameter in self.value_head.parameters() if self.value_head else ():
            nn.init.zeros_(parameter)
        self._checkpointed = decoder_layers(self.model) if checkpoints else []
        if self._checkpointed:
            # Later versions of transformers 5 have renamed this method, and warn of the old name.
            enable = getattr(self.model, "activation_checkpointing_enable", None)
            enable = enable or self.model.gradient_checkpointing_enable
            # The other kind fails on frozen weights that ZeRO-3 has released.
            enable({"use_reentrant": True})

    def forward(
        self, pack: Pack, temperature: float, spare_bytes: float = 0
    ) -> tuple[Tensor, Tensor, Tensor]:
        policy = self._policy

        def tensor(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).to(policy.device)

        tree: dict[str, Any] = {}
        if not policy.no_tree_reason:
            tree["position_ids"] = tensor(pack.positions)[None]
            tree["tree_plan"] = policy.plan_attention(pack.ends, spare_bytes if self._checkpointed else 0)
        # The whole model runs, so that whatever it does before and after its head is seen.
        head = self.model.get_output_embeddings()
        with self._checkpointing(), answering_with(head, self._probe) as inputs_of_head:
            output = self.model(input_ids=tensor(pack.tokens)[None], use_cache=False, **tree)
        self._transform = self._transform or LogitTransform.measured(self._probe, output.logits)
        nodes, rows = np.unique(pack.rows, return_inverse=True)
        order = np.argsort(rows, kind="stable")
        hidden = inputs_of_head[0][0, tensor(nodes)]
        choice = Choice(
            tensor(rows[order]), tensor(pack.targets[order]), temperature, self._transform, self._is_compiled
        )
        back = tensor(np.argsort(order))
        logprobs, entropies = (one[back] for one in head(hidden, choice))
        values = (
            self.value_head(hidden)[tensor(rows), 0].float() if self.value_head else logprobs.detach() * 0
        )
        return logprobs, entropies, values

    @contextmanager
    def _checkpointing(self) -> Iterator[None]:
        """A layer checkpoints only in training mode. Its parts, which hold the dropout, stay out of it."""
        for layer in self._checkpointed:
            layer.training = torch.is_grad_enabled()
        try:
            yield
        finally:
            for layer in self._checkpointed:
                layer.training = False
