"""The YAML in pipelines/compiled. `make pipelines` writes it, and a test fails when it is stale."""

import sys
from pathlib import Path

from lorimer.cluster.images import DEFAULT_IMAGE
from lorimer.cluster.settings import ClusterConfig
from lorimer.components.form import fill_form
from lorimer.deploy.pipelines import argo
from lorimer.deploy.pipelines.kubeflow import compile_kfp
from lorimer.runs.names import GOALS

_WEEKLY = "0 2 * * sat"


def compile_shipped_files() -> dict[str, str]:
    cluster = ClusterConfig()
    forms = {goal: fill_form(None, goal) | {"image": DEFAULT_IMAGE} for goal in GOALS}
    files = {f"{goal}.kfp.yaml": compile_kfp(goal, form, cluster) for goal, form in forms.items()}
    files |= {
        f"{goal}.argo.yaml": argo.to_yaml(argo.workflow_template(goal, form, cluster))
        for goal, form in forms.items()
    }
    weekly = argo.cron_workflow(
        "train", forms["train"] | {"series": "weekly"}, cluster, "lorimer-weekly", _WEEKLY
    )
    return files | {"train-weekly.argo.yaml": argo.to_yaml(weekly)}


if __name__ == "__main__":
    for name, text in compile_shipped_files().items():
        Path(sys.argv[1], name).write_text(text, encoding="utf-8")
