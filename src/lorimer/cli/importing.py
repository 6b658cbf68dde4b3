"""`lorimer tasks import`."""

from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

from lorimer.cli.tasks import output_folder
from lorimer.core.errors import InputError
from lorimer.core.terminal import escape_unprintable, print_json
from lorimer.core.wording import format_count
from lorimer.store.locations import is_remote
from lorimer.tasks.importers.importing import import_tasks
from lorimer.tasks.sources.seeds import fetch_folder

_FOR_GIT = ("test_command", "junit", "image", "setup_command", "package", "test_files", "test_seconds", "set")


def bring_in(arguments: Namespace) -> int:
    out = output_folder(arguments)
    if arguments.kind == "git":
        from lorimer.cli.mining import mine

        outcome = mine(arguments, out)
    else:
        for name in _FOR_GIT:
            if getattr(arguments, name):
                raise InputError(f"--{name.replace('_', '-')} is only for `lorimer tasks import git`")
        source = arguments.source
        with fetch_folder(source) if is_remote(source) else nullcontext(Path(source)) as path:
            outcome = import_tasks(arguments.kind, path, out, arguments.most, arguments.benchmark)
    if arguments.json:
        refused = [one.model_dump() for one in outcome.refused]
        print_json({"imported": outcome.imported, "refused": refused, "unknown_keys": outcome.unknown_keys})
    else:
        for one in outcome.refused:
            print(escape_unprintable(f"refused {one.name}: {'; '.join(one.problems)}"))
        for message in outcome.unknown_keys:
            print(escape_unprintable(message))
        print(f"{format_count(len(outcome.imported), 'task')} in {out}, {len(outcome.refused)} refused")
    # A history is searched for tasks, and most commits make none. Every row of a file is meant to make one.
    has_failed = bool(outcome.refused or outcome.unknown_keys) and arguments.kind != "git"
    return 1 if has_failed else 0
