"""`lorimer init`, `lorimer schema` and `lorimer completion`."""

import json
import os
import shlex
import shutil
from argparse import ArgumentParser, Namespace
from pathlib import Path

import shtab

from lorimer.cli.arguments import build_parser
from lorimer.config.schema import json_schema
from lorimer.core.errors import InputError
from lorimer.store.locations import check_writable

_STARTER = Path(__file__).parent / "starter"
_CONFIG, _SCHEMA, _TASK = "lorimer.toml", "lorimer.schema.json", "tasks/greet"
# Not --harness: after an option with many values, shtab would offer files in place of the next option.
_MAY_BE_PATHS = {"model", "models", "out", "recipe", "run", "series", "space", "tasks"}


def init(arguments: Namespace) -> None:
    folder: Path = arguments.folder.expanduser()
    if any(one.exists() and not one.is_dir() for one in (folder, folder / "tasks")):
        raise InputError(f"{folder} or its tasks is a file; name another folder")
    if taken := [name for name in (_CONFIG, _SCHEMA, _TASK) if os.path.lexists(folder / name)]:
        raise InputError(f"{folder / taken[0]} exists; name another folder")
    check_writable(folder)
    shutil.copytree(_STARTER / _TASK, folder / _TASK, copy_function=shutil.copyfile)
    (folder / _SCHEMA).write_text(_schema_text())
    (folder / _CONFIG).write_text(f"#:schema ./{_SCHEMA}\n{(_STARTER / _CONFIG).read_text()}")
    config, tasks, out = (shlex.quote(str(folder / name)) for name in (_CONFIG, "tasks", "runs/quickstart"))
    print(f"Wrote {_CONFIG}, its schema and an example task. Next:\n")
    print(f"  lorimer run {config} --out {out}")
    print(f"  lorimer tasks check {tasks}")


def schema(arguments: Namespace) -> None:
    print(_schema_text(), end="")


def completion(arguments: Namespace) -> None:
    _offer_files(parser := build_parser())
    print(shtab.complete(parser, arguments.shell))


def _offer_files(parser: ArgumentParser) -> None:
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                _offer_files(command)
        elif action.type is Path or (action.dest in _MAY_BE_PATHS and not action.choices):
            action.complete = shtab.FILE  # type: ignore[attr-defined]


def _schema_text() -> str:
    return json.dumps(json_schema(), indent=1) + "\n"
