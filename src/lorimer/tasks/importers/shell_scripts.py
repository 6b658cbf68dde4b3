"""This module builds the solve.sh and test.sh of a task that is made from a repository."""

import base64
import re
from collections.abc import Sequence
from pathlib import Path

_HERE = Path(__file__).parent
# The warm start types an oracle as one command, and a sandbox takes none over 100,000 bytes.
MAX_PATCH_BYTES = 64_000


def build_patch_script(patch: bytes, folder: str, options: str = "") -> str:
    """Return a solve.sh that contains a patch, and applies it in a folder with one command."""
    apply = f"git apply --whitespace=nowarn {options}".rstrip()
    text = patch.decode(errors="replace")
    if text.encode() != patch or re.search(r"[\r\0]", text):
        # A script is read as text, which would change these bytes.
        encoded = base64.encodebytes(patch).decode()
        return f"#!/bin/bash\ncd {folder} && base64 -d <<'END' | {apply}\n{encoded}END\n"
    return f"#!/bin/bash\ncd {folder} && {apply} {build_here_document(text)}\n"


def build_here_document(text: str) -> str:
    """Return the shell redirection that gives this text, unchanged, to a command's standard input."""
    end_marker = "END"
    while end_marker in text.split("\n"):
        end_marker += "_"
    lines = text.removesuffix("\n")
    return f"<<'{end_marker}'\n{lines}\n{end_marker}"


def build_test_script(settings: Sequence[str], body: Path) -> str:
    """Return a test.sh that starts with the lines `settings`, and gives a reward of 1 if `main` succeeds.

    `body` defines that shell function, and sets `own_file` to a file that only the task's sandbox has.
    """
    files = [_HERE / "leftovers.sh", body, _HERE / "reward.sh"]
    return "\n".join(["#!/bin/bash", *settings, "", *(file.read_text(encoding="utf-8") for file in files)])
