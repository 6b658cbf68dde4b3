"""Where a mined task's tests run: in a container, or among the host's programs."""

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
_IMAGES = {
    "pyproject.toml": "python:3.12-bookworm",
    "setup.py": "python:3.12-bookworm",
    "package.json": "node:22-bookworm",
    "go.mod": "golang:1-bookworm",
    "Cargo.toml": "rust:1-bookworm",
}
_OTHER_IMAGE = "python:3.12-bookworm"
_INSTALL_GIT = "apt-get update && apt-get install -y --no-install-recommends git"
# Only what the command made stays. The tree that it saw is an older one than the task's.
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
    """`packages` are files from this machine, with their paths from the sandbox's root."""

    image: str
    is_container: bool = False
    setup_command: str | None = None
    packages: list[TreeFile] = field(default_factory=list)
    package_names: list[str] = field(default_factory=list)

    @property
    def package_folders(self) -> list[str]:
        folders = (PYTHON_FOLDER, NODE_FOLDER)
        return [one for one in folders if any(file.path.startswith(f"{one}/") for file in self.packages)]

    def dockerfile(self) -> str:
        """The task's own tree comes last, so all tasks with the same dependencies share one build."""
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
    if image and not re.fullmatch(r"\w[\w./:@-]*", image):
        raise InputError(f"--image: {image!r} is not the name of an image")
    return MinedEnvironment(image or _usual_image(history), is_container=True, setup_command=setup_command)


def build_host_environment(
    history: History, test_command: str, packages: Sequence[str], scratch: Path
) -> MinedEnvironment:
    """Gather what the tests need from outside /usr in the empty folder `scratch`."""
    tree = history.tree(history.head)

    def text_of(name: str) -> str:
        return decode(history.read([tree[name]])[0])

    image = _usual_image(history)
    names = []
    if packages or re.search(r"\b(pytest|python[\d.]*)\b", test_command):
        declaring = [name for name in tree if name in PROJECT_FILES or REQUIREMENTS_FILE.fullmatch(name)]
        # An environment's Python runs outside the sandbox, so the repository must not have brought it.
        tracked = {path.partition("/")[0] for path in tree}
        environments = [history.folder.resolve() / name for name in (".venv", "venv") if name not in tracked]
        texts = {name: text_of(name) for name in declaring}
        names += host_packages.copy_python_packages(texts, packages, environments, scratch)
        image = f"python:{host_packages.system_python().version}-bookworm"
    elif "package.json" in tree and (history.folder / NODE_FOLDER).is_dir():
        host_packages.copy_node_modules(text_of("package.json"), history.folder, scratch)
        names.append(NODE_FOLDER)
    return MinedEnvironment(image, packages=host_packages.files_below(scratch), package_names=names)


def _usual_image(history: History) -> str:
    tree = history.tree(history.head)
    return next((image for name, image in _IMAGES.items() if name in tree), _OTHER_IMAGE)
