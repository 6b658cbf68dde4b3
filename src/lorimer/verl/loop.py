"""This module defines the agent loop, which turns one row of veRL's dataset into one scored episode."""

import asyncio
import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import tenacity
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput

from lorimer.core.errors import InfrastructureError, InputError, ScoringError, TaskError
from lorimer.core.records.episodes import Episode
from lorimer.core.seeds import derive_seed
from lorimer.gateway.gateway import Gateway
from lorimer.harness.names import normalize_harness_name
from lorimer.rollout.episode import Assignment, EpisodeRunner
from lorimer.tasks.harbor.reader import load_task
from lorimer.verl.engine import VerlEngine
from lorimer.verl.sequences import split_into_sequences
from lorimer.verl.settings import read_settings
from lorimer.verl.worker import get_worker

_MAX_ATTEMPTS = 3
_BACKOFF = tenacity.wait_exponential(exp_base=5)  # 1 s, then 5 s
_log = logging.getLogger(__name__)


class AgentLoop(AgentLoopBase):  # type: ignore[misc]
    """The agent loop runs a harness on a task, sampling from veRL's servers.

    Name it as the `_target_` of an entry in veRL's agent loop file. See docs/reference/verl.md.
    """

    def __init__(
        self,
        *,
        name: str,
        episode: Mapping[str, Any] | None = None,
        sandbox: Mapping[str, Any] | None = None,
        reward: Mapping[str, Any] | None = None,
        **verl_arguments: Any,
    ) -> None:
        super().__init__(**verl_arguments)
        self._name = name
        self._sections = {"episode": episode or {}, "sandbox": sandbox or {}, "reward": reward or {}}

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> list[AgentLoopOutput]:
        """Run the episode of one dataset row.

        This raises an error if the episode has no score. veRL then logs why, and leaves it out of its group.
        """
        worker = get_worker(asyncio.get_running_loop())
        entry = await worker.prepare_entry(self._name, partial(read_settings, self.config, self._sections))
        assignment = await asyncio.to_thread(_build_assignment, row)
        black_boxes = await worker.install_harness(row["extra_info"]["harness"])
        settings = entry.settings

        async def attempt() -> list[AgentLoopOutput]:
            # A new engine has a new request id, so a retry is not tied to the server that failed.
            engine = VerlEngine(self.server_manager, sampling_params)
            runner = EpisodeRunner(
                Gateway.from_config(settings.episode, engine, settings.template, None),
                entry.sandboxes,
                settings.episode.max_turns,
                settings.sandbox.command_seconds,
                black_boxes,
                resources=worker.limiter,
                sandbox_config=settings.sandbox,
                baselines=entry.baselines,
                scoring=entry.scoring,
            )
            episode = await runner.run(assignment)
            if not episode.calls:
                raise InputError(
                    f"{episode.task} under {episode.harness} ended before any reply ({episode.ending}); "
                    f"an episode's context holds {settings.episode.context_tokens} tokens"
                )
            return self._build_outputs(episode, engine)

        def log_retry(state: tenacity.RetryCallState) -> None:
            if state.outcome:
                _log.warning("running %s again, because %s", assignment.name, state.outcome.exception())

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_is_worth_rerunning),
            wait=_BACKOFF,
            stop=tenacity.stop_after_attempt(_MAX_ATTEMPTS),
            before_sleep=log_retry,
            reraise=True,
        )
        async with entry.episode_slots:
            return await retrying(attempt)

    def _build_outputs(self, episode: Episode, engine: VerlEngine) -> list[AgentLoopOutput]:
        rollout = self.rollout_config
        sequences = split_into_sequences(episode.calls, rollout.prompt_length, rollout.response_length)
        # `passed` is not called `acc`, because under that name veRL's validation scores a lost episode 0.
        reward_info = {"passed": float(episode.passed), "ending": episode.ending, "sequences": len(sequences)}
        return [
            AgentLoopOutput(
                prompt_ids=sequence.prompt,
                response_ids=sequence.response,
                response_mask=sequence.mask,
                response_logprobs=sequence.logprobs,
                reward_score=episode.reward,
                num_turns=len(episode.transcript),
                metrics=AgentLoopMetrics(),
                extra_fields={"reward_extra_info": reward_info, **engine.weight_versions},
            )
            for sequence in sequences
        ]


def _is_worth_rerunning(error: BaseException) -> bool:
    return isinstance(error, InfrastructureError) and not isinstance(error, ScoringError)


def _build_assignment(row: Mapping[str, Any]) -> Assignment:
    extra_info = row.get("extra_info") or {}
    if not (extra_info.get("task") and extra_info.get("harness")):
        raise InputError(
            "a row needs extra_info.task and extra_info.harness; see python -m lorimer.verl.dataset"
        )
    folder = Path(extra_info["task"])
    harness = normalize_harness_name(extra_info["harness"])
    try:
        task = load_task(folder)
    except TaskError as error:
        raise TaskError(f"{folder}: {error}") from error

    # The variant chooses the tools' names. It must be the same within a group, and change at each step.
    variant = derive_seed(task.instruction, harness, row["global_steps"])
    return Assignment(str(folder), task, harness, variant, derive_seed(variant, row["session_id"]))
