import re
import subprocess
import sys
from pathlib import Path

from lorimer.cli.parser import build_parser

ROOT = Path(__file__).parents[2]


def list_commands(parser):
    """Yield the full name of each command that has no subcommands, like `lorimer tasks check`."""
    groups = [action.choices for action in parser._actions if isinstance(action.choices, dict)]
    if not groups:
        yield parser.prog
    for group in groups:
        for subcommand in group.values():
            yield from list_commands(subcommand)


def test_help_imports_no_heavy_library():
    script = """
import atexit, sys
from lorimer.cli.main import main
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
main(["--help"])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    imported = set(result.stderr.split())
    assert "lorimer.cli.commands.run" in imported
    assert not imported & {"torch", "transformers", "numpy", "aiohttp", "rich"}


def test_the_manual_lists_exactly_the_commands_that_there_are():
    page = (ROOT / "docs/reference/commands.md").read_text()
    documented = re.findall(r"^\| `(lorimer(?: [a-z]+)+)", page, re.M)
    assert sorted(documented) == sorted(list_commands(build_parser()))
