"""This module sets up MLflow's client to fail soon, and turns its errors into Lorimer's."""

import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

# MLflow reads these as it is imported. Its default is to retry a dead server for minutes.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag, ViewType
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.utils.uri import add_databricks_profile_info_to_artifact_uri

from lorimer.core.errors import Damaged, InfrastructureError, LorimerError, first_line
from lorimer.runs.tracking.database import MlflowDatabase
from lorimer.store.folder import link_or_copy

__all__ = [
    "LOCATION_TAG",
    "Metric",
    "MlflowClient",
    "MlflowException",
    "Param",
    "RunTag",
    "ViewType",
    "check_tracking",
    "explain_errors",
    "has_artifact",
    "open_client",
    "to_metric_name",
    "upload_folder",
]

LOCATION_TAG = "lorimer.location"
_MAX_NAME_LENGTH = 200
# MLflow has no type of error for an outage.
_IS_DOWN = re.compile(r"Max retries|timeout|timed out|Connection|OperationalError|error code 5\d\d")


def open_client(uri: str) -> MlflowClient:
    """Return a client for this URI. If it names an SQLite file, that is first created or repaired."""
    logging.getLogger("mlflow").setLevel(logging.ERROR)
    database = MlflowDatabase.from_uri(uri)
    if database:
        database.open_with(_connect, uri)
    return _connect(uri)


def _connect(uri: str) -> MlflowClient:
    return MlflowClient(uri, uri)


def check_tracking(uri: str) -> None:
    """Raise unless MLflow answers at this URI."""
    with explain_errors(uri):
        open_client(uri).search_experiments(max_results=1)


def upload_folder(client: MlflowClient, run_id: str, folder: Path, artifact_path: str | None = None) -> None:
    """Add a folder's files to a run's artifacts. Within a file system, weights are hard-linked."""
    repository = _open_artifacts(client, run_id)
    if isinstance(repository, LocalArtifactRepository):
        target = Path(repository.artifact_dir, artifact_path or "")
        shutil.copytree(folder, target, copy_function=_replace_file, dirs_exist_ok=True)
    else:
        repository.log_artifacts(str(folder), artifact_path)


def has_artifact(client: MlflowClient, run_id: str, folder: str, name: str) -> bool:
    files = _open_artifacts(client, run_id).list_artifacts(folder)
    return any(file.path == f"{folder}/{name}" for file in files)


def _open_artifacts(client: MlflowClient, run_id: str) -> ArtifactRepository:
    """Return the place where MLflow keeps a run's artifacts now.

    The client remembers that place by the run's id for as long as the process lives. It would send the
    artifacts of a copied or moved run to the old folder.
    """
    location = client.get_run(run_id).info.artifact_uri
    location = add_databricks_profile_info_to_artifact_uri(location, client.tracking_uri)
    return get_artifact_repository(location, tracking_uri=client.tracking_uri)


def _replace_file(source: str, target: str) -> None:
    Path(target).unlink(missing_ok=True)  # writing to it would change every file that is linked to it
    link_or_copy(source, target)


def to_metric_name(name: str) -> str:
    """Return a name that MLflow accepts. It allows few characters, and reads a name as a path."""
    return re.sub(r"[^\w -]", "_", name.replace("@", "_at_"))[:_MAX_NAME_LENGTH]


@contextmanager
def explain_errors(uri: str) -> Iterator[None]:
    """Raise the block's error as an InfrastructureError if MLflow is down, or else as a LorimerError."""
    try:
        yield
    except Damaged:
        raise
    except Exception as error:  # MLflow lets its database's and its storage's errors through
        cause = first_line(error)[:300]
        if "Invalid Host header" in cause:
            cause += f"; add {urlsplit(uri).netloc} to its server's --allowed-hosts"
        is_down = _IS_DOWN.search(f"{type(error).__name__} {error}")
        error_type = InfrastructureError if is_down else LorimerError
        raise error_type(f"tracking.uri: MLflow failed: {cause}") from error
