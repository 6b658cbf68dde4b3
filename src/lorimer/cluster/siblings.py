"""The other stages of the same run of a pipeline."""

from typing import NamedTuple

from lorimer.cluster.settings import Patience
from lorimer.cluster.site import WORKFLOW_LABEL, Site
from lorimer.cluster.state import state_of

_START_SECONDS = 3600


class Stuck(NamedTuple):
    problem: str
    seconds: float  # for which that is no failure


def stuck_stage(site: Site, patience: Patience) -> Stuck | None:
    if WORKFLOW_LABEL not in site.labels:
        return None
    labels = {WORKFLOW_LABEL: site.labels[WORKFLOW_LABEL]}
    for pod in site.api.list("pods", labels, fieldSelector="status.phase=Pending")["items"]:
        state = state_of(pod)
        if state.unschedulable:
            remedy = "lower cluster.workers, or raise cluster.pending_seconds if room will come"
            return Stuck(f"cannot be scheduled ({state.unschedulable}); {remedy}", state.may_wait(patience))
        if state.unpulled_image:
            remedy = "`make images REGISTRY=...` builds and pushes it"
            return Stuck(
                f"cannot pull {state.unpulled_image}; {remedy}",
                patience.queue if state.pull_may_pass else patience.pending,
            )
        if state.is_placed:
            return Stuck("has a node, but does not start", _START_SECONDS)
    return None
