"""What a run can be told. docs/configuration.md explains each key."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from lorimer import input_limits
from lorimer.cluster.settings import ClusterConfig, Patience
from lorimer.curriculum.actions import Method
from lorimer.errors import InputError
from lorimer.harness.names import HarnessSpec, name_of
from lorimer.harness.space import Space
from lorimer.redaction import has_password
from lorimer.section import Section
from lorimer.series.settings import (
    LimitsConfig,
    PromotionConfig,
    RetentionConfig,
    VariableName,
    WebhookConfig,
)
from lorimer.tasks.families import FAMILIES
from lorimer.tasks.families.base import MAX_BREADTH, MAX_DEPTH
from lorimer.tasks.families.follow_ups import FOLLOW_UPS
from lorimer.tasks.git import Repository
from lorimer.text import suggest
from lorimer.training.settings import TrainConfig

BUILTIN = "builtin"
_CACHE_TOKENS = 16384
Assigning = Literal["nearest", "random", "same"]
Subset = Literal["balanced", "random", "all"]


def _harness_name(name: str) -> str:
    try:
        return str(HarnessSpec.parse(name))
    except InputError as error:
        raise ValueError(str(error)) from error


def _family_name(name: str) -> str:
    if name not in FAMILIES:
        raise ValueError(f"unknown family {name!r}; {suggest(name, FAMILIES)}")
    return name


def _tracking_uri(uri: str) -> str:
    if not re.match(r"https?://.|databricks|(sqlite|postgresql|mysql|mssql)(\+\w+)?://.", uri):
        raise ValueError("it should be a server like http://host:5000 or a database like sqlite:///mlflow.db")
    return _without_password(uri, "MLFLOW_TRACKING_URI or MLFLOW_TRACKING_PASSWORD")


def _engine_url(url: str) -> str:
    if not all(re.match(r"https?://[\w\[]", one.strip()) for one in url.split(",")):
        raise ValueError("it should be like http://host:8000, with commas between replicas")
    return _without_password(url, "LORIMER_ENGINE_KEY")


def _without_password(url: str, variable: str) -> str:
    if has_password(url):
        raise ValueError(f"it is stored with the run, so it cannot hold a password; set {variable}")
    return url


def _mirror_rule(rule: str) -> str:
    if not re.fullmatch(r"[^\s=*]*\*=[^\s=*]+\*?|[^\s=*]+=[^\s=*]+", rule):
        raise ValueError(f"{rule!r} should be like python:*=mirror.example.com/python:*")
    return rule


def _tasks_source(text: str) -> str:
    try:
        Repository.named(text)
    except InputError as error:
        raise ValueError(str(error)) from error
    return text


def _series_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?", name):
        raise ValueError("it takes up to 40 lower-case letters, digits and inner hyphens")
    return name


def _distinct(names: list[str]) -> list[str]:
    return list(dict.fromkeys(names))


_Count = Annotated[int, Field(gt=0, le=input_limits.COUNT)]
_CountOrZero = Annotated[int, Field(ge=0, le=input_limits.COUNT)]
_AtOnce = Annotated[int, Field(gt=0, le=input_limits.AT_ONCE)]
_Tokens = Annotated[int, Field(gt=0, le=input_limits.TOKENS)]
_Harnesses = Annotated[list[Annotated[str, AfterValidator(_harness_name)]], AfterValidator(_distinct)]
_Families = Annotated[list[Annotated[str, AfterValidator(_family_name)]], AfterValidator(_distinct)]


class BuiltinConfig(Section):
    families: _Families = Field(default=list(FAMILIES), min_length=1)
    count: _Count = 144
    held_out: _Count = 144
    max_depth: int = Field(default=MAX_DEPTH, ge=0, le=MAX_DEPTH)
    max_breadth: int = Field(default=MAX_BREADTH, ge=0, le=MAX_BREADTH)


class HarnessConfig(Section):
    space: str | None = Field(default=None, min_length=1)
    train: _Harnesses | None = Field(default=None, min_length=1)
    held_out: _Harnesses | None = None
    levels: list[str] = Field(default_factory=list)
    subset: Subset = "balanced"
    size: _Count | None = None
    per_task: _Count = 2
    assignment: Assigning = "nearest"
    adaptive_share: float = Field(default=0, ge=0, le=0.9)
    weights: dict[str, Annotated[int, Field(gt=0, le=1000)]] = Field(default_factory=dict)

    @property
    def named(self) -> list[str]:
        return [*(self.train or ()), *(self.held_out or ())]

    @field_validator("train", "held_out", "levels")
    @classmethod
    def _levels_exist(cls, names: list[str] | None, info: ValidationInfo) -> list[str] | None:
        """Those of a user's file are checked when that is read."""
        check = (lambda name: Space().narrowed([name])) if info.field_name == "levels" else Space().check
        try:
            for name in names or () if info.data.get("space") is None else ():
                check(name)
        except InputError as error:
            raise ValueError(f"{error}; harness.space names a file that adds more") from error
        return names

    @model_validator(mode="after")
    def _is_one_choice(self) -> Self:
        if both := [name for name in self.train or () if name_of(name) in map(name_of, self.held_out or ())]:
            raise ValueError(f"{', '.join(both)} cannot be in both train and held_out")
        if self.train and (self.size or self.subset != "balanced"):
            raise ValueError("train names the harnesses, so size and subset cannot choose them too")
        if self.size and self.subset == "all":
            raise ValueError('the subset "all" takes no size')
        return self


class EpisodeConfig(Section):
    max_turns: _Count = 12
    max_calls: _Count | None = None
    max_tokens: _Tokens | None = None
    max_seconds: PositiveFloat | None = None
    reply_tokens: _Tokens = 256
    context_tokens: _Tokens = 4096
    temperature: float = Field(default=1.0, ge=0.01)
    thinking: bool | None = None
    concurrency: _AtOnce = 64
    cache_tokens: _Tokens = _CACHE_TOKENS

    @model_validator(mode="before")
    @classmethod
    def _cache_holds_a_context(cls, values: Any) -> Any:
        context = values.get("context_tokens") if isinstance(values, dict) else None
        context = int(context) if isinstance(context, str) and context.isdecimal() else context
        return (
            {"cache_tokens": context, **values}
            if isinstance(context, int) and context > _CACHE_TOKENS
            else values
        )

    @model_validator(mode="after")
    def _sizes_nest(self) -> Self:
        if not self.reply_tokens < self.context_tokens <= self.cache_tokens:
            raise ValueError("reply_tokens must be below context_tokens, and that at most cache_tokens")
        return self


class SandboxConfig(Section):
    command_seconds: PositiveFloat = 30
    memory_mb: int = Field(default=1024, ge=32)
    processes: int = Field(default=128, ge=8)
    file_mb: PositiveInt = 256
    disk_mb: PositiveInt = 4096
    output_bytes: int = Field(default=2000, ge=16)
    containers: Literal["auto", "podman", "docker", "none"] = "auto"
    mirrors: list[Annotated[str, AfterValidator(_mirror_rule)]] = Field(default_factory=list)
    network: bool = False
    verifier_secrets: list[VariableName] = Field(default_factory=list)


class EndpointConfig(Section):
    url: str = ""
    model: str = ""
    api: Literal["openai", "anthropic"] = "openai"
    api_key_env: str | None = None
    max_tokens: _Tokens = 4096

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if bool(self.url) != bool(self.model):
            raise ValueError("an endpoint needs both url and model")
        if self.url and not re.match(r"https?://\w|https?://\[", self.url):
            raise ValueError("url should be like http://host:8000/v1")
        if re.match(r"https?://[^/]*@", self.url):
            raise ValueError("url is stored with the run, so it cannot hold a password; use api_key_env")
        if self.api_key_env and not re.fullmatch(r"[A-Za-z_]\w*", self.api_key_env):
            raise ValueError("api_key_env is the name of an environment variable, never the key itself")
        return self


class WarmStartConfig(Section):
    demonstrations: _CountOrZero = 0
    batch_size: _Count = 8
    learning_rate: PositiveFloat = 1e-5
    teacher: EndpointConfig = EndpointConfig()

    @model_validator(mode="after")
    def _teacher_has_work(self) -> Self:
        if self.teacher.url and not self.demonstrations:
            raise ValueError("a teacher is named, so demonstrations must say how many episodes it plays")
        return self


class CurriculumConfig(Section):
    method: Method = "posterior"
    probes: _CountOrZero = 4
    half_life_steps: PositiveFloat = 10
    select: _CountOrZero | None = None
    retire_share: float = Field(default=0.25, ge=0, lt=1)
    cover: dict[str, NonNegativeInt] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _cover_is_heeded(self) -> Self:
        if self.cover and self.method not in ("posterior", "paper"):
            raise ValueError(f"{self.method} takes no notice of skills, so it cannot have a cover")
        return self


class WriterConfig(EndpointConfig):
    policy: bool = False
    max_tokens: _Tokens = 8192
    attempts: _Count = 3
    concurrency: _AtOnce = 4
    requests_per_minute: PositiveFloat | None = None
    tokens_per_minute: PositiveFloat | None = None
    token_budget: PositiveInt | None = None
    input_price: NonNegativeFloat = 0
    output_price: NonNegativeFloat = 0

    @property
    def is_model(self) -> bool:
        return bool(self.url or self.policy)

    @model_validator(mode="after")
    def _is_one_model(self) -> Self:
        if self.url and self.policy:
            raise ValueError("it is either the policy or the model at url")
        return self


class EngineConfig(Section):
    url: Annotated[str, AfterValidator(_engine_url)] | None = None
    kind: Literal["embedded", "vllm"] | None = None
    gpus: int = Field(default=0, ge=0, le=input_limits.AT_ONCE)
    replicas: _AtOnce = 1
    gpu_share: float = Field(default=0.9, gt=0, le=1)
    memory_mb: PositiveInt = 4096
    arguments: list[str] = Field(default_factory=list)

    @property
    def is_vllm(self) -> bool:
        return self.kind == "vllm" if self.kind else bool(self.gpus)


class EvaluationConfig(Section):
    episodes: _Count = 144
    held_out_share: float = Field(default=0.25, gt=0, lt=1)


class TrackingConfig(Section):
    uri: Annotated[str, AfterValidator(_tracking_uri)] | None = None
    experiment: str = Field(default="lorimer", min_length=1)
    model_name: str | None = Field(default=None, pattern=r"^[\w. -]+$")


def _standing_pods(cluster: ClusterConfig, engine: EngineConfig, train: TrainConfig) -> int:
    """While a round trains: its stages, the model servers and the trainer."""
    return cluster.workers + 1 + (0 if engine.url else engine.replicas) + train.pods


class Config(Section):
    model: str = Field(min_length=1)
    tasks: Annotated[str, AfterValidator(_tasks_source)] = Field(default=BUILTIN, min_length=1)
    rounds: int = Field(default=2, gt=0, le=input_limits.ROUNDS)
    seed: int = 0
    continue_from: str | None = Field(default=None, min_length=1)
    series: Annotated[str, AfterValidator(_series_name)] | None = None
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
        return bool(is_asked_for or train.max_staleness or train.is_spread)

    @property
    def model_name(self) -> str:
        """In MLflow's registry. Two series under one name would take each other's aliases."""
        return self.tracking.model_name or self.series or "lorimer"

    @property
    def sandboxes_at_once(self) -> int | None:
        """For each rollout worker."""
        return (
            self.limits.pods
            and (self.limits.pods - _standing_pods(self.cluster, self.engine, self.train))
            // self.cluster.workers
        )

    @property
    def patience(self) -> Patience:
        return self.cluster.patience(is_unattended=bool(self.series))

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
