"""The Task type."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lorimer.tasks.docker.compose import Compose, Sidecar
from lorimer.tasks.harbor.task_file import Artifact, Healthcheck, McpServer, ServiceCommand
from lorimer.tasks.network_policy import NetworkPolicy


@dataclass(frozen=True)
class Phase:
    """How the agent, or the tests, are run. Without a `user`, it is the image's.

    `secrets` has the host's variable, and any default, for each that the tests ask to have filled in.
    """

    seconds: float
    env: dict[str, str]
    user: str | None
    network: NetworkPolicy
    secrets: dict[str, tuple[str, str | None]]


@dataclass(frozen=True)
class SeparateVerifier:
    """Tests that run in a fresh container, which gets nothing of the agent's but the artifacts."""

    environment: "Task"  # that container, as a task of one step
    artifacts: tuple[Artifact, ...]

    @property
    def brings_tests(self) -> bool:
        return self.environment.brings_tests


@dataclass(frozen=True)
class Step:
    """Most tasks have one step, without a name, whose folder is the task's.

    Later folders in `tests` are laid over earlier ones. The grader's `overlay` is laid over them all as the
    tests begin, and may be filled until then.
    """

    name: str
    folder: Path
    instruction: str
    oracle: Path
    tests: tuple[Path, ...]
    agent: Phase
    verifier: Phase
    solution_env: dict[str, str]
    least_rewards: dict[str, float]  # to go on to the next step
    healthcheck: Healthcheck | None
    overlay: Path | None = None
    collect_hooks: tuple[ServiceCommand, ...] = ()  # They run after the agent and before the tests.
    separate_verifier: SeparateVerifier | None = None

    @property
    def has_separate_verifier(self) -> bool:
        return self.separate_verifier is not None

    @property
    def test_layers(self) -> tuple[Path, ...]:
        """Return the folders that make up /tests, lowest first."""
        return (*self.tests, self.overlay) if self.overlay else self.tests

    def layers_to_add(self, image_brings_tests: bool) -> tuple[Path, ...]:
        """Return those of `test_layers` that a sandbox must bring in."""
        return self.test_layers[len(self.tests) :] if image_brings_tests else self.test_layers

    @property
    def files(self) -> Path | None:
        """They arrive in the working folder as the step begins."""
        return self.folder / "workdir" if self.name and (self.folder / "workdir").is_dir() else None


@dataclass(frozen=True)
class Task:
    folder: Path
    steps: tuple[Step, ...]
    image: str | None
    workdir: str | None
    env: dict[str, str]
    compose: Compose
    cpus: float | None
    gpus: int
    gpu_types: tuple[str, ...]
    memory_mb: int | None
    storage_mb: int | None
    network: NetworkPolicy  # while its services start
    build_seconds: float
    unmet_needs: tuple[str, ...]  # what it asks for that no sandbox gives
    only_last_step_counts: bool = False
    # By its metadata, or by a canary, with which authors ask that it not be trained on.
    is_benchmark: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)
    keywords: tuple[str, ...] = ()
    healthcheck: Healthcheck | None = None
    asks_for_network: bool = False  # in so many words, and not by Harbor's default
    host_variables: dict[str, bool] = field(default_factory=dict)  # each name, and whether it is required
    mcp_servers: tuple[McpServer, ...] = ()
    skills_dir: str | None = None  # a folder in the sandbox
    is_verifier: bool = False  # It stands for a separate verifier's container.
    verifier_context: Path | None = None  # Only a separate verifier whose image brings its tests has one.

    @property
    def build_context(self) -> Path:
        """The folder that holds its Dockerfile, and the files that the Dockerfile reads."""
        return self.verifier_context or self.folder / "environment"

    @property
    def brings_tests(self) -> bool:
        return self.verifier_context is not None

    @property
    def sidecars(self) -> tuple[Sidecar, ...]:
        return self.compose.sidecars

    @property
    def instruction(self) -> str:
        return "\n\n".join(step.instruction for step in self.steps)

    @property
    def has_oracle(self) -> bool:
        return all(step.oracle.is_file() for step in self.steps)

    @property
    def verifiers(self) -> list["Task"]:
        """Return the containers of its steps' separate verifiers."""
        return [step.separate_verifier.environment for step in self.steps if step.separate_verifier]

    @property
    def phases(self) -> list[Phase]:
        """Return the phases that run in its own container."""
        shared = [step.verifier for step in self.steps if not step.separate_verifier]
        return [*(step.agent for step in self.steps), *shared]

    @property
    def users(self) -> set[str]:
        """Return the users that it names for its own container."""
        hooks = [hook for step in self.steps for hook in step.collect_hooks if hook.service == "main"]
        named = [*(phase.user for phase in self.phases), *(hook.user for hook in hooks)]
        return {user for user in named if user}

    @property
    def starts_as_root(self) -> bool:
        """Only root can act as other users, or put artifacts anywhere."""
        return bool(self.users) or self.is_verifier

    @property
    def network_policies(self) -> set[NetworkPolicy]:
        """Return each policy that its own container is under at some time."""
        return {self.network, *(phase.network for phase in self.phases)}

    @property
    def may_use_network(self) -> bool:
        return any(policy.is_public for policy in self.network_policies)


def to_verifier_step(step: Step) -> Step:
    """Return a step as its separate verifier's container plays it: with tests, and no agent or hooks."""
    return replace(step, agent=step.verifier, collect_hooks=(), separate_verifier=None)
