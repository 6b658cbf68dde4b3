"""This module builds an episode's `Sandbox` on top of any runtime.

It adds what every kind of sandbox does alike: it fills in the host's variables and masks their values, sets
each phase's network policy, runs collect hooks, and starts a separate verifier.
"""

import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from lorimer.core.errors import InfrastructureError
from lorimer.core.redaction import collect_secrets, mask_secrets, redact
from lorimer.sandbox.artifacts import ArtifactArchive, UnusableArtifacts
from lorimer.sandbox.commands import SCRIPT_OUTPUT_BYTES, OutputBuffer
from lorimer.sandbox.host_variables import copy_step_variables, fill_host_variables
from lorimer.sandbox.protocol import CommandResult, HarnessProcess, HarnessRecipe, Sandbox, Verdict
from lorimer.sandbox.runtime import Environment, Runtime
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.task_file import ServiceCommand
from lorimer.tasks.task import Phase, SeparateVerifier, Step, Task, to_verifier_step

if TYPE_CHECKING:
    from lorimer.sandbox.network.gateway_port import GatewayPort

# The test.sh in a verifier's own image may not be executable, or may have been saved on Windows.
_NORMALIZE_TEST_SCRIPT = ServiceCommand(
    command="mkdir -p /tests; chmod +x /tests/test.sh; read -r line </tests/test.sh; "
    r"[[ $line != *$'\r' ]] || sed -i '1s/^\xef\xbb\xbf//; s/\r$//' /tests/test.sh",
    user="0",
)


@asynccontextmanager
async def open_sandbox(
    runtime: Runtime, task: Task, recipe: HarnessRecipe | None, config: SandboxConfig
) -> AsyncIterator[Sandbox]:
    """Start the agent's environment in a runtime, and yield the episode's sandbox."""
    filled_task = fill_host_variables(task, config)
    if filled_task.verifiers:
        # A verifier that cannot be built should fail before the agent has worked.
        for part in (filled_task, *filled_task.verifiers):
            await runtime.prepare(part)

    async with AsyncExitStack() as artifact_files, AsyncExitStack() as agent_lifetime:
        environment = await agent_lifetime.enter_async_context(runtime.start(filled_task, recipe))
        yield EpisodeSandbox(runtime, task, filled_task, config, environment, agent_lifetime, artifact_files)


class EpisodeSandbox:
    """An EpisodeSandbox wraps the agent's environment, and starts any separate verifier's after it.

    `filled_task` is `task` with the host's values filled in, or the same object if it needs none. Closing
    `agent_lifetime` stops the agent's environment.
    """

    def __init__(
        self,
        runtime: Runtime,
        task: Task,
        filled_task: Task,
        config: SandboxConfig,
        environment: Environment,
        agent_lifetime: AsyncExitStack,
        artifact_files: AsyncExitStack,
    ) -> None:
        self._runtime = runtime
        self._task = task
        self._filled_task = filled_task
        self._has_host_variables = filled_task is not task
        self._config = config
        self._environment = environment
        self._agent_lifetime = agent_lifetime
        self._artifact_files = artifact_files

        self._unfilled_step = task.steps[0]
        self._step = filled_task.steps[0]
        self._has_collected = False
        self._artifacts: ArtifactArchive | UnusableArtifacts | None = None
        _apply_network_policy(environment, self._step.agent)

    @property
    def switchboard(self) -> "GatewayPort":
        return self._environment.switchboard

    @property
    def gateway_url(self) -> str:
        return self._environment.gateway_url

    async def turn_to(self, step: Step) -> CommandResult:
        if step is not self._unfilled_step:
            filled_step = next(filled for filled in self._filled_task.steps if filled.name == step.name)
            self._unfilled_step = step
            self._step = copy_step_variables(filled_step, step) if self._has_host_variables else step
            self._has_collected = False
            await self._artifact_files.aclose()

        _apply_network_policy(self._environment, self._step.agent)
        return self._mask_host_values(await self._environment.turn_to(self._step))

    async def run(self, command: str, timeout: float, output_bytes: int | None = None) -> CommandResult:
        return self._mask_host_values(await self._environment.run(command, timeout, output_bytes))

    async def host(self, harness: HarnessProcess) -> CommandResult:
        return self._mask_host_values(await self._environment.host(harness))

    async def run_oracle(self) -> CommandResult:
        return self._mask_host_values(await self._environment.run_oracle())

    async def inspect(self, script: str) -> CommandResult:
        return await self._environment.inspect(script)

    async def verify(self) -> Verdict:
        verifier = self._step.separate_verifier
        if not self._has_collected:
            await self._collect(verifier)
            self._has_collected = True

        if verifier:
            return await self._verify_separately(verifier)
        _apply_network_policy(self._environment, self._step.verifier)
        return await self._environment.verify()

    @property
    def _is_last_step(self) -> bool:
        return self._step.name == self._task.steps[-1].name

    async def _collect(self, verifier: SeparateVerifier | None) -> None:
        """Run the step's collect hooks, and take the artifacts if there is a separate verifier."""
        if verifier is None:
            await self._run_collect_hooks(in_main=True)
            await self._run_collect_hooks(in_main=False)
            return

        try:
            self._artifacts = await self._take_artifacts(verifier)
        except UnusableArtifacts as problem:
            self._artifacts = problem
        except OSError as error:
            raise InfrastructureError(f"a task's artifacts could not be kept: {error}") from error

        if self._is_last_step:
            # An episode that holds one container at a time cannot be part of a deadlock.
            await self._agent_lifetime.aclose()

    async def _take_artifacts(self, verifier: SeparateVerifier) -> ArtifactArchive:
        """Take the main service's artifacts first and the sidecars' afterwards, as Harbor does."""
        file = self._artifact_files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        archive = ArtifactArchive(file, verifier.artifacts, self._config.artifacts_mb)

        await self._run_collect_hooks(in_main=True)
        for artifact in verifier.artifacts:
            if artifact.service == "main":
                # Root collects them, and could follow a link to what the agent's user may not read.
                await archive.add(self._environment, artifact, follows_link=not self._task.users)

        if self._is_last_step and self._task.sidecars:
            await self._environment.stop_processes()
        await self._run_collect_hooks(in_main=False)
        for artifact in verifier.artifacts:
            if artifact.service != "main":
                await archive.add(self._environment, artifact, follows_link=True)
        return archive

    async def _run_collect_hooks(self, in_main: bool) -> None:
        """Run the main service's hooks, or else the sidecars'. As in Harbor, a hook's failure is ignored."""
        for hook in self._step.collect_hooks:
            if (hook.service == "main") == in_main:
                await self._environment.execute(hook, OutputBuffer(SCRIPT_OUTPUT_BYTES))

    async def _verify_separately(self, verifier: SeparateVerifier) -> Verdict:
        """Run the tests in a new environment, which gets only the artifacts of the agent's work."""
        if not isinstance(self._artifacts, ArtifactArchive):
            return Verdict(None, str(self._artifacts))

        step = to_verifier_step(self._step)
        task = replace(verifier.environment, steps=(step,))
        async with self._runtime.start(task, is_second=not self._is_last_step) as environment:
            unpacked = await self._artifacts.put_into(environment)
            if unpacked.exit_code:
                problem = "the artifacts could not be put into the verifier"
                return Verdict(None, problem, redact(unpacked.output))
            if verifier.brings_tests:
                await environment.execute(_NORMALIZE_TEST_SCRIPT, OutputBuffer(SCRIPT_OUTPUT_BYTES))
            _apply_network_policy(environment, step.verifier)
            return await environment.verify()

    def _mask_host_values(self, result: CommandResult) -> CommandResult:
        """Hide the host's values, since what a command prints is stored and trained on."""
        if not self._has_host_variables:
            return result
        return replace(result, output=mask_secrets(result.output, collect_secrets()))


def _apply_network_policy(environment: Environment, phase: Phase) -> None:
    if environment.proxy:
        environment.proxy.set_task_policy(phase.network)
