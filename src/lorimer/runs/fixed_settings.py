"""This module says which settings may change when a run is resumed, and which are fixed."""

from lorimer.config.loading import flatten_settings
from lorimer.config.whole import Config
from lorimer.reward.judge.settings import OPERATING_KEYS

# These decide how much is done, how fast and where it is logged, but not what is learnt.
# A key that ends in a dot stands for its whole section.
MAY_CHANGE = (
    "rounds",
    "tracking.",
    "reward.seconds",
    "reward.workers",
    *(f"reward.judge.{key}" for key in OPERATING_KEYS),
    "episode.concurrency",
    "episode.cache_tokens",
    "episode.fenced_fallback",
    "episode.max_images",
    "warm_start.teacher.url",
    "warm_start.teacher.api_key_env",
    "writer.url",
    "writer.api_key_env",
    "writer.concurrency",
    "writer.token_budget",
    "writer.requests_per_minute",
    "writer.tokens_per_minute",
    "writer.input_price",
    "writer.output_price",
    "train.micro_batch_tokens",
    "train.checkpoint_steps",
    "train.compile",
    "train.memory_trial",
    "train.gpus",
    "train.pods",
    "train.cpu_ranks",
    "train.sequence_parallel",
    "train.zero_stage",
    "train.offload",
    "train.activation_checkpointing",
    "train.max_mismatch",
    "train.replay_routing",
    "train.weight_check",
    "train.flat_steps",
    "sandbox.containers",
    "sandbox.mirrors",
    "engine.",
    "cluster.",
    "limits.",
    "retention.",
    "webhook.",
    "promotion.approval",
    "sandbox.verifier_secrets",
)
# These are compared by content, so that moving a folder does not make another run.
BY_FINGERPRINT = ("model", "tasks", "rows.shared_files", "harness.space", "reward.function", "reward.files")


def select_fixed_settings(config: Config) -> dict[str, object]:
    """Return the settings that cannot change once a run has begun, by dotted key."""
    settings = flatten_settings(config.model_dump())
    return {key: settings[key] for key in settings if not key.startswith(MAY_CHANGE + BY_FINGERPRINT)}
