"""SWE-smith: each row is a bug, to be put into an image that all bugs of one repository share."""

import re
import shlex

from lorimer.tasks.importers.git.roles import FileRoles
from lorimer.tasks.importers.rows import Row
from lorimer.tasks.importers.swe.instance import ACTIVATE, END, FOLDER, START, Instance, files_in, tests_in

_PYTEST = "pytest --disable-warnings --color=no --tb=no --verbose"
# A command and a log format, for the repositories that differ from the usual.
_UNUSUAL = {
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
_LARGE = (
    *("conan", "dask", "dvc", "modin", "monai", "moto", "mypy", "pandas"),
    *("scrapy", "sqlfluff", "sqlglot", "sunpy", "sympy"),
)


def is_smith(row: Row) -> bool:
    return "test_patch" not in row and bool(re.fullmatch(r".+__.+\.[0-9a-f]{8}\..+", row["instance_id"]))


def read_bug(row: Row) -> Instance:
    snapshot = row["instance_id"].rpartition(".")[0].lower()
    project = snapshot.partition("__")[2].rpartition(".")[0]
    changed = files_in(row["patch"])
    if not any(path.endswith((".py", ".pyi")) for path in changed):
        raise ValueError("its patch changes no Python file, and only Python's test runners are supported")
    image = row.get("image_name", "")
    if "/" not in image:
        image = f"swebench/swesmith.x86_64.{snapshot.replace('__', '_1776_')}"

    failing_files = _files_of(tests_in(row, "FAIL_TO_PASS"))
    all_files = sorted({*failing_files, *_files_of(tests_in(row, "PASS_TO_PASS"))})
    command, log_format = _UNUSUAL.get(project, (_PYTEST, "verbose"))
    if project in _LARGE:
        command += f" {shlex.join(all_files)}"
    script = "\n".join(["#!/bin/bash", "set -xo pipefail", ACTIVATE, f"cd {FOLDER}", START, command, END, ""])

    def is_test(path: str) -> bool:
        """A doctest lies in the code itself, which must neither be hidden nor put back."""
        return path not in changed and (FileRoles("").is_test(path) or not path.endswith(".py"))

    return Instance(
        data_set="swe-smith",
        image=image,
        script=script,
        log_format=log_format,
        test_files=tuple(filter(is_test, all_files)),
        hidden_files=tuple(filter(is_test, failing_files)),
        patch_adds_bug=True,
    )


def _files_of(tests: list[str]) -> list[str]:
    """Return the files of tests that are named like pytest's `a/b.py::c`, or like unittest's `c (a.b.C)`."""
    files = set()
    for test in tests:
        if "::" in test:
            files.add(test.partition("::")[0].removeprefix("../dev/"))
        elif found := re.search(r" \(([\w.]+?)\.[A-Z]", test):
            files.add(found[1].replace("__main__", "test").replace(".", "/") + ".py")
    return sorted(files)
