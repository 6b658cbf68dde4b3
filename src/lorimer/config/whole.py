"""This module defines the whole config. A key's docstring is its entry in the manual and the JSON Schema."""

import re
from collections.abc import Container
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    ValidationInfo,
    field_validator,
    model_validator,
)

from lorimer.cluster.settings import ClusterConfig, PendingTimeouts
from lorimer.config.series import (
    LimitsConfig,
    PromotionConfig,
    RetentionConfig,
    WebhookConfig,
)
from lorimer.core import input_limits
from lorimer.core.errors import InputError
from lorimer.core.section import Count, CountOrZero, Section
from lorimer.core.wording import suggest
from lorimer.curriculum.settings import CurriculumConfig
from lorimer.gateway.settings import EndpointConfig, EpisodeConfig
from lorimer.harness.settings import HarnessConfig
from lorimer.inference.settings import EngineConfig
from lorimer.reward.settings import RewardConfig
from lorimer.sandbox.settings import SandboxConfig
from lorimer.synthesis.settings import SynthesisSettings, WriterConfig
from lorimer.tasks.builtin.families import FAMILIES
from lorimer.tasks.builtin.families.follow_ups import FOLLOW_UPS
from lorimer.tasks.builtin.settings import BUILTIN, BuiltinConfig
from lorimer.tasks.rows.settings import RowsConfig
from lorimer.tasks.sources.git import Repository
from lorimer.training.settings import TrainConfig


def _validate_tracking_uri(uri: str) -> str:
    if not re.match(r"https?://.|(sqlite|postgresql|mysql|mssql)(\+\w+)?://.", uri):
        raise ValueError("it should be a server like http://host:5000 or a database like sqlite:///mlflow.db")
    return uri


def _validate_tasks_source(text: str) -> str:
    try:
        Repository.parse(text)
    except InputError as error:
        raise ValueError(str(error)) from error
    return text


def _validate_series_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?", name):
        raise ValueError("it takes up to 40 lower-case letters, digits and inner hyphens")
    return name


class WarmStartConfig(Section):
    """These settings control the supervised fine-tuning that comes before RL."""

    demonstrations: CountOrZero = 0
    """This many episodes are demonstrated before RL, and the model imitates those that pass.
    0 skips the warm start."""
    epochs: Count = 1
    """The model learns from each demonstration this many times."""
    batch_size: Count = 8
    """Each step of the warm start learns from this many demonstrations."""
    learning_rate: PositiveFloat = 1e-5
    """This is AdamW's learning rate during the warm start."""
    teacher: EndpointConfig = EndpointConfig()
    """This model demonstrates instead of the oracles. It is sent your tasks and the
    harness's prompts."""

    @model_validator(mode="after")
    def _check_teacher_has_demonstrations(self) -> Self:
        if self.teacher.url and not self.demonstrations:
            raise ValueError("a teacher is named, so demonstrations must say how many episodes it runs")
        return self


class EvaluationConfig(Section):
    """These settings choose the held-out tasks, and how many episodes each checkpoint runs on them."""

    episodes: Count = 144
    """Each checkpoint runs this many episodes under the seen white-box harnesses, as many under the
    unseen ones, and as many under each black box."""
    held_out_share: float = Field(default=0.25, gt=0, lt=1)
    """Each of your own tasks has this chance of being
    [held out](tasks.md#held-out-tasks), if you name none."""
    held_out: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """These tasks of your own are [held out](tasks.md#naming-the-split), chosen by name, `id` or
    `group`, like `["billing-*", "fix-17"]`. The others are trained on. Default: chosen by a hash."""


class TrackingConfig(Section):
    """These settings say where a run is logged in MLflow."""

    uri: Annotated[str, AfterValidator(_validate_tracking_uri)] | None = None
    """The run logs to this MLflow server or database. It is stored in `run.json`, so a password goes in
    MLflow's variables instead. Default: `MLFLOW_TRACKING_URI`, else `RUN/mlflow.db`."""
    experiment: str = Field(default="lorimer", min_length=1)
    """The run is logged under this MLflow experiment."""
    model_name: str | None = Field(default=None, pattern=r"^[\w. -]+$")
    """The model is registered in MLflow under this name. Default: the series, else `"lorimer"`."""


def _count_long_lived_pods(cluster: ClusterConfig, engine: EngineConfig, train: TrainConfig) -> int:
    """Count the pods that stay up while a round trains: its stages, the model servers and the trainer."""
    stages = cluster.workers + 1  # These are the rollout workers and the train stage.
    model_servers = 0 if engine.url else engine.replicas
    return stages + model_servers + train.pods


class Config(Section):
    """A config holds every setting of a run."""

    model: str = Field(min_length=1)
    """Training starts from this model: a Hugging Face name, a folder or `s3://...`, with safetensors
    weights."""
    tasks: Annotated[str, AfterValidator(_validate_tasks_source)] = Field(default=BUILTIN, min_length=1)
    """The tasks are `"builtin"`, or [your own](tasks.md#where-tasks-come-from): a folder, or a
    JSON Lines, CSV or Parquet file, on this machine, in S3 or in git."""
    rounds: int = Field(default=2, gt=0, le=input_limits.ROUNDS)
    """The run plans, rewrites, trains and evaluates this many times."""
    seed: int = 0
    """The seed decides the tasks, the split, the order and the random draws.
    Two runs still [drift apart](results.md#the-demo)."""
    continue_from: str | None = Field(default=None, min_length=1)
    """The run [continues from](runs.md#going-on-from-another-run) the newest checkpoint of this stopped or
    finished run."""
    series: Annotated[str, AfterValidator(_validate_series_name)] | None = None
    """Runs with the same series name [continue from one another](weekly.md#a-series)."""
    builtin: BuiltinConfig = BuiltinConfig()
    rows: RowsConfig = RowsConfig()
    reward: RewardConfig = RewardConfig()
    harness: HarnessConfig = HarnessConfig()
    episode: EpisodeConfig = EpisodeConfig()
    sandbox: SandboxConfig = SandboxConfig()
    warm_start: WarmStartConfig = WarmStartConfig()
    writer: WriterConfig = WriterConfig()
    curriculum: CurriculumConfig = CurriculumConfig()
    train: TrainConfig = TrainConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    tracking: TrackingConfig = TrackingConfig()
    engine: EngineConfig = EngineConfig()
    cluster: ClusterConfig = ClusterConfig()
    promotion: PromotionConfig = PromotionConfig()
    limits: LimitsConfig = LimitsConfig()
    retention: RetentionConfig = RetentionConfig()
    webhook: WebhookConfig = WebhookConfig()

    @property
    def needs_server(self) -> bool:
        """Whether sampling needs a model server. If not, one process samples and trains one copy in turn."""
        engine = self.engine
        is_requested = engine.url or engine.kind or engine.gpus or engine.replicas > 1
        return bool(is_requested or self.train.max_staleness or self.train.is_distributed)

    @property
    def synthesis_settings(self) -> SynthesisSettings:
        """The settings that the writers of tasks need, gathered from their sections."""
        return SynthesisSettings(
            writer=self.writer,
            curriculum=self.curriculum,
            builtin=self.builtin,
            episode=self.episode,
            seed=self.seed,
            model=self.model,
            builds_for_writer=self.cluster.builds_for_writer,
        )

    @property
    def model_name(self) -> str:
        """The name in MLflow's registry. Each series has its own, or they would move each other's aliases."""
        return self.tracking.model_name or self.series or "lorimer"

    @property
    def max_sandboxes_per_worker(self) -> int | None:
        """The number of sandboxes that each rollout worker may have open, if `limits.pods` is set."""
        if not self.limits.pods:
            return None
        spare_pods = self.limits.pods - _count_long_lived_pods(self.cluster, self.engine, self.train)
        spare_pods -= 1  # This is the janitor. It does not take a worker's only sandbox.
        return max(spare_pods // self.cluster.workers, 1)

    @property
    def pending_timeouts(self) -> PendingTimeouts:
        return self.cluster.pending_timeouts(is_unattended=bool(self.series))

    def should_probe_rows(self, count: int, given_keys: Container[str]) -> bool:
        """Return whether this many rows are probed before training. `given_keys` are those that the user set.

        Probes of more rows than a round trains on could cost far more than the training that they guide.
        """
        return "curriculum.probes" in given_keys or count <= self.train.steps * self.train.tasks_per_step

    @field_validator("rows")
    @classmethod
    def _check_shared_files(cls, rows: RowsConfig) -> RowsConfig:
        if rows.shared_files:
            _validate_tasks_source(rows.shared_files)
        return rows

    @field_validator("curriculum")
    @classmethod
    def _check_skills_exist(cls, curriculum: CurriculumConfig, info: ValidationInfo) -> CurriculumConfig:
        if info.data.get("tasks") != BUILTIN:  # Only the built-in tasks' skills are known in advance.
            return curriculum
        skills = sorted({skill for family in FAMILIES.values() for skill in family.skills} | set(FOLLOW_UPS))
        for name in curriculum.cover:
            if name not in skills:
                raise ValueError(f"cover: unknown skill {name!r}; {suggest(name, skills)}")
        return curriculum

    @field_validator("curriculum")
    @classmethod
    def _check_method_has_writer(cls, curriculum: CurriculumConfig, info: ValidationInfo) -> CurriculumConfig:
        is_model_free = "writer" in info.data and not info.data["writer"].is_model
        if curriculum.method == "self-instruct" and is_model_free and info.data.get("tasks") != BUILTIN:
            raise ValueError("self-instruct needs a writing model: set writer.url or writer.policy")
        return curriculum

    @field_validator("evaluation")
    @classmethod
    def _check_held_out_has_tasks(
        cls, evaluation: EvaluationConfig, info: ValidationInfo
    ) -> EvaluationConfig:
        if evaluation.held_out and info.data.get("tasks") == BUILTIN:
            raise ValueError("held_out names tasks of your own, so set tasks too; see builtin.held_out")
        return evaluation

    @field_validator("engine")
    @classmethod
    def _check_adapters_can_be_served(cls, engine: EngineConfig, info: ValidationInfo) -> EngineConfig:
        train = info.data.get("train")
        if engine.is_vllm and train and train.lora_rank and train.precision == "float32":
            raise ValueError('vLLM serves no LoRA adapter in float32; set train.precision="bfloat16"')
        return engine

    @field_validator("cluster")
    @classmethod
    def _check_each_worker_has_a_group(cls, cluster: ClusterConfig, info: ValidationInfo) -> ClusterConfig:
        if "train" in info.data and cluster.workers > info.data["train"].tasks_per_step:
            raise ValueError("workers share a batch's groups, so there can be train.tasks_per_step at most")
        return cluster

    @field_validator("limits")
    @classmethod
    def _check_room_for_episodes(cls, limits: LimitsConfig, info: ValidationInfo) -> LimitsConfig:
        # A section that has failed its own validation is missing from `info.data`.
        if not limits.pods or not {"cluster", "engine", "train"} <= info.data.keys():
            return limits
        cluster = info.data["cluster"]
        min_pods = _count_long_lived_pods(cluster, info.data["engine"], info.data["train"]) + cluster.workers
        if limits.pods < min_pods:
            raise ValueError(
                f"pods must be {min_pods} or more, for the stages, the servers, the trainer, "
                "and one episode for each rollout worker"
            )
        return limits
