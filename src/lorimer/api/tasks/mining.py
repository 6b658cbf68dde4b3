"""This module makes tasks from a git history: one for each commit that fixes something and tests the fix."""

import asyncio
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.core.progress import Progress
from lorimer.sandbox.local import LocalSandboxes
from lorimer.store.locations import open_store
from lorimer.synthesis.mining.miner import Describe, Miner
from lorimer.tasks.files import archives
from lorimer.tasks.importers.git.environment import build_container_environment, build_host_environment
from lorimer.tasks.importers.git.history import History
from lorimer.tasks.importers.git.roles import FileRoles
from lorimer.tasks.importers.git.task import FixTaskWriter
from lorimer.tasks.importers.importing import ImportResult, open_scratch_beside
from lorimer.tasks.sources.git import Repository

_DEFAULT_TEST_SECONDS = 600
_MAX_REFUSALS_SHOWN = 5


@dataclass(frozen=True)
class RepositoryTests:
    """A repository's tests are described by the command that runs them, and by what that command needs."""

    command: str
    junit: str | None = None
    """A glob for the JUnit XML files, if the command does not write to `{junit}`."""
    files: Sequence[str] = ()
    """Globs for files that are tests, besides those with the usual names."""
    max_seconds: int | None = None
    packages: Sequence[str] = ()
    """Packages to copy from this Python environment, when there is no container."""
    image: str | None = None
    setup_command: str | None = None

    @property
    def needs_container(self) -> bool:
        return bool(self.image or self.setup_command)


def mine_repository(
    source: str, tests: RepositoryTests, out: Path, max_tasks: int | None, config: Config, progress: Progress
) -> ImportResult:
    """Search a repository's history, newest commit first, and write the tasks that it gives into `out`."""
    if config.writer.policy:
        raise InputError("writer.policy is for runs; name a model here with writer.url and writer.model")

    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch, open_scratch_beside(out) as drafts:
        name, history = _open_history(source, Path(scratch))
        if tests.needs_container:
            environment = build_container_environment(history, tests.image, tests.setup_command)
        else:
            environment = build_host_environment(
                history, tests.command, tests.packages, Path(scratch, "packages")
            )
        if environment.package_names:
            progress.say(f"the tasks get a copy of {', '.join(environment.package_names)}")

        is_memory_set = "memory_mb" in config.sandbox.model_fields_set
        task_writer = FixTaskWriter(
            repository=name,
            history=history,
            roles=FileRoles(tests.command, tuple(tests.files)),
            environment=environment,
            reports=tests.junit or "",
            memory_mb=config.sandbox.memory_mb if is_memory_set else None,
            pool=archives.ArchivePool(drafts, out.glob(f"*/*/*/{archives.ARCHIVE_PATTERN}")),
        )
        describe = _connect_describer(config, out, scratch) if config.writer.url else None

        async def mine() -> ImportResult:
            sandboxes = LocalSandboxes(config.sandbox)
            await sandboxes.check()
            max_seconds = tests.max_seconds or _DEFAULT_TEST_SECONDS
            miner = Miner(task_writer, sandboxes, drafts, max_seconds, describe, progress)
            return await miner.mine(out, max_tasks)

        result = asyncio.run(mine())

    if not result.imported:
        lines = [f"no commit of {name} makes a task. The newest were refused for these reasons:"]
        lines += [f"  {commit.name}: {commit.problems[0]}" for commit in result.refused[:_MAX_REFUSALS_SHOWN]]
        raise InputError("\n".join(lines))
    return result


def _open_history(source: str, scratch: Path) -> tuple[str, History]:
    """Return a repository's name and its history, which is fetched into `scratch` if it is remote."""
    remote = Repository.parse(source)
    if remote and remote.folder:
        raise InputError(f"{source}: tasks are made from a whole repository, so leave out :{remote.folder}")

    if remote:
        folder = remote.fetch_history(scratch, os.environ)
        location = remote.url
    else:
        folder = Path(source).expanduser()
        location = str(folder.resolve())
    without_suffix = location.removesuffix("/").removesuffix(".git").removesuffix("/")
    return re.split("[/:]", without_suffix)[-1], History(folder)


def _connect_describer(config: Config, out: Path, scratch: str) -> Describe:
    """Check that the writing model answers, and return a function with which it describes a commit's task."""
    from lorimer.synthesis.mining.descriptions import write_description
    from lorimer.synthesis.writers.model.backends import ask_endpoint, check_endpoint
    from lorimer.synthesis.writers.model.client import WriterClient

    check_endpoint(config.writer, open_store(scratch))
    client = WriterClient(
        partial(ask_endpoint, config.writer), config.writer, open_store(str(out / ".writer"))
    )
    return partial(write_description, client=client, config=config.writer)
