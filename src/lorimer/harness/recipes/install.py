"""Installing a recipe's programs into a cache, once. Sandboxes see the result read-only.

Node and Python come from conda-forge, so the machine needs neither, nor any particular version.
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
from pathlib import Path

from filelock import FileLock

from lorimer.core.errors import InputError, LorimerError, first_line
from lorimer.harness.recipes.recipe import Install, Wheel
from lorimer.sandbox.protocol import PROGRAMS_MOUNT
from lorimer.store.locations import read_file

_FORMAT = "1"
_DEFAULT_NODE, _DEFAULT_PYTHON = "nodejs=24", "python=3.12"
_SHOWN_CHARACTERS = 2000


def cache_folder() -> Path:
    """Root's sandboxes run as nobody, who cannot enter root's home."""
    if chosen := os.environ.get("LORIMER_CACHE"):
        return Path(chosen).expanduser().resolve()
    if os.geteuid() == 0:
        return Path("/var/cache/lorimer")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "lorimer"


def installed(wanted: Install, say: Callable[[str], None] = lambda text: None) -> Path | None:
    """The folder that holds these packages, or None if there are none."""
    if not (wanted.packages or wanted.image):
        return None
    identity = f"{platform.machine()} {wanted.portable().model_dump_json(exclude_defaults=True)}"
    home = cache_folder() / f"harnesses-{_FORMAT}" / hashlib.sha256(identity.encode()).hexdigest()[:16]
    stamp = home / "lorimer-install.json"
    if stamp.exists():
        return home
    for folder in reversed(home.parents):
        if not folder.exists():
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)
    with FileLock(home.with_suffix(".lock")):
        if not stamp.exists():
            say(f"installing {wanted.image or ', '.join(wanted.packages)} into {home}")
            shutil.rmtree(home, ignore_errors=True)
            (_copy_from_image if wanted.image else _install)(wanted, home)
            stamp.write_text(wanted.model_dump_json())
    return home


def _install(wanted: Install, home: Path) -> None:
    named = {re.split(r"[^\w.-]", package)[0] for package in wanted.conda}
    runtimes = [_DEFAULT_NODE] if wanted.npm and "nodejs" not in named else []
    if wanted.pip or wanted.wheels:
        runtimes += ["pip"] if "python" in named else ["pip", _DEFAULT_PYTHON]
    with ThreadPoolExecutor(1) as apart:  # the caller may have an event loop running
        apart.submit(asyncio.run, _from_conda_forge([*wanted.conda, *runtimes], home)).result()
    if wanted.npm:
        _run(
            "npm",
            home,
            "npm",
            "install",
            "--global",
            "--prefix",
            str(home),
            "--no-audit",
            "--no-fund",
            *wanted.npm,
        )
    if wanted.pip or wanted.wheels:
        with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
            wheels = [str(fetch_wheel(wheel, Path(scratch))) for wheel in wanted.wheels]
            _run(
                "pip",
                home,
                "python",
                "-I",
                "-m",
                "pip",
                "install",
                "--quiet",
                "--no-user",
                *wanted.pip,
                *wheels,
            )
    _point_scripts_at_mount(home)
    subprocess.run(["chmod", "-R", "go+rX", home], check=True)


def fetch_wheel(wheel: Wheel, folder: Path) -> Path:
    if hashlib.sha256(data := read_file(wheel.location)).hexdigest() != wheel.sha256:
        raise InputError(f"{wheel.location} has changed since its recipe was read")
    (file := folder / wheel.name).write_bytes(data)
    return file


def _copy_from_image(wanted: Install, home: Path) -> None:
    if (program := next(filter(shutil.which, ("podman", "docker")), None)) is None:
        raise InputError(f"taking a harness from {wanted.image} needs Podman or Docker")

    def ask(*words: str) -> str:
        result = subprocess.run(
            [program, *words], capture_output=True, text=True, errors="replace", check=False
        )
        if result.returncode:
            raise InputError(
                f"install.image: {program} {words[0]} failed: {result.stderr.strip()[-_SHOWN_CHARACTERS:]}"
            )
        return result.stdout.strip()

    container = ask("create", "--", str(wanted.image), "true")
    try:
        home.mkdir()
        ask("cp", f"{container}:{wanted.path}/.", str(home))
    finally:
        ask("rm", "--volumes", container)
    subprocess.run(["chmod", "-R", "go+rX", home], check=True)


async def _from_conda_forge(packages: list[str], home: Path) -> None:
    import rattler

    channel = os.environ.get("LORIMER_CONDA_CHANNEL") or "conda-forge"
    try:
        records = await rattler.solve([channel], packages, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, home, show_progress=False)
    except Exception as error:  # rattler's errors share no base class
        raise InputError(f"{channel} did not provide {', '.join(packages)}: {first_line(error)}") from error


def _run(installer: str, home: Path, program: str, *arguments: str) -> None:
    """With the user's environment, which may name a mirror, a proxy or a private registry."""
    result = subprocess.run(
        [home / "bin" / program, *arguments],
        env=os.environ | {"PATH": f"{home / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    if result.returncode:
        output = result.stdout.decode(errors="replace").strip()[-_SHOWN_CHARACTERS:]
        raise LorimerError(f"{installer} could not install a harness. Its last output:\n{output}")


def _point_scripts_at_mount(home: Path) -> None:
    """Installers write the interpreter's full path at the top of a script."""
    for script in (home / "bin").glob("*"):
        if script.is_file() and not script.is_symlink():
            with script.open("rb") as file:
                start = file.read(512)
            if start.startswith(b"#!") and bytes(home) in start:
                moved = script.read_bytes().replace(bytes(home), PROGRAMS_MOUNT.encode())
                script.unlink()  # it may be a hard link into the package cache
                script.write_bytes(moved)
                script.chmod(0o755)


if __name__ == "__main__":  # images/harness.Dockerfile
    _install(Install.model_validate_json(sys.argv[1]), Path(sys.argv[2]))
