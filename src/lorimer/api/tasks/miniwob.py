"""This module does the work of `lorimer tasks import miniwob`."""

import asyncio
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from lorimer.core.errors import InputError, TaskError
from lorimer.core.records.tasks import SkippedTask
from lorimer.sandbox.local import LocalSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.importers.importing import ImportResult, write_imported_task
from lorimer.tasks.miniwob.families import FIRST_REWRITE_SEED, PageSpec
from lorimer.tasks.miniwob.site import Site, find_site
from lorimer.tasks.miniwob.survey import (
    SURVEY_OUTPUT_BYTES,
    SURVEY_SECONDS,
    SurveyedPage,
    build_survey_command,
    parse_survey,
)
from lorimer.tasks.miniwob.task import write_environment, write_problem
from lorimer.tasks.task import Task

# A browser's memory grows with each page, so a new one takes over after this many.
_PAGES_PER_BROWSER = 50


@dataclass(frozen=True)
class PageSelection:
    """A PageSelection says which problems to import. `pages` holds families, names and patterns."""

    pages: Sequence[str]
    seeds: range
    most: int | None = None


def import_miniwob(
    source: Path | None, selection: PageSelection, out: Path, as_benchmark: bool, config: SandboxConfig
) -> ImportResult:
    """Write a task for each page and seed, except where an earlier seed has given the same page."""
    if selection.seeds.stop > FIRST_REWRITE_SEED:
        raise InputError(f"seeds from {FIRST_REWRITE_SEED:,} on are kept for rewrites; choose lower ones")

    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        site = find_site(source, Path(scratch, "wheel"))
        pages = site.select_pages(selection.pages)
        specs = (PageSpec(page=page, seed=seed) for seed in selection.seeds for page in pages)
        survey_task = _write_survey_task(site, pages, Path(scratch, "task"))
        importer = _Importer(site, out, as_benchmark, selection.most)
        try:
            asyncio.run(importer.import_pages(specs, survey_task, LocalSandboxes(config)))
        except TaskError as error:
            raise InputError(str(error)) from error

    result = importer.result
    if not result.imported:
        raise InputError(f"MiniWoB gives no task; {result.refused[0].name}: {result.refused[0].problems[0]}")
    return result


def _write_survey_task(site: Site, pages: Sequence[str], folder: Path) -> Task:
    """Return a task whose sandbox has all the pages.

    They are opened there because they are someone else's code, and because an oracle's pixels hold only for
    the browser and the fonts that an episode has.
    """
    write_environment(site, pages, folder)
    write_problem(SurveyedPage(PageSpec(page=pages[0], seed=0), "Open the pages."), folder)
    return load_task(folder)


@dataclass(frozen=True)
class _ImportablePage:
    site: Site
    page: SurveyedPage

    def write(self, benchmark: str, folder: Path) -> None:
        # The other pages of its family come along, so that a rewrite needs nothing but the task.
        write_environment(self.site, self.page.spec.family_pages, folder)
        write_problem(self.page, folder)


class _Importer:
    """An _Importer writes tasks into `out`, and notes each one in `result`."""

    def __init__(self, site: Site, out: Path, as_benchmark: bool, most: int | None) -> None:
        self.result = ImportResult()
        self._site = site
        self._out = out
        self._as_benchmark = as_benchmark
        self._most = most
        self._fingerprints: set[str] = set()

    async def import_pages(self, specs: Iterator[PageSpec], task: Task, sandboxes: LocalSandboxes) -> None:
        await sandboxes.check()
        async with sandboxes.running(), sandboxes.open(task) as sandbox:
            while batch := list(islice(specs, self._choose_batch_size())):
                survey = await sandbox.run(build_survey_command(batch), SURVEY_SECONDS, SURVEY_OUTPUT_BYTES)
                for page in parse_survey(batch, survey.output):
                    self._add(page)

    def _choose_batch_size(self) -> int:
        if self._most is None:
            return _PAGES_PER_BROWSER
        return min(self._most - len(self.result.imported), _PAGES_PER_BROWSER)

    def _add(self, page: SurveyedPage) -> None:
        name = page.spec.name
        if page.problem:
            self.result.refused.append(SkippedTask(name=name, problems=[page.problem]))
            return
        if page.spec.fingerprint in self._fingerprints:
            self.result.refused.append(
                SkippedTask(name=name, problems=["an earlier seed gives the same page"])
            )
            return

        self._fingerprints.add(page.spec.fingerprint)
        try:
            write_imported_task(
                _ImportablePage(self._site, page), "miniwob", self._out / name, self._as_benchmark
            )
        except ValueError as error:
            self.result.refused.append(SkippedTask(name=name, problems=[str(error)]))
        else:
            self.result.imported.append(name)
