"""`lorimer run` and `lorimer stage`."""

import asyncio
import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from lorimer.cli.inspect import print_results
from lorimer.cli.live_progress import LiveProgress
from lorimer.config_file import LoadedConfig, build_config, load_config
from lorimer.errors import InputError
from lorimer.report.page import render_report
from lorimer.sandbox.bubblewrap import Bubblewrap
from lorimer.stages import local
from lorimer.stages.claim import check_claim
from lorimer.stages.names import FIRST_STAGE, ROUND_STAGES, STAGES
from lorimer.stages.run import Run
from lorimer.stages.workbench import Workbench
from lorimer.store.folder import FolderStore
from lorimer.text import parse_toml


def run(arguments: Namespace) -> None:
    loaded = load_config(arguments.config, arguments.set)
    with _claimed(loaded, FolderStore(arguments.out)) as bench:
        local.run_pipeline(bench)
    print_results(bench.run)


def stage(arguments: Namespace) -> None:
    name, number, store = arguments.name, arguments.round, FolderStore(arguments.run)
    has_config = arguments.config is not None or arguments.config_text is not None
    if (name == FIRST_STAGE) != has_config:
        raise InputError(f"{FIRST_STAGE}, and no other stage, takes --config or --config-text")
    if (name in ROUND_STAGES) != (number is not None):
        raise InputError(f"{name} {'needs' if name in ROUND_STAGES else 'takes no'} --round")
    with ExitStack() as stack:
        if has_config:
            bench = stack.enter_context(_claimed(_stage_config(arguments), store))
        else:
            bench = Workbench(Run(store), LiveProgress())
            stack.enter_context(store.lock(name))
        if number is not None and number > bench.config.rounds:
            raise InputError(f"--round {number}: the run ends with round {bench.config.rounds}")
        local.STAGE_FUNCTIONS[name](*([bench] if number is None else [bench, number]))
    if arguments.rounds_file:
        _write(arguments.rounds_file, json.dumps(list(range(1, bench.config.rounds + 1))))
    if arguments.report_file:
        _write(arguments.report_file, render_report(bench.run))


def _stage_config(arguments: Namespace) -> LoadedConfig:
    if arguments.config is not None:
        return load_config(arguments.config)
    return build_config(parse_toml(arguments.config_text, "config"), "config")


@contextmanager
def _claimed(loaded: LoadedConfig, store: FolderStore) -> Iterator[Workbench]:
    """Whatever can be refused is refused before the folder is touched."""
    progress = LiveProgress()
    claim = check_claim(loaded, store)
    asyncio.run(Bubblewrap(loaded.config.sandbox).check())
    base = None
    if not claim.resumes:
        progress.say(f"loading {loaded.config.model}")
        from lorimer.model.policy import Policy

        try:
            base = Policy(claim.model_folder)
        except InputError as error:
            raise loaded.mistake("model", error) from error
    with ExitStack() as stack:
        for name in STAGES:
            stack.enter_context(store.lock(name))
        # Again, because another process may have started here while the model loaded.
        bench = Workbench(check_claim(loaded, store, claim.model_folder).stake(store), progress, base)
        if claim.resumes:
            progress.say(f"resuming {store.locate()}")
        yield bench


def _write(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")
