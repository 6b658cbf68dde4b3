"""An episode in a container. Files outlast a command, and processes only if the tests call one."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from shlex import join, quote
from typing import IO, Literal, Protocol

from lorimer.core.errors import InfrastructureError, TaskError
from lorimer.sandbox.commands import (
    EVALUATE,
    INSPECT_BYTES,
    INSPECT_SECONDS,
    KILLED,
    ORACLE_ENV,
    SCRIPT_OUTPUT_BYTES,
    OutputBuffer,
    path_of,
    refusal_of,
    tests_command,
)
from lorimer.sandbox.container import archives, entrypoint
from lorimer.sandbox.container import processes as survivors
from lorimer.sandbox.container.shell import LineLost, Shell
from lorimer.sandbox.container.users import Account, accounts_of
from lorimer.sandbox.host_variables import secrets_for_tests
from lorimer.sandbox.network.gateway_port import GatewayPort
from lorimer.sandbox.network.proxy import Proxy
from lorimer.sandbox.protocol import HARNESS_HOME, CommandResult, HarnessProcess, Verdict
from lorimer.sandbox.settings import SandboxConfig
from lorimer.sandbox.steps import ill_health
from lorimer.sandbox.verdict import (
    LOG_PATTERNS,
    LONGEST_LOG_BYTES,
    MOST_LOGS,
    TESTS_OUTPUT_BYTES,
    make_verdict,
    with_secrets,
)
from lorimer.tasks.docker.copies import find_unusual_folder_modes
from lorimer.tasks.docker.image import Image
from lorimer.tasks.harbor.task_file import ServiceCommand
from lorimer.tasks.scripts import keeps_processes
from lorimer.tasks.task import Phase, Step, Task

# Volumes, so that any user may write there, and no agent can swap one for a link.
OWN_FOLDERS = {"logs": "/logs", "tests": "/tests", "solution": "/solution", "home": HARNESS_HOME}
SHELL_MB = 32
_STATUS_SECONDS = 60
# The first process may be root while the agent is not, so it must run nothing from the agent's folders.
_OWN_PATH = "lorimer_path=$PATH; PATH=/usr/sbin:/usr/bin:/sbin:/bin"
# By builtins alone. md5sum then vouches for the other programs.
_READ_MD5SUM = (
    "hash -r; hash md5sum && [[ -f ${BASH_CMDS[md5sum]} ]] && mapfile -d '' parts <${BASH_CMDS[md5sum]}"
)
_NOTE_MD5SUM = f'{{ {_READ_MD5SUM}; }} 2>/dev/null; lorimer_md5sum="${{parts[*]}}"'
_CHECK_MD5SUM = (
    f"parts=(); {{ {_READ_MD5SUM}; }} 2>/dev/null; "
    '[[ ${parts[*]} = "$lorimer_md5sum" ]] || echo md5sum was changed'
)
_LOG_FOLDERS = "mkdir -p -m 777 /logs/verifier /logs/agent /logs/artifacts"

# Runs a command in one of a container's sidecars.
SidecarRunner = Callable[[ServiceCommand, OutputBuffer], Awaitable[CommandResult]]


def own_folders(task: Task) -> dict[str, str]:
    """A volume at /tests would hide the tests that a verifier's image brings."""
    return {name: path for name, path in OWN_FOLDERS.items() if not (name == "tests" and task.brings_tests)}


class Life(Protocol):
    is_over: asyncio.Event

    def wreck(self) -> str:
        """How what ran in the container ended it. Raises InfrastructureError if something else did."""

    async def connect(self, role: Literal["agent", "verifier"], phase: Phase) -> None:
        """Gives it the network that this phase is allowed, where that can change."""


@dataclass(frozen=True)
class Reach:
    """How a guest gets to the gateway, within `opened`."""

    switchboard: GatewayPort
    url: str
    opened: Callable[[], AbstractAsyncContextManager[None]] = nullcontext


class ContainerSandbox:
    def __init__(
        self,
        task: Task,
        image: Image,
        limits: SandboxConfig,
        life: Life,
        shell: Shell,
        gateway: Reach,
        proxy: Proxy | None = None,
        run_in_sidecar: SidecarRunner | None = None,
    ) -> None:
        self.proxy = proxy
        self._run_in_sidecar = run_in_sidecar
        self._task, self._image, self._limits, self._life, self._shell = task, image, limits, life, shell
        self.switchboard, self.gateway_url, self._open_gateway = (
            gateway.switchboard,
            gateway.url,
            gateway.opened,
        )
        self._wreck: CommandResult | None = None
        self._step = task.steps[0]
        self._accounts: dict[str | None, Account] = {}
        self._keeps_processes = keeps_processes(task)
        self._lowering: tuple[str, ...] = ()  # goes before a command of root's that is the agent's

    async def furnish(self) -> None:
        if not self._image.workdir.startswith("/"):
            self._image = self._image.resolve_paths((await self._chore("pwd")).output.strip())
        await self._copy_fixtures()
        task = self._task
        lowering = (
            "/usr/bin/setpriv",
            *(survivors.POWERLESS if self._keeps_processes else survivors.ONE_FEWER),
        )
        # setpriv says nothing when it may not lower them.
        bounds = "grep CapBnd /proc/self/status"
        lowers = f'[[ $UID = 0 ]] && lower=$({join(lowering)} {bounds}) && [[ $lower != "$({bounds})" ]]'
        if not (await self._chore(f"{_OWN_PATH}; {_NOTE_MD5SUM}; {lowers}")).exit_code:
            self._lowering = lowering
        if task.starts_as_root:
            self._accounts = await accounts_of(task.users, self._image.user, self._chore)
        starts_services = entrypoint.starts_services(task, self._image)
        if starts_services:
            command = entrypoint.command(entrypoint.words_of(task, self._image), task.compose.command)
            script = self._script(command, task.env, "", None)
            if (result := await self._chore(entrypoint.start(script, task))).exit_code:
                raise TaskError(
                    f"its ENTRYPOINT ended, and would stop its container: {result.output.strip()}"
                )
        if problem := await ill_health(task.healthcheck, self._look):
            raise TaskError(problem)
        if starts_services or self._keeps_processes:
            await self._chore(survivors.SPARE_FOR_GOOD)
            self._shell.sweep = survivors.SWEEP
        if self._keeps_processes:
            self._shell.drain = join([*self._lowering, "cat"])

    async def _look(self, command: str, seconds: float) -> CommandResult:
        """As the image's user, and killing nothing afterwards: a service may be half-way up."""
        script = self._script(f"timeout {seconds:g} bash -c {quote(command)}", self._task.env, "", None)
        return await self._chore(f"({script}\n) </dev/null >/dev/null 2>&1 3>&- 4>&-")

    async def _copy_fixtures(self) -> None:
        image, shell = self._image, self._shell
        targets = [copy.target for copy in image.copies]
        probe = f'for path in {join(targets)}; do [ -d "$path" ] && printf "%s\\n" "$path"; done; true'
        result = await self._chore(f"{_LOG_FOLDERS} && mkdir -p {join(['/', *archives.folders_of(image)])}")
        if targets and not result.exit_code:
            there = (await self._chore(probe, 2 * len(probe.encode()))).output.splitlines()
            result = await self._do(
                shell.unpack(await asyncio.to_thread(archives.fixtures, image, there), "/")
            )
        modes = find_unusual_folder_modes(image.copies)
        if modes:
            # A folder of the image's own may belong to another user, and then keeps its mode.
            await self._chore("; ".join(f"chmod {mode:o} {quote(path)}" for path, mode in modes.items()))
        if self._wreck:
            raise InfrastructureError(f"a sandbox ended as it started: {self._wreck.output}")
        if result.exit_code:
            raise TaskError(f"the task's files could not be put into {image.base}: {result.output.strip()}")

    async def turn_to(self, step: Step) -> CommandResult:
        result = CommandResult("", 0)
        if step is not self._step:
            emptying = [
                f"{{ {_emptying(folder)}; }}" for folder in ("/tests", "/logs/verifier", HARNESS_HOME)
            ]
            result = await self._chore(" && ".join(emptying))
            await self._life.connect("agent", step.agent)
        self._step = step
        if step.files and not result.exit_code:
            archive = await asyncio.to_thread(archives.scripts, [step.files])
            result = await self._do(self._shell.unpack(archive, self._image.workdir))
        return result

    async def run(self, command: str, timeout: float, output_bytes: int | None = None) -> CommandResult:
        phase = replace(self._step.agent, seconds=timeout)
        return await self._run(command, phase, output_bytes or self._limits.output_bytes)

    async def host(self, guest: HarnessProcess) -> CommandResult:
        """Only the container limits its memory: JavaScript runtimes reserve far more than they use."""
        phase = self._step.agent
        unpacked = await self._do(self._shell.unpack(archives.texts(guest.files), HARNESS_HOME))
        if unpacked.exit_code:
            raise InfrastructureError(
                f"a harness's files could not be put into its sandbox: {unpacked.output}"
            )
        if self._accounts:
            await self._chore(f"chmod -R a+rwX {HARNESS_HOME}")
        script = self._script(guest.command, {**phase.env, **guest.env}, "", phase.user, is_agents=True)
        async with self._open_gateway():
            if guest.on_start:
                return await self._host_in_background(script, guest.on_start, guest.stop)
            return await self._do(
                self._shell.command(script, None, OutputBuffer(SCRIPT_OUTPUT_BYTES), guest.stop), guest
            )

    async def _host_in_background(
        self, script: str, on_start: Callable[[], None], stop: asyncio.Event
    ) -> CommandResult:
        """Until `stop` is set, the sweep after each command spares the script and what it starts."""
        usual_sweep = self._shell.sweep
        self._shell.sweep = survivors.SWEEP
        await self._chore(survivors.start_spared(script))
        on_start()
        await stop.wait()
        self._shell.sweep = usual_sweep
        return await self._chore(f"{survivors.STOP_SPARED}; {usual_sweep}")

    async def run_oracle(self) -> CommandResult:
        step = self._step
        await self._bring_in([step.oracle.parent], "/solution")
        result = await self._run(
            "/solution/solve.sh", replace(step.agent, env=ORACLE_ENV | step.solution_env)
        )
        await self._chore(_emptying("/solution"))
        return result

    async def inspect(self, script: str) -> CommandResult:
        """In a fork of the first process, which the agent cannot have changed."""
        variables = self._image.env | path_of(self._step.verifier)
        path = quote(variables["PATH"]) if "PATH" in variables else "$lorimer_path"
        survey = f"cd {quote(self._image.workdir)}; PATH={path}; hash -r\n{script}"
        changed = await self._chore(_CHECK_MD5SUM)
        if changed.exit_code or changed.output:
            return replace(changed, exit_code=1)
        # As a command, so that a program which the agent has made to hang is stopped.
        return await self._do(self._shell.command(survey, INSPECT_SECONDS, OutputBuffer(INSPECT_BYTES)))

    async def verify(self) -> Verdict:
        step = self._step
        await self._life.connect("verifier", step.verifier)
        renew = f"{_emptying('/logs/verifier')} && mkdir -p -m 777 /logs/verifier"
        if account := self._accounts.get(step.verifier.user):
            renew += f" && chown {account.uid} /logs/verifier && chmod 755 /logs/verifier"
        if self._keeps_processes:
            renew = self._without_survivors(renew)
        result = await self._chore(renew)
        if result.exit_code or (result := await self._bring_in_tests()).exit_code:
            return Verdict(None, "the tests could not be put into the sandbox", result.output)
        phase = with_secrets(step.verifier, secrets_for_tests(self._limits))
        result = await self._run(tests_command(step), phase, TESTS_OUTPUT_BYTES, is_agents=False)
        return make_verdict(await self._read_logs(), result, step.verifier.seconds)

    async def execute(self, command: ServiceCommand, output: OutputBuffer) -> CommandResult:
        if command.service != "main":
            assert self._run_in_sidecar
            return await self._run_in_sidecar(command, output)
        script = self._script(command.command, self._task.env, "", command.user)
        return await self._do(self._shell.command(script, command.timeout_sec, output))

    async def stop_processes(self) -> None:
        await self._chore("kill -9 -1 2>/dev/null; wait")

    async def unpack_at_root(self, preparation: str, archive: IO[bytes]) -> CommandResult:
        prepared = await self._chore(preparation)
        return prepared if prepared.exit_code else await self._do(self._shell.unpack(archive, "/"))

    async def _bring_in_tests(self) -> CommandResult:
        if not self._task.brings_tests:
            return await self._bring_in(self._step.test_layers, "/tests")
        archive = await asyncio.to_thread(archives.scripts, self._step.layers_to_add(image_brings_tests=True))
        return await self._do(self._shell.unpack(archive, "/tests"))

    async def _read_logs(self) -> dict[str, bytes]:
        """Read the files of LOG_PATTERNS with the shell's builtins, which the agent cannot have changed."""
        paths = " ".join(f"/logs/verifier/{pattern}" for pattern in LOG_PATTERNS)
        script = f"""count=0; for path in {paths}; do
            [[ -f $path && ! -L $path ]] && ((count++ < {MOST_LOGS})) || continue
            text=; read -r -N {LONGEST_LOG_BYTES} text <"$path"; printf '%s\\0%s\\0' "${{path##*/}}" "$text"
        done 2>/dev/null; true"""
        result = await self._chore(script, 2 * MOST_LOGS * LONGEST_LOG_BYTES)
        fields = result.output.split("\0")
        return {name: text.encode() for name, text in zip(fields[::2], fields[1::2], strict=False)}

    def _without_survivors(self, renew: str) -> str:
        """They are shut out if the tests have rights that they lack, and else killed."""
        agent, tests = (
            self._accounts.get(one.user, Account()).uid or "0"
            for one in (self._step.agent, self._step.verifier)
        )
        if self._lowering and (tests == "0" or tests != agent):
            return f"{survivors.shut_out(tests)} && {{ {_emptying('/logs/verifier')}; }}"
        return f"{survivors.SPARE_ONLY_SERVICES}; {survivors.SWEEP}; {renew}"

    async def _bring_in(self, sources: Sequence[Path], folder: str) -> CommandResult:
        archive = await asyncio.to_thread(archives.scripts, sources)
        emptied = await self._chore(_emptying(folder))
        return emptied if emptied.exit_code else await self._do(self._shell.unpack(archive, folder))

    async def _run(
        self, command: str, phase: Phase, output_bytes: int = SCRIPT_OUTPUT_BYTES, is_agents: bool = True
    ) -> CommandResult:
        script = self._script(
            command, phase.env, f"-d {self._limits.memory_mb * 1024}", phase.user, is_agents
        )
        return refusal_of(command) or await self._do(
            self._shell.command(script, phase.seconds, OutputBuffer(output_bytes))
        )

    def _script(
        self, command: str, env: Mapping[str, str], ulimits: str, user: str | None, is_agents: bool = False
    ) -> str:
        account = self._accounts.get(user, Account())
        variables = join(
            f"{name}={value}" for name, value in {**self._image.env, **account.env, **env}.items()
        )
        words = [
            *(account.switch or (self._lowering if is_agents else ())),
            "/bin/bash",
            "-c",
            EVALUATE,
            "bash",
            command,
        ]
        return (
            f"PATH=${{lorimer_path:-$PATH}}; ulimit -c 0 {ulimits} -f {self._limits.file_mb * 1024}; "
            f"cd {quote(self._image.workdir)}; export {variables or '_'}; exec {join(words)}"
        )

    async def _chore(self, script: str, output_bytes: int = 2000) -> CommandResult:
        return await self._do(self._shell.chore(script, output_bytes))

    async def _do(self, work: Awaitable[CommandResult], guest: HarnessProcess | None = None) -> CommandResult:
        """A container that was taken away is retried. One that the agent wrecked fails its tests."""
        working, over = asyncio.ensure_future(work), asyncio.create_task(self._life.is_over.wait())
        try:
            if self._wreck is None:
                await asyncio.wait([working, over], return_when=asyncio.FIRST_COMPLETED)
                if guest:
                    guest.on_exit()
                if working.done():
                    with suppress(LineLost):
                        return working.result()
                await asyncio.wait([over], timeout=_STATUS_SECONDS)
        finally:
            working.cancel()
            over.cancel()
        self._wreck = CommandResult(f"[the sandbox has stopped: {self._life.wreck()}]", KILLED)
        return self._wreck


def _emptying(folder: str) -> str:
    """Without privileges, even root must unlock what an agent has locked."""
    entries = f"{folder}/{{*,.[!.]*,..?*}}"
    return f"[ -L {folder} ] && rm {folder}; chmod -R u+rwX {folder} 2>/dev/null; rm -rf {entries}"
