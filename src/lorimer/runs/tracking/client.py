"""This module sets up MLflow's client to fail soon, and turns its errors into Lorimer's."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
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

from lorimer.core.errors import Damaged, InfrastructureError, LorimerError, first_line
from lorimer.runs.tracking.database import MlflowDatabase

__all__ = [
    "LOCATION_TAG",
    "Metric",
    "MlflowException",
    "Param",
    "RunTag",
    "ViewType",
    "check_tracking",
    "explain_errors",
    "open_client",
]

LOCATION_TAG = "lorimer.location"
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
