"""This module loads a Harbor task folder as a `Task`, and refuses a broken one with the cause."""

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
from lorimer.tasks.harbor.host_references import HostReferences, find_references
from lorimer.tasks.harbor.task_file import (
    Artifact,
    EnvironmentTable,
    McpServer,
    PhaseTable,
    ServiceCommand,
    StepTable,
    TaskFile,
    parse_megabytes,
)
from lorimer.tasks.harbor.unknown_keys import find_unknown_keys
from lorimer.tasks.harbor.values import WrittenFloat
from lorimer.tasks.network_policy import NetworkPolicy
from lorimer.tasks.screen.oracle import read_oracle_actions
from lorimer.tasks.screen.packing import SERVER_NAME, build_oracle_variables, build_server
from lorimer.tasks.screen.settings import Screen
from lorimer.tasks.task import Phase, SeparateVerifier, Step, Task, to_verifier_step

_CANARY_COMMENT = r"<!--[^\n]*canary[^\n]*-->"
# A heading such as "# Roll back the canary release" is part of the instruction.
_CANARY_HEADING = r"#(?=[^\n]*canary)(?: *[\w-]*canary|[^\n]*(?:\bGUID\b|benchmark|canary string)[^\n]*)"
_CANARY = re.compile(rf"\A(?:\s*(?:{_CANARY_COMMENT}|{_CANARY_HEADING})\n)+", re.I)
_CANARY_GUID = re.compile(r"canary\s+GUID", re.I)
_DEFAULT_TIMEOUT_SECONDS = 600
_MAX_KEYS_REPORTED = 3
_PUBLIC_NETWORK = NetworkPolicy(is_public=True)
_NO_NETWORK = NetworkPolicy()
_DEFAULT_ARTIFACT = Artifact(source="/logs/artifacts")
# DeepSWE's tasks have this script in place of a collect hook.
_COLLECT_SCRIPT = "pre_artifacts.sh"
_COLLECT_SCRIPT_SECONDS = 300
_EMPTY_CONTEXT = Path(os.devnull)
NEEDS_REWARD = "set reward.function, reward.match or reward.judge"


def load_task(folder: Path, host_values: Mapping[str, str] | None = None) -> Task:
    """Read a task folder. Raise TaskError, with the cause, if it is not a valid task.

    `host_values` fills in the task's references to host variables. Only a sandbox passes it, so a task that
    is loaded anywhere else holds no secret.
    """
    try:
        check_entries(folder)
        return _TaskReader(folder, HostReferences(host_values or {})).read_task()
    except ValidationError as error:
        raise _explain_invalid_value(error) from error
    except (InputError, OSError) as error:
        raise TaskError(str(error)) from error


def has_tests_folder(folder: Path) -> bool:
    """Return whether a task is meant to have tests. A task with no tests/ at all is left to [reward]."""
    return (folder / "tests").exists() or any(folder.glob("steps/*/tests"))


class _TaskReader:
    """A _TaskReader combines one folder's task.toml, compose file and scripts into a `Task`."""

    def __init__(self, folder: Path, host: HostReferences) -> None:
        self._folder = folder
        self._host = host
        self._file = _read_task_file(folder)
        self._screen = _read_screen(self._file)
        self._agent_container = self._read_container(self._file.environment, folder / "environment")

    def read_task(self) -> Task:
        file = self._file
        steps = tuple(map(self._read_step, file.steps)) or (self._read_step(None),)
        mcp_servers = tuple(map(self._fill_mcp_server, file.environment.mcp_servers))
        if self._screen:
            mcp_servers += (build_server(self._screen),)
        task = replace(self._agent_container, steps=steps)

        unmet_needs = list(file.iter_unmet_needs())
        for container in (task, *task.verifiers):
            unmet_needs += container.unmet_needs

        return replace(
            task,
            unmet_needs=tuple(dict.fromkeys(unmet_needs)),
            only_last_step_counts=file.multi_step_reward_strategy == "final",
            is_benchmark=bool(file.metadata.get("benchmark")) or _has_canary(self._folder, steps),
            metadata=file.metadata,
            keywords=tuple(file.task.keywords),
            healthcheck=file.environment.healthcheck,
            asks_for_network=_asks_for_network(file),
            host_variables=self._host.is_required,
            mcp_servers=mcp_servers,
            skills_dir=file.environment.skills_dir,
        )

    def _read_container(self, table: EnvironmentTable, context: Path) -> Task:
        """Describe the agent's container or a separate verifier's, as a task with no steps yet."""
        dockerfile = context / "Dockerfile"
        if dockerfile.exists():
            name = str(dockerfile.relative_to(self._folder))
            cause = diagnose_non_plain_text(_read_required_text(self._folder, name))
            if cause:
                raise TaskError(f"{name}: {cause}")
        if (context / ".dockerignore").is_file():
            # This raises now if the file is too large or is not text.
            read_text(context / ".dockerignore", input_limits.SETTINGS_BYTES)

        compose = read_compose(context, ComposeVariables(table.env, self._host))
        network = table.network or _PUBLIC_NETWORK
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
            storage_mb=table.storage_mb or parse_megabytes(table.storage),
            memory_mb=table.memory_mb or parse_megabytes(table.memory),
            network=_NO_NETWORK if compose.is_offline else network,
            build_seconds=table.build_timeout_sec,
            unmet_needs=compose.unmet_needs,
            screen=self._screen,
        )

    def _fill_mcp_server(self, server: McpServer) -> McpServer:
        headers = {name: self._host.fill_text(value) for name, value in server.headers.items()}
        url = self._host.fill_text(server.url) if server.url else server.url
        return server.model_copy(update={"url": url, "headers": headers})

    def _read_step(self, declared: StepTable | None) -> Step:
        """Read one of the `[[steps]]` of task.toml, or with None the single step of a task without any."""
        file = self._file
        table = declared or StepTable(name="only")
        prefix = f"steps/{table.name}/" if declared else ""
        folder = self._folder / prefix
        instruction = _read_instruction(self._folder, f"{prefix}instruction.md")
        solution_parent = folder if (folder / "solution").is_dir() else self._folder
        oracle = solution_parent / "solution" / "solve.sh"

        is_separate = (table.verifier.environment_mode or file.verifier.environment_mode) == "separate"
        verifier_container = self._read_verifier_container(table, folder) if is_separate else None
        tests = self._find_test_folders(prefix, verifier_container)
        self._check_scripts(oracle, [test_folder / "test.sh" for test_folder in tests])
        read_oracle_actions(oracle, self._screen)  # This raises now if an action is not valid.
        screen_env = build_oracle_variables(self._screen) if self._screen else {}

        agent = self._read_phase(self._agent_container, file.agent, table.agent, may_have_secrets=False)
        # A later step's agent, in the same container, could find a secret that the tests had left behind.
        is_last_step = declared is None or declared is file.steps[-1]
        verifier = self._read_phase(
            verifier_container or self._agent_container,
            file.verifier,
            table.verifier,
            may_have_secrets=is_separate or is_last_step,
        )
        step = Step(
            name=table.name if declared else "",
            folder=folder,
            instruction=instruction,
            oracle=oracle,
            tests=tests,
            agent=agent,
            verifier=verifier,
            solution_env=agent.env | screen_env | self._host.fill_table(file.solution.env),
            least_rewards=table.min_reward_by_name,
            healthcheck=table.healthcheck,
            collect_hooks=self._read_collect_hooks(table),
        )
        if verifier_container is None:
            return step

        environment = replace(verifier_container, steps=(to_verifier_step(step),))
        return replace(step, separate_verifier=SeparateVerifier(environment, self._read_artifacts(table)))

    def _find_test_folders(self, prefix: str, verifier_container: Task | None) -> tuple[Path, ...]:
        """Return the folders of a step's tests: the task's shared one, then the step's own."""
        step_tests = self._folder / prefix / "tests"
        tests = tuple(filter(Path.is_dir, dict.fromkeys([self._folder / "tests", step_tests])))
        if verifier_container and verifier_container.brings_tests:
            if verifier_container.build_context.is_dir():
                return (verifier_container.build_context,)
            return tests or (step_tests,)

        needs_script = verifier_container is not None or has_tests_folder(self._folder)
        if needs_script and not any((folder / "test.sh").is_file() for folder in tests):
            raise TaskError(f"{prefix}tests/test.sh is missing")
        return tests

    def _check_scripts(self, oracle: Path, test_scripts: Sequence[Path]) -> None:
        for script in filter(Path.exists, [oracle, *test_scripts]):
            check_size(script, check_file(script), input_limits.TEXT_BYTES)
        _check_not_ignored([oracle], self._folder)
        _check_not_ignored(test_scripts, self._folder)
        if oracle.exists():
            read_text(oracle)  # A model is shown the oracle, so it must be text.

    def _read_verifier_container(self, step: StepTable, step_folder: Path) -> Task:
        """Describe a separate verifier's container.

        Its image is the step's own if there is one, or else the task's verifier's, or else the agent's.
        """
        file = self._file
        table = step.verifier.environment or file.verifier.environment or file.environment
        candidates = [(step.verifier.environment, step_folder)] if file.steps else []
        candidates.append((file.verifier.environment, self._folder))
        for candidate_table, folder in candidates:
            image = candidate_table.docker_image if candidate_table else None
            has_files = any((folder / "tests" / name).is_file() for name in ("Dockerfile", COMPOSE_FILES[0]))
            if image or has_files:
                context = folder / "tests" if has_files else _EMPTY_CONTEXT
                container = self._read_container(table, context)
                return replace(container, image=image, is_verifier=True, verifier_context=context)

        container = self._read_container(table, self._agent_container.build_context)
        return replace(container, image=self._agent_container.image, is_verifier=True)

    def _read_phase(
        self, container: Task, task_table: PhaseTable, step_table: PhaseTable, may_have_secrets: bool
    ) -> Phase:
        """Merge the settings of a phase. The step's override the task's, which override the container's."""
        user = task_table.user if step_table.user is None else step_table.user
        declared_env = task_table.env | step_table.env
        secrets = find_references(declared_env) if may_have_secrets else {}
        plain_env = {name: value for name, value in declared_env.items() if name not in secrets}
        network = step_table.network or task_table.network or container.network
        return Phase(
            seconds=step_table.timeout_sec or task_table.timeout_sec or _DEFAULT_TIMEOUT_SECONDS,
            env=container.env | self._host.fill_table(plain_env),
            user=None if user is None else str(user),
            network=_NO_NETWORK if container.compose.is_offline else network,
            secrets=secrets,
        )

    def _read_collect_hooks(self, step: StepTable) -> tuple[ServiceCommand, ...]:
        hooks = [*self._file.verifier.collect, *step.verifier.collect]
        if not hooks and (self._folder / _COLLECT_SCRIPT).is_file():
            script = _read_required_text(self._folder, _COLLECT_SCRIPT)
            hooks.append(ServiceCommand(command=script, timeout_sec=_COLLECT_SCRIPT_SECONDS))
        for hook in hooks:
            self._check_service(hook.service, "a collect hook")
        return tuple(hooks)

    def _read_artifacts(self, step: StepTable) -> tuple[Artifact, ...]:
        artifacts = [*self._file.artifacts, *step.artifacts]
        for artifact in artifacts:
            self._check_service(artifact.service, f"the artifact {artifact.source}")
            if artifact.path == "/":
                raise TaskError("task.toml: an artifact cannot be the whole of /")

        main_paths = [artifact.path for artifact in artifacts if artifact.service == "main"]
        if _DEFAULT_ARTIFACT.path not in main_paths:
            artifacts.insert(0, _DEFAULT_ARTIFACT)
        return tuple(artifacts)

    def _check_service(self, name: str, wanted_by: str) -> None:
        services = ["main", *(sidecar.name for sidecar in self._agent_container.sidecars)]
        if name not in services:
            raise TaskError(f"task.toml: {wanted_by} is from the service {name}, which no compose file has")


def _read_task_file(folder: Path) -> TaskFile:
    values = parse_toml(_read_required_text(folder, "task.toml"), "task.toml", WrittenFloat)
    problems = [key.problem for key in find_unknown_keys(values)]
    if problems:
        raise TaskError(f"task.toml: {'; '.join(problems[:_MAX_KEYS_REPORTED])}")
    return TaskFile.model_validate(values)


def _read_screen(file: TaskFile) -> Screen | None:
    if "screen" not in file.metadata:
        return None
    if any(server.name == SERVER_NAME for server in file.environment.mcp_servers):
        raise TaskError(
            f"task.toml: the MCP server {SERVER_NAME} has the name of the screen's own; rename it"
        )
    try:
        return Screen.model_validate(file.metadata["screen"])
    except ValidationError as error:
        raise _explain_invalid_value(error, table=("metadata", "screen")) from error


def _explain_invalid_value(error: ValidationError, table: Sequence[str] = ()) -> TaskError:
    first_error = error.errors()[0]
    key = ".".join(map(str, [*table, *first_error["loc"]]))
    problem = first_error["msg"].removeprefix("Value error, ")
    return TaskError(": ".join(filter(None, ["task.toml", key, problem])))


def _asks_for_network(file: TaskFile) -> bool:
    tables = [file.environment, file.agent, file.verifier, file.verifier.environment]
    for step in file.steps:
        tables += [step.agent, step.verifier, step.verifier.environment]
    has_public_mode = any(table and table.network_mode == "public" for table in tables)
    return has_public_mode or bool(file.environment.allow_internet)


def _check_not_ignored(scripts: Sequence[Path], root: Path) -> None:
    """Refuse a task whose .harborignore files exclude all of these scripts, which override each other."""
    present = [script for script in scripts if script.exists()]
    kept = [path for script in scripts for path in list_unignored(script.parent)]
    if present and set(present).isdisjoint(kept):
        raise TaskError(f".harborignore leaves out {present[-1].relative_to(root)}")


def _read_required_text(root: Path, name: str) -> str:
    file = root / name
    if file.exists():
        return read_text(file, input_limits.SETTINGS_BYTES)

    # Windows hides the .txt that Notepad adds, and ignores letter case.
    siblings = [path.name for path in file.parent.glob("*")]
    misnamed = [sibling for sibling in siblings if sibling.lower().removesuffix(".txt") == file.name]
    advice = f"; rename {misnamed[0]}" if misnamed and misnamed[0] != file.name else ""
    raise TaskError(f"{name} is missing{advice}")


def _read_instruction(root: Path, name: str) -> str:
    """Return the text of an instruction file, without any canary at its top."""
    text = _read_required_text(root, name)
    cause = diagnose_non_plain_text(text, is_markdown=True)
    if cause:
        raise TaskError(f"{name}: {cause}")

    instruction = _CANARY.sub("", text).strip()
    if not instruction:
        raise TaskError(f"{name} is empty")
    return instruction


def _has_canary(folder: Path, steps: tuple[Step, ...]) -> bool:
    """Return whether a task has a canary string. Terminal-Bench puts one at the top of every file."""
    if any(_CANARY.match(read_text(step.folder / "instruction.md")) for step in steps):
        return True

    files = [folder / "task.toml", folder / "environment/Dockerfile"]
    for step in steps:
        files += [step.oracle, *(tests / "test.sh" for tests in step.tests[-1:])]
    texts = (decode(read_bytes(file, input_limits.TEXT_BYTES)) for file in files if file.is_file())
    return any(_CANARY_GUID.search(text[:2000]) for text in texts)
