"""This module tells whether the host has the packages that a task installs for its screen."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from lorimer.tasks.screen.program.browser import BROWSERS
from lorimer.tasks.screen.program.programs import LIBERATION_FOLDERS

# A sandbox sees only these of the host's folders of programs.
_SANDBOX_PATH = "/usr/local/bin:/usr/bin:/bin"
_PROGRAMS_BY_PACKAGE = {
    "python3": ("python3",),
    "chromium-headless-shell": BROWSERS,
    "chromium": ("chromium",),
    "xvfb": ("Xvfb",),
    "xdotool": ("xdotool",),
}


def host_has_screen_packages(packages: Iterable[str]) -> bool:
    """Return whether each of these packages is one that a screen needs, and that the host has."""
    return all(map(_host_has_package, packages))


def _host_has_package(package: str) -> bool:
    if package == "fonts-liberation":
        return any(Path(folder).is_dir() for folder in LIBERATION_FOLDERS)
    paths = [shutil.which(name, path=_SANDBOX_PATH) for name in _PROGRAMS_BY_PACKAGE.get(package, ())]
    # Google's Chrome is a link into /opt, which a sandbox does not see.
    return any(Path(path).resolve().is_relative_to("/usr") for path in paths if path)
