"""This module installs another tool in an environment of its own, and runs each side of a comparison."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / ".bench"
TRL = "1.20.0"


def peer_python(name: str, *requirements: str, shared: bool = True) -> Path:
    """Return the Python of a new environment. A shared one also sees Lorimer's packages, such as torch."""
    home = WORK / name
    python = home / "bin" / "python"
    stamp = home / "installed"
    if not stamp.exists() or stamp.read_text() != " ".join(requirements):
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        if shared:
            packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
            ours = sysconfig.get_path("purelib")
            (packages / "lorimer.pth").write_text(f"import site; site.addsitedir({ours!r})\n")
        subprocess.run(
            [python, "-m", "pip", "install", "--quiet", *requirements], check=True, stdout=sys.stderr
        )
        stamp.write_text(" ".join(requirements))
    return python


def run_side(python: str | Path, module: str, *arguments: object) -> Any:
    """Run a module in a process of its own, and return the JSON on the last line of its output."""
    print(f"running {module} {' '.join(map(str, arguments))}", file=sys.stderr)
    command = [python, "-m", f"benchmarks.{module}", *map(str, arguments)]
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment).splitlines()[-1])


def print_result(name: str, peer: str, ours_s: float, peer_s: float) -> None:
    figures = {"ours_s": round(ours_s, 3), "peer_s": round(peer_s, 3), "speedup": round(peer_s / ours_s, 2)}
    print(json.dumps({"name": name, "peer": peer, **figures}))
