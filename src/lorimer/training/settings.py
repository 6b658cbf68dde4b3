"""The config's [train] section. docs/configuration.md explains each key."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from lorimer import input_limits
from lorimer.section import Section

Algorithm = Literal["grpo", "gspo", "ppo"]
Precision = Literal["float32", "bfloat16"]
AdvantageScale = Literal["group", "batch", "none"]
Importance = Literal["truncate", "mask", "none"]

# The largest that vLLM serves.
_LARGEST_LORA_RANK = 512


class TrainConfig(Section):
    """What is None follows from the model, the algorithm or the hardware."""

    steps: int = Field(default=20, gt=0, le=input_limits.AT_ONCE)
    tasks_per_step: int = Field(default=16, gt=0, le=input_limits.AT_ONCE)
    group_size: int = Field(default=8, gt=0, le=input_limits.AT_ONCE)
    learning_rate: PositiveFloat = 1e-6
    checkpoint_steps: PositiveInt = 10
    flat_steps: NonNegativeInt = 20
    shuffle_advantages: bool = False
    on_benchmarks: bool = False
    max_staleness: NonNegativeInt = 0

    algorithm: Algorithm | None = None
    minibatches: PositiveInt = 1
    clip_low: float | None = Field(default=None, gt=0, lt=1)
    clip_high: PositiveFloat | None = None
    kl: NonNegativeFloat = 0
    skip_flat: bool = True
    advantage_scale: AdvantageScale = "group"
    average: Literal["token", "episode"] | None = None
    importance: Importance = "truncate"
    importance_cap: float = Field(default=2, gt=1)
    max_mismatch: PositiveFloat = 0.1
    value_learning_rate: PositiveFloat = 1e-5
    discount: float = Field(default=1, gt=0, le=1)
    gae_lambda: float = Field(default=1, ge=0, le=1)

    lora_rank: int = Field(default=0, ge=0, le=_LARGEST_LORA_RANK)
    lora_alpha: PositiveInt = 32
    micro_batch_tokens: PositiveInt = 1024
    precision: Precision | None = None
    activation_checkpointing: bool | None = None
    zero_stage: int | None = Field(default=None, ge=1, le=3)
    offload: Literal["none", "optimizer", "all"] = "none"
    gpus: NonNegativeInt = 0
    cpu_ranks: PositiveInt = 1
    pods: PositiveInt = 1

    @property
    def ranks_per_pod(self) -> int:
        return self.gpus or self.cpu_ranks

    @property
    def ranks(self) -> int:
        return self.ranks_per_pod * self.pods

    @property
    def shards_weights(self) -> bool:
        """ZeRO-3, which is the default on several ranks."""
        return self.zero_stage == 3 or (self.zero_stage is None and (self.ranks > 1 or self.offload == "all"))

    @property
    def is_spread(self) -> bool:
        """Its weights are not simply those of a model in one process."""
        return self.ranks > 1 or self.shards_weights

    @property
    def takes_turns(self) -> bool:
        """Rollout can play a whole round before train begins."""
        return self.max_staleness >= self.steps - 1

    def precision_on(self, is_gpu: bool) -> Precision:
        return self.precision or ("bfloat16" if is_gpu else "float32")

    def checkpoints_on(self, is_gpu: bool) -> bool:
        return is_gpu if self.activation_checkpointing is None else self.activation_checkpointing

    def stage_for(self, precision: str) -> int:
        """0 is for one rank that needs neither float32 copies of its weights nor offloading."""
        if self.shards_weights:
            return 3
        return self.zero_stage or (2 if precision != "float32" or self.offload != "none" else 0)

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.group_size < 2 and self.algorithm != "ppo":
            raise ValueError('group_size must be 2 or more, unless the algorithm is "ppo"')
        if self.minibatches > self.tasks_per_step:
            raise ValueError("minibatches share a batch's groups, so there can be tasks_per_step at most")
        if self.offload == "all" and not self.shards_weights:
            raise ValueError('offload "all" needs zero_stage 3')
        if self.gpus and self.cpu_ranks > 1:
            raise ValueError("with gpus, each is a rank, so cpu_ranks cannot be set too")
        return self
