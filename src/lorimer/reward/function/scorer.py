"""This module scores episodes with a reward function, in a pool of worker processes.

The pool starts with one worker, and grows only while calls have to wait. A call that fails is made again on
the same episode, because running a whole episode again would cost far more.
"""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from lorimer.core.errors import InputError, NonRetryableError, ScoringError
from lorimer.core.records.texts import SourceScore
from lorimer.core.redaction import redact
from lorimer.reward.episode import RewardEpisode
from lorimer.reward.function.code import RewardCode
from lorimer.reward.function.process import Failure, WorkerProcess
from lorimer.reward.settings import RewardConfig

# These are the pauses before the second and the third attempt. A timeout gets one retry, at once.
_RETRY_SECONDS = (0.5, 3.0)
# A call that has waited this long for a worker starts a new one.
_PATIENCE_SECONDS = 0.25
# A function is broken if it has failed on this many episodes, of several tasks, and has scored none.
_BROKEN_AFTER_EPISODES = 8


class FunctionScorer:
    """A FunctionScorer is the `Scorer` of a reward function. Use it in one event loop."""

    def __init__(self, code: RewardCode, folder: Path, config: RewardConfig, has_scored: bool) -> None:
        self._code = code
        self._folder = folder
        self._config = config
        self._changed = asyncio.Event()
        self._queue = asyncio.Lock()
        # Retries go first, or a broken function would be found out only after every episode's first call.
        self._retry_queue = asyncio.Lock()
        self._has_scored = has_scored
        self._failed_prompts: list[str] = []
        # The first worker loads while the first episodes run.
        self._workers = [self._start_worker()]

    async def score(self, episode: RewardEpisode) -> SourceScore:
        result = await self._call(episode)
        if isinstance(result, Failure) and result.is_timeout:
            # It is made alone, because another async call may have blocked the process that the two shared.
            result = await self._call(episode, is_retry=True, is_alone=True)
        else:
            for attempt, pause in enumerate(_RETRY_SECONDS):
                if isinstance(result, Failure):
                    await asyncio.sleep(pause)
                    result = await self._call(episode, is_retry=True, is_alone=attempt > 0)

        if isinstance(result, Failure):
            self._stop_if_broken(episode, result)
            raise ScoringError(f"the reward function {self._code.reference} {result.problem}")
        self._has_scored = True
        return result.model_copy(update={"explanation": redact(result.explanation)})

    async def wait_until_loaded(self) -> None:
        """Raise InputError if the function cannot be loaded."""
        worker = await self._find_worker(is_retry=False, is_alone=False)
        if isinstance(worker, Failure):
            raise InputError(f"{self._code.reference} {worker.problem}")

    async def stop(self) -> None:
        await asyncio.gather(*(worker.stop() for worker in self._workers))

    async def _call(
        self, episode: RewardEpisode, is_retry: bool = False, is_alone: bool = False
    ) -> SourceScore | Failure:
        worker = await self._find_worker(is_retry, is_alone)
        return worker if isinstance(worker, Failure) else await worker.call(episode, is_alone)

    async def _find_worker(self, is_retry: bool, is_alone: bool) -> WorkerProcess | Failure:
        """Wait for a worker that can take a call now. Return a Failure if the only one could not load."""
        loop = asyncio.get_running_loop()
        patient_until = loop.time() + _PATIENCE_SECONDS
        async with self._retry_queue if is_retry else self._queue:
            while True:
                self._changed.clear()
                load_failure = self._remove_ended_workers()
                if load_failure and not self._workers:
                    return load_failure
                free = [worker for worker in self._workers if worker.can_take_call(is_alone)]
                if free and (is_retry or not self._retry_queue.locked()):
                    return free[0]

                # Workers load one at a time, so that a short burst of calls does not start them all.
                has_room = len(self._workers) < self._config.workers and not load_failure
                is_overdue = loop.time() >= patient_until or not self._workers
                is_loading = not all(worker.has_loaded for worker in self._workers)
                if has_room and is_overdue and not free and not is_loading:
                    self._workers.append(self._start_worker())
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PATIENCE_SECONDS):
                        await self._changed.wait()

    def _remove_ended_workers(self) -> Failure | None:
        """Forget the workers that have ended. If one of them never loaded, return why."""
        ended = [worker for worker in self._workers if worker.failure]
        self._workers = [worker for worker in self._workers if not worker.failure]
        return next((worker.failure for worker in ended if not worker.has_loaded), None)

    def _start_worker(self) -> WorkerProcess:
        file = self._folder / self._code.file
        return WorkerProcess(file, self._code.name, self._config.seconds, self._changed.set)

    def _stop_if_broken(self, episode: RewardEpisode, failure: Failure) -> None:
        """Count a failed episode. One task alone proves nothing, because its row may be what is wrong."""
        if self._has_scored:
            return
        self._failed_prompts.append(episode.prompt)
        if len(self._failed_prompts) >= _BROKEN_AFTER_EPISODES and len(set(self._failed_prompts)) > 1:
            raise NonRetryableError(
                f"the reward function {self._code.reference} keeps failing, and has scored no episode. "
                f"The last time, it {failure.problem}"
            )


@asynccontextmanager
async def open_function(
    code: RewardCode, config: RewardConfig, has_scored: bool = False
) -> AsyncIterator[FunctionScorer]:
    """Yield a scorer that runs a copy of the code, and end its processes afterwards."""
    with tempfile.TemporaryDirectory(prefix="lorimer-", ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        await asyncio.to_thread(_copy_files, code, folder)
        scorer = FunctionScorer(code, folder, config, has_scored)
        try:
            yield scorer
        finally:
            await scorer.stop()


def check_function_loads(code: RewardCode, config: RewardConfig) -> None:
    """Load the function in a worker, and raise InputError with what is wrong if that fails."""

    async def load() -> None:
        async with open_function(code, config) as scorer:
            await scorer.wait_until_loaded()

    asyncio.run(load())


def _copy_files(code: RewardCode, folder: Path) -> None:
    for path, data in code.files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
