"""veRL's inference servers behind the engine seam."""

import uuid
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lorimer.core.errors import InfrastructureError
from lorimer.inference.engine import Generation, Sampling

if TYPE_CHECKING:
    from verl.workers.rollout.llm_server import LLMServerClient

_ABORTED = ("aborted", "abort")  # vLLM's word and SGLang's
_STEP_FIELDS = ("min_global_steps", "max_global_steps")


class ServerEngine:
    """For one episode. Its calls share a request id, which keeps them on the server that has their prefix."""

    def __init__(self, client: "LLMServerClient", sampling_params: Mapping[str, Any]) -> None:
        self._client = client
        self._sampling_params = sampling_params
        self._request_id = uuid.uuid4().hex
        self._steps: set[int] = set()

    @property
    def weight_versions(self) -> dict[str, int | None]:
        """The oldest and newest weights that were sampled from. veRL's trainer fails without them."""
        span = min(self._steps, default=None), max(self._steps, default=None)
        return dict(zip(_STEP_FIELDS, span, strict=True))

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Generation:
        """Only the length is ours to set: veRL's trainer assumes its own temperature."""
        params = {**self._sampling_params, "max_tokens": sampling.max_tokens, "logprobs": True}
        try:
            output = await self._client.generate(
                self._request_id, prompt_ids=list(prompt), sampling_params=params
            )
        except Exception as error:  # Ray raises its own errors and, under their own types, the server's
            raise InfrastructureError(f"veRL's server failed: {error}") from error
        if output.stop_reason in _ABORTED:
            raise InfrastructureError("veRL's server aborted a reply")
        self._steps |= {output.extra_fields.get(name) for name in _STEP_FIELDS} - {None}
        return Generation(list(output.token_ids), list(output.log_probs or []))
