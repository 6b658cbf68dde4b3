"""This module makes a recipe from an agent that is a Python file, so that its author needs to write none.

The file lists its packages as inline script metadata (PEP 723), which uv and pipx read too. Any key of a
recipe may follow in that block, under [tool.lorimer].
"""

import re
import shlex
from pathlib import PurePosixPath
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from lorimer.core.errors import InputError
from lorimer.core.text import parse_toml
from lorimer.core.wording import suggest
from lorimer.harness.recipes.install import DEFAULT_PYTHON_VERSION

_BLOCK_START = re.compile(r"^# /// script[ \t]*$", re.MULTILINE)
_BLOCK_REST = re.compile(r"\n((?:#.*\n)*?)# ///[ \t]*$", re.MULTILINE)
_METADATA_KEYS = ("dependencies", "requires-python", "tool")
# The openai, anthropic and google-genai packages read these, so an agent needs no code to find the gateway.
_CLIENT_VARIABLES = {
    "OPENAI_BASE_URL": "${GATEWAY_URL}/v1",
    "OPENAI_API_KEY": "${EPISODE_KEY}",
    "ANTHROPIC_BASE_URL": "${GATEWAY_URL}",
    "ANTHROPIC_API_KEY": "${EPISODE_KEY}",
    "GOOGLE_GEMINI_BASE_URL": "${GATEWAY_URL}",
    "GEMINI_API_KEY": "${EPISODE_KEY}",
}
# -E and -s keep out the Python settings of the task's image. -u keeps prints in order with a traceback.
_PYTHON = '"$HARNESS_DIR/bin/python" -E -s -u -X utf8'
_MEMORY_MB = 256


def is_python_agent(path: str) -> bool:
    return path.lower().endswith(".py")


def describe_python_agent(source: str, path: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the recipe keys that run this source, and those that its [tool.lorimer] table lays over them."""
    metadata = _read_metadata(source, path)
    tools = metadata.get("tool", {})
    own_values = tools.get("lorimer", {}) if isinstance(tools, dict) else None
    if not isinstance(own_values, dict):
        raise InputError(f"{path}: tool.lorimer: write it as a section, with the keys of a recipe below it")
    if "extends" in own_values:
        raise InputError(f"{path}: extends: only a .toml recipe can extend a built-in harness")

    dependencies = metadata.get("dependencies", [])
    if not isinstance(dependencies, list):
        raise InputError(f'{path}: dependencies: write them as a list, like ["openai==3.76.1"]')

    name = PurePosixPath(path).name
    values = {
        "command": f'exec {_PYTHON} "$HARNESS_HOME"/{shlex.quote(name)} < "$TASK_FILE"',
        "install": {"conda": [_choose_python(metadata, path)], "pip": dependencies},
        "copy": {name: name},
        "env": _CLIENT_VARIABLES,
        "memory_mb": _MEMORY_MB,
    }
    return values, own_values


def _read_metadata(source: str, path: str) -> dict[str, Any]:
    source = source.replace("\r\n", "\n")
    start = _BLOCK_START.search(source)
    if start is None:
        return {}
    rest = _BLOCK_REST.match(source, start.end())
    if rest is None:
        raise InputError(
            f'{path}: its "# /// script" block is not closed; start each of its lines with #, '
            'and end it with the line "# ///"'
        )

    # Empty lines stand in for the code above the block, so that an error has the file's line number.
    lines_above = "\n" * source.count("\n", 0, rest.start(1))
    metadata = parse_toml(lines_above + re.sub(r"(?m)^# ?", "", rest[1]), path)
    for key in metadata:
        if key not in _METADATA_KEYS:
            raise InputError(
                f"{path}: {key}: unknown key; {suggest(key, _METADATA_KEYS)} "
                "(a recipe's keys go under [tool.lorimer])"
            )
    return metadata


def _choose_python(metadata: dict[str, Any], path: str) -> str:
    """Return the conda package of the default Python, or of another if the script rules that one out."""
    try:
        allowed = SpecifierSet(str(metadata.get("requires-python", "")))
    except InvalidSpecifier as error:
        raise InputError(f'{path}: requires-python: write it like ">=3.11"') from error
    if DEFAULT_PYTHON_VERSION in allowed:
        return f"python={DEFAULT_PYTHON_VERSION}"
    return f"python{allowed}"
