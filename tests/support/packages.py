"""Other projects' packages, of which tests need a few files and none of the dependencies."""

import subprocess
import sys
from pathlib import Path

from filelock import FileLock

_HOME = Path(__file__).parents[2] / ".pytest_cache" / "packages"


def unpacked(requirement):
    target = _HOME / requirement
    if (target / "whole").exists():
        return target  # without the lock, which tests/vllm/offline.sh would not let it write
    with FileLock(f"{target}.lock"):
        if not (target / "whole").exists():
            options = ["--quiet", "--upgrade", "--no-deps", "--no-compile", "--ignore-requires-python"]
            subprocess.run(
                [sys.executable, "-m", "pip", "install", *options, "--target", target, requirement],
                check=True,
            )
            (target / "whole").touch()
    return target


def validate_atif(files):
    """Return what Harbor finds wrong. It wants over a hundred packages, but its validator only pydantic."""
    script = (
        "import sys; from harbor.utils.trajectory_validator import TrajectoryValidator as V; v = V()\n"
        "for file in sys.argv[1:]: v.validate(file) or print(file, v.get_errors())"
    )
    command = [sys.executable, "-c", script, *files]
    return subprocess.check_output(command, cwd=unpacked("harbor==0.26.0"), text=True)
