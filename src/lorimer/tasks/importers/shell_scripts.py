"""Writing a patch as a solution that can be typed as one command."""

import base64
import re
from collections.abc import Sequence
from pathlib import Path

# The warm start types a solution as one command, and a sandbox takes none over 100,000 bytes.
MAX_PATCH_BYTES = 64_000


def applying(patch: bytes, folder: str, options: str = "") -> str:
    """Return a solve.sh that holds the patch, and applies it in that folder."""
    apply = f"git apply --whitespace=nowarn {options}".rstrip()
    text = patch.decode(errors="replace")
    if text.encode() != patch or re.search(r"[\r\0]", text):
        # A script is read as text, which would change these bytes.
        encoded = base64.encodebytes(patch).decode()
        return f"#!/bin/bash\ncd {folder} && base64 -d <<'END' | {apply}\n{encoded}END\n"
    return f"#!/bin/bash\ncd {folder} && {apply} {here_document(text)}\n"


def here_document(text: str) -> str:
    """Return the shell's words for giving this text to a command as it is."""
    end = "END"
    while end in text.split("\n"):
        end += "_"
    lines = text.removesuffix("\n")
    return f"<<'{end}'\n{lines}\n{end}"


_HERE = Path(__file__).parent


def grading_script(settings: Sequence[str], body: Path) -> str:
    """Return a script whose reward is 1 if the function `main` succeeds.

    `body` defines that function, and sets `own_file` to a file that only the task's sandbox has.
    """
    files = [_HERE / "leftovers.sh", body, _HERE / "reward.sh"]
    return "\n".join(["#!/bin/bash", *settings, "", *(file.read_text(encoding="utf-8") for file in files)])
