"""A rollout pod's network, phase by phase. The administrator's NetworkPolicies select pods by this label."""

import asyncio
from contextlib import suppress

from lorimer.cluster.api import ForbiddenError, KubernetesApi, NotFoundError
from lorimer.cluster.pool import Pod, PodPool
from lorimer.tasks.task import Phase

_LABEL = "lorimer/egress"
# Kubernetes does not say when a node has applied a policy.
_SETTLE_SECONDS = 2.0


def allowed_phases(api: KubernetesApi) -> set[str]:
    allowed = set()
    for role in ("agent", "verifier"):
        with suppress(NotFoundError, ForbiddenError):
            api.get("networkpolicies", f"lorimer-egress-{role}")
            allowed.add(role)
    return allowed


class Egress:
    """A phase has the network if its task allows that too."""

    def __init__(self, pool: PodPool, allowed: set[str], role: str, first: Phase) -> None:
        self._pool, self._allowed = pool, allowed
        self.labels = self._labels_for(role, first)

    async def turn_to(self, pod: Pod, role: str, phase: Phase) -> None:
        if (labels := self._labels_for(role, phase)) != self.labels:
            await self._pool.label(pod, labels)
            self.labels = labels
            await asyncio.sleep(_SETTLE_SECONDS)

    def _labels_for(self, role: str, phase: Phase) -> dict[str, str]:
        return {_LABEL: role if role in self._allowed and phase.network.is_public else "none"}
