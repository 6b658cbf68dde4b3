"""This module defines `Task`, the in-memory form of a task folder. `harbor/reader.py` creates it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lorimer.tasks.docker.compose import Compose, Sidecar
from lorimer.tasks.harbor.task_file import Artifact, Healthcheck, McpServer, ServiceCommand
from lorimer.tasks.network_policy import NetworkPolicy
from lorimer.tasks.screen.settings import Screen


@dataclass(frozen=True)
class Phase:
    """A Phase holds the conditions under which the agent, or the verifier, runs in one step."""

    seconds: float
    """The timeout."""
    env: dict[str, str]
    user: str | None
    """None means the image's own user."""
    network: NetworkPolicy
    secrets: dict[str, tuple[str, str | None]]
    """For each variable that the verifier wants filled in: the host variable's name, and any default."""


@dataclass(frozen=True)
class SeparateVerifier:
    """A SeparateVerifier runs the tests in a fresh container, which gets only the agent's artifacts."""

    environment: "Task"
    """The verifier's container, described as a task with one step."""
    artifacts: tuple[Artifact, ...]

    @property
    def brings_tests(self) -> bool:
        return self.environment.brings_tests


@dataclass(frozen=True)
class Step:
    """A Step is one instruction with its oracle and its verifier.

    Most tasks have a single step, whose name is empty and whose folder is the task's own.
    """

    name: str
    folder: Path
    instruction: str
    oracle: Path
    """The path of solve.sh, which may not exist."""
    tests: tuple[Path, ...]
    """The folders that are copied to /tests. Later ones are laid over earlier ones. There may be none."""
    agent: Phase
    verifier: Phase
    solution_env: dict[str, str]
    least_rewards: dict[str, float]
    """The minimum of each named reward that an episode needs to go on to the next step."""
    healthcheck: Healthcheck | None
    overlay: Path | None = None
    """The grader's own folder, which is laid over `tests` as the tests begin and may change until then."""
    collect_hooks: tuple[ServiceCommand, ...] = ()
    """Commands that run after the agent and before the tests."""
    separate_verifier: SeparateVerifier | None = None

    @property
    def has_separate_verifier(self) -> bool:
        return self.separate_verifier is not None

    @property
    def test_layers(self) -> tuple[Path, ...]:
        """Return the folders that make up /tests, lowest first."""
        return (*self.tests, self.overlay) if self.overlay else self.tests

    def layers_to_add(self, image_brings_tests: bool) -> tuple[Path, ...]:
        """Return those of `test_layers` that a sandbox must copy in, because its image lacks them."""
        if image_brings_tests:
            return self.test_layers[len(self.tests) :]
        return self.test_layers

    @property
    def files(self) -> Path | None:
        """Return the folder that is copied into the working folder as the step begins, if there is one."""
        workdir = self.folder / "workdir"
        return workdir if self.name and workdir.is_dir() else None


@dataclass(frozen=True)
class Task:
    """A Task holds everything that a task folder declares: its steps, its container and its resources."""

    folder: Path
    steps: tuple[Step, ...]
    image: str | None
    """The prebuilt image that task.toml names. Without one, the Dockerfile defines the image."""
    workdir: str | None
    env: dict[str, str]
    compose: Compose
    cpus: float | None
    gpus: int
    gpu_types: tuple[str, ...]
    memory_mb: int | None
    storage_mb: int | None
    network: NetworkPolicy
    """The policy while the task's services start. Each `Phase` has its own."""
    build_seconds: float
    unmet_needs: tuple[str, ...]
    """A description of each thing that the task asks for and no sandbox provides."""
    only_last_step_counts: bool = False
    is_benchmark: bool = False
    """The task's metadata or a canary string, with which authors ask not to be trained on, sets this."""
    metadata: dict[str, Any] = field(default_factory=dict)
    keywords: tuple[str, ...] = ()
    healthcheck: Healthcheck | None = None
    asks_for_network: bool = False
    """Whether task.toml asks for the public network explicitly, and not just by Harbor's default."""
    host_variables: dict[str, bool] = field(default_factory=dict)
    """The name of each host variable that the task refers to, and whether it is required."""
    mcp_servers: tuple[McpServer, ...] = ()
    """These include the server of the task's screen, if it has one."""
    screen: Screen | None = None
    skills_dir: str | None = None
    """A folder in the sandbox that holds the task's skills."""
    is_verifier: bool = False
    """Whether this object describes a separate verifier's container."""
    verifier_context: Path | None = None
    """The build context of a separate verifier whose image contains the tests."""
    row_digest: str | None = None
    """The digest of a task that is a row. Its `folder` does not identify it, since all rows share that."""
    row_place: str = ""
    """Where the row is in its file, such as "line 7". A row that comes from a run's store has no place."""

    def locate(self, problem: str) -> str:
        """Return a problem of this task with its line, because a hash is no help in finding a row."""
        return f"{problem} ({self.row_place})" if self.row_place else problem

    @property
    def is_row(self) -> bool:
        return self.row_digest is not None

    @property
    def build_context(self) -> Path:
        """Return the folder that holds the Dockerfile and the files that it copies."""
        return self.verifier_context or self.folder / "environment"

    @property
    def brings_tests(self) -> bool:
        """Return whether the image already contains /tests."""
        return self.verifier_context is not None

    @property
    def sidecars(self) -> tuple[Sidecar, ...]:
        return self.compose.sidecars

    @property
    def instruction(self) -> str:
        """Return the instructions of all the steps as one text."""
        return "\n\n".join(step.instruction for step in self.steps)

    @property
    def has_oracle(self) -> bool:
        return all(step.oracle.is_file() for step in self.steps)

    @property
    def has_tests(self) -> bool:
        """Return whether tests score the task. If they do not, the config's [reward] must."""
        return all(step.tests for step in self.steps)

    @property
    def is_rewritable(self) -> bool:
        """Return whether the gate could check a rewrite of the task, which takes tests and an oracle."""
        return self.has_tests and self.has_oracle

    @property
    def verifiers(self) -> list["Task"]:
        """Return the containers of the steps' separate verifiers."""
        return [step.separate_verifier.environment for step in self.steps if step.separate_verifier]

    @property
    def phases(self) -> list[Phase]:
        """Return the phases that run in the task's own container."""
        agent_phases = [step.agent for step in self.steps]
        verifier_phases = [step.verifier for step in self.steps if not step.separate_verifier]
        return agent_phases + verifier_phases

    @property
    def users(self) -> set[str]:
        """Return the users that the task names for its own container."""
        hooks = [hook for step in self.steps for hook in step.collect_hooks]
        hook_users = {hook.user for hook in hooks if hook.user and hook.service == "main"}
        return hook_users | {phase.user for phase in self.phases if phase.user}

    @property
    def starts_as_root(self) -> bool:
        """Return whether the container needs root, to act as other users or to put artifacts anywhere."""
        return bool(self.users) or self.is_verifier

    @property
    def network_policies(self) -> set[NetworkPolicy]:
        """Return each policy that applies to the task's own container at some time."""
        return {self.network, *(phase.network for phase in self.phases)}

    @property
    def may_use_network(self) -> bool:
        return any(policy.is_public for policy in self.network_policies)


def to_verifier_step(step: Step) -> Step:
    """Return a step as its separate verifier's container runs it: with tests, and no agent or hooks."""
    return replace(step, agent=step.verifier, collect_hooks=(), separate_verifier=None)
