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


def run_gate(
    folders: Mapping[str, Path],
    config: SandboxConfig,
    progress: Progress,
    is_eval_only: IsEvalOnly = lambda name, task: False,
    sandboxes: Sandboxes | None = None,
    baselines: BaselineCache | None = None,
) -> list[GateResult]:
    """Check each task, in this machine's sandboxes unless others are given, and show the gate's warnings."""
    if sandboxes is None:
        local = LocalSandboxes(config)
        asyncio.run(local.check())
        sandboxes = local

    with progress.phase("checking tasks", "gate", len(folders)) as advance:
        checking = check_tasks(
            folders, sandboxes, advance, is_eval_only=is_eval_only, baselines=baselines, sandbox_config=config
        )
        results = asyncio.run(checking)
    for warning in summarize_warnings(results):
        progress.warn(warning)
    return results
