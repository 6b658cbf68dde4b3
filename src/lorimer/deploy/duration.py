"""This module adds up the hours of a run's stages, as a range, from its config alone."""

from lorimer.config.whole import Config
from lorimer.core.records import Record
from lorimer.deploy.speed import FAST, SLOW, EpisodeSize, Speed
from lorimer.model.operations import ModelOperations
from lorimer.runs.names import Goal
from lorimer.training.algorithms.registry import choose_algorithm
from lorimer.training.memory import ModelDimensions

Range = tuple[float, float]

# Nothing matters more than how long episodes get, so a run is estimated at these shares of its limits.
_SHARES_OF_LIMITS = (0.25, 1.0)
# The rest of an episode is prompts and the outputs of tools.
_MAX_SAMPLED_SHARE = 0.5
_SLOWEST_EPISODE = 2.0
# On a cluster, model servers start for synthesis, rollout and evaluation, and a trainer for train.
_STARTS_PER_ROUND = 4
_SECONDS_PER_HOUR = 3600


class Workload(Record):
    """A Workload counts what a run does. `episodes` are by kind, and `gpus` is the most in use at once."""

    tasks: int
    episodes: dict[str, int]
    gate_sandboxes: int
    gpus: int


class DurationCase(Record):
    """A DurationCase has a run's hours at one length of episode. With overlap, the stages add up to more."""

    episode_tokens: int
    stage_hours: dict[str, Range]
    hours: Range
    gpu_hours: Range


class Duration(Record):
    """A Duration has the range of a run's hours over all its cases, and sentences about what it assumes."""

    hours: Range
    gpu_hours: Range
    cases: list[DurationCase]
    assumptions: list[str]


def runs_on_gpus(config: Config, goal: Goal) -> bool:
    """Tell whether both sampling and training are on GPUs. No other run's hours are estimated."""
    samples_on_gpus = bool(config.engine.gpus or config.engine.url)
    return samples_on_gpus and (bool(config.train.gpus) if goal == "train" else bool(config.engine.gpus))


def estimate_duration(
    config: Config,
    goal: Goal,
    workload: Workload,
    dimensions: ModelDimensions,
    operations: ModelOperations,
    takes_turns: bool,
) -> Duration:
    """Estimate a run's hours. With `takes_turns`, sampling and training never have GPUs at the same time."""
    overlaps = bool(config.train.max_staleness) and not takes_turns
    cases = []
    for share in _SHARES_OF_LIMITS:
        episode = _size_episode(config, share)
        fast = Speed(config, dimensions, operations, episode, FAST)
        slow = Speed(config, dimensions, operations, episode, SLOW)
        fewest = _time_stages(fast, goal, workload, overlaps)
        most = _time_stages(slow, goal, workload, overlaps)
        hours = (_add_stages(config, fewest, overlaps), _add_stages(config, most, overlaps))
        case = DurationCase(
            episode_tokens=round(episode.tokens),
            stage_hours={stage: (fewest[stage], most[stage]) for stage in most if most[stage]},
            hours=hours,
            gpu_hours=(hours[0] * workload.gpus, hours[1] * workload.gpus),
        )
        cases.append(case)

    return Duration(
        hours=(cases[0].hours[0], cases[-1].hours[1]),
        gpu_hours=(cases[0].gpu_hours[0], cases[-1].gpu_hours[1]),
        cases=cases,
        assumptions=_list_assumptions(config, workload, operations, overlaps),
    )


def format_range(bounds: Range) -> str:
    """Return a range to two digits, like "0.5 to 1,200"."""
    rounded = [max(float(f"{bound:.2g}"), 0.1) for bound in bounds]
    texts = [f"{bound:,.{1 if bound < 10 else 0}f}" for bound in rounded]
    return " to ".join(dict.fromkeys(texts))


def _size_episode(config: Config, share: float) -> EpisodeSize:
    limits = config.episode
    turns = limits.max_calls or limits.max_turns
    sampled_tokens = min(turns * limits.reply_tokens, limits.context_tokens * _MAX_SAMPLED_SHARE)
    if limits.max_tokens:
        sampled_tokens = min(sampled_tokens, limits.max_tokens)
    return EpisodeSize(
        tokens=share * limits.context_tokens,
        sampled_tokens=share * sampled_tokens,
        turns=max(share * turns, 1),
        slowest=min(_SLOWEST_EPISODE, 1 / share),
    )


def _time_stages(speed: Speed, goal: Goal, workload: Workload, overlaps: bool) -> dict[str, float]:
    """Return the hours of each stage, over all the rounds."""
    config = speed.config
    train = config.train
    pace = speed.pace
    rounds = {"train": config.rounds, "synthesize": 1, "evaluate": 0}[goal]
    steps = rounds * train.steps if goal == "train" else 0
    batch = train.tasks_per_step * train.group_size

    trained_episodes: float = batch
    if train.skip_flat and train.compares_within_groups:
        trained_episodes *= 1 - pace.flat_share
    # These passes compute the logprobs of the reference model, and those from before the update.
    scored_share = 1 if choose_algorithm(train.algorithm).needs_value_head else 1 - 1 / train.minibatches
    update_seconds = speed.time_update(trained_episodes, bool(train.kl) + scored_share) + pace.sync_seconds

    demonstrations = workload.episodes["demonstration"]
    imitation_seconds = config.warm_start.epochs * speed.time_update(demonstrations)
    concurrency = config.episode.concurrency
    # Probes and evaluation each run once before the rounds, and once in each.
    times = rounds + 1
    seconds = {
        "starts": (times * _STARTS_PER_ROUND if steps else times) * pace.start_seconds,
        "gate": workload.gate_sandboxes * pace.sandbox_seconds / concurrency,
        "warm start": demonstrations * speed.time_sandbox() / concurrency + imitation_seconds,
        "probes": times * speed.time_batch(workload.episodes["probe"] / times),
        "rollouts": steps * (speed.time_overlapped_batch(batch) if overlaps else speed.time_batch(batch)),
        "updates": steps * update_seconds,
        "evaluation": times * speed.time_batch(workload.episodes["evaluation"] / times),
    }
    return {stage: value / _SECONDS_PER_HOUR for stage, value in seconds.items()}


def _add_stages(config: Config, hours: dict[str, float], overlaps: bool) -> float:
    total = sum(hours.values())
    if overlaps:  # the slower side hides the quicker one, except for one step of each round
        total -= min(hours["rollouts"], hours["updates"]) * (1 - 1 / config.train.steps)
    return total


def _list_assumptions(
    config: Config, workload: Workload, operations: ModelOperations, overlaps: bool
) -> list[str]:
    full = _size_episode(config, 1)
    assumptions = [
        f"The GPUs are H100 SXM of 80 GB, and the run holds {workload.gpus} from start to end.",
        f"Episodes use {_SHARES_OF_LIMITS[0]:.0%} to 100% of {full.turns:,.0f} turns and "
        f"{full.tokens:,.0f} tokens, of which {full.sampled_tokens:,.0f} are sampled.",
        f"A token uses {operations.count_active_parameters() / 1e9:.1f} billion parameters. Training reaches "
        f"{SLOW.training_share:.0%} to {FAST.training_share:.0%} of peak arithmetic, prefill "
        f"{SLOW.prefill_share:.0%} to {FAST.prefill_share:.0%}, and decoding "
        f"{SLOW.bandwidth_share:.0%} to {FAST.bandwidth_share:.0%} of peak bandwidth.",
        f"Tools take {FAST.turn_seconds:g} to {SLOW.turn_seconds:g} s a turn, a sandbox's start and tests "
        f"{FAST.sandbox_seconds:g} to {SLOW.sandbox_seconds:g} s, and the start of a trainer or a server "
        f"{FAST.start_seconds:g} to {SLOW.start_seconds:g} s.",
        f"There are {workload.tasks:,} tasks, every rewrite is made, up to {FAST.flat_share:.0%} of groups "
        f"are flat, and rollouts and updates {'overlap' if overlaps else 'take turns'}.",
    ]
    if config.engine.url:
        assumptions.append(
            "engine.replicas and engine.gpus describe your own servers, whose GPUs are not counted."
        )
    return [*assumptions, "This estimate has not been compared with a run of Lorimer on GPUs."]
