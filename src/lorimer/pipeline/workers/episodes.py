"""This module shares the episodes of evaluations, probes and the warm start.

A worker stores each of its episodes in the stage's journal, so a stage resumes whoever ran them.
"""

import asyncio
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial

from lorimer.core.errors import LorimerError
from lorimer.core.records.tasks import PoolTask
from lorimer.pipeline.context.model_servers import resolve_endpoint
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.workers.dispatcher import Dispatcher, open_dispatcher
from lorimer.pipeline.workers.messages import EpisodeRequest, Failure, Reply, Request, Work
from lorimer.rollout.collect import Collector
from lorimer.rollout.demonstrations import Teacher, demonstrate_oracle
from lorimer.rollout.episode import Assignment, Demonstrator, EpisodeRunner
from lorimer.rollout.journal import Journal
from lorimer.rollout.rollouts import Rollouts
from lorimer.rollout.samplers import RemoteSampler, Sampler
from lorimer.runs.run import Run
from lorimer.store.batches.index import BatchIndex, EpisodeEntry


@contextmanager
def share_episodes(context: RunContext, sampler: Sampler, tasks: Iterable[PoolTask]) -> Iterator[Rollouts]:
    """Yield rollouts that share episodes of these tasks with workers, if the stage may have any."""
    rollouts = context.rollouts(sampler)
    if not isinstance(sampler, RemoteSampler):  # No other process can reach this model.
        yield rollouts
        return
    work = Work(kind="episodes", url=sampler.endpoint.url, mark=sampler.endpoint.mark)
    with _share(context, rollouts, work, tasks) as shared:
        yield shared


@contextmanager
def share_demonstrations(
    context: RunContext, tasks: Iterable[PoolTask]
) -> Iterator[tuple[Rollouts, Demonstrator]]:
    """Do as `share_episodes` does for the warm start, and also yield its demonstrator."""
    work = Work(kind="demonstrations")
    rollouts, demonstrator = _build_demonstration_rollouts(context)
    with _share(context, rollouts, work, tasks) as shared:
        yield shared, demonstrator


def build_worker_rollouts(context: RunContext, work: Work) -> tuple[Rollouts, Demonstrator | None]:
    """Return what a worker needs to run the same episodes as its stage."""
    if work.kind == "demonstrations":
        return _build_demonstration_rollouts(context)
    endpoint = replace(resolve_endpoint(context.run, work.url), mark=work.mark)
    return context.rollouts(RemoteSampler(endpoint, context.checkpoints.tokenizer)), None


def _build_demonstration_rollouts(context: RunContext) -> tuple[Rollouts, Demonstrator]:
    rollouts = context.rollouts(context.checkpoints.tokenizer)
    teacher = context.config.warm_start.teacher
    if teacher.url:
        return rollouts, Teacher(teacher)
    # An oracle gives no final answer, so only the tests can say whether it has worked.
    return replace(rollouts, open_scoring=nullcontext), demonstrate_oracle


@contextmanager
def _share(
    context: RunContext, rollouts: Rollouts, work: Work, tasks: Iterable[PoolTask]
) -> Iterator[Rollouts]:
    if not context.platform.worker_pods:
        yield rollouts
        return
    tasks_by_name = {entry.name: entry for entry in tasks}
    with open_dispatcher(context, work) as dispatcher:
        yield replace(rollouts, create_collector=partial(_SharedCollector, dispatcher, tasks_by_name))


class _SharedCollector(Collector):
    """A _SharedCollector is the stage's end. It shares only the episodes that go into a journal."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        tasks: Mapping[str, PoolTask],
        runner: EpisodeRunner,
        concurrency: int,
        on_each: Callable[[], None],
    ) -> None:
        super().__init__(runner, sys.maxsize, on_each)  # The dispatcher keeps each process to `concurrency`.
        self._dispatcher = dispatcher
        self._tasks = tasks

    async def collect_into(self, journal: Journal, groups: Sequence[Sequence[Assignment]]) -> BatchIndex:
        async with self._dispatcher.running(partial(_set_cache_share, self.runner)):
            return await super().collect_into(journal, groups)

    async def _run_and_store(
        self, journal: Journal, assignment: Assignment, errors: list[LorimerError]
    ) -> EpisodeEntry | None:
        def make_request() -> EpisodeRequest:
            return EpisodeRequest(
                task=self._tasks[assignment.name],
                harness=assignment.harness,
                tool_variant=assignment.tool_variant,
                seed=assignment.seed,
                journal=journal.folder,
            )

        run_here = partial(super()._run_and_store, journal, assignment, errors)
        return await self._dispatcher.run(make_request, run_here)


class EpisodeHandler:
    """An EpisodeHandler is a worker's end."""

    def __init__(self, run: Run, collector: Collector) -> None:
        self._run = run
        self._collector = collector
        self._open_journal = cache(partial(Journal, run.store))
        self._fetching = asyncio.Lock()  # The episodes of one task would each download it otherwise.

    def set_cache_share(self, share: float) -> None:
        _set_cache_share(self._collector.runner, share)

    async def handle(self, request: Request) -> Reply:
        assert isinstance(request, EpisodeRequest)
        async with self._fetching:
            task = await asyncio.to_thread(self._run.task, request.task)
            journal = await asyncio.to_thread(self._open_journal, request.journal)

        assignment = Assignment(request.task.name, task, request.harness, request.tool_variant, request.seed)
        batch = await self._collector.collect([[assignment]])
        if not batch.episodes:
            return Failure(error=str(batch.last_failure))
        return await asyncio.to_thread(journal.write, assignment, batch.episodes[0])


def _set_cache_share(runner: EpisodeRunner, share: float) -> None:
    if runner.admission:  # Demonstrations have none.
        runner.admission.set_cache_share(share)
