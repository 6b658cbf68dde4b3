"""This module prepares where a commit's tests run: in a container, or with the host's programs."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lorimer.core.errors import InputError
from lorimer.core.text import decode
from lorimer.tasks.files.archives import ARCHIVE_PATTERN, TreeFile
from lorimer.tasks.importers.git import host_packages
from lorimer.tasks.importers.git.history import History
from lorimer.tasks.importers.git.host_packages import (
    NODE_FOLDER,
    PROJECT_FILES,
    PYTHON_FOLDER,
    REQUIREMENTS_FILE,
)

# Each of these has git, which the oracle needs. Under bubblewrap, the host's programs stand in for the image.
_IMAGE_BY_MANIFEST = {
    "pyproject.toml": "python:3.12-bookworm",
    "setup.py": "python:3.12-bookworm",
    "package.json": "node:22-bookworm",
    "go.mod": "golang:1-bookworm",
    "Cargo.toml": "rust:1-bookworm",
}
_FALLBACK_IMAGE = "python:3.12-bookworm"
_INSTALL_GIT = "apt-get update && apt-get install -y --no-install-recommends git"
# Only the files that the set-up command creates are kept, because it runs in an older tree than the task's.
_SETUP = """set -e
find . ! -type d -print0 >/tmp/setup-files
bash -ec {command}
cd /app
xargs -0 rm -f </tmp/setup-files
rm /tmp/setup-files
find . -name site-packages -prune -o -name __pycache__ -prune -exec rm -rf {{}} +
find . -mindepth 1 -type d -empty -delete"""


@dataclass(frozen=True)
class MinedEnvironment:
    """A MinedEnvironment describes the image that all the tasks from one repository share."""

    image: str
    is_container: bool = False
    setup_command: str | None = None
    packages: list[TreeFile] = field(default_factory=list)
    """Files that are copied from this machine, with their paths from the sandbox's root."""
    package_names: list[str] = field(default_factory=list)

    @property
    def package_folders(self) -> list[str]:
        """Return the sandbox's folders that the copied packages go into."""
        folders = (PYTHON_FOLDER, NODE_FOLDER)
        return [
            folder for folder in folders if any(file.path.startswith(f"{folder}/") for file in self.packages)
        ]

    def build_dockerfile(self) -> str:
        """Return the Dockerfile. The task's tree comes last, so equal dependencies mean a shared build."""
        lines = [f"FROM {self.image}"]
        if self.is_container:
            lines += ["USER root", f"RUN command -v git || ({_INSTALL_GIT})"]
        if PYTHON_FOLDER in self.package_folders:
            lines.append(f"ENV PYTHONPATH=/{PYTHON_FOLDER}/packages PATH=/{PYTHON_FOLDER}/bin:$PATH")
        if NODE_FOLDER in self.package_folders:
            lines.append(f"ENV PATH=/{NODE_FOLDER}/.bin:$PATH")
        lines.append("WORKDIR /app")
        if self.setup_command:
            script = _SETUP.format(command=shlex.quote(self.setup_command))
            lines += [f"ADD setup/{ARCHIVE_PATTERN} /app/", f"RUN {json.dumps(['bash', '-c', script])}"]
        if self.packages:
            lines.append(f"ADD packages/{ARCHIVE_PATTERN} /")
        lines.append(f"ADD repository/{ARCHIVE_PATTERN} /app/")
        return "\n".join(lines) + "\n"


def build_container_environment(
    history: History, image: str | None, setup_command: str | None
) -> MinedEnvironment:
    """Return an environment for a container. Without `image`, the repository's files decide the image."""
    if image and not re.fullmatch(r"\w[\w./:@-]*", image):
        raise InputError(f"--image: {image!r} is not the name of an image")
    return MinedEnvironment(image or _choose_image(history), is_container=True, setup_command=setup_command)


def build_host_environment(
    history: History, test_command: str, packages: Sequence[str], scratch: Path
) -> MinedEnvironment:
    """Return an environment for bubblewrap. What the tests need from outside /usr is copied to `scratch`."""
    tree = history.read_tree(history.head)

    def read_text(name: str) -> str:
        return decode(history.read_files([tree[name]])[0])

    image = _choose_image(history)
    names = []
    if packages or re.search(r"\b(pytest|python[\d.]*)\b", test_command):
        manifests = [name for name in tree if name in PROJECT_FILES or REQUIREMENTS_FILE.fullmatch(name)]
        # An environment's Python runs outside the sandbox, so it must not be one that the repository tracks.
        tracked = {path.partition("/")[0] for path in tree}
        environments = [history.folder.resolve() / name for name in (".venv", "venv") if name not in tracked]
        texts = {name: read_text(name) for name in manifests}
        names += host_packages.copy_python_packages(texts, packages, environments, scratch)
        image = f"python:{host_packages.find_system_python().version}-bookworm"
    elif "package.json" in tree and (history.folder / NODE_FOLDER).is_dir():
        host_packages.copy_node_modules(read_text("package.json"), history.folder, scratch)
        names.append(NODE_FOLDER)
    return MinedEnvironment(image, packages=host_packages.list_tree_files(scratch), package_names=names)


def _choose_image(history: History) -> str:
    tree = history.read_tree(history.head)
    return next((image for name, image in _IMAGE_BY_MANIFEST.items() if name in tree), _FALLBACK_IMAGE)
