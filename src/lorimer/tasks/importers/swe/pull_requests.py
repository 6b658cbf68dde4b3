"""This module reads SWE-bench, SWE-Gym and SWE-rebench, where each row is a pull request with an image."""

import re
import shlex
from dataclasses import dataclass

from lorimer.tasks.importers.rows import Row
from lorimer.tasks.importers.shell_scripts import build_here_document
from lorimer.tasks.importers.swe.instance import (
    ACTIVATE,
    END_MARKER,
    REPOSITORY_FOLDER,
    START_MARKER,
    SweInstance,
    list_patched_files,
    read_json_column,
)

_INSTALL = "python -m pip install --no-deps -e ."
_DATA_SUFFIXES = (".json", ".png", "csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")


@dataclass(frozen=True)
class _TestSetup:
    """A _TestSetup says how a repository's tests run, for rows that do not say so themselves."""

    command: str = "pytest -rA"
    log_format: str = "summary"
    setup: str = ""
    """Commands that run first, and rebuild what the agent may have changed."""


_SWE_BENCH = {
    "astropy/astropy": _TestSetup(log_format="whole-names", setup=_INSTALL),
    "django/django": _TestSetup(
        "./tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1",
        "unittest",
        f"export LANG=C.UTF-8 LC_ALL=C.UTF-8 PYTHONIOENCODING=utf8\n{_INSTALL}",
    ),
    "marshmallow-code/marshmallow": _TestSetup(),
    "matplotlib/matplotlib": _TestSetup(log_format="matplotlib", setup=_INSTALL),
    "mwaskom/seaborn": _TestSetup("pytest --no-header -rA", "seaborn"),
    "pallets/flask": _TestSetup(),
    "psf/requests": _TestSetup(log_format="short-paths", setup="python -m pip install --no-deps ."),
    "pvlib/pvlib-python": _TestSetup(),
    "pydata/xarray": _TestSetup(),
    "pydicom/pydicom": _TestSetup(log_format="short-paths"),
    "pylint-dev/astroid": _TestSetup(),
    "pylint-dev/pylint": _TestSetup(log_format="short-paths"),
    "pytest-dev/pytest": _TestSetup(),
    "pyvista/pyvista": _TestSetup(),
    "scikit-learn/scikit-learn": _TestSetup(log_format="whole-names", setup=f"{_INSTALL} --no-use-pep517"),
    "sphinx-doc/sphinx": _TestSetup("tox --current-env -epy39 -v --", "whole-names"),
    "sqlfluff/sqlfluff": _TestSetup(),
    "sympy/sympy": _TestSetup(
        "PYTHONWARNINGS='ignore::UserWarning,ignore::SyntaxWarning' bin/test -C --verbose", "sympy"
    ),
}
_SWE_GYM = {
    "bokeh/bokeh": _TestSetup("pytest -rA -n0"),
    "conan-io/conan": _TestSetup("pytest -n0 -rA", setup='export PYTHONPATH="${PYTHONPATH:-}:$PWD"'),
    "dask/dask": _TestSetup("pytest -n0 -rA --color=no"),
    "facebookresearch/hydra": _TestSetup("pytest -rA --tb=long"),
    "getmoto/moto": _TestSetup("pytest -n0 -rA"),
    "iterative/dvc": _TestSetup(),
    "modin-project/modin": _TestSetup("pytest -n0 -rA"),
    "pandas-dev/pandas": _TestSetup("pytest -rA --tb=long", setup=_INSTALL),
    "project-monai/monai": _TestSetup(),
    "pydantic/pydantic": _TestSetup(
        "pytest -rA --tb=short -vv -o console_output_style=classic --no-header", "first-words"
    ),
    "python/mypy": _TestSetup("pytest -n0 -rA -k"),
}
_PARSERS_BY_LOG_FORMAT = {
    "summary": "pytest astroid flask marshmallow pvlib pyvista sqlfluff xarray",
    "short-paths": "pytest_options pydicom pylint requests",
    "whole-names": "pytest_v2 astropy scikit sphinx",
    "unittest": "django",
    "matplotlib": "matplotlib",
    "seaborn": "seaborn",
    "sympy": "sympy",
}


def read_pull_request(row: Row) -> SweInstance:
    """Return how a row's tests run. Raise ValueError if its repository or log parser is not supported."""
    repository = row["repo"].lower()
    test_files = tuple(list_patched_files(row["test_patch"]))
    if "install_config" in row:
        return _read_rebench_row(row, test_files)

    if repository in _SWE_GYM:
        data_set = "swe-gym"
        default_image = f"xingyaoww/sweb.eval.x86_64.{row['instance_id'].replace('__', '_s_')}"
    else:
        data_set = "swe-bench"
        default_image = f"swebench/sweb.eval.x86_64.{row['instance_id'].replace('__', '_1776_')}"
    # Some editions name an image that exists only where they were made.
    image = row["image"] if "/" in row.get("image", "") else f"{default_image.lower()}:latest"

    if "eval_script" in row:
        if row.get("eval_type", "pass_and_fail") != "pass_and_fail":
            raise ValueError(f"it is graded as {row['eval_type']}, which is not supported")
        return SweInstance(
            data_set, image, row["eval_script"], _find_log_format(row["log_parser"]), test_files
        )

    project = (_SWE_BENCH | _SWE_GYM).get(repository)
    if project is None:
        raise ValueError(
            f"it has no eval_script or install_config, and {row['repo']} is not a known repository"
        )
    script = _build_script(row, project.setup, _build_test_command(row, project))
    return SweInstance(data_set, image, script, project.log_format, test_files)


def _read_rebench_row(row: Row, test_files: tuple[str, ...]) -> SweInstance:
    settings = read_json_column(row, "install_config")
    if not isinstance(settings["test_cmd"], str):
        raise ValueError("it is a row of SWE-rebench V2, which is not supported")
    image = row.get("docker_image") or row.get("image_name")
    if not image:
        raise ValueError("it has no docker_image: SWE-rebench publishes images for only some of its rows")

    setup = ["export LANG=C.UTF-8 LC_ALL=C.UTF-8", *(settings.get("eval_commands") or ())]
    setup.append(settings.get("install") or "")
    script = _build_script(
        row, "\n".join(setup), f"{settings['test_cmd']} {shlex.join(_list_test_arguments(row))}"
    )
    log_format = _find_log_format(settings.get("log_parser") or "parse_log_pytest")
    # Its lists were made by an older parser, which cut each name at the first space.
    if log_format == "whole-names":
        log_format = "first-words"
    return SweInstance("swe-rebench", image, script, log_format, test_files)


def _find_log_format(parser: str) -> str:
    for log_format, parsers in _PARSERS_BY_LOG_FORMAT.items():
        if parser.removeprefix("parse_log_") in parsers.split():
            return log_format
    raise ValueError(f"its log parser {parser} is not supported: only Python's test runners are")


def _build_test_command(row: Row, project: _TestSetup) -> str:
    command = project.command
    version = str(row.get("version"))
    if row["repo"] == "python/mypy":
        cases = re.findall(r"\[case ([^\]]+)\]", row["test_patch"])
        return f"{command} {shlex.quote(' or '.join(cases))}"
    if row["repo"] == "django/django" and version == "1.9":
        command = "./tests/runtests.py --verbosity 2"
    if row["repo"] == "astropy/astropy" and version.startswith(("0.", "1.")):
        command += " -vv -o console_output_style=classic --tb=no"
    return f"{command} {shlex.join(_list_test_arguments(row))}".rstrip()


def _list_test_arguments(row: Row) -> list[str]:
    """Return the test files of the row's test patch, as its test command wants them named."""
    removed = re.findall(r"^diff --git a/.* b/(.*)\ndeleted file", row["test_patch"], re.M)
    paths = [
        path
        for path in list_patched_files(row["test_patch"])
        if not (path.endswith(_DATA_SUFFIXES) or path in removed)
    ]
    if row["repo"] == "django/django":
        return [path.removesuffix(".py").removeprefix("tests/").replace("/", ".") for path in paths]
    return paths


def _build_script(row: Row, setup: str, command: str) -> str:
    """Return a script that applies the row's test patch to the original test files, and runs the tests."""
    patch = row["test_patch"]
    lines = ["#!/bin/bash", "set -xo pipefail", ACTIVATE, f"cd {REPOSITORY_FOLDER}", setup]
    existing = re.findall(r"^--- a/(.*?)\t?\r?$", patch, re.M)
    if existing:
        lines.append(f"git checkout {shlex.join([row['base_commit'], '--', *existing])}")
    lines += [f"git apply -v - {build_here_document(patch)}", START_MARKER, command, END_MARKER]
    return "\n".join(filter(None, lines)) + "\n"
