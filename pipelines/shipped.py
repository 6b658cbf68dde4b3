"""This script writes the YAML in pipelines/compiled.

`make pipelines` runs it, and a test fails when the files are stale.
"""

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
    """Return the text of each shipped file, by its name."""
    cluster = ClusterConfig()
    forms = {goal: fill_form(None, goal) | {"image": DEFAULT_IMAGE} for goal in GOALS}

    files = {}
    for goal, form in forms.items():
        files[f"{goal}.kfp.yaml"] = compile_kfp(goal, form, cluster)
        files[f"{goal}.argo.yaml"] = argo.to_yaml(argo.build_workflow_template(goal, form, cluster))

    weekly_form = forms["train"] | {"series": "weekly"}
    weekly = argo.build_cron_workflow("train", weekly_form, cluster, "lorimer-weekly", _WEEKLY)
    files["train-weekly.argo.yaml"] = argo.to_yaml(weekly)
    return files


if __name__ == "__main__":
    for name, text in compile_shipped_files().items():
        Path(sys.argv[1], name).write_text(text, encoding="utf-8")
