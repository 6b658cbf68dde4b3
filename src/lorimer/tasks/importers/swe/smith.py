"""This module reads SWE-smith, where each row is a bug to put into its repository's shared image."""

import re
import shlex

from lorimer.tasks.importers.git.roles import FileRoles
from lorimer.tasks.importers.rows import Row
from lorimer.tasks.importers.swe.instance import (
    ACTIVATE,
    END_MARKER,
    REPOSITORY_FOLDER,
    START_MARKER,
    SweInstance,
    list_patched_files,
    read_test_names,
)

_PYTEST = "pytest --disable-warnings --color=no --tb=no --verbose"
# These repositories need another test command or log format than the default.
_SPECIAL_RUNNERS = {
    "autograd": (_PYTEST, "workers"),
    "gpxpy": (f"{_PYTEST} test.py", "verbose"),
    "mido": (f"{_PYTEST} -rs -c /dev/null", "verbose"),
    "mypy": ("pytest --color=no -rA", "summary"),
    "paramiko": ("pytest -rA --color=no --disable-warnings", "summary"),
    "pydantic": (f"/root/.local/bin/uv run {_PYTEST}", "verbose"),
    "python-slugify": ("python test.py --verbose", "unittest"),
    "tornado": ("python -m tornado.test --verbose", "unittest"),
}
# These run only the files that hold the listed tests.
_LARGE_PROJECTS = (
    *("conan", "dask", "dvc", "modin", "monai", "moto", "mypy", "pandas"),
    *("scrapy", "sqlfluff", "sqlglot", "sunpy", "sympy"),
)


def is_smith_row(row: Row) -> bool:
    return "test_patch" not in row and bool(re.fullmatch(r".+__.+\.[0-9a-f]{8}\..+", row["instance_id"]))


def read_bug(row: Row) -> SweInstance:
    """Return how a row's tests run. Raise ValueError if it is not about Python code."""
    snapshot = row["instance_id"].rpartition(".")[0].lower()
    project = snapshot.partition("__")[2].rpartition(".")[0]
    changed = list_patched_files(row["patch"])
    if not any(path.endswith((".py", ".pyi")) for path in changed):
        raise ValueError("its patch changes no Python file, and only Python's test runners are supported")
    image = row.get("image_name", "")
    if "/" not in image:
        image = f"swebench/swesmith.x86_64.{snapshot.replace('__', '_1776_')}"

    failing_files = _find_test_files(read_test_names(row, "FAIL_TO_PASS"))
    all_files = sorted({*failing_files, *_find_test_files(read_test_names(row, "PASS_TO_PASS"))})
    command, log_format = _SPECIAL_RUNNERS.get(project, (_PYTEST, "verbose"))
    if project in _LARGE_PROJECTS:
        command += f" {shlex.join(all_files)}"
    script = "\n".join(
        [
            "#!/bin/bash",
            "set -xo pipefail",
            ACTIVATE,
            f"cd {REPOSITORY_FOLDER}",
            START_MARKER,
            command,
            END_MARKER,
            "",
        ]
    )

    def is_test(path: str) -> bool:
        """Return whether a file is only a test. A file with doctests must be neither hidden nor restored."""
        return path not in changed and (FileRoles("").is_test(path) or not path.endswith(".py"))

    return SweInstance(
        data_set="swe-smith",
        image=image,
        script=script,
        log_format=log_format,
        test_files=tuple(filter(is_test, all_files)),
        hidden_files=tuple(filter(is_test, failing_files)),
        patch_adds_bug=True,
    )


def _find_test_files(tests: list[str]) -> list[str]:
    """Return the files of tests that are named like pytest's `a/b.py::c`, or like unittest's `c (a.b.C)`."""
    files = set()
    for test in tests:
        unittest_name = re.search(r" \(([\w.]+?)\.[A-Z]", test)
        if "::" in test:
            files.add(test.partition("::")[0].removeprefix("../dev/"))
        elif unittest_name:
            files.add(unittest_name[1].replace("__main__", "test").replace(".", "/") + ".py")
    return sorted(files)
