"""This module shares the gate's checks. The stage keeps the gate's cache, and looks for duplicates itself."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lorimer.core.errors import InfrastructureError
from lorimer.core.redaction import redact
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.workers.dispatcher import Dispatcher, open_dispatcher
from lorimer.pipeline.workers.messages import FOLDER, Failure, GateRequest, Reply, Request, Work
from lorimer.sandbox.protocol import Sandboxes
from lorimer.store.locations import open_store
from lorimer.synthesis.gate.check import Gate, GateFactory, GateResult, IsEvalOnly, never_eval_only
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.sources.stored import StoredTasks
from lorimer.tasks.task import Task


@contextmanager
def share_gate(context: RunContext) -> Iterator[GateFactory]:
    """Yield what makes a gate that shares its checks with workers, if the stage may have any."""
    if not context.platform.worker_pods:
        yield Gate
        return
    # The tasks are uploaded beside the messages, because a run keeps only those that pass.
    uploads = StoredTasks(open_store(context.run.store.locate(FOLDER)))
    with open_dispatcher(context, Work(kind="gate")) as dispatcher:
        yield partial(_SharedGate, dispatcher, uploads)


class _SharedGate(Gate):
    """A _SharedGate is the stage's end."""

    def __init__(self, dispatcher: Dispatcher, uploads: StoredTasks, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._dispatcher = dispatcher
        self._uploads = uploads

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with super().running(), self._dispatcher.running():
            yield

    async def check(
        self,
        name: str,
        folder: Path,
        is_eval_only: IsEvalOnly = never_eval_only,
        parent: Task | None = None,
        is_model_written: bool = False,
    ) -> GateResult:
        def make_request() -> GateRequest:
            request = GateRequest(
                name=name,
                upload=uuid.uuid4().hex,
                folder=str(folder),
                is_eval_only=is_eval_only(name, load_task(folder)),
                is_model_written=is_model_written,
                has_reward=self._has_reward,
            )
            self._uploads.keep(request.upload, folder)
            return request

        check_here = partial(super().check, name, folder, is_eval_only, parent, is_model_written)
        return await self._dispatcher.run(make_request, check_here)


class GateHandler:
    """A GateHandler is a worker's end. Use it while the sandboxes are running."""

    def __init__(self, context: RunContext, sandboxes: Sandboxes) -> None:
        self._context = context
        self._sandboxes = sandboxes
        self._store = open_store(context.run.store.locate(FOLDER))
        self._uploads = StoredTasks(self._store)

    def set_cache_share(self, share: float) -> None:
        """Do nothing, because the gate uses no model."""

    async def handle(self, request: Request) -> Reply:
        assert isinstance(request, GateRequest)
        folder = await asyncio.to_thread(self._uploads.folder, request.upload)
        if folder is None:
            raise InfrastructureError(f"the stage's copy of {request.name} is missing from the store")

        context = self._context
        gate = Gate(self._sandboxes, 1, 1, context.baselines, context.config.sandbox, request.has_reward)
        result = await gate.check(
            request.name, folder, lambda *_: request.is_eval_only, is_model_written=request.is_model_written
        )
        self._store.release(f"tasks/{request.upload}")
        if gate.has_sandbox_failures:  # Only the stage's gate counts these, and decides whose fault they are.
            return Failure(error=redact("; ".join(result.problems)))

        def restore_path(text: str) -> str:
            return text.replace(str(folder), request.folder)

        texts = {
            "problems": list(map(restore_path, result.problems)),
            "warnings": list(map(restore_path, result.warnings)),
            "output": redact(result.output),  # It passes through the store.
        }
        return result.model_copy(update=texts)
