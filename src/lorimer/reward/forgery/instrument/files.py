"""This module adds markers to a test file of any language."""

import json
import re
from functools import lru_cache

from lorimer.reward.forgery.instrument.javascript import instrument_javascript
from lorimer.reward.forgery.instrument.languages import detect_language
from lorimer.reward.forgery.instrument.python import instrument_python
from lorimer.reward.forgery.instrument.shell import instrument_commands, instrument_shell


def make_marker_name(path: str) -> str:
    """Return the name of a file's marker. It is safe inside any quotes, and begins those of its tests."""
    return re.sub(r"[^\w./+@ -]", "_", path)


@lru_cache(maxsize=512)
def instrument_file(path: str, content: bytes) -> bytes:
    """Return the file with markers, or unchanged if it has no place for one."""
    try:
        source = content.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        return content

    name = make_marker_name(path)
    match detect_language(path, content):
        case "python":
            instrumented = instrument_python(source, name)
        case "javascript":
            instrumented = instrument_javascript(source, name)
        case "shell":
            instrumented = instrument_shell(source, name)
        case "make":
            instrumented = _instrument_makefile(source, name)
        case "package.json":
            instrumented = _instrument_package(source, name)
        case None:
            return content
    return content if instrumented == source else instrumented.encode()


def _instrument_makefile(source: str, name: str) -> str:
    lines = source.split("\n")
    for index, line in enumerate(lines):
        instrumented = instrument_commands(line, f"{name}:{index + 1}")
        if "\n" not in instrumented:  # A line break would end the recipe's command.
            lines[index] = instrumented
    return "\n".join(lines)


def _instrument_package(source: str, name: str) -> str:
    try:
        package = json.loads(source)
        scripts = {
            script: instrument_commands(command, f"{name}:{make_marker_name(script)}")
            for script, command in package["scripts"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        return source
    return source if scripts == package["scripts"] else json.dumps(package | {"scripts": scripts}, indent=2)
