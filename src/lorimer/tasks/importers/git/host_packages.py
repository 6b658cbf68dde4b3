"""This module copies the packages that a repository's tests need, for tasks that run without a container.

Bubblewrap shows a task only the host's /usr, and pytest is usually in a virtual environment. So the packages
are copied into the tasks, which also keeps the tasks working after that environment has changed.
"""

import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from lorimer.core import input_limits
from lorimer.core.errors import InputError, first_line
from lorimer.core.text import parse_toml
from lorimer.core.wording import format_bytes
from lorimer.tasks.files.archives import LINK_MODE, TreeFile
from lorimer.tasks.files.contents import write_texts
from lorimer.tasks.files.listing import walk

PYTHON_FOLDER = "opt/python"
NODE_FOLDER = "node_modules"
REQUIREMENTS_FILE = re.compile(r"([\w-]*)requirements([\w/-]*)\.txt")
PROJECT_FILES = ("pyproject.toml", "setup.cfg", "setup.py")
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"

_DESCRIBE_PYTHON = "import json, sys; print(json.dumps(['%d.%d' % sys.version_info[:2], sys.path]))"
_NAME_IN_SETUP = {
    "setup.cfg": re.compile(r"^name\s*=\s*([\w.-]+)$", re.M),
    "setup.py": re.compile(r"""\bsetup\(.*?\bname\s*=\s*["']([\w.-]+)""", re.S),
}
_MAX_BYTES = 256 << 20
_NEEDED_GROUPS = ("", "test", "tests", "testing")
# The repository comes last, as after `pip install -e`, so that none of its files stands in for the runner.
_PYTHON_FILES = {
    "packages/sitecustomize.py": 'import sys\n\nsys.path += ["/app/src", "/app"]\n',
    "bin/python": '#!/bin/sh\nexec python3 "$@"\n',
    "bin/pytest": "#!/usr/bin/env python3\nimport sys\n\nimport pytest\n\nsys.exit(pytest.main())\n",
}
_USE_A_CONTAINER = "or use a container, with --image or --setup-command"


@dataclass(frozen=True)
class PythonInstallation:
    """A PythonInstallation is an interpreter on this machine, with its version and its import path."""

    program: str
    version: str
    path: list[str]

    @classmethod
    def inspect(cls, program: str) -> "PythonInstallation | None":
        """Ask an interpreter about itself. Return None if it does not run."""
        with suppress(OSError, subprocess.CalledProcessError):
            result = subprocess.run(
                [program, "-c", _DESCRIBE_PYTHON], cwd="/", capture_output=True, check=True
            )
            version, path = json.loads(result.stdout)
            return cls(program, version, [folder for folder in path if folder])
        return None

    def find(self, name: str) -> Distribution | None:
        return next(iter(Distribution.discover(name=name, path=self.path)), None)


def find_system_python() -> PythonInstallation:
    """Return the Python that a task sees under bubblewrap."""
    python = PythonInstallation.inspect(shutil.which("python3", path=SYSTEM_PATH) or "")
    if python is None:
        raise InputError(
            f"the sandbox has only the programs in /usr; install python3 there, {_USE_A_CONTAINER}"
        )
    return python


def copy_python_packages(
    texts: Mapping[str, str], named: Sequence[str], environments: Sequence[Path], root: Path
) -> list[str]:
    """Copy pytest, the named packages and the project's dependencies below `root`. Return their names.

    `texts` holds the project's files that declare its name and dependencies. `environments` are the project's
    own virtual environments, which are searched first.
    """
    system = find_system_python()
    try:
        required = [Requirement(name) for name in ("pytest", *named)]
    except InvalidRequirement as error:
        raise InputError(f"--package: {first_line(error)}") from error
    python = _find_python_with([requirement.name for requirement in required], environments)
    distributions = _find_with_dependencies([*required, *_read_declared_requirements(texts)], python)
    # An installed copy of the project itself would hold its later fixes.
    distributions.pop(canonicalize_name(_find_project_name(texts)), None)
    files = [file for distribution in distributions.values() for file in distribution.files or ()]
    _check_size(sum(file.size or 0 for file in files))

    folder = root / PYTHON_FOLDER
    for name, distribution in distributions.items():
        for file in distribution.files or ():
            is_compiled = ".cpython-" in file.name and file.suffix == ".so"
            if is_compiled and python.version != system.version:
                raise InputError(
                    f"{name} is compiled for Python {python.version}, and the sandbox has {system.version}; "
                    f"install it in an environment made by `{system.program} -m venv`, {_USE_A_CONTAINER}"
                )
            source = Path(str(file.locate()))
            if ".." not in file.parts and file.suffix != ".pyc" and source.is_file():
                (folder / "packages" / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, folder / "packages" / file)

    write_texts(folder, _PYTHON_FILES)
    for launcher in (folder / "bin").iterdir():
        launcher.chmod(0o755)
    return sorted(distributions)


def copy_node_modules(package_json: str, checkout: Path, root: Path) -> None:
    """Copy the checkout's node_modules below `root`, without any released copy of the project itself."""
    try:
        project = json.loads(package_json).get("name")
    except (ValueError, AttributeError) as error:
        raise InputError(f"the repository's package.json is not a JSON object: {error}") from error

    ignored_paths = ("/.cache", f"/{NODE_FOLDER}/{project}") if project else ("/.cache",)

    def find_ignored(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if f"{folder}/{name}".endswith(ignored_paths)]

    shutil.copytree(checkout / NODE_FOLDER, root / NODE_FOLDER, symlinks=True, ignore=find_ignored)


def list_tree_files(root: Path) -> list[TreeFile]:
    """Return the files and links below a folder, ready to be put into shared archives."""
    files = []
    for path in walk(root, input_limits.TASK_ENTRIES):
        status = path.lstat()
        if path.is_symlink() or path.is_file():
            mode = LINK_MODE if path.is_symlink() else status.st_mode
            files.append(TreeFile(path.relative_to(root).as_posix(), mode, status.st_size, str(path)))
    _check_size(sum(file.size for file in files))
    return files


def _check_size(size: int) -> None:
    if size > _MAX_BYTES:
        raise InputError(
            f"the packages that the tests need hold over {format_bytes(_MAX_BYTES)}, "
            "which is too much to copy "
            "into each sandbox; use a container, with --image or --setup-command"
        )


def read_files(files: Sequence[TreeFile]) -> list[bytes]:
    """Return the contents of files from `list_tree_files`. A link's content is its target."""
    paths = [Path(file.source) for file in files]
    return [bytes(path.readlink()) if path.is_symlink() else path.read_bytes() for path in paths]


def _find_python_with(names: Sequence[str], environments: Sequence[Path]) -> PythonInstallation:
    """Return the first Python that has these packages, in the order in which the user would reach for one."""
    pytest = shutil.which("pytest")
    programs = [
        *(str(folder / "bin/python") for folder in environments),
        str(Path(pytest).resolve().with_name("python3")) if pytest else "",
        shutil.which("python3") or "",
        sys.executable,
    ]
    for python in map(PythonInstallation.inspect, filter(None, programs)):
        if python and all(python.find(name) for name in names):
            return python
    wanted = " ".join(names)
    raise InputError(
        f"no Python environment here has {wanted}; type `pip install {wanted}`, {_USE_A_CONTAINER}"
    )


def _parse_pyproject(texts: Mapping[str, str]) -> dict[str, Any]:
    return parse_toml(texts.get("pyproject.toml", ""), "the repository's pyproject.toml")


def _find_project_name(texts: Mapping[str, str]) -> str:
    values = _parse_pyproject(texts)
    names = [values.get("project", {}).get("name"), values.get("tool", {}).get("poetry", {}).get("name")]
    for file, pattern in _NAME_IN_SETUP.items():
        names += pattern.findall(texts.get(file, ""))
    return next(filter(None, names), "")


def _read_declared_requirements(texts: Mapping[str, str]) -> list[Requirement]:
    """Return the packages that the project declares for itself and for its tests."""
    values = _parse_pyproject(texts)
    project = values.get("project", {})
    groups = {
        "": project.get("dependencies", []),
        **project.get("optional-dependencies", {}),
        **values.get("dependency-groups", {}),
    }
    for name, text in texts.items():
        match = REQUIREMENTS_FILE.fullmatch(name)
        if match:
            group = "".join(match.groups()).strip("-_/")
            groups[group] = [*groups.get(group, []), *re.sub(r"#.*", "", text).splitlines()]

    requirements = []
    for group, lines in groups.items():
        # Groups for development also hold linters and the like, which the tests do not need.
        needed = [str(line) for line in lines if group in _NEEDED_GROUPS or str(line).startswith("pytest")]
        for line in needed:
            with suppress(InvalidRequirement):  # The line is an option of pip's, a path or another group.
                requirements.append(Requirement(line.strip()))
    return requirements


def _find_with_dependencies(
    requirements: Sequence[Requirement], python: PythonInstallation
) -> dict[str, Distribution]:
    """Return those of the packages that are installed, with all that they require."""
    distributions = {}
    pending = list(requirements)
    seen = set()
    while pending:
        requirement = pending.pop()
        distribution = python.find(requirement.name)
        if distribution and requirement not in seen:
            seen.add(requirement)
            distributions[str(canonicalize_name(requirement.name))] = distribution
            pending += _iter_requirements(distribution, requirement.extras, python)
    return distributions


def _iter_requirements(
    distribution: Distribution, extras: set[str], python: PythonInstallation
) -> Iterator[Requirement]:
    for requirement in map(Requirement, distribution.requires or ()):
        marker_environments = [{"python_version": python.version, "extra": extra} for extra in ("", *extras)]
        if requirement.marker is None or any(map(requirement.marker.evaluate, marker_environments)):
            yield requirement
