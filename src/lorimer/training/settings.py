"""This module holds the config's [train] section. It does not import torch."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from lorimer.core import input_limits
from lorimer.core.section import Section
from lorimer.model.settings import Precision
from lorimer.training.algorithms.base import Average
from lorimer.training.algorithms.registry import ALGORITHMS, choose_algorithm

if TYPE_CHECKING:
    AlgorithmName = str
else:
    AlgorithmName = Literal[*ALGORITHMS]
AdvantageScale = Literal["group", "batch", "none"]
Importance = Literal["truncate", "mask", "none"]

# This is the largest that vLLM serves.
_MAX_LORA_RANK = 512
_DEFAULT_MICRO_BATCH_TOKENS = 1024


class TrainConfig(Section):
    """These settings control training. One that is None follows from the model, algorithm or hardware."""

    steps: int = Field(default=20, gt=0, le=input_limits.CONCURRENCY)
    """Each round trains on this many batches."""
    tasks_per_step: int = Field(default=16, gt=0, le=input_limits.CONCURRENCY)
    """Each batch has this many groups. A group is one task under one harness."""
    group_size: int = Field(default=8, gt=0, le=input_limits.CONCURRENCY)
    """Each group has this many episodes. It may be 1 only for an algorithm such as PPO, which does not
    compare a group's episodes."""
    learning_rate: PositiveFloat = 1e-6
    """AdamW uses this constant rate, with no weight decay and with gradients clipped to norm 1."""
    checkpoint_steps: PositiveInt = 10
    """Inside a round, the trainer saves its state after every so many steps, and at Ctrl-C."""
    flat_steps: NonNegativeInt = 20
    """The run stops after this many steps in a row in which no group's rewards differ; 0 never stops it."""
    shuffle_advantages: bool = False
    """Shuffle the advantages within each group. This is a control, in which nothing should be learnt."""
    on_benchmarks: bool = False
    """Allow training on [benchmark tasks](tasks.md#benchmarks)."""
    max_staleness: NonNegativeInt = 0
    """A batch may be sampled with weights that are this many steps old. At 0, rollout and train alternate;
    above 0, they [overlap](training.md#overlap)."""

    algorithm: AlgorithmName | None = None
    """This names one of the [algorithms](training.md#algorithms), such as `"grpo"`, `"gspo"` or `"ppo"`.
    Default: by the model."""
    minibatches: PositiveInt = 1
    """A batch's groups are divided among this many optimizer steps."""
    clip_low: float | None = Field(default=None, gt=0, lt=1)
    """A probability ratio is clipped this far below 1. Default: by the algorithm."""
    clip_high: PositiveFloat | None = None
    """A probability ratio is clipped this far above 1. Default: by the algorithm."""
    kl: NonNegativeFloat = 0
    """The KL term has this weight in the loss. Without LoRA, it takes a second copy of the model."""
    skip_flat: bool = True
    """Leave out groups whose rewards are all equal."""
    advantage_scale: AdvantageScale = "group"
    """GRPO and GSPO divide an advantage by the standard deviation of its `"group"`, of its `"batch"`, or by
    `"none"`. PPO normalises over the batch, unless this is `"none"`."""
    average: Average | None = None
    """Each `"token"`, or each `"episode"`, has the same weight in the loss. Default: by the algorithm."""
    importance: Importance = "truncate"
    """`"truncate"` limits importance weights to the cap, `"mask"` drops tokens beyond the cap in either
    direction, and `"none"` uses no importance weights."""
    importance_cap: float = Field(default=2, gt=1)
    """This caps a token's importance weight, which is the trainer's probability over the engine's."""
    replay_routing: bool = True
    """For a mixture of experts, the trainer sends each token to the experts that the engine chose, which is
    [routing replay](training.md#routing-replay)."""
    max_mismatch: PositiveFloat = 0.1
    """The run stops if the trainer's and the engine's logprobs differ by more than this on average."""
    weight_check: bool = True
    """Stop the run if the [weight check](training.md#the-weight-check) finds that a model server did not take
    the trainer's weights."""
    value_learning_rate: PositiveFloat = 1e-5
    """A value head, such as PPO's, learns at this rate."""
    discount: float = Field(default=1, gt=0, le=1)
    """PPO discounts the reward by this factor for each token."""
    gae_lambda: float = Field(default=1, ge=0, le=1)
    """This is the lambda of PPO's generalised advantage estimation."""

    lora_rank: int = Field(default=0, ge=0, le=_MAX_LORA_RANK)
    """Train a LoRA adapter of this rank, up to 512; 0 is a full fine-tune."""
    lora_alpha: PositiveInt = 32
    """An adapter's scale is this divided by its rank."""
    image_encoder: bool = False
    """Train a vision model's [image encoder](images.md#training) too, which needs a full fine-tune."""
    micro_batch_tokens: PositiveInt | None = None
    """One forward and backward pass takes this many tokens. Lower it to save memory; a longer episode still
    goes in whole. Default: 1024, or one context on GPUs."""
    precision: Precision | None = None
    """Training and sampling both use `"float32"` or `"bfloat16"`. Default: by the device."""
    activation_checkpointing: bool | None = None
    """Compute each layer again in the backward pass, to save memory. Default: on GPUs."""
    compile: bool | None = None
    """Compile the model's layers with `torch.compile`, if the model [supports packing](training.md#packing).
    Under ZeRO-3 this needs activation checkpointing. Default: on GPUs."""
    zero_stage: int | None = Field(default=None, ge=1, le=3)
    """DeepSpeed uses ZeRO stage 1, 2 or 3. Default: [by the ranks](training.md#ranks-and-memory)."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """Keep the `"optimizer"` in the host's memory, or under ZeRO-3 `"all"`, which adds the weights."""
    memory_trial: bool | None = None
    """Before any episode, [try a step](training.md#the-memory-check) on episodes of full length, and stop if
    memory runs out. Default: on GPUs."""
    gpus: NonNegativeInt = 0
    """Each trainer pod has this many GPUs. At 0, `lorimer run` still uses one if it finds one."""
    cpu_ranks: PositiveInt = 1
    """A trainer pod without GPUs has this many ranks."""
    pods: PositiveInt = 1
    """On a cluster, the trainer has this many pods."""
    sequence_parallel: PositiveInt = 1
    """This many ranks [share each pass](training.md#sequence-parallelism), so that an episode may be about
    that many times as long. It must divide the number of ranks, and the model's attention heads."""

    @property
    def ranks_per_pod(self) -> int:
        return self.gpus or self.cpu_ranks

    @property
    def ranks(self) -> int:
        return self.ranks_per_pod * self.pods

    @property
    def data_parallel(self) -> int:
        """How many passes run side by side, each on `sequence_parallel` ranks."""
        return self.ranks // self.sequence_parallel

    @property
    def shards_weights(self) -> bool:
        """Whether it uses ZeRO-3, which is the default on several ranks."""
        if self.zero_stage is None:
            return self.ranks > 1 or self.offload == "all"
        return self.zero_stage == 3

    @property
    def is_distributed(self) -> bool:
        """Whether the weights are anything but an ordinary model in one process."""
        return self.ranks > 1 or self.shards_weights

    @property
    def trains_after_rollouts(self) -> bool:
        """Whether the rollout stage can finish a whole round before the train stage begins."""
        return self.max_staleness >= self.steps - 1

    @property
    def needs_reference_model(self) -> bool:
        """Whether the KL term needs a second model. With LoRA, it uses the policy without its adapter."""
        return bool(self.kl) and not self.lora_rank

    @property
    def compares_within_groups(self) -> bool:
        """Whether the algorithm learns from the differences within a group. Every default algorithm does."""
        return choose_algorithm(self.algorithm).compares_within_groups

    def resolve_precision(self, on_gpu: bool) -> Precision:
        if self.precision:
            return self.precision
        return "bfloat16" if on_gpu else "float32"

    def resolve_micro_batch_tokens(self, on_gpu: bool, context_tokens: int | None) -> int:
        if self.micro_batch_tokens:
            return self.micro_batch_tokens
        # Episodes share their prefixes only within a pass, and a GPU needs room for one context anyway.
        if on_gpu and context_tokens:
            return max(context_tokens, _DEFAULT_MICRO_BATCH_TOKENS)
        return _DEFAULT_MICRO_BATCH_TOKENS

    def resolve_zero_stage(self, precision: str) -> int:
        """Return the ZeRO stage, or 0 for one rank that neither offloads nor needs float32 copies."""
        if self.shards_weights:
            return 3
        if self.zero_stage:
            return self.zero_stage
        needs_zero = precision != "float32" or self.offload != "none"
        return 2 if needs_zero else 0

    def uses_activation_checkpointing(self, on_gpu: bool) -> bool:
        return on_gpu if self.activation_checkpointing is None else self.activation_checkpointing

    def uses_memory_trial(self, on_gpu: bool) -> bool:
        return on_gpu if self.memory_trial is None else self.memory_trial

    def uses_compile(self, on_gpu: bool) -> bool:
        # Without checkpointing, a compiled layer would hold on to the weights that ZeRO-3 gathered.
        if self.shards_weights and not self.uses_activation_checkpointing(on_gpu):
            return False
        return on_gpu if self.compile is None else self.compile

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        if self.group_size < 2 and self.compares_within_groups:
            exempt = [f'"{name}"' for name, kind in ALGORITHMS.items() if not kind.compares_within_groups]
            raise ValueError(f"group_size must be 2 or more, unless the algorithm is {' or '.join(exempt)}")
        if self.minibatches > self.tasks_per_step:
            raise ValueError("minibatches share a batch's groups, so there can be tasks_per_step at most")
        if self.offload == "all" and not self.shards_weights:
            raise ValueError('offload "all" needs zero_stage 3')
        if self.image_encoder and self.lora_rank:
            raise ValueError("image_encoder needs a full fine-tune, which is lora_rank = 0")
        if self.gpus and self.cpu_ranks > 1:
            raise ValueError("with gpus, each GPU is a rank, so cpu_ranks cannot be set too")
        if self.ranks % self.sequence_parallel:
            raise ValueError(
                f"sequence_parallel must divide the number of ranks, which is {self.ranks} "
                "(gpus or cpu_ranks, times pods)"
            )
        return self
