"""The config's [train] section."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from lorimer.core import input_limits
from lorimer.core.section import Section
from lorimer.model.settings import Precision

Algorithm = Literal["grpo", "gspo", "ppo"]
AdvantageScale = Literal["group", "batch", "none"]
Importance = Literal["truncate", "mask", "none"]

# The largest that vLLM serves.
_LARGEST_LORA_RANK = 512
_USUAL_PASS_TOKENS = 1024


class TrainConfig(Section):
    """What is None follows from the model, the algorithm or the hardware."""

    steps: int = Field(default=20, gt=0, le=input_limits.CONCURRENCY)
    """Batches a round."""
    tasks_per_step: int = Field(default=16, gt=0, le=input_limits.CONCURRENCY)
    """Groups in a batch."""
    group_size: int = Field(default=8, gt=0, le=input_limits.CONCURRENCY)
    """Episodes in a group; 1 only for PPO."""
    learning_rate: PositiveFloat = 1e-6
    """AdamW's, constant, with no weight decay and gradients clipped to norm 1."""
    checkpoint_steps: PositiveInt = 10
    """Steps between checkpoints inside a round."""
    flat_steps: NonNegativeInt = 20
    """Steps in a row with no signal in any group, after which the run stops; 0 never stops it."""
    shuffle_advantages: bool = False
    """A control: shuffle advantages within each group."""
    on_benchmarks: bool = False
    """Allow training on [benchmark tasks](tasks.md#benchmarks)."""
    max_staleness: NonNegativeInt = 0
    """How many steps old a batch's weights may be. At 0, rollout and train alternate; above, they
    [overlap](training.md#overlap)."""

    algorithm: Algorithm | None = None
    """`"grpo"`, `"gspo"` or `"ppo"`; see [algorithms](training.md#algorithms). Default: by the model."""
    minibatches: PositiveInt = 1
    """Optimizer steps that share a batch's groups."""
    clip_low: float | None = Field(default=None, gt=0, lt=1)
    """How far below 1 a ratio is clipped. Default: by the algorithm."""
    clip_high: PositiveFloat | None = None
    """How far above 1 a ratio is clipped. Default: by the algorithm."""
    kl: NonNegativeFloat = 0
    """The weight of the KL term. Without LoRA, it takes a second copy of the model."""
    skip_flat: bool = True
    """Leave out groups whose rewards are all equal."""
    advantage_scale: AdvantageScale = "group"
    """Whose standard deviation divides an advantage: `"group"`, `"batch"` or `"none"`."""
    average: Literal["token", "episode"] | None = None
    """`"token"`, or `"episode"` to give each episode the same weight. Default: by the algorithm."""
    importance: Importance = "truncate"
    """`"truncate"` at the cap; `"mask"` tokens beyond it in either direction; or `"none"`."""
    importance_cap: float = Field(default=2, gt=1)
    """On the trainer's probability over the engine's."""
    max_mismatch: PositiveFloat = 0.1
    """The mean gap between their logprobs that stops a run."""
    value_learning_rate: PositiveFloat = 1e-5
    """For PPO's value head."""
    discount: float = Field(default=1, gt=0, le=1)
    """PPO's discount, for each token."""
    gae_lambda: float = Field(default=1, ge=0, le=1)
    """That of PPO's advantage estimate."""

    lora_rank: int = Field(default=0, ge=0, le=_LARGEST_LORA_RANK)
    """Up to 512; 0 is a full fine-tune."""
    lora_alpha: PositiveInt = 32
    """An adapter's scale is this over its rank."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens in one backward pass. Lower it to save memory; a longer episode still goes in whole. Default:
    1024, or one context on GPUs."""
    precision: Precision | None = None
    """`"float32"` or `"bfloat16"`, for sampling too. Default: by the device."""
    activation_checkpointing: bool | None = None
    """Compute each layer again in the backward pass, to save memory. Default: on GPUs."""
    compile: bool | None = None
    """Compile the model's layers with `torch.compile`, if it [takes a tree](training.md#packing).
    Under ZeRO-3 this needs checkpointing. Default: on GPUs."""
    zero_stage: int | None = Field(default=None, ge=1, le=3)
    """1, 2 or 3. Default: [by the ranks](training.md#ranks-and-memory)."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """To the host's memory: `"optimizer"`, or with ZeRO-3 `"all"`."""
    gpus: NonNegativeInt = 0
    """GPUs in each pod. At 0, `lorimer run` still uses one if it finds one."""
    cpu_ranks: PositiveInt = 1
    """Ranks in each pod without GPUs."""
    pods: PositiveInt = 1
    """Trainer pods, on a cluster."""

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
    def is_distributed(self) -> bool:
        """Its weights are not simply those of a model in one process."""
        return self.ranks > 1 or self.shards_weights

    @property
    def takes_turns(self) -> bool:
        """Rollout can play a whole round before train begins."""
        return self.max_staleness >= self.steps - 1

    def resolve_precision(self, is_gpu: bool) -> Precision:
        return self.precision or ("bfloat16" if is_gpu else "float32")

    def uses_activation_checkpointing(self, is_gpu: bool) -> bool:
        return is_gpu if self.activation_checkpointing is None else self.activation_checkpointing

    def resolve_micro_batch_tokens(self, is_gpu: bool, context_tokens: int | None) -> int:
        """Episodes share their prefixes only within a pass, and a GPU needs room for one context anyway."""
        if self.micro_batch_tokens:
            return self.micro_batch_tokens
        if is_gpu and context_tokens:
            return max(context_tokens, _USUAL_PASS_TOKENS)
        return _USUAL_PASS_TOKENS

    def uses_compile(self, is_gpu: bool) -> bool:
        """Without checkpointing, a compiled layer would hold on to the weights that ZeRO-3 gathered."""
        if self.shards_weights and not self.uses_activation_checkpointing(is_gpu):
            return False
        return is_gpu if self.compile is None else self.compile

    def resolve_zero_stage(self, precision: str) -> int:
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
