"""The agent loop: a row of the dataset in, one scored episode out."""

import asyncio
import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import tenacity
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput

from lorimer.core.errors import InfrastructureError, InputError, TaskError
from lorimer.core.records import Episode
from lorimer.core.seeds import derive_seed
from lorimer.gateway.gateway import Gateway
from lorimer.harness.names import normalize_harness_name
from lorimer.rollout.episode import Assignment, EpisodeRunner
from lorimer.tasks.harbor.reader import load_task
from lorimer.verl.engine import ServerEngine
from lorimer.verl.rows import rows_of
from lorimer.verl.settings import read_settings
from lorimer.verl.worker import worker_on

_MAX_ATTEMPTS = 3
_BACKOFF = tenacity.wait_exponential(exp_base=5)  # 1 s, then 5 s
_log = logging.getLogger(__name__)


class AgentLoop(AgentLoopBase):  # type: ignore[misc]
    """Name it as the `_target_` of an entry in veRL's agent loop file. See docs/reference/verl.md."""

    def __init__(
        self,
        *,
        name: str,
        episode: Mapping[str, Any] | None = None,
        sandbox: Mapping[str, Any] | None = None,
        **from_verl: Any,
    ) -> None:
        super().__init__(**from_verl)
        self._name = name
        self._sections = {"episode": episode or {}, "sandbox": sandbox or {}}

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> list[AgentLoopOutput]:
        """Raises if the episode has no score. veRL then logs why, and leaves it out of its group."""
        worker = worker_on(asyncio.get_running_loop())
        bench = await worker.bench(self._name, partial(read_settings, self.config, self._sections))
        assignment = await asyncio.to_thread(_assignment, row)
        boxes = await worker.black_boxes(row["extra_info"]["harness"])
        limits, command_seconds = bench.settings.episode, bench.settings.sandbox.command_seconds

        async def attempt() -> list[AgentLoopOutput]:
            # A new request id frees a retry from the server that failed.
            engine = ServerEngine(self.server_manager, sampling_params)
            gateway = Gateway.from_config(limits, engine, bench.settings.template, None)
            player = EpisodeRunner(
                gateway,
                bench.sandboxes,
                limits.max_turns,
                command_seconds,
                boxes,
                resources=worker.room,
                sandbox_config=bench.settings.sandbox,
                baselines=bench.baselines,
            )
            episode = await player.run(assignment)
            if not episode.calls:
                raise InputError(
                    f"{episode.task} under {episode.harness} ended before any reply ({episode.ending}); "
                    f"an episode's context holds {limits.context_tokens} tokens"
                )
            return self._outputs(episode, engine)

        def log_retry(state: tenacity.RetryCallState) -> None:
            if state.outcome:
                _log.warning("playing %s again, because %s", assignment.name, state.outcome.exception())

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(InfrastructureError),
            wait=_BACKOFF,
            stop=tenacity.stop_after_attempt(_MAX_ATTEMPTS),
            before_sleep=log_retry,
            reraise=True,
        )
        async with bench.slots:
            return await retrying(attempt)

    def _outputs(self, episode: Episode, engine: ServerEngine) -> list[AgentLoopOutput]:
        rows = rows_of(episode.calls, self.rollout_config.prompt_length, self.rollout_config.response_length)
        # Not "acc": under that name, validation counts a lost episode as 0.
        facts = {"passed": float(episode.passed), "ending": episode.ending, "sequences": len(rows)}
        return [
            AgentLoopOutput(
                prompt_ids=row.prompt,
                response_ids=row.response,
                response_mask=row.mask,
                response_logprobs=row.logprobs,
                reward_score=episode.reward,
                num_turns=len(episode.transcript),
                metrics=AgentLoopMetrics(),
                extra_fields={"reward_extra_info": facts, **engine.weight_versions},
            )
            for row in rows
        ]


def _assignment(row: Mapping[str, Any]) -> Assignment:
    about = row.get("extra_info") or {}
    if not (about.get("task") and about.get("harness")):
        raise InputError(
            "a row needs extra_info.task and extra_info.harness; see python -m lorimer.verl.dataset"
        )
    folder, harness = Path(about["task"]), normalize_harness_name(about["harness"])
    try:
        task = load_task(folder)
    except TaskError as error:
        raise TaskError(f"{folder}: {error}") from error
    # The episodes of a group must meet the same tool names, and the next step's group others.
    variant = derive_seed(task.instruction, harness, row["global_steps"])
    return Assignment(str(folder), task, harness, variant, derive_seed(variant, row["session_id"]))
