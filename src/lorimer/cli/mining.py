"""`lorimer tasks import git`."""

import asyncio
import os
import re
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path

from lorimer.cli.model_settings import settings_for
from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.core.live_progress import LiveProgress
from lorimer.sandbox.local import LocalSandboxes, find_container_program
from lorimer.store.locations import open_store
from lorimer.synthesis.mining.miner import Describe, Miner
from lorimer.tasks.files import archives
from lorimer.tasks.importers.git.environment import (
    MinedEnvironment,
    build_container_environment,
    build_host_environment,
)
from lorimer.tasks.importers.git.history import History
from lorimer.tasks.importers.git.roles import FileRoles
from lorimer.tasks.importers.git.task import FixTaskWriter
from lorimer.tasks.importers.importing import ImportResult, open_scratch_beside
from lorimer.tasks.sources.git import Repository

_USUAL_TEST_SECONDS = 600
_SHOWN_REFUSALS = 5


def mine(arguments: Namespace, out: Path) -> ImportResult:
    if not (arguments.test_command or "").strip():
        raise InputError("say how the repository's tests are run, like --test-command pytest")
    if arguments.benchmark:
        raise InputError("--benchmark is for published data sets, and not for `lorimer tasks import git`")
    config = settings_for("tasks import git", arguments, ["writer", "sandbox"], {})
    if config.writer.policy:
        raise InputError("writer.policy is for runs; name a model here with writer.url and writer.model")
    progress = LiveProgress()
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch, open_scratch_beside(out) as drafts:
        name, history = _history_at(arguments.source, Path(scratch))
        environment = _environment(arguments, config, history, Path(scratch, "packages"))
        if environment.package_names:
            progress.say(f"the tasks get a copy of {', '.join(environment.package_names)}")
        writer = FixTaskWriter(
            repository=name,
            history=history,
            roles=FileRoles(arguments.test_command, tuple(arguments.test_files)),
            environment=environment,
            reports=arguments.junit or "",
            memory_mb=config.sandbox.memory_mb if "memory_mb" in config.sandbox.model_fields_set else None,
            pool=archives.ArchivePool(drafts, out.glob(f"*/*/*/{archives.ARCHIVE_PATTERN}")),
        )
        if config.writer.url:
            from lorimer.synthesis.writers.model.backends import check_endpoint

            check_endpoint(config.writer, open_store(scratch))

        async def work() -> ImportResult:
            sandboxes = LocalSandboxes(config.sandbox)
            await sandboxes.check()
            describe = _describer(config, out) if config.writer.url else None
            seconds = arguments.test_seconds or _USUAL_TEST_SECONDS
            return await Miner(writer, sandboxes, drafts, seconds, describe, progress).mine(
                out, arguments.most
            )

        outcome = asyncio.run(work())
    if not outcome.imported:
        causes = [f"  {one.name}: {one.problems[0]}" for one in outcome.refused[:_SHOWN_REFUSALS]]
        raise InputError(
            "\n".join([f"no commit of {name} makes a task. The newest were refused so:", *causes])
        )
    return outcome


def _history_at(source: str, scratch: Path) -> tuple[str, History]:
    """Return the repository's name and its history."""
    if remote := Repository.parse(source):
        if remote.folder:
            raise InputError(
                f"{source}: tasks are made from a whole repository, so leave out :{remote.folder}"
            )
        location = remote.url
        folder = remote.fetch_history(scratch, os.environ)
    else:
        folder = Path(source).expanduser()
        location = str(folder.resolve())
    name = re.split("[/:]", location.removesuffix("/").removesuffix(".git").removesuffix("/"))[-1]
    return name, History(folder)


def _environment(arguments: Namespace, config: Config, history: History, scratch: Path) -> MinedEnvironment:
    if not (arguments.image or arguments.setup_command):
        return build_host_environment(history, arguments.test_command, arguments.package, scratch)
    if arguments.package:
        raise InputError("--package is for the host's programs; in a container, use --setup-command")
    if find_container_program(config.sandbox) is None:
        raise InputError("--image and --setup-command need a container: install Podman or Docker")
    return build_container_environment(history, arguments.image, arguments.setup_command)


def _describer(config: Config, out: Path) -> Describe:
    from lorimer.synthesis.mining.descriptions import write_description
    from lorimer.synthesis.writers.model.backends import ask_endpoint
    from lorimer.synthesis.writers.model.client import WriterClient

    ask = partial(ask_endpoint, config.writer)
    caller = WriterClient(ask, config.writer, open_store(str(out / ".writer")))
    return partial(write_description, caller=caller, config=config.writer)
