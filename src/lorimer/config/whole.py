"""The whole config. A key's docstring is its entry in the manual and in the JSON Schema."""

import re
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
from lorimer.sandbox.settings import SandboxConfig
from lorimer.synthesis.settings import SynthesisSettings, WriterConfig
from lorimer.tasks.builtin.families import FAMILIES
from lorimer.tasks.builtin.families.follow_ups import FOLLOW_UPS
from lorimer.tasks.builtin.settings import BUILTIN, BuiltinConfig
from lorimer.tasks.sources.git import Repository
from lorimer.training.settings import TrainConfig


def _tracking_uri(uri: str) -> str:
    if not re.match(r"https?://.|(sqlite|postgresql|mysql|mssql)(\+\w+)?://.", uri):
        raise ValueError("it should be a server like http://host:5000 or a database like sqlite:///mlflow.db")
    return uri


def _tasks_source(text: str) -> str:
    try:
        Repository.parse(text)
    except InputError as error:
        raise ValueError(str(error)) from error
    return text


def _series_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?", name):
        raise ValueError("it takes up to 40 lower-case letters, digits and inner hyphens")
    return name


class WarmStartConfig(Section):
    demonstrations: CountOrZero = 0
    """Episodes to demonstrate before RL, of which those that pass are imitated; 0 skips the warm start."""
    batch_size: Count = 8
    """Demonstrations a step."""
    learning_rate: PositiveFloat = 1e-5
    """AdamW's."""
    teacher: EndpointConfig = EndpointConfig()
    """A model that demonstrates in place of the oracle solutions. It is sent your tasks and the
    harness's prompts."""

    @model_validator(mode="after")
    def _teacher_has_work(self) -> Self:
        if self.teacher.url and not self.demonstrations:
            raise ValueError("a teacher is named, so demonstrations must say how many episodes it plays")
        return self


class EvaluationConfig(Section):
    episodes: Count = 144
    """Episodes a checkpoint under seen white-box harnesses, as many under unseen ones, and as many
    under each black box."""
    held_out_share: float = Field(default=0.25, gt=0, lt=1)
    """The chance that one of your own tasks is [held out](tasks.md#held-out-tasks), if you name none."""
    held_out: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """Your own tasks [to hold out](tasks.md#naming-the-split), by name, `id` or `group`, like
    `["billing-*", "fix-17"]`. The others are trained on. Default: chosen by a hash."""


class TrackingConfig(Section):
    uri: Annotated[str, AfterValidator(_tracking_uri)] | None = None
    """An MLflow server or database. It is stored in `run.json`, so a password goes in MLflow's
    variables instead. Default: `MLFLOW_TRACKING_URI`, else `RUN/mlflow.db`."""
    experiment: str = Field(default="lorimer", min_length=1)
    """The MLflow experiment."""
    model_name: str | None = Field(default=None, pattern=r"^[\w. -]+$")
    """The registered model. Default: the series, else `"lorimer"`."""


def _standing_pods(cluster: ClusterConfig, engine: EngineConfig, train: TrainConfig) -> int:
    """While a round trains: its stages, the model servers and the trainer."""
    return cluster.workers + 1 + (0 if engine.url else engine.replicas) + train.pods


class Config(Section):
    model: str = Field(min_length=1)
    """A Hugging Face name, a folder or `s3://...`, with safetensors weights."""
    tasks: Annotated[str, AfterValidator(_tasks_source)] = Field(default=BUILTIN, min_length=1)
    """`"builtin"`, or [your own](tasks.md#where-tasks-come-from): a folder or JSON Lines, here, in S3
    or in git."""
    rounds: int = Field(default=2, gt=0, le=input_limits.ROUNDS)
    """How often to plan, rewrite, train and evaluate."""
    seed: int = 0
    """Decides the tasks, the split, the order and the random draws.
    Two runs still [drift apart](results.md#the-demo)."""
    continue_from: str | None = Field(default=None, min_length=1)
    """A finished run to [go on from](runs.md#going-on-from-another-run)."""
    series: Annotated[str, AfterValidator(_series_name)] | None = None
    """Runs with the same name [go on from one another](weekly.md#a-series)."""
    builtin: BuiltinConfig = BuiltinConfig()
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
        """Otherwise one process can sample and train in turn, on one copy of the model."""
        engine, train = self.engine, self.train
        is_asked_for = engine.url or engine.kind or engine.gpus or engine.replicas > 1
        return bool(is_asked_for or train.max_staleness or train.is_distributed)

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
        """In MLflow's registry. Two series under one name would take each other's aliases."""
        return self.tracking.model_name or self.series or "lorimer"

    @property
    def max_sandboxes_per_worker(self) -> int | None:
        """For each rollout worker."""
        return (
            self.limits.pods
            and (self.limits.pods - _standing_pods(self.cluster, self.engine, self.train))
            // self.cluster.workers
        )

    @property
    def pending_timeouts(self) -> PendingTimeouts:
        return self.cluster.pending_timeouts(is_unattended=bool(self.series))

    @field_validator("curriculum")
    @classmethod
    def _skills_exist(cls, curriculum: CurriculumConfig, info: ValidationInfo) -> CurriculumConfig:
        """Only those of built-in tasks are known beforehand."""
        known = sorted({skill for family in FAMILIES.values() for skill in family.skills} | set(FOLLOW_UPS))
        for name in curriculum.cover if info.data.get("tasks") == BUILTIN else ():
            if name not in known:
                raise ValueError(f"cover: unknown skill {name!r}; {suggest(name, known)}")
        return curriculum

    @field_validator("curriculum")
    @classmethod
    def _has_a_writer(cls, curriculum: CurriculumConfig, info: ValidationInfo) -> CurriculumConfig:
        is_model_free = "writer" in info.data and not info.data["writer"].is_model
        if curriculum.method == "self-instruct" and is_model_free and info.data.get("tasks") != BUILTIN:
            raise ValueError("self-instruct needs a writing model: set writer.url or writer.policy")
        return curriculum

    @field_validator("evaluation")
    @classmethod
    def _names_own_tasks(cls, evaluation: EvaluationConfig, info: ValidationInfo) -> EvaluationConfig:
        if evaluation.held_out and info.data.get("tasks") == BUILTIN:
            raise ValueError("held_out names tasks of your own, so set tasks too; see builtin.held_out")
        return evaluation

    @field_validator("engine")
    @classmethod
    def _can_serve_adapters(cls, engine: EngineConfig, info: ValidationInfo) -> EngineConfig:
        train = info.data.get("train")
        if engine.is_vllm and train and train.lora_rank and train.precision == "float32":
            raise ValueError('vLLM serves no LoRA adapter in float32; set train.precision="bfloat16"')
        return engine

    @field_validator("cluster")
    @classmethod
    def _each_worker_has_a_group(cls, cluster: ClusterConfig, info: ValidationInfo) -> ClusterConfig:
        if "train" in info.data and cluster.workers > info.data["train"].tasks_per_step:
            raise ValueError("workers share a batch's groups, so there can be train.tasks_per_step at most")
        return cluster

    @field_validator("limits")
    @classmethod
    def _leaves_room_for_episodes(cls, limits: LimitsConfig, info: ValidationInfo) -> LimitsConfig:
        if limits.pods and all(parts := [info.data.get(name) for name in ("cluster", "engine", "train")]):
            least = _standing_pods(*parts) + info.data["cluster"].workers  # type: ignore[arg-type]
            if limits.pods < least:
                raise ValueError(
                    f"pods must be {least} or more, for the stages, "
                    "the servers, the trainer and an episode each"
                )
        return limits
