"""This module puts tasks through the gate outside a run."""

import asyncio
from collections.abc import Mapping
from pathlib import Path

from lorimer.core.progress import Progress
from lorimer.reward.forgery.baseline import BaselineCache
from lorimer.sandbox.local import LocalSandboxes
from lorimer.sandbox.protocol import Sandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.synthesis.gate.check import GateResult, IsEvalOnly, check_tasks, summarize_warnings
from lorimer.synthesis.gate.rows import check_row_environments
from lorimer.tasks.task import Task


def run_gate(
    folders: Mapping[str, Path],
    config: SandboxConfig,
    progress: Progress,
    is_eval_only: IsEvalOnly = lambda name, task: False,
    sandboxes: Sandboxes | None = None,
    baselines: BaselineCache | None = None,
    has_reward: bool = False,
) -> list[GateResult]:
    """Check each task, in this machine's sandboxes unless others are given, and show the gate's warnings."""
    sandboxes = sandboxes or _create_local_sandboxes(config)
    with progress.phase("checking tasks", "gate", len(folders)) as advance:
        checking = check_tasks(
            folders,
            sandboxes,
            advance,
            is_eval_only=is_eval_only,
            baselines=baselines,
            sandbox_config=config,
            has_reward=has_reward,
        )
        results = asyncio.run(checking)
    for warning in summarize_warnings(results):
        progress.warn(warning)
    return results


def run_row_gate(rows: Mapping[str, Task], config: SandboxConfig, sandboxes: Sandboxes | None = None) -> None:
    """Raise InputError unless the sandbox that the rows share starts."""
    asyncio.run(check_row_environments(rows.values(), sandboxes or _create_local_sandboxes(config)))


def _create_local_sandboxes(config: SandboxConfig) -> LocalSandboxes:
    sandboxes = LocalSandboxes(config)
    asyncio.run(sandboxes.check())
    return sandboxes
