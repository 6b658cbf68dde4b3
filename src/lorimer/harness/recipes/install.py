"""This module installs a recipe's programs into a cache, once. Sandboxes see the result read-only.

Node and Python come from conda-forge, so the machine needs neither, nor any particular version of them.
"""

import asyncio
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Annotated, Self

from filelock import FileLock
from pydantic import Field, model_validator

from lorimer.core.errors import InputError, LorimerError, first_line
from lorimer.core.section import must_match
from lorimer.harness.placeholders import StrictTable
from lorimer.sandbox.protocol import PROGRAMS_MOUNT
from lorimer.store.locations import read_file

_CACHE_FORMAT = "1"
_DEFAULT_NODE = "nodejs=24"
DEFAULT_PYTHON_VERSION = "3.12"
_MAX_SHOWN_CHARACTERS = 2000

_Package = Annotated[str, must_match(r"[^-\s\x00][^\x00]*", "a package")]


class Wheel(StrictTable):
    """This is a wheel file beside a recipe, with the hash that it had when the recipe was read."""

    location: str
    sha256: str

    @property
    def name(self) -> str:
        return PurePosixPath(self.location).name


class Install(StrictTable):
    """This is a recipe's [install] table: either packages, or an `image` with the programs at `path`."""

    conda: list[_Package] = Field(default_factory=list)
    npm: list[_Package] = Field(default_factory=list)
    pip: list[_Package] = Field(default_factory=list)
    wheels: list[Wheel] = Field(default_factory=list)
    image: Annotated[str, must_match(r"\w[\w./:@-]*", "an image's name")] | None = None
    path: Annotated[str, must_match(r"(/[\w.+-]+)+", "an absolute path")] = "/programs"

    @property
    def packages(self) -> list[str]:
        return [*self.conda, *self.npm, *self.pip, *(wheel.name for wheel in self.wheels)]

    @property
    def digest(self) -> str:
        """A hash of what is installed, which tags the harness's image."""
        content = self.portable().model_dump_json(exclude_defaults=True)
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def portable(self) -> "Install":
        """Return a copy without the wheels' folders, so that it is the same on any machine."""
        wheels = [wheel.model_copy(update={"location": wheel.name}) for wheel in self.wheels]
        return self.model_copy(update={"wheels": wheels})

    @model_validator(mode="after")
    def _check_image_or_packages(self) -> Self:
        if self.image and self.packages:
            raise ValueError("it is an image or packages, not both")
        return self


def ensure_installed(install: Install, say: Callable[[str], None] = lambda text: None) -> Path | None:
    """Install these programs unless they are cached. Return their folder, or None if there are none."""
    if not (install.packages or install.image):
        return None
    identity = f"{platform.machine()} {install.portable().model_dump_json(exclude_defaults=True)}"
    digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
    prefix = get_cache_folder() / f"harnesses-{_CACHE_FORMAT}" / digest
    done_marker = prefix / "lorimer-install.json"
    if done_marker.exists():
        return prefix

    # Whatever the umask, the sandbox's user must be able to reach the programs.
    for folder in reversed(prefix.parents):
        if not folder.exists():
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)

    with FileLock(prefix.with_suffix(".lock")):
        if done_marker.exists():  # Another process has installed them meanwhile.
            return prefix
        say(f"installing {install.image or ', '.join(install.packages)} into {prefix}")
        shutil.rmtree(prefix, ignore_errors=True)
        if install.image:
            _copy_from_image(install, prefix)
        else:
            _install_packages(install, prefix)
        done_marker.write_text(install.model_dump_json())
    return prefix


def get_cache_folder() -> Path:
    """Return Lorimer's cache. Root's is outside its home, because root's sandboxes run as nobody."""
    configured = os.environ.get("LORIMER_CACHE")
    if configured:
        return Path(configured).expanduser().resolve()
    if os.geteuid() == 0:
        return Path("/var/cache/lorimer")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "lorimer"


def fetch_wheel(wheel: Wheel, folder: Path) -> Path:
    """Copy a wheel into a folder and return its path there. Raise InputError if it has changed."""
    data = read_file(wheel.location)
    if hashlib.sha256(data).hexdigest() != wheel.sha256:
        raise InputError(f"{wheel.location} has changed since its recipe was read")
    path = folder / wheel.name
    path.write_bytes(data)
    return path


def _install_packages(install: Install, prefix: Path) -> None:
    conda_packages = [*install.conda, *_list_missing_runtimes(install)]
    # This runs in another thread, because the caller's may have an event loop running.
    with ThreadPoolExecutor(1) as executor:
        executor.submit(asyncio.run, _install_from_conda_forge(conda_packages, prefix)).result()

    if install.npm:
        npm = ["npm", "install", "--global", "--prefix", str(prefix), "--no-audit", "--no-fund"]
        _run_installer("npm", prefix, [*npm, *install.npm])
    if install.pip or install.wheels:
        pip = ["python", "-I", "-m", "pip", "install", "--quiet", "--no-user", "--no-compile"]
        with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
            wheels = [str(fetch_wheel(wheel, Path(scratch))) for wheel in install.wheels]
            _run_installer("pip", prefix, [*pip, *install.pip, *wheels])

    _compile_bytecode(prefix)
    _point_scripts_at_mount(prefix)
    _make_world_readable(prefix)


def _list_missing_runtimes(install: Install) -> list[str]:
    """Return the conda packages that the npm and pip packages need, unless the recipe has chosen them."""
    conda_names = {re.split(r"[^\w.-]", package)[0] for package in install.conda}
    runtimes = []
    if install.npm and "nodejs" not in conda_names:
        runtimes.append(_DEFAULT_NODE)
    if install.pip or install.wheels:
        runtimes.append("pip")
        if "python" not in conda_names:
            runtimes.append(f"python={DEFAULT_PYTHON_VERSION}")
    return runtimes


async def _install_from_conda_forge(packages: list[str], prefix: Path) -> None:
    import rattler

    channel = os.environ.get("LORIMER_CONDA_CHANNEL") or "conda-forge"
    try:
        records = await rattler.solve([channel], packages, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, show_progress=False)
    except Exception as error:  # rattler's errors share no base class.
        raise InputError(f"{channel} did not provide {', '.join(packages)}: {first_line(error)}") from error


def _run_installer(installer: str, prefix: Path, command: list[str]) -> None:
    """Run a program of the prefix in the user's environment, which may name a mirror, proxy or registry."""
    program, *arguments = command
    search_path = f"{prefix / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    result = subprocess.run(
        [prefix / "bin" / program, *arguments],
        env=os.environ | {"PATH": search_path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    if result.returncode:
        output = result.stdout.decode(errors="replace").strip()[-_MAX_SHOWN_CHARACTERS:]
        raise LorimerError(f"{installer} could not install a harness. Its last output:\n{output}")


def _compile_bytecode(prefix: Path) -> None:
    """Compile the Python modules now, because an episode cannot write their bytecode, and would redo it.

    Ordinary bytecode counts only while its source keeps its time of change, which a copy into a pod does not.
    """
    python = prefix / "bin" / "python"
    if not python.exists():
        return
    libraries = {folder.resolve() for folder in prefix.glob("lib/python3*")}
    options = ["-qq", "-f", "-j0", "--invalidation-mode=unchecked-hash"]
    # Packages ship templates and test data that do not compile, so the exit code says nothing.
    subprocess.run([python, "-I", "-m", "compileall", *options, *libraries], capture_output=True, check=False)


def _point_scripts_at_mount(prefix: Path) -> None:
    """Replace the interpreter's path, which installers write at the top of a script, with the sandbox's."""
    for script in (prefix / "bin").glob("*"):
        if not script.is_file() or script.is_symlink():
            continue
        with script.open("rb") as file:
            start = file.read(512)
        if start.startswith(b"#!") and bytes(prefix) in start:
            contents = script.read_bytes().replace(bytes(prefix), PROGRAMS_MOUNT.encode())
            script.unlink()  # It may be a hard link into the package cache.
            script.write_bytes(contents)
            script.chmod(0o755)


def _copy_from_image(install: Install, prefix: Path) -> None:
    runtime = next(filter(shutil.which, ("podman", "docker")), None)
    if runtime is None:
        raise InputError(f"taking a harness from {install.image} needs Podman or Docker")

    container = _run_container_command(runtime, "create", "--", str(install.image), "true")
    try:
        prefix.mkdir()
        _run_container_command(runtime, "cp", f"{container}:{install.path}/.", str(prefix))
    finally:
        _run_container_command(runtime, "rm", "--volumes", container)
    _make_world_readable(prefix)


def _run_container_command(runtime: str, subcommand: str, *arguments: str) -> str:
    result = subprocess.run(
        [runtime, subcommand, *arguments], capture_output=True, text=True, errors="replace", check=False
    )
    if result.returncode:
        output = result.stderr.strip()[-_MAX_SHOWN_CHARACTERS:]
        raise InputError(f"install.image: {runtime} {subcommand} failed: {output}")
    return result.stdout.strip()


def _make_world_readable(prefix: Path) -> None:
    subprocess.run(["chmod", "-R", "go+rX", prefix], check=True)


if __name__ == "__main__":  # images/harness.Dockerfile runs this.
    _install_packages(Install.model_validate_json(sys.argv[1]), Path(sys.argv[2]))
