"""This module is the gate for rows. They share an environment and have no tests, so one sandbox will do."""

from collections.abc import Iterable

from lorimer.core.errors import InfrastructureError, InputError
from lorimer.sandbox.protocol import Sandboxes
from lorimer.synthesis.gate.check import Gate
from lorimer.tasks.task import Task


async def check_row_environments(rows: Iterable[Task], sandboxes: Sandboxes) -> None:
    """Raise InputError unless the rows' sandbox starts, or InfrastructureError if it may start later."""
    environments = dict.fromkeys(task.folder for task in rows)
    gate = Gate(sandboxes, len(environments), has_reward=True)
    async with sandboxes.running():
        for folder in environments:
            result = await gate.check("rows", folder, is_eval_only=lambda name, task: True)
            if result.ok:
                continue
            problem = f"the rows' sandbox does not start: {'; '.join(result.problems)}"
            if gate.has_sandbox_failures:
                raise InfrastructureError(problem)
            raise InputError(f"{problem}. It is made from rows.image and rows.shared_files")
