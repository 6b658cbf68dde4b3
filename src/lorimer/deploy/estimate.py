"""This module estimates what a run will take, from its config, its number of tasks and its model's size."""

from pathlib import Path

from lorimer.config.whole import Config
from lorimer.deploy.duration import Duration, Workload, estimate_duration, runs_on_gpus
from lorimer.harness.harness_set import HarnessSet
from lorimer.harness.whitebox.space import parse_levels
from lorimer.model.operations import measure_operations
from lorimer.model.tokenizer import load_model_config
from lorimer.pipeline.startup.resuming import list_given_keys
from lorimer.runs.names import Goal
from lorimer.tasks.builtin.settings import BUILTIN
from lorimer.training.memory import count_trained_parameters, read_dimensions

# A stored token has its id, its text, and perhaps a logprob and a version. Compressed, most take about 5.
_BYTES_PER_TOKEN = 16
_BYTES_PER_EPISODE = 4096
# The optimizer keeps each weight in float32, and Adam's two moments.
_OPTIMIZER_BYTES_PER_PARAMETER = 12
# The last round's state, a checkpoint's and its successor's are all stored at one moment.
_OPTIMIZER_STATES_AT_ONCE = 3
_GATE_SANDBOXES_PER_TASK = 7


class Estimate(Workload):
    """An Estimate holds upper bounds, as if every episode filled its limits and every rewrite were made.

    `context_tokens` counts each token of an episode once, as a prefix cache and the trainer do.
    `duration` is a range and not a bound. Only a run on GPUs has one.
    """

    sampled_tokens: int
    context_tokens: int
    storage_bytes: dict[str, int]
    duration: Duration | None = None


def estimate_run(
    config: Config,
    goal: Goal,
    harnesses: HarnessSet,
    tasks: int,
    model_folder: Path,
    takes_turns: bool,
    are_rows: bool = False,
) -> Estimate:
    """Estimate one run on this number of tasks. The model's folder need not hold the weights.

    With `takes_turns`, the trainer and the model servers use the same GPUs.
    """
    dimensions = read_dimensions(model_folder)
    operations = measure_operations(load_model_config(model_folder))
    is_training = goal == "train"
    rounds = {"train": config.rounds, "synthesize": 1, "evaluate": 0}[goal]
    seed_tasks = tasks - _count_held_out_tasks(config, tasks) if rounds else 0
    selected = config.curriculum.select
    rewrites = rounds * (seed_tasks if selected is None else min(seed_tasks, selected))
    probed_tasks = seed_tasks + rewrites
    gate_sandboxes = _GATE_SANDBOXES_PER_TASK * (tasks + rewrites)
    if are_rows:  # They are never rewritten, and the gate starts the one sandbox that they share.
        probed_tasks = seed_tasks if config.should_probe_rows(seed_tasks, list_given_keys(config)) else 0
        gate_sandboxes = 1
    demonstrations = config.warm_start.demonstrations if is_training else 0
    # Each round makes a checkpoint, and so does a warm start.
    checkpoints = rounds + bool(demonstrations) if is_training else 0

    train = config.train
    episodes = {
        "demonstration": demonstrations,
        "probe": probed_tasks * config.curriculum.probes,
        "training": rounds * train.steps * train.tasks_per_step * train.group_size if is_training else 0,
        "evaluation": _count_evaluation_episodes(config, goal, harnesses, tasks, checkpoints),
    }
    all_episodes = sum(episodes.values())
    stored_episodes = all_episodes - episodes["probe"]

    limits = config.episode
    tokens_per_episode = (limits.max_calls or limits.max_turns) * limits.reply_tokens
    if limits.max_tokens:
        tokens_per_episode = min(tokens_per_episode, limits.max_tokens)

    storage_bytes = {
        "episodes": stored_episodes * (limits.context_tokens * _BYTES_PER_TOKEN + _BYTES_PER_EPISODE),
        "models": 0,
        "optimizer": 0,
    }
    if is_training:
        bytes_per_weight = 2 if train.resolve_precision(bool(train.gpus)) == "bfloat16" else 4
        state_bytes = count_trained_parameters(dimensions, train) * _OPTIMIZER_BYTES_PER_PARAMETER
        storage_bytes["models"] = (checkpoints + 1) * dimensions.parameters * bytes_per_weight
        storage_bytes["optimizer"] = _OPTIMIZER_STATES_AT_ONCE * state_bytes
        if train.replay_routing and operations.routing_bytes:
            # A batch's routing is kept until the second checkpoint after it, and rollouts run ahead.
            batches = min(train.steps, 2 * train.checkpoint_steps + train.max_staleness + 1)
            tokens = batches * train.tasks_per_step * train.group_size * limits.context_tokens
            storage_bytes["routing"] = tokens * operations.routing_bytes

    estimate = Estimate(
        tasks=tasks,
        episodes=episodes,
        gate_sandboxes=gate_sandboxes,
        sampled_tokens=(all_episodes - demonstrations) * tokens_per_episode,
        context_tokens=all_episodes * limits.context_tokens,
        storage_bytes=storage_bytes,
        gpus=_count_gpus(config, is_training, takes_turns),
    )
    if not runs_on_gpus(config, goal):
        return estimate
    duration = estimate_duration(config, goal, estimate, dimensions, operations, takes_turns)
    return estimate.model_copy(update={"duration": duration})


def _count_held_out_tasks(config: Config, tasks: int) -> int:
    if config.tasks == BUILTIN:
        return config.builtin.held_out
    return round(tasks * config.evaluation.held_out_share)


def _count_evaluation_episodes(
    config: Config, goal: Goal, harnesses: HarnessSet, tasks: int, checkpoints: int
) -> int:
    if goal == "synthesize":
        return 0

    # The base model is evaluated too and, in a series, so is the champion.
    is_judged = goal == "train" and bool(config.series)
    models = 1 + checkpoints + is_judged

    # A black-box harness or a promotion target gets its own set of episodes. The other training harnesses
    # share one set, and so do the other held-out ones.
    separate = {name for name in (*harnesses.train, *harnesses.held_out) if not parse_levels(name)}
    if is_judged:
        separate.update(harnesses.targets)
    shared_sets = sum(bool(set(names) - separate) for names in (harnesses.train, harnesses.held_out))

    episodes_per_set = config.evaluation.episodes
    if goal == "evaluate":
        episodes_per_set = max(episodes_per_set, tasks)
    return models * (len(separate) + shared_sets) * episodes_per_set


def _count_gpus(config: Config, is_training: bool, takes_turns: bool) -> int:
    """Return the most GPUs that are in use at once."""
    trainer_gpus = config.train.gpus * config.train.pods if is_training else 0
    engine_gpus = 0 if config.engine.url else config.engine.gpus * config.engine.replicas
    if takes_turns:
        return max(trainer_gpus, engine_gpus)
    return trainer_gpus + engine_gpus
