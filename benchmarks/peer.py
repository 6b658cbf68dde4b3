"""Installing a peer apart from the product."""

import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / ".bench"


def peer_python(name: str, *requirements: str, shared: bool = True) -> Path:
    """An environment of its own. A shared one also sees the product's, so that both use the same torch."""
    home = WORK / name
    python, stamp = home / "bin" / "python", home / "installed"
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
