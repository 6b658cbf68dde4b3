"""`lorimer init` writes the demo's config, its schema and an example task into a folder."""

import os
import shlex
import shutil
from argparse import Namespace
from pathlib import Path

from lorimer.cli.arguments import Commands, add_command
from lorimer.core.errors import InputError

_STARTER = Path(__file__).parents[1] / "starter"
_CONFIG = "lorimer.toml"
_SCHEMA = "lorimer.schema.json"
_TASK = "tasks/greet"


def register(commands: Commands) -> None:
    command = add_command(commands, "init", init, "write a starting config and an example task")
    command.add_argument("folder", nargs="?", default=Path(), type=Path, metavar="DIR", help="default: here")


def init(arguments: Namespace) -> None:
    from lorimer.config.schema import format_json_schema
    from lorimer.store.locations import check_writable

    folder: Path = arguments.folder.expanduser()
    if any(path.exists() and not path.is_dir() for path in (folder, folder / "tasks")):
        raise InputError(f"{folder} or its tasks is a file; name another folder")
    for name in (_CONFIG, _SCHEMA, _TASK):
        if os.path.lexists(folder / name):
            raise InputError(f"{folder / name} exists; name another folder")
    check_writable(folder)

    shutil.copytree(_STARTER / _TASK, folder / _TASK, copy_function=shutil.copyfile)
    (folder / _SCHEMA).write_text(format_json_schema())
    (folder / _CONFIG).write_text(f"#:schema ./{_SCHEMA}\n{(_STARTER / _CONFIG).read_text()}")

    print(f"Wrote {_CONFIG}, its schema and an example task.")
    print('The config uses the built-in tasks; set tasks = "tasks" in it once you have two or more. Next:\n')
    print(
        " ", shlex.join(["lorimer", "run", str(folder / _CONFIG), "--out", str(folder / "runs/quickstart")])
    )
    print(" ", shlex.join(["lorimer", "tasks", "check", str(folder / "tasks")]))
