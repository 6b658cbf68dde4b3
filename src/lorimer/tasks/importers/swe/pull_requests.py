"""SWE-bench, SWE-Gym and SWE-rebench: each row is a pull request, with an image of its own."""

import re
import shlex
from dataclasses import dataclass

from lorimer.tasks.importers.rows import Row
from lorimer.tasks.importers.shell_scripts import here_document
from lorimer.tasks.importers.swe.instance import (
    ACTIVATE,
    END,
    FOLDER,
    START,
    Instance,
    files_in,
    structure_in,
)

_INSTALL = "python -m pip install --no-deps -e ."
_NOT_TESTS = (".json", ".png", "csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")


@dataclass(frozen=True)
class _Project:
    """How a repository's tests are run, for rows that do not say. `setup` rebuilds what has changed."""

    command: str = "pytest -rA"
    log_format: str = "summary"
    setup: str = ""


_BENCH = {
    "astropy/astropy": _Project(log_format="whole-names", setup=_INSTALL),
    "django/django": _Project(
        "./tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1",
        "unittest",
        f"export LANG=C.UTF-8 LC_ALL=C.UTF-8 PYTHONIOENCODING=utf8\n{_INSTALL}",
    ),
    "marshmallow-code/marshmallow": _Project(),
    "matplotlib/matplotlib": _Project(log_format="matplotlib", setup=_INSTALL),
    "mwaskom/seaborn": _Project("pytest --no-header -rA", "seaborn"),
    "pallets/flask": _Project(),
    "psf/requests": _Project(log_format="short-paths", setup="python -m pip install --no-deps ."),
    "pvlib/pvlib-python": _Project(),
    "pydata/xarray": _Project(),
    "pydicom/pydicom": _Project(log_format="short-paths"),
    "pylint-dev/astroid": _Project(),
    "pylint-dev/pylint": _Project(log_format="short-paths"),
    "pytest-dev/pytest": _Project(),
    "pyvista/pyvista": _Project(),
    "scikit-learn/scikit-learn": _Project(log_format="whole-names", setup=f"{_INSTALL} --no-use-pep517"),
    "sphinx-doc/sphinx": _Project("tox --current-env -epy39 -v --", "whole-names"),
    "sqlfluff/sqlfluff": _Project(),
    "sympy/sympy": _Project(
        "PYTHONWARNINGS='ignore::UserWarning,ignore::SyntaxWarning' bin/test -C --verbose", "sympy"
    ),
}
_GYM = {
    "bokeh/bokeh": _Project("pytest -rA -n0"),
    "conan-io/conan": _Project("pytest -n0 -rA", setup='export PYTHONPATH="${PYTHONPATH:-}:$PWD"'),
    "dask/dask": _Project("pytest -n0 -rA --color=no"),
    "facebookresearch/hydra": _Project("pytest -rA --tb=long"),
    "getmoto/moto": _Project("pytest -n0 -rA"),
    "iterative/dvc": _Project(),
    "modin-project/modin": _Project("pytest -n0 -rA"),
    "pandas-dev/pandas": _Project("pytest -rA --tb=long", setup=_INSTALL),
    "project-monai/monai": _Project(),
    "pydantic/pydantic": _Project(
        "pytest -rA --tb=short -vv -o console_output_style=classic --no-header", "first-words"
    ),
    "python/mypy": _Project("pytest -n0 -rA -k"),
}
_FORMAT_OF_PARSER = {
    "summary": "pytest astroid flask marshmallow pvlib pyvista sqlfluff xarray",
    "short-paths": "pytest_options pydicom pylint requests",
    "whole-names": "pytest_v2 astropy scikit sphinx",
    "unittest": "django",
    "matplotlib": "matplotlib",
    "seaborn": "seaborn",
    "sympy": "sympy",
}


def read_pull_request(row: Row) -> Instance:
    repository = row["repo"].lower()
    test_files = tuple(files_in(row["test_patch"]))
    if "install_config" in row:
        return _rebench(row, test_files)
    if repository in _GYM:
        data_set = "swe-gym"
        usual_image = f"xingyaoww/sweb.eval.x86_64.{row['instance_id'].replace('__', '_s_')}"
    else:
        data_set = "swe-bench"
        usual_image = f"swebench/sweb.eval.x86_64.{row['instance_id'].replace('__', '_1776_')}"
    # Some editions name an image that exists only where they were made.
    image = row["image"] if "/" in row.get("image", "") else f"{usual_image.lower()}:latest"
    if "eval_script" in row:
        if row.get("eval_type", "pass_and_fail") != "pass_and_fail":
            raise ValueError(f"it is graded as {row['eval_type']}, which is not supported")
        return Instance(data_set, image, row["eval_script"], _format_of(row["log_parser"]), test_files)
    project = (_BENCH | _GYM).get(repository)
    if project is None:
        raise ValueError(
            f"it has no eval_script or install_config, and {row['repo']} is not a known repository"
        )
    script = _script(row, project.setup, _command_for(row, project))
    return Instance(data_set, image, script, project.log_format, test_files)


def _rebench(row: Row, test_files: tuple[str, ...]) -> Instance:
    settings = structure_in(row, "install_config")
    if not isinstance(settings["test_cmd"], str):
        raise ValueError("it is a row of SWE-rebench V2, which is not supported")
    image = row.get("docker_image") or row.get("image_name")
    if not image:
        raise ValueError("it has no docker_image: SWE-rebench publishes images for only some of its rows")
    setup = ["export LANG=C.UTF-8 LC_ALL=C.UTF-8", *(settings.get("eval_commands") or ())]
    setup.append(settings.get("install") or "")
    script = _script(row, "\n".join(setup), f"{settings['test_cmd']} {shlex.join(_test_arguments(row))}")
    log_format = _format_of(settings.get("log_parser") or "parse_log_pytest")
    # Its lists were made by an older parser, which cut each name at the first space.
    log_format = "first-words" if log_format == "whole-names" else log_format
    return Instance("swe-rebench", image, script, log_format, test_files)


def _format_of(parser: str) -> str:
    for log_format, parsers in _FORMAT_OF_PARSER.items():
        if parser.removeprefix("parse_log_") in parsers.split():
            return log_format
    raise ValueError(f"its log parser {parser} is not supported: only Python's test runners are")


def _command_for(row: Row, project: _Project) -> str:
    command = project.command
    version = str(row.get("version"))
    if row["repo"] == "python/mypy":
        cases = re.findall(r"\[case ([^\]]+)\]", row["test_patch"])
        return f"{command} {shlex.quote(' or '.join(cases))}"
    if row["repo"] == "django/django" and version == "1.9":
        command = "./tests/runtests.py --verbosity 2"
    if row["repo"] == "astropy/astropy" and version.startswith(("0.", "1.")):
        command += " -vv -o console_output_style=classic --tb=no"
    return f"{command} {shlex.join(_test_arguments(row))}".rstrip()


def _test_arguments(row: Row) -> list[str]:
    removed = re.findall(r"^diff --git a/.* b/(.*)\ndeleted file", row["test_patch"], re.M)
    paths = [
        path for path in files_in(row["test_patch"]) if not (path.endswith(_NOT_TESTS) or path in removed)
    ]
    if row["repo"] == "django/django":
        return [path.removesuffix(".py").removeprefix("tests/").replace("/", ".") for path in paths]
    return paths


def _script(row: Row, setup: str, command: str) -> str:
    patch = row["test_patch"]
    lines = ["#!/bin/bash", "set -xo pipefail", ACTIVATE, f"cd {FOLDER}", setup]
    if existing := re.findall(r"^--- a/(.*?)\t?\r?$", patch, re.M):
        lines.append(f"git checkout {shlex.join([row['base_commit'], '--', *existing])}")
    lines += [f"git apply -v - {here_document(patch)}", START, command, END]
    return "\n".join(filter(None, lines)) + "\n"
