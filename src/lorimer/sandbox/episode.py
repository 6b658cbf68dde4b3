"""What every kind of sandbox does alike: host variables, collect hooks, and a separate verifier."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from lorimer.core.errors import InfrastructureError
from lorimer.core.redaction import collect_secrets, mask_secrets, redact
from lorimer.sandbox.artifacts import ArtifactArchive, UnusableArtifacts
from lorimer.sandbox.commands import SCRIPT_OUTPUT_BYTES, OutputBuffer
from lorimer.sandbox.host_variables import fill_host_variables, with_variables_of
from lorimer.sandbox.protocol import CommandResult, HarnessProcess, HarnessRecipe, Sandbox, Verdict
from lorimer.sandbox.runtime import Environment, Runtime
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.task_file import ServiceCommand
from lorimer.tasks.task import Phase, SeparateVerifier, Step, Task, to_verifier_step

if TYPE_CHECKING:
    from lorimer.sandbox.network.gateway_port import GatewayPort

# The test.sh of a verifier's own image may lack its run bit, or have been saved on Windows.
_MEND_TEST_SCRIPT = ServiceCommand(
    command="mkdir -p /tests; chmod +x /tests/test.sh; read -r line </tests/test.sh; "
    r"[[ $line != *$'\r' ]] || sed -i '1s/^\xef\xbb\xbf//; s/\r$//' /tests/test.sh",
    user="0",
)


@asynccontextmanager
async def open_sandbox(
    runtime: Runtime, task: Task, recipe: HarnessRecipe | None, limits: SandboxConfig
) -> AsyncIterator[Sandbox]:
    filled = fill_host_variables(task, limits)
    if filled.verifiers:
        # A verifier that cannot be built should fail before the agent has worked.
        for one in (filled, *filled.verifiers):
            await runtime.prepare(one)
    async with AsyncExitStack() as files, AsyncExitStack() as lifetime:
        agents = await lifetime.enter_async_context(runtime.start(filled, recipe))
        yield EpisodeSandbox(runtime, task, filled, limits, agents, lifetime, files)


class EpisodeSandbox:
    """The agent's container, and any verifier's after it. `filled` is the task with the host's values."""

    def __init__(
        self,
        runtime: Runtime,
        task: Task,
        filled: Task,
        limits: SandboxConfig,
        agents: Environment,
        lifetime: AsyncExitStack,
        files: AsyncExitStack,
    ) -> None:
        self._runtime = runtime
        self._task = task
        self._filled = filled
        self._limits = limits
        self._agents = agents
        self._lifetime = lifetime  # of the agent's container
        self._files = files
        self._given_step = task.steps[0]
        self._step = filled.steps[0]
        self._has_collected = False
        self._artifacts: ArtifactArchive | UnusableArtifacts | None = None
        _connect(agents, self._step.agent)

    @property
    def switchboard(self) -> "GatewayPort":
        return self._agents.switchboard

    @property
    def gateway_url(self) -> str:
        return self._agents.gateway_url

    async def turn_to(self, step: Step) -> CommandResult:
        if step is not self._given_step:
            filled = next(one for one in self._filled.steps if one.name == step.name)
            self._given_step = step
            self._step = step if self._filled is self._task else with_variables_of(filled, step)
            self._has_collected = False
            await self._files.aclose()
        _connect(self._agents, self._step.agent)
        return self._masked(await self._agents.turn_to(self._step))

    async def run(self, command: str, timeout: float, output_bytes: int | None = None) -> CommandResult:
        return self._masked(await self._agents.run(command, timeout, output_bytes))

    async def host(self, guest: HarnessProcess) -> CommandResult:
        return self._masked(await self._agents.host(guest))

    async def run_oracle(self) -> CommandResult:
        return self._masked(await self._agents.run_oracle())

    async def inspect(self, script: str) -> CommandResult:
        return await self._agents.inspect(script)

    async def verify(self) -> Verdict:
        verifier = self._step.separate_verifier
        if not self._has_collected:
            await self._collect(verifier)
            self._has_collected = True
        if verifier:
            return await self._verify_separately(verifier)
        _connect(self._agents, self._step.verifier)
        return await self._agents.verify()

    @property
    def _is_last_step(self) -> bool:
        return self._step.name == self._task.steps[-1].name

    async def _collect(self, verifier: SeparateVerifier | None) -> None:
        """Run the hooks, and take the artifacts for a separate verifier: main's first, as Harbor does."""
        if verifier is None:
            await self._run_hooks(in_main=True)
            await self._run_hooks(in_main=False)
            return
        try:
            self._artifacts = await self._take_artifacts(verifier)
        except UnusableArtifacts as problem:
            self._artifacts = problem
        except OSError as error:
            raise InfrastructureError(f"a task's artifacts could not be kept: {error}") from error
        if self._is_last_step:
            # An episode that holds one container at a time cannot be part of a deadlock.
            await self._lifetime.aclose()

    async def _take_artifacts(self, verifier: SeparateVerifier) -> ArtifactArchive:
        file = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        archive = ArtifactArchive(file, verifier.artifacts, self._limits.artifacts_mb)
        await self._run_hooks(in_main=True)
        for artifact in verifier.artifacts:
            if artifact.service == "main":
                # Root collects them, and could follow a link to what the agent's user may not read.
                await archive.add(self._agents, artifact, follows_link=not self._task.users)
        if self._is_last_step and self._task.sidecars:
            await self._agents.stop_processes()
        await self._run_hooks(in_main=False)
        for artifact in verifier.artifacts:
            if artifact.service != "main":
                await archive.add(self._agents, artifact, follows_link=True)
        return archive

    async def _run_hooks(self, in_main: bool) -> None:
        """As in Harbor, a hook that fails only leaves its files missing."""
        for hook in self._step.collect_hooks:
            if (hook.service == "main") == in_main:
                await self._agents.execute(hook, OutputBuffer(SCRIPT_OUTPUT_BYTES))

    async def _verify_separately(self, verifier: SeparateVerifier) -> Verdict:
        if not isinstance(self._artifacts, ArtifactArchive):
            return Verdict(None, str(self._artifacts))
        step = to_verifier_step(self._step)
        task = replace(verifier.environment, steps=(step,))
        async with self._runtime.start(task, is_second=not self._is_last_step) as verifiers:
            placed = await self._artifacts.put_into(verifiers)
            if placed.exit_code:
                return Verdict(
                    None, "the artifacts could not be put into the verifier", redact(placed.output)
                )
            if verifier.brings_tests:
                await verifiers.execute(_MEND_TEST_SCRIPT, OutputBuffer(SCRIPT_OUTPUT_BYTES))
            _connect(verifiers, step.verifier)
            return await verifiers.verify()

    def _masked(self, result: CommandResult) -> CommandResult:
        """Hide the host's values, since what a command prints is stored and trained on."""
        if self._filled is self._task:
            return result
        return replace(result, output=mask_secrets(result.output, collect_secrets()))


def _connect(environment: Environment, phase: Phase) -> None:
    if environment.proxy:
        environment.proxy.turn_to(phase.network)
