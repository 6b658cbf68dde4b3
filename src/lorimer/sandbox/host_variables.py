"""Giving a task those of the host's variables that the user allows by name."""

from dataclasses import replace

from lorimer.core.errors import TaskError
from lorimer.core.redaction import read_secret_variables
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.task import Step, Task


def read_host_variables(task: Task, limits: SandboxConfig) -> dict[str, str]:
    """Return the allowed variables that a task names. Raise TaskError if it needs any other."""
    for name, is_required in task.host_variables.items():
        if is_required and name not in limits.host_variables:
            raise TaskError(f"it asks for the host's variable {name}, which is not in sandbox.host_variables")
    allowed = [name for name in task.host_variables if name in limits.host_variables]
    return read_secret_variables(allowed, "sandbox.host_variables")


def fill_host_variables(task: Task, limits: SandboxConfig) -> Task:
    """Return the task with the host's values filled in. The result must not be stored."""
    values = read_host_variables(task, limits)
    if not values:
        return task
    filled = load_task(task.folder, values)
    filled_steps = {step.name: step for step in filled.steps}
    return replace(
        task,
        steps=tuple(with_variables_of(filled_steps[step.name], step) for step in task.steps),
        env=filled.env,
        compose=filled.compose,
        mcp_servers=filled.mcp_servers,
    )


def with_variables_of(filled: Step, step: Step) -> Step:
    """Return `step` with the variables of `filled`, which is the same step as read with the host's values."""
    return replace(
        step,
        agent=replace(step.agent, env=filled.agent.env),
        verifier=replace(step.verifier, env=filled.verifier.env),
        solution_env=filled.solution_env,
        separate_verifier=filled.separate_verifier,
    )


def secrets_for_tests(limits: SandboxConfig) -> list[str]:
    return [*limits.verifier_secrets, *limits.host_variables]
