"""This module makes veRL's inference servers look like one of Lorimer's engines."""

import uuid
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lorimer.core.errors import InfrastructureError
from lorimer.inference.engine import Generation, Sampling

if TYPE_CHECKING:
    from verl.workers.rollout.llm_server import LLMServerClient

_ABORTED = ("aborted", "abort")  # These are vLLM's word and SGLang's.
_OLDEST_VERSION = "min_global_steps"
_NEWEST_VERSION = "max_global_steps"


class VerlEngine:
    """A veRL engine samples for one episode.

    The episode's calls share a request id, which keeps them on the server that has cached their prefix.
    """

    def __init__(self, client: "LLMServerClient", sampling_params: Mapping[str, Any]) -> None:
        self._client = client
        self._sampling_params = sampling_params
        self._request_id = uuid.uuid4().hex
        self._versions: set[int] = set()

    @property
    def weight_versions(self) -> dict[str, int | None]:
        """The oldest and newest weight versions that were sampled from. veRL's trainer requires them."""
        return {
            _OLDEST_VERSION: min(self._versions, default=None),
            _NEWEST_VERSION: max(self._versions, default=None),
        }

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Generation:
        """Sample a reply. Only its length is set here, because veRL's trainer assumes its own temperature."""
        params = {**self._sampling_params, "max_tokens": sampling.max_tokens, "logprobs": True}
        try:
            output = await self._client.generate(
                self._request_id, prompt_ids=list(prompt), sampling_params=params
            )
        except Exception as error:  # Ray raises errors of its own, and passes on any type of the server's.
            raise InfrastructureError(f"veRL's server failed: {error}") from error
        if output.stop_reason in _ABORTED:
            raise InfrastructureError("veRL's server aborted a reply")

        for field in (_OLDEST_VERSION, _NEWEST_VERSION):
            version = output.extra_fields.get(field)
            if version is not None:
                self._versions.add(version)
        return Generation(list(output.token_ids), list(output.log_probs or []))
