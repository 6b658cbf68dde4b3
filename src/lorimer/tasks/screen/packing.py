"""This module gets the screen's program into a sandbox, whose image has nothing of Lorimer's.

The program usually travels in a command's arguments, which every sandbox and every harness can pass on.
A verifier gets it as a file instead, so that the task stays whole without Lorimer.
"""

import base64
import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from shlex import join
from typing import Any, Literal

from lorimer.tasks.harbor.task_file import McpServer
from lorimer.tasks.screen.settings import Screen

SERVER_NAME = "screen"
# An oracle finds in this variable the command that plays its actions.
PLAY_VARIABLE = "PLAY_ACTIONS"
# Without the site's packages, Python starts sooner, and runs nothing that an agent has put there.
PYTHON = ("python3", "-I", "-S")

Entry = Literal["server", "play", "replay", "survey"]

_PROGRAM = Path(__file__).with_name("program")
# Each module imports only those before it.
_BROWSER_MODULES = ("actions", "programs", "page_script", "devtools", "browser", "session")
_DESKTOP_MODULES = ("actions", "programs", "desktop", "session")
# This loads the modules in their order, and calls `main` of the last.
_UNPACK_AND_RUN = """import binascii, json, sys, zlib
sources, settings = (json.loads(zlib.decompress(binascii.a2b_base64(text))) for text in sys.argv[1:])
sys.modules['screen'] = type(sys)('screen')
for name, source in sources.items():
    module = sys.modules['screen.' + name] = type(sys)('screen.' + name)
    module.__package__ = 'screen'
    exec(compile(source, name + '.py', 'exec'), vars(module))
module.main(settings)"""
_ARCHIVE_MAIN = """import json, sys
from screen.replay import main
main(json.loads(sys.argv[1]))
"""


def build_command(entry: Entry, screen: Screen, extra_settings: Mapping[str, Any] | None = None) -> list[str]:
    """Return the command that calls `main` of one of the program's modules, with a screen's settings."""
    settings = {**screen.model_dump(), **(extra_settings or {})}
    return [*PYTHON, "-c", _UNPACK_AND_RUN, _pack_sources(entry, bool(screen.url)), _pack(settings)]


def build_server(screen: Screen) -> McpServer:
    """Return the MCP server through which every harness acts on a screen."""
    program, *arguments = build_command("server", screen)
    return McpServer(name=SERVER_NAME, transport="stdio", command=program, args=tuple(arguments))


def build_oracle_variables(screen: Screen) -> dict[str, str]:
    return {PLAY_VARIABLE: join(build_command("play", screen))}


@cache
def build_replay_archive() -> bytes:
    """Return a zip file that Python can run. Its argument is a browser's settings, as JSON."""
    files = {f"screen/{name}.py": source for name, source in _read_sources("replay", True).items()}
    files["screen/__init__.py"] = ""
    files["__main__.py"] = _ARCHIVE_MAIN
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text)  # ZipInfo has a fixed date, so the bytes repeat.
    return buffer.getvalue()


def _read_sources(entry: Entry, is_browser: bool) -> dict[str, str]:
    names = [*(_BROWSER_MODULES if is_browser else _DESKTOP_MODULES), entry]
    return {name: (_PROGRAM / f"{name}.py").read_text(encoding="utf-8") for name in names}


@cache
def _pack_sources(entry: Entry, is_browser: bool) -> str:
    return _pack(_read_sources(entry, is_browser))


def _pack(value: object) -> str:
    """Return a value as base64, in which no harness finds a ${variable} to expand."""
    return base64.b64encode(zlib.compress(json.dumps(value).encode())).decode()
