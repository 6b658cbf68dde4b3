"""This module runs an episode's commands and tests in a container, through the shell in its first process.

Files outlast a command. Processes do so only if the task's tests call one, or its ENTRYPOINT started them.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from shlex import join, quote
from typing import IO

from lorimer.core.errors import InfrastructureError, TaskError
from lorimer.sandbox.commands import (
    EVAL_FIRST_ARGUMENT,
    INSPECT_BYTES,
    INSPECT_SECONDS,
    KILLED,
    ORACLE_ENV,
    SCRIPT_OUTPUT_BYTES,
    OutputBuffer,
    refuse_if_too_long,
    select_path_variable,
)
from lorimer.sandbox.container import archives, processes
from lorimer.sandbox.container.lifecycle import Lifecycle
from lorimer.sandbox.container.shell import Shell, ShellDisconnected
from lorimer.sandbox.container.users import Account, resolve_accounts
from lorimer.sandbox.host_variables import fill_verifier_secrets
from lorimer.sandbox.network.gateway_port import GatewayPort
from lorimer.sandbox.network.proxy import Proxy
from lorimer.sandbox.protocol import HARNESS_HOME, CommandResult, HarnessProcess, Verdict
from lorimer.sandbox.settings import SandboxConfig
from lorimer.sandbox.steps import run_healthcheck
from lorimer.sandbox.verdict import (
    LOG_PATTERNS,
    MAX_LOG_BYTES,
    MAX_LOGS,
    TESTS_OUTPUT_BYTES,
    build_test_command,
    make_verdict,
)
from lorimer.tasks.docker.copies import find_unusual_folder_modes
from lorimer.tasks.docker.image import Image
from lorimer.tasks.harbor.task_file import ServiceCommand
from lorimer.tasks.scripts import keeps_processes
from lorimer.tasks.task import Phase, Step, Task

# These folders are volumes, so that any user may write there, and no agent can swap one for a link.
VOLUMES = {"logs": "/logs", "tests": "/tests", "solution": "/solution", "home": HARNESS_HOME}
# A container gets this much memory for its shell, on top of the task's.
SHELL_MB = 32
_WAIT_FOR_END_SECONDS = 60

_CREATE_LOG_FOLDERS = "mkdir -p -m 777 /logs/verifier /logs/agent /logs/artifacts"
# The first process may be root while the agent is not, so it must run nothing from the agent's folders.
_USE_SYSTEM_PATH = "lorimer_path=$PATH; PATH=/usr/sbin:/usr/bin:/sbin:/bin"
# The shell keeps a copy of the md5sum program, and compares it by builtins alone. md5sum can then be trusted
# to check the other programs.
_READ_MD5SUM = (
    "hash -r; hash md5sum && [[ -f ${BASH_CMDS[md5sum]} ]] && mapfile -d '' parts <${BASH_CMDS[md5sum]}"
)
_REMEMBER_MD5SUM = f'{{ {_READ_MD5SUM}; }} 2>/dev/null; lorimer_md5sum="${{parts[*]}}"'
_CHECK_MD5SUM = (
    f"parts=(); {{ {_READ_MD5SUM}; }} 2>/dev/null; "
    '[[ ${parts[*]} = "$lorimer_md5sum" ]] || echo md5sum was changed'
)

# This runs a command in one of a container's sidecars.
SidecarRunner = Callable[[ServiceCommand, OutputBuffer], Awaitable[CommandResult]]


def select_volumes(task: Task) -> dict[str, str]:
    """Return the VOLUMES of a task's container. One at /tests would hide the tests of a verifier's image."""
    volumes = dict(VOLUMES)
    if task.brings_tests:
        del volumes["tests"]
    return volumes


@dataclass(frozen=True)
class GatewayAccess:
    """A GatewayAccess says how a harness reaches the gateway: at `url`, while `serving()` is entered."""

    port: GatewayPort
    url: str
    serving: Callable[[], AbstractAsyncContextManager[None]] = nullcontext


class ContainerEnvironment:
    """A ContainerEnvironment is the `Environment` of a running container. Call `set_up` before using it."""

    def __init__(
        self,
        task: Task,
        image: Image,
        config: SandboxConfig,
        lifecycle: Lifecycle,
        shell: Shell,
        gateway: GatewayAccess,
        proxy: Proxy | None = None,
        run_in_sidecar: SidecarRunner | None = None,
    ) -> None:
        self.switchboard = gateway.port
        self.gateway_url = gateway.url
        self.proxy = proxy
        self._serve_gateway = gateway.serving
        self._task = task
        self._image = image
        self._config = config
        self._lifecycle = lifecycle
        self._shell = shell
        self._run_in_sidecar = run_in_sidecar

        self._step = task.steps[0]
        self._keeps_processes = keeps_processes(task)
        self._accounts: dict[str | None, Account] = {}
        # When the agent is root, these words go before its commands to drop capabilities.
        self._drop_capabilities: tuple[str, ...] = ()
        # Once the container has ended, this is the result of every command.
        self._final_result: CommandResult | None = None

    async def set_up(self) -> None:
        """Copy in the task's files, look up its users, start its services and wait until they are healthy."""
        task = self._task
        if not self._image.workdir.startswith("/"):
            result = await self._evaluate("pwd")
            self._image = self._image.resolve_paths(result.output.strip())
        await self._copy_image_files()
        await self._protect_shell()
        if task.starts_as_root:
            self._accounts = await resolve_accounts(task.users, self._image.user, self._evaluate)

        starts_services = processes.starts_services(task, self._image)
        if starts_services:
            await self._start_entrypoint()
        problem = await run_healthcheck(task.healthcheck, self._run_healthcheck_command)
        if problem:
            raise TaskError(problem)

        if starts_services or self._keeps_processes:
            await self._evaluate(processes.SPARE_RUNNING_AS_SERVICES)
            self._shell.cleanup_script = processes.KILL_UNSPARED
        if self._keeps_processes:
            self._shell.drain_command = join([*self._drop_capabilities, "cat"])

    async def _copy_image_files(self) -> None:
        """Carry out the Dockerfile's last COPY lines, which were left out of the image's build."""
        image = self._image
        folders = join(["/", *archives.list_image_folders(image)])
        result = await self._evaluate(f"{_CREATE_LOG_FOLDERS} && mkdir -p {folders}")

        targets = [copy.target for copy in image.copies]
        if targets and not result.exit_code:
            script = f'for path in {join(targets)}; do [ -d "$path" ] && printf "%s\\n" "$path"; done; true'
            existing_folders = await self._evaluate(script, 2 * len(script.encode()))
            archive = await asyncio.to_thread(
                archives.pack_copies, image, existing_folders.output.splitlines()
            )
            result = await self._unpack(archive, "/")

        modes = find_unusual_folder_modes(image.copies)
        if modes:
            # A folder of the image's own may belong to another user, and then keeps its mode.
            await self._evaluate("; ".join(f"chmod {mode:o} {quote(path)}" for path, mode in modes.items()))

        if self._final_result:
            raise InfrastructureError(f"a sandbox ended as it started: {self._final_result.output}")
        if result.exit_code:
            raise TaskError(f"the task's files could not be put into {image.base}: {result.output.strip()}")

    async def _protect_shell(self) -> None:
        """Put the first process out of the agent's reach, and find out if capabilities can be dropped."""
        options = processes.DROP_CAPABILITIES if self._keeps_processes else processes.DROP_ONE_CAPABILITY
        setpriv = ("/usr/bin/setpriv", *options)
        # setpriv says nothing when it may not drop them, so the bounding sets are compared.
        bounds = "grep CapBnd /proc/self/status"
        can_drop = f'[[ $UID = 0 ]] && lower=$({join(setpriv)} {bounds}) && [[ $lower != "$({bounds})" ]]'
        result = await self._evaluate(f"{_USE_SYSTEM_PATH}; {_REMEMBER_MD5SUM}; {can_drop}")
        if result.exit_code == 0:
            self._drop_capabilities = setpriv

    async def _start_entrypoint(self) -> None:
        command = processes.build_entrypoint_command(self._task, self._image)
        script = self._build_script(command, self._task.env, user=None)
        result = await self._evaluate(processes.build_entrypoint_launcher(script, self._task))
        if result.exit_code:
            raise TaskError(f"its ENTRYPOINT ended, and would stop its container: {result.output.strip()}")

    async def _run_healthcheck_command(self, command: str, seconds: float) -> CommandResult:
        """Run it as the image's user, and kill nothing afterwards, since a service may still be starting."""
        script = self._build_script(
            f"timeout {seconds:g} bash -c {quote(command)}", self._task.env, user=None
        )
        return await self._evaluate(f"({script}\n) </dev/null >/dev/null 2>&1 3>&- 4>&-")

    async def turn_to(self, step: Step) -> CommandResult:
        result = CommandResult("", 0)
        if step is not self._step:
            folders = ("/tests", "/logs/verifier", HARNESS_HOME)
            scripts = [f"{{ {_build_emptying_script(folder)}; }}" for folder in folders]
            result = await self._evaluate(" && ".join(scripts))
            await self._lifecycle.switch_network("agent", step.agent)
        self._step = step

        if step.files and not result.exit_code:
            archive = await asyncio.to_thread(archives.pack_task_folders, [step.files])
            result = await self._unpack(archive, self._image.workdir)
        return result

    async def run(self, command: str, timeout: float, output_bytes: int | None = None) -> CommandResult:
        phase = replace(self._step.agent, seconds=timeout)
        return await self._run_in_phase(command, phase, output_bytes or self._config.output_bytes)

    async def host(self, harness: HarnessProcess) -> CommandResult:
        """Run a harness without a ulimit on memory: JavaScript runtimes reserve far more than they use."""
        result = await self._unpack(archives.pack_texts(harness.files), HARNESS_HOME)
        if result.exit_code:
            raise InfrastructureError(f"a harness's files could not be put into its sandbox: {result.output}")
        if self._accounts:
            await self._evaluate(f"chmod -R a+rwX {HARNESS_HOME}")

        phase = self._step.agent
        script = self._build_script(harness.command, {**phase.env, **harness.env}, phase.user, as_agent=True)
        async with self._serve_gateway():
            if harness.on_start:
                return await self._host_in_background(script, harness.on_start, harness.stop)
            running = self._shell.run(script, None, OutputBuffer(SCRIPT_OUTPUT_BYTES), harness.stop)
            return await self._supervise(running, harness.on_exit)

    async def _host_in_background(
        self, script: str, on_start: Callable[[], None], stop: asyncio.Event
    ) -> CommandResult:
        """Run a script until `stop` is set. Meanwhile, the cleanup after each command spares it."""
        usual_cleanup = self._shell.cleanup_script
        self._shell.cleanup_script = processes.KILL_UNSPARED
        await self._evaluate(processes.build_background_job(script))
        on_start()

        await stop.wait()
        self._shell.cleanup_script = usual_cleanup
        return await self._evaluate(f"{processes.KILL_BACKGROUND_JOB}; {usual_cleanup}")

    async def run_oracle(self) -> CommandResult:
        step = self._step
        await self._replace_folder([step.oracle.parent], "/solution")
        phase = replace(step.agent, env=ORACLE_ENV | step.solution_env)
        result = await self._run_in_phase("/solution/solve.sh", phase)
        await self._evaluate(_build_emptying_script("/solution"))
        return result

    async def inspect(self, script: str) -> CommandResult:
        """Run the script in a fork of the first process, which the agent cannot have changed."""
        md5sum_check = await self._evaluate(_CHECK_MD5SUM)
        if md5sum_check.exit_code or md5sum_check.output:
            return replace(md5sum_check, exit_code=1)

        variables = self._image.env | select_path_variable(self._step.verifier)
        path = quote(variables["PATH"]) if "PATH" in variables else "$lorimer_path"
        script = f"cd {quote(self._image.workdir)}; PATH={path}; hash -r\n{script}"
        # It runs as a command, so that a program which the agent has made to hang is stopped.
        return await self._supervise(self._shell.run(script, INSPECT_SECONDS, OutputBuffer(INSPECT_BYTES)))

    async def verify(self) -> Verdict:
        step = self._step
        await self._lifecycle.switch_network("verifier", step.verifier)
        result = await self._evaluate(self._build_pre_test_script())
        if not result.exit_code:
            result = await self._copy_in_tests()
        if result.exit_code:
            return Verdict(None, "the tests could not be put into the sandbox", result.output)

        phase = fill_verifier_secrets(step.verifier, self._config)
        result = await self._run_in_phase(build_test_command(step), phase, TESTS_OUTPUT_BYTES, as_agent=False)
        return make_verdict(await self._read_logs(), result, step.verifier.seconds)

    def _build_pre_test_script(self) -> str:
        """Return a script that empties /logs/verifier, and deals with any process that the agent has left.

        Such processes are locked out if the tests have rights that they lack, and are killed otherwise.
        """
        empty_logs = _build_emptying_script("/logs/verifier")
        reset_logs = f"{empty_logs} && mkdir -p -m 777 /logs/verifier"
        tests_account = self._accounts.get(self._step.verifier.user)
        if tests_account:
            reset_logs += f" && chown {tests_account.uid} /logs/verifier && chmod 755 /logs/verifier"
        if not self._keeps_processes:
            return reset_logs

        agent_uid = self._accounts.get(self._step.agent.user, Account()).uid or "0"
        tests_uid = self._accounts.get(self._step.verifier.user, Account()).uid or "0"
        if self._drop_capabilities and (tests_uid == "0" or tests_uid != agent_uid):
            return f"{processes.build_lockout_script(tests_uid)} && {{ {empty_logs}; }}"
        return f"{processes.SPARE_ONLY_SERVICES}; {processes.KILL_UNSPARED}; {reset_logs}"

    async def _copy_in_tests(self) -> CommandResult:
        if not self._task.brings_tests:
            return await self._replace_folder(self._step.test_layers, "/tests")
        layers = self._step.layers_to_add(image_brings_tests=True)
        archive = await asyncio.to_thread(archives.pack_task_folders, layers)
        return await self._unpack(archive, "/tests")

    async def _read_logs(self) -> dict[str, bytes]:
        """Read the files of LOG_PATTERNS with the shell's builtins, which the agent cannot have changed."""
        paths = " ".join(f"/logs/verifier/{pattern}" for pattern in LOG_PATTERNS)
        script = f"""count=0; for path in {paths}; do
            [[ -f $path && ! -L $path ]] && ((count++ < {MAX_LOGS})) || continue
            text=; read -r -N {MAX_LOG_BYTES} text <"$path"; printf '%s\\0%s\\0' "${{path##*/}}" "$text"
        done 2>/dev/null; true"""
        result = await self._evaluate(script, 2 * MAX_LOGS * MAX_LOG_BYTES)
        fields = result.output.split("\0")
        return {name: text.encode() for name, text in zip(fields[::2], fields[1::2], strict=False)}

    async def execute(self, command: ServiceCommand, output: OutputBuffer) -> CommandResult:
        if command.service != "main":
            assert self._run_in_sidecar
            return await self._run_in_sidecar(command, output)
        script = self._build_script(command.command, self._task.env, command.user)
        return await self._supervise(self._shell.run(script, command.timeout_sec, output))

    async def stop_processes(self) -> None:
        await self._evaluate(processes.KILL_ALL)

    async def unpack_at_root(self, preparation: str, archive: IO[bytes]) -> CommandResult:
        result = await self._evaluate(preparation)
        if result.exit_code:
            return result
        return await self._unpack(archive, "/")

    async def _replace_folder(self, sources: Sequence[Path], folder: str) -> CommandResult:
        archive = await asyncio.to_thread(archives.pack_task_folders, sources)
        result = await self._evaluate(_build_emptying_script(folder))
        if result.exit_code:
            return result
        return await self._unpack(archive, folder)

    async def _run_in_phase(
        self, command: str, phase: Phase, output_bytes: int = SCRIPT_OUTPUT_BYTES, as_agent: bool = True
    ) -> CommandResult:
        """Run a command with a phase's user, variables and timeout."""
        refusal = refuse_if_too_long(command)
        if refusal:
            return refusal
        memory_ulimit = f"-d {self._config.memory_mb * 1024}"
        script = self._build_script(command, phase.env, phase.user, memory_ulimit, as_agent)
        return await self._supervise(self._shell.run(script, phase.seconds, OutputBuffer(output_bytes)))

    def _build_script(
        self,
        command: str,
        env: Mapping[str, str],
        user: str | None,
        ulimit_options: str = "",
        as_agent: bool = False,
    ) -> str:
        """Return a script that sets the limits, folder, variables and user, and then becomes the command."""
        account = self._accounts.get(user, Account())
        prefix = account.prefix
        if as_agent and not prefix:
            prefix = self._drop_capabilities
        words = [*prefix, "/bin/bash", "-c", EVAL_FIRST_ARGUMENT, "bash", command]

        variables = {**self._image.env, **account.env, **env}
        assignments = join(f"{name}={value}" for name, value in variables.items())
        return (
            f"PATH=${{lorimer_path:-$PATH}}; ulimit -c 0 {ulimit_options} -f {self._config.file_mb * 1024}; "
            f"cd {quote(self._image.workdir)}; export {assignments or '_'}; exec {join(words)}"
        )

    async def _evaluate(self, script: str, output_bytes: int = 2000) -> CommandResult:
        return await self._supervise(self._shell.evaluate(script, output_bytes))

    async def _unpack(self, archive: bytes | IO[bytes], folder: str) -> CommandResult:
        return await self._supervise(self._shell.unpack(archive, folder))

    async def _supervise(
        self, request: Awaitable[CommandResult], on_exit: Callable[[], None] | None = None
    ) -> CommandResult:
        """Wait for the shell's answer to a request, or for the container to end.

        If the agent broke the container, the request fails, and so will its tests. If the infrastructure took
        the container away, this raises InfrastructureError, and the episode is retried.
        """
        answered = asyncio.ensure_future(request)
        ended = asyncio.create_task(self._lifecycle.has_ended.wait())
        try:
            if self._final_result is None:
                await asyncio.wait([answered, ended], return_when=asyncio.FIRST_COMPLETED)
                if on_exit:
                    on_exit()
                if answered.done():
                    with suppress(ShellDisconnected):
                        return answered.result()
                # The container's status says who is to blame, and it can arrive late.
                await asyncio.wait([ended], timeout=_WAIT_FOR_END_SECONDS)
        finally:
            answered.cancel()
            ended.cancel()

        reason = self._lifecycle.explain_end()
        self._final_result = CommandResult(f"[the sandbox has stopped: {reason}]", KILLED)
        return self._final_result


def _build_emptying_script(folder: str) -> str:
    """Return a script that empties a folder. Without capabilities, even root must first unlock its files."""
    entries = f"{folder}/{{*,.[!.]*,..?*}}"
    return f"[ -L {folder} ] && rm {folder}; chmod -R u+rwX {folder} 2>/dev/null; rm -rf {entries}"
