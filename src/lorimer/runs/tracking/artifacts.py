"""This module uploads a run's checkpoints and documents to MLflow, and registers its final model."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lorimer.core.redaction import redact, redact_settings
from lorimer.evaluation.summary import headline_metrics, part_metrics, reward_metrics
from lorimer.runs import outputs
from lorimer.runs.graph import Checkpoint
from lorimer.runs.run import Run
from lorimer.runs.tracking.client import (
    LOCATION_TAG,
    MlflowClient,
    MlflowException,
    has_artifact,
    to_metric_name,
    upload_folder,
)
from lorimer.runs.tracking.model_format import build_mlmodel, build_support_files
from lorimer.store.ledger import WorkUnit
from lorimer.store.locations import is_remote

_ALIAS = "candidate"


class RunArtifacts:
    """RunArtifacts are the files and the model versions of the MLflow run whose id is `mlflow_id`."""

    def __init__(self, run: Run, client: MlflowClient, mlflow_id: str) -> None:
        self._run = run
        self._client = client
        self._id = mlflow_id

    def upload_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Copy a local checkpoint to MLflow. One in S3 stays only there, and the registry points at it."""
        if checkpoint.name == "base" or not checkpoint.made_by or is_remote(self._run.location):
            return
        key = checkpoint.made_by / outputs.MODEL
        if self._run.store.exists(key):
            folder = self._run.store.folder(key)
            upload_folder(self._client, self._id, folder, _artifact_path(checkpoint))

    def upload_documents(self, report: str) -> None:
        """Upload a finished run's report, summary, settings and list of tasks."""
        run = self._run
        tasks = {
            "train": [task.model_dump() for task in run.load_pool(run.graph.rounds)],
            "held_out": [task.model_dump() for task in run.load_split().held_out],
        }
        # These are rendered or masked anew, because the first release's stored files may hold a key.
        texts = {
            outputs.REPORT: report,
            outputs.SUMMARY: redact(run.store.read(outputs.SUMMARY).decode()),
            outputs.RUN_FILE: json.dumps(_redact_nested(run.file.model_dump(mode="json")), indent=2),
            "tasks.json": json.dumps(tasks, indent=2),
        }
        self._upload_files({name: text.encode() for name, text in texts.items()})

    def register(self, checkpoint: Checkpoint, made_by: WorkUnit) -> None:
        """Add the checkpoint to MLflow's model registry, unless it is there, and make it the candidate."""
        client = self._client
        name = self._run.config.model_name
        source = self._locate_source(checkpoint, made_by)
        self.upload_checkpoint(checkpoint)
        self._make_loadable(checkpoint, made_by)

        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise

        for version in client.search_model_versions(f"run_id = '{self._id}'"):
            if version.name == name and version.source == source:
                break
        else:
            version = client.create_model_version(name, source, self._id, self._build_model_tags(checkpoint))
        client.set_registered_model_alias(name, _ALIAS, version.version)

    def make_versions_loadable(self) -> None:
        """Add MLflow's files to any of the run's versions that lack them. No version or alias changes."""
        versions = self._client.search_model_versions(f"run_id = '{self._id}'")
        sources = {version.source for version in versions}
        for checkpoint in self._run.graph.checkpoints:
            if checkpoint.made_by and self._locate_source(checkpoint, checkpoint.made_by) in sources:
                self._make_loadable(checkpoint, checkpoint.made_by)

    def _locate_source(self, checkpoint: Checkpoint, made_by: WorkUnit) -> str:
        """Return the folder that a version of this checkpoint points at."""
        if is_remote(self._run.location):
            return self._run.store.locate(made_by / outputs.MODEL)
        return f"{self._client.get_run(self._id).info.artifact_uri}/{_artifact_path(checkpoint)}"

    def _make_loadable(self, checkpoint: Checkpoint, made_by: WorkUnit) -> None:
        """Add MLflow's files to a version's folder, unless it has an MLmodel file, or has been pruned."""
        run = self._run
        key = made_by / outputs.MODEL
        if is_remote(run.location):
            is_loadable = run.store.exists(f"{key}/{outputs.MLMODEL}")
        else:
            is_loadable = has_artifact(self._client, self._id, _artifact_path(checkpoint), outputs.MLMODEL)
        if is_loadable or not run.store.exists(f"{key}/config.json"):
            return

        def add(files: Mapping[str, bytes]) -> None:
            if is_remote(run.location):
                for name, data in files.items():
                    run.own_files.write(f"{key}/{name}", data)
            else:
                self._upload_files(files, _artifact_path(checkpoint))

        folder = run.store.folder(key, without=(".safetensors",))
        add(build_support_files(folder))
        add({outputs.MLMODEL: build_mlmodel(folder, run.config.episode)})  # last, as it marks the rest whole
        run.store.release(key)

    def _upload_files(self, files: Mapping[str, bytes], artifact_path: str | None = None) -> None:
        with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
            folder = Path(scratch, "files")  # the copy gets this folder's mode, and the scratch's is private
            for name, data in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
            upload_folder(self._client, self._id, folder, artifact_path)

    def _build_model_tags(self, checkpoint: Checkpoint) -> dict[str, str]:
        run = self._run
        tags = {
            LOCATION_TAG: run.location,
            "lorimer.base_model": redact(run.base_model),
            "lorimer.tasks": redact(run.config.tasks),
            "lorimer.tasks_fingerprint": run.file.tasks_fingerprint,
        }
        if run.file.tasks_revision:
            tags["lorimer.tasks_revision"] = run.file.tasks_revision

        episodes = run.load_held_out_scores()[checkpoint.name].episodes
        headline = headline_metrics(episodes, run.seen_harnesses) | reward_metrics(
            episodes, run.seen_harnesses
        )
        for name, mean in part_metrics(episodes).items():
            tags[f"held_out.parts.{to_metric_name(name)}"] = f"{mean:.4f}"
        return tags | {f"held_out.{to_metric_name(name)}": f"{value:.4f}" for name, value in headline.items()}


def _artifact_path(checkpoint: Checkpoint) -> str:
    return f"checkpoints/{checkpoint.name}"


def _redact_nested(table: Mapping[str, Any]) -> dict[str, Any]:
    """Mask the secrets in a table of settings, and in every table inside it."""
    tables = {key: _redact_nested(value) for key, value in table.items() if isinstance(value, dict)}
    plain = {key: value for key, value in table.items() if key not in tables}
    return redact_settings(plain) | tables
