"""Reading Harbor task folders."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from lorimer.core import input_limits
from lorimer.core.errors import InputError, TaskError
from lorimer.core.text import (
    check_file,
    check_size,
    decode,
    diagnose_non_plain_text,
    parse_toml,
    read_bytes,
    read_text,
)
from lorimer.tasks.docker.compose import COMPOSE_FILES, read_compose
from lorimer.tasks.docker.compose_variables import ComposeVariables
from lorimer.tasks.files.listing import check_entries
from lorimer.tasks.harbor.harborignore import list_unignored
from lorimer.tasks.harbor.host_references import HostReferences, references_in
from lorimer.tasks.harbor.task_file import (
    Artifact,
    EnvironmentTable,
    McpServer,
    PhaseTable,
    ServiceCommand,
    StepTable,
    TaskFile,
    megabytes,
)
from lorimer.tasks.harbor.unknown_keys import unknown_keys
from lorimer.tasks.harbor.values import WrittenFloat
from lorimer.tasks.network_policy import NetworkPolicy
from lorimer.tasks.task import Phase, SeparateVerifier, Step, Task, to_verifier_step

_CANARY_COMMENT = r"<!--[^\n]*canary[^\n]*-->"
# A heading such as "# Roll back the canary release" is part of the instruction.
_CANARY_HEADING = r"#(?=[^\n]*canary)(?: *[\w-]*canary|[^\n]*(?:\bGUID\b|benchmark|canary string)[^\n]*)"
_CANARY = re.compile(rf"\A(?:\s*(?:{_CANARY_COMMENT}|{_CANARY_HEADING})\n)+", re.I)
_CANARY_GUID = re.compile(r"canary\s+GUID", re.I)
_USUAL_SECONDS = 600
_MOST_NAMED_KEYS = 3
_PUBLIC = NetworkPolicy(is_public=True)
_USUAL_ARTIFACT = Artifact(source="/logs/artifacts")
# DeepSWE's tasks have this script in place of a collect hook.
_COLLECT_SCRIPT = "pre_artifacts.sh"
_COLLECT_SCRIPT_SECONDS = 300
_NO_FILES = Path(os.devnull)


def load_task(folder: Path, host_values: Mapping[str, str] | None = None) -> Task:
    """Read a task. Only a sandbox passes `host_values`, so a task that is read elsewhere holds no secret."""
    try:
        check_entries(folder)
        return _Reader(folder, HostReferences(host_values or {})).task()
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        problem = first["msg"].removeprefix("Value error, ")
        raise TaskError(": ".join(filter(None, ["task.toml", place, problem]))) from error
    except (InputError, OSError) as error:
        raise TaskError(str(error)) from error


class _Reader:
    def __init__(self, folder: Path, host: HostReferences) -> None:
        self._folder = folder
        self._host = host
        values = parse_toml(_required_text(folder, "task.toml"), "task.toml", WrittenFloat)
        if unknown := unknown_keys(values):
            raise TaskError(f"task.toml: {'; '.join(key.problem for key in unknown[:_MOST_NAMED_KEYS])}")
        self._file = TaskFile.model_validate(values)
        self._agents = self._container(self._file.environment, folder / "environment")

    def task(self) -> Task:
        file = self._file
        steps = tuple(map(self._step, file.steps)) or (self._step(None),)
        servers = tuple(map(self._mcp_server, file.environment.mcp_servers))
        task = replace(self._agents, steps=steps)
        needs = [*file.unmet_needs(), *(need for one in (task, *task.verifiers) for need in one.unmet_needs)]
        tables = [file.environment, file.agent, file.verifier, file.verifier.environment]
        tables += [
            one for step in file.steps for one in (step.agent, step.verifier, step.verifier.environment)
        ]
        return replace(
            task,
            unmet_needs=tuple(dict.fromkeys(needs)),
            only_last_step_counts=file.multi_step_reward_strategy == "final",
            is_benchmark=bool(file.metadata.get("benchmark")) or _has_canary(self._folder, steps),
            metadata=file.metadata,
            keywords=tuple(file.task.keywords),
            healthcheck=file.environment.healthcheck,
            asks_for_network=any(table and table.network_mode == "public" for table in tables)
            or bool(file.environment.allow_internet),
            host_variables=self._host.is_required,
            mcp_servers=servers,
            skills_dir=file.environment.skills_dir,
        )

    def _container(self, table: EnvironmentTable, context: Path) -> Task:
        """Read what the agent's container and a verifier's have in common, as a task with no steps yet."""
        if (context / "Dockerfile").exists():
            name = str((context / "Dockerfile").relative_to(self._folder))
            if cause := diagnose_non_plain_text(_required_text(self._folder, name)):
                raise TaskError(f"{name}: {cause}")
        if (context / ".dockerignore").is_file():
            read_text(context / ".dockerignore", input_limits.SETTINGS_BYTES)
        compose = read_compose(context, ComposeVariables(table.env, self._host))
        return Task(
            folder=self._folder,
            steps=(),
            image=table.docker_image,
            workdir=table.workdir or compose.workdir,
            env=compose.env | self._host.fill_table(table.env),
            compose=compose,
            cpus=table.cpus,
            gpus=table.gpus,
            gpu_types=tuple(table.gpu_types),
            storage_mb=table.storage_mb or megabytes(table.storage),
            memory_mb=table.memory_mb or megabytes(table.memory),
            network=NetworkPolicy() if compose.is_offline else table.network or _PUBLIC,
            build_seconds=table.build_timeout_sec,
            unmet_needs=compose.unmet_needs,
        )

    def _mcp_server(self, server: McpServer) -> McpServer:
        headers = {name: self._host.fill_text(value) for name, value in server.headers.items()}
        return server.model_copy(
            update={"url": server.url and self._host.fill_text(server.url), "headers": headers}
        )

    def _step(self, named: StepTable | None) -> Step:
        file = self._file
        table = named or StepTable(name="only")
        folder = self._folder / "steps" / table.name if named else self._folder
        place = f"steps/{table.name}/" if named else ""
        instruction = _instruction(self._folder, f"{place}instruction.md")
        oracle = (folder if (folder / "solution").is_dir() else self._folder) / "solution" / "solve.sh"
        tests = tuple(
            one / "tests" for one in dict.fromkeys([self._folder, folder]) if (one / "tests").is_dir()
        )
        is_separate = (table.verifier.environment_mode or file.verifier.environment_mode) == "separate"
        verifiers = self._verifier_container(table, folder) if is_separate else None
        if verifiers and verifiers.brings_tests:
            tests = (
                (verifiers.build_context,)
                if verifiers.build_context.is_dir()
                else tests or (folder / "tests",)
            )
        elif not any((one / "test.sh").is_file() for one in tests):
            raise TaskError(f"{place}tests/test.sh is missing")
        for script in filter(Path.exists, [oracle, *(one / "test.sh" for one in tests)]):
            check_size(script, check_file(script), input_limits.TEXT_BYTES)
        _check_not_ignored([oracle], self._folder)
        _check_not_ignored([one / "test.sh" for one in tests], self._folder)
        if oracle.exists():
            read_text(oracle)  # A model is shown the solution, so it must be text.
        agent = self._phase(self._agents, file.agent, table.agent, may_have_secrets=False)
        # An agent that came after the tests, in their container, could find a secret that they had left.
        may_have_secrets = is_separate or named is None or named is file.steps[-1]
        least = table.min_reward
        step = Step(
            name=table.name if named else "",
            folder=folder,
            instruction=instruction,
            oracle=oracle,
            tests=tests,
            agent=agent,
            verifier=self._phase(verifiers or self._agents, file.verifier, table.verifier, may_have_secrets),
            solution_env=agent.env | self._host.fill_table(file.solution.env),
            least_rewards={"reward": least} if isinstance(least, float) else least or {},
            healthcheck=table.healthcheck,
            collect_hooks=self._collect_hooks(table),
        )
        if verifiers is None:
            return step
        environment = replace(verifiers, steps=(to_verifier_step(step),))
        return replace(step, separate_verifier=SeparateVerifier(environment, self._artifacts(table)))

    def _verifier_container(self, step: StepTable, step_folder: Path) -> Task:
        """Its image is the first there is of the step's own, the task's verifier's, and the agent's."""
        file = self._file
        table = step.verifier.environment or file.verifier.environment or file.environment
        candidates = [(step.verifier.environment, step_folder)] if file.steps else []
        for own_table, folder in [*candidates, (file.verifier.environment, self._folder)]:
            image = own_table.docker_image if own_table else None
            has_files = any((folder / "tests" / name).is_file() for name in ("Dockerfile", COMPOSE_FILES[0]))
            if image or has_files:
                context = folder / "tests" if has_files else _NO_FILES
                return replace(
                    self._container(table, context), image=image, is_verifier=True, verifier_context=context
                )
        return replace(
            self._container(table, self._agents.build_context), image=self._agents.image, is_verifier=True
        )

    def _phase(self, container: Task, outer: PhaseTable, inner: PhaseTable, may_have_secrets: bool) -> Phase:
        user = outer.user if inner.user is None else inner.user
        declared = outer.env | inner.env
        secrets = references_in(declared) if may_have_secrets else {}
        plain = {name: value for name, value in declared.items() if name not in secrets}
        network = inner.network or outer.network or container.network
        return Phase(
            seconds=inner.timeout_sec or outer.timeout_sec or _USUAL_SECONDS,
            env=container.env | self._host.fill_table(plain),
            user=None if user is None else str(user),
            network=NetworkPolicy() if container.compose.is_offline else network,
            secrets=secrets,
        )

    def _collect_hooks(self, step: StepTable) -> tuple[ServiceCommand, ...]:
        hooks = [*self._file.verifier.collect, *step.verifier.collect]
        if not hooks and (self._folder / _COLLECT_SCRIPT).is_file():
            script = _required_text(self._folder, _COLLECT_SCRIPT)
            hooks.append(ServiceCommand(command=script, timeout_sec=_COLLECT_SCRIPT_SECONDS))
        for hook in hooks:
            self._check_service(hook.service, "a collect hook")
        return tuple(hooks)

    def _artifacts(self, step: StepTable) -> tuple[Artifact, ...]:
        artifacts = [*self._file.artifacts, *step.artifacts]
        for artifact in artifacts:
            self._check_service(artifact.service, f"the artifact {artifact.source}")
            if artifact.path == "/":
                raise TaskError("task.toml: an artifact cannot be the whole of /")
        names_the_usual = any(one.path == _USUAL_ARTIFACT.path and one.service == "main" for one in artifacts)
        return tuple(artifacts if names_the_usual else [_USUAL_ARTIFACT, *artifacts])

    def _check_service(self, name: str, wanted_by: str) -> None:
        if name not in ("main", *(one.name for one in self._agents.sidecars)):
            raise TaskError(f"task.toml: {wanted_by} is from the service {name}, which no compose file has")


def _check_not_ignored(scripts: Sequence[Path], root: Path) -> None:
    """Refuse a task whose .harborignore files leave it none of these scripts, which lie over each other."""
    present = [script for script in scripts if script.exists()]
    kept = [path for script in scripts for path in list_unignored(script.parent)]
    if present and set(present).isdisjoint(kept):
        raise TaskError(f".harborignore leaves out {present[-1].relative_to(root)}")


def _required_text(root: Path, name: str) -> str:
    if (file := root / name).exists():
        return read_text(file, input_limits.SETTINGS_BYTES)
    # Windows hides the .txt that Notepad adds, and takes no notice of case.
    near = [one.name for one in file.parent.glob("*") if one.name.lower().removesuffix(".txt") == file.name]
    advice = f"; rename {near[0]}" if near and near[0] != file.name else ""
    raise TaskError(f"{name} is missing{advice}")


def _instruction(root: Path, name: str) -> str:
    text = _required_text(root, name)
    if cause := diagnose_non_plain_text(text, is_markdown=True):
        raise TaskError(f"{name}: {cause}")
    instruction = _CANARY.sub("", text).strip()
    if not instruction:
        raise TaskError(f"{name} is empty")
    return instruction


def _has_canary(folder: Path, steps: tuple[Step, ...]) -> bool:
    """Terminal-Bench puts it at the top of every file."""
    if any(_CANARY.match(read_text(step.folder / "instruction.md")) for step in steps):
        return True
    files = [folder / "task.toml", folder / "environment/Dockerfile"]
    files += [file for step in steps for file in (step.oracle, step.tests[-1] / "test.sh")]
    texts = (decode(read_bytes(file, input_limits.TEXT_BYTES)) for file in files if file.is_file())
    return any(_CANARY_GUID.search(text[:2000]) for text in texts)
