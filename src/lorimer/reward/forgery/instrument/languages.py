"""This module tells a test file's language, and holds what the instrumenters of all languages share."""

import json
import re
from pathlib import PurePosixPath
from typing import Any, Literal

Language = Literal["python", "javascript", "shell", "make", "package.json"]

# In the sandbox, this folder holds the runtimes that markers call.
RUNTIME_FOLDER = "/tests/.lorimer"
REWARD_FILE_NAME = re.compile(r"(?<![\w.-])reward\.(?:txt|json)\b|(?<=/)reward\.\*")
MAKEFILES = ("GNUmakefile", "makefile", "Makefile")

_SUFFIXES: dict[str, Language] = {
    ".py": "python",
    ".js": "javascript",
    ".cjs": "javascript",
    ".mjs": "javascript",
    ".sh": "shell",
    ".bash": "shell",
    ".mk": "make",
}
_INTERPRETERS: dict[str, Language] = {
    "python": "python",
    "node": "javascript",
    "sh": "shell",
    "bash": "shell",
}


def detect_language(path: str, content: bytes) -> Language | None:
    """Tell a file's language by its name, or else by its first line."""
    file = PurePosixPath(path)
    if file.name in MAKEFILES:
        return "make"
    if file.name == "package.json":
        return "package.json"
    if file.suffix in _SUFFIXES:
        return _SUFFIXES[file.suffix]

    shebang = re.match(rb"#![^\n]*\b(python|node|(?:ba)?sh)", content)
    return _INTERPRETERS[shebang[1].decode()] if shebang else None


def writes_reward(source: str) -> bool:
    """Tell whether a script writes the reward itself, so that leaving it early cannot pay."""
    without_docstrings = re.sub(r'(?s)""".*?"""', "", source)
    code = re.sub(r"(?<!\S)(#|//).*", "", without_docstrings)
    return REWARD_FILE_NAME.search(code) is not None


def parse_json_object(content: bytes) -> dict[str, Any]:
    """Parse a file such as package.json, which counts as empty if it holds no JSON object."""
    try:
        value = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
