"""`lorimer init` writes a project to start from: the demo's config, or with --agent a whole small example."""

import os
import shlex
import shutil
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from lorimer.cli.arguments import Commands, add_command
from lorimer.core.errors import InputError

_STARTER = Path(__file__).parents[1] / "starter"
_AGENT_STARTER = _STARTER / "agent"
_CONFIG = "lorimer.toml"
_SCHEMA = "lorimer.schema.json"
_TASK = "tasks/greet"
_AGENT_FILES = {
    "agent.py": "an agent on the openai SDK, with tools for SQL",
    "shop.sql": "its database, which every episode gets",
    "questions.jsonl": "the questions, with their answers",
    "reward.py": "the function that scores an episode",
}


def register(commands: Commands) -> None:
    command = add_command(commands, "init", init, "write a starting config and an example task or agent")
    command.add_argument("folder", nargs="?", default=Path(), type=Path, metavar="DIR", help="default: here")
    command.add_argument(
        "--agent", action="store_true", help="write a Python agent, its questions and a reward function"
    )


def init(arguments: Namespace) -> None:
    folder: Path = arguments.folder.expanduser()
    if arguments.agent:
        _write_agent_example(folder)
    else:
        _write_task_example(folder)


def _write_task_example(folder: Path) -> None:
    if (folder / "tasks").is_file():
        raise InputError(f"{folder / 'tasks'} is a file; name another folder")
    _check_is_free(folder, [_TASK])

    shutil.copytree(_STARTER / _TASK, folder / _TASK, copy_function=shutil.copyfile)
    _write_config(_STARTER, folder)

    print(f"Wrote {_CONFIG}, its schema and an example task.")
    print('The config uses the built-in tasks; set tasks = "tasks" in it once you have two or more. Next:\n')
    _print_command("run", folder / _CONFIG, "--out", folder / "runs/quickstart")
    _print_command("tasks", "check", folder / "tasks")


def _write_agent_example(folder: Path) -> None:
    _check_is_free(folder, list(_AGENT_FILES))

    folder.mkdir(parents=True, exist_ok=True)
    for name in _AGENT_FILES:
        shutil.copyfile(_AGENT_STARTER / name, folder / name)
    _write_config(_AGENT_STARTER, folder)

    print(f"Wrote {_CONFIG}, its schema, and:\n")
    for name, description in _AGENT_FILES.items():
        print(f"  {name:<17}{description}")
    print("\nTo train a small model in this agent, on the CPU:\n")
    _print_command("run", folder / _CONFIG, "--out", folder / "runs/sql")


def _check_is_free(folder: Path, names: Sequence[str]) -> None:
    """Raise InputError unless the config and these files can be written without replacing anything."""
    from lorimer.store.locations import check_writable

    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; name another folder")
    for name in (_CONFIG, _SCHEMA, *names):
        if os.path.lexists(folder / name):
            raise InputError(f"{folder / name} exists; name another folder")
    check_writable(folder)


def _write_config(starter: Path, folder: Path) -> None:
    from lorimer.config.schema import format_json_schema

    (folder / _SCHEMA).write_text(format_json_schema())
    (folder / _CONFIG).write_text(f"#:schema ./{_SCHEMA}\n{(starter / _CONFIG).read_text()}")


def _print_command(*words: str | Path) -> None:
    print(" ", shlex.join(["lorimer", *map(str, words)]))
