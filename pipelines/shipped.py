"""This script writes the YAML in pipelines/compiled and components/compiled.

`make pipelines` runs it, and a test fails when the files are stale.
"""

from pathlib import Path

from lorimer.cluster.images import DEFAULT_IMAGE
from lorimer.cluster.settings import ClusterConfig
from lorimer.components.form import fill_form
from lorimer.components.stages import COMPONENTS
from lorimer.deploy.pipelines import argo
from lorimer.deploy.pipelines.kubeflow import compile_component, compile_kfp
from lorimer.runs.names import GOALS

_WEEKLY = "0 2 * * sat"


def compile_shipped_files() -> dict[str, str]:
    """Return the text of each shipped file, by its path in the repository."""
    cluster = ClusterConfig()
    files = {f"components/compiled/{stage}.yaml": compile_component(stage) for stage in COMPONENTS}

    for goal in GOALS:
        form = fill_form(None, goal)
        files[f"pipelines/compiled/{goal}.kfp.yaml"] = compile_kfp(goal, form, cluster)
        template = argo.build_workflow_template(goal, form, cluster)
        files[f"pipelines/compiled/{goal}.argo.yaml"] = argo.to_yaml(template)

    # Argo wants a value for every parameter of a schedule.
    weekly_form = fill_form(None, "train") | {
        "series": "weekly",
        "image": f"registry.example.com/team/{DEFAULT_IMAGE}",
    }
    weekly = argo.build_cron_workflow("train", weekly_form, cluster, "lorimer-weekly", _WEEKLY)
    files["pipelines/compiled/train-weekly.argo.yaml"] = argo.to_yaml(weekly)
    return files


if __name__ == "__main__":
    for path, text in compile_shipped_files().items():
        Path(path).write_text(text, encoding="utf-8")
