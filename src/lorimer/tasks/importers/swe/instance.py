"""This module holds what the four SWE data sets have in common."""

import json
import re
from dataclasses import dataclass
from typing import Any

from lorimer.tasks.importers.rows import Row

REPOSITORY_FOLDER = "/testbed"
ACTIVATE = "source /opt/miniconda3/bin/activate\nconda activate testbed"
# The published test scripts trace their commands, so these lines mark the tests' part of a log.
START_MARKER = ": '>>>>> Start Test Output'"
END_MARKER = ": '>>>>> End Test Output'"


@dataclass(frozen=True)
class SweInstance:
    """A SweInstance says in which image, and how, the tests of one row run."""

    data_set: str
    image: str
    script: str
    """The script that runs the tests in a fresh container."""
    log_format: str
    """The name of the parser in read_log.py that reads that script's output."""
    test_files: tuple[str, ...]
    """The files that are restored before the tests run."""
    hidden_files: tuple[str, ...] = ()
    """The files that are removed before the agent starts."""
    patch_adds_bug: bool = False
    """Whether the image holds working code, and the task is to undo the row's `patch`."""

    @property
    def is_benchmark(self) -> bool:
        return self.data_set == "swe-bench"


def read_json_column(row: Row, column: str) -> Any:
    """Return a column's list or table, which some editions give as JSON text."""
    try:
        return json.loads(row[column]) if isinstance(row[column], str) else row[column]
    except json.JSONDecodeError as error:
        raise ValueError(f"its {column} is not valid JSON: {error.msg}") from error


def read_test_names(row: Row, column: str) -> list[str]:
    names = read_json_column(row, column)
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError(f"its {column} is not a list of tests")
    return names


def list_patched_files(patch: str) -> list[str]:
    """Return the paths that a patch writes or removes, in the patch's own order."""
    paths = re.findall(r"^diff --git a/.* b/(.*?)\r?$", patch, re.M)
    return list(dict.fromkeys(paths or re.findall(r"^\+\+\+ b/(.*?)\s*$", patch, re.M)))
