"""This module gives a task the host's environment variables that it asks for.

A task could ask for any variable, so it gets only those that the user's config allows by name.
"""

from dataclasses import replace

from lorimer.core.errors import TaskError
from lorimer.core.redaction import read_secret_variables
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.task import Phase, Step, Task


def read_host_variables(task: Task, config: SandboxConfig) -> dict[str, str]:
    """Return the values of the allowed variables that a task names. Raise TaskError if it needs any other."""
    for name, is_required in task.host_variables.items():
        if is_required and name not in config.host_variables:
            raise TaskError(f"it asks for the host's variable {name}, which is not in sandbox.host_variables")
    allowed = [name for name in task.host_variables if name in config.host_variables]
    return read_secret_variables(allowed, "sandbox.host_variables")


def fill_host_variables(task: Task, config: SandboxConfig) -> Task:
    """Return the task with the host's values filled in. It may hold secrets, and must not be stored."""
    values = read_host_variables(task, config)
    if not values:
        return task

    filled = load_task(task.folder, values)
    filled_steps = {step.name: step for step in filled.steps}
    return replace(
        task,
        steps=tuple(copy_step_variables(filled_steps[step.name], step) for step in task.steps),
        env=filled.env,
        compose=filled.compose,
        mcp_servers=filled.mcp_servers,
    )


def copy_step_variables(filled: Step, step: Step) -> Step:
    """Return `step` with the variables of `filled`, which is the same step as read with the host's values."""
    return replace(
        step,
        agent=replace(step.agent, env=filled.agent.env),
        verifier=replace(step.verifier, env=filled.verifier.env),
        solution_env=filled.solution_env,
        separate_verifier=filled.separate_verifier,
    )


def fill_verifier_secrets(verifier: Phase, config: SandboxConfig) -> Phase:
    """Return the tests' phase with the secrets that it asks for added to its variables."""
    allowed = [*config.verifier_secrets, *config.host_variables]
    env = dict(verifier.env)
    for name, (variable, default) in verifier.secrets.items():
        if variable in allowed:
            env[name] = read_secret_variables([variable], "sandbox.verifier_secrets")[variable]
        elif default is not None:
            env[name] = default
        else:
            raise TaskError(
                f"its tests ask for the host's variable {variable}, which is not in sandbox.verifier_secrets"
            )
    return replace(verifier, env=env)
