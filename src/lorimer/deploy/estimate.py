"""What one run will take, from its config, its number of tasks and its model's size."""

from lorimer.config.whole import Config
from lorimer.core.records import Record
from lorimer.harness.harness_set import HarnessSet
from lorimer.harness.whitebox.space import parse_levels
from lorimer.runs.names import Goal
from lorimer.tasks.builtin.settings import BUILTIN
from lorimer.training.memory import ModelDimensions, count_trained_parameters

# A token's id, logprob and text, as JSON.
_BYTES_A_TOKEN = 40
# Weights in float32, and Adam's two moments.
_STATE_BYTES = 12


class Estimate(Record):
    """Each is an upper bound: every episode is taken to fill its limits, and every task to be rewritten.

    `context_tokens` counts each token of an episode once, as a prefix cache and the trainer do.
    """

    tasks: int
    episodes: dict[str, int]
    gate_sandboxes: int
    sampled_tokens: int
    context_tokens: int
    storage_bytes: dict[str, int]
    gpus: int


def estimate_run(
    config: Config, goal: Goal, roster: HarnessSet, tasks: int, shape: ModelDimensions
) -> Estimate:
    train, limits = config.train, config.episode
    rounds, trains = {"train": config.rounds, "synthesize": 1, "evaluate": 0}[goal], goal == "train"
    held_out = (
        config.builtin.held_out
        if config.tasks == BUILTIN
        else round(tasks * config.evaluation.held_out_share)
    )
    seeds = tasks - held_out if rounds else 0
    rewrites = rounds * min(seeds, seeds if config.curriculum.select is None else config.curriculum.select)
    demonstrations, is_judged = config.warm_start.demonstrations * trains, bool(config.series and trains)
    checkpoints = (rounds + bool(demonstrations)) * trains
    alone = {name for name in (*roster.train, *roster.held_out) if not parse_levels(name)} | set(
        roster.targets if is_judged else ()
    )
    sides = len(alone) + sum(bool(set(side) - alone) for side in (roster.train, roster.held_out))
    each = max(config.evaluation.episodes, tasks if goal == "evaluate" else 0)
    episodes = {
        "demonstration": demonstrations,
        "probe": (seeds + rewrites) * config.curriculum.probes,
        "training": rounds * train.steps * train.tasks_per_step * train.group_size * trains,
        "evaluation": (1 + checkpoints + is_judged) * sides * each * (goal != "synthesize"),
    }
    replies = (limits.max_calls or limits.max_turns) * limits.reply_tokens
    total, on_gpu = sum(episodes.values()), bool(train.gpus)
    model = shape.parameters * (2 if train.resolve_precision(on_gpu) == "bfloat16" else 4)
    return Estimate(
        tasks=tasks,
        episodes=episodes,
        gate_sandboxes=7 * (tasks + rewrites),
        sampled_tokens=(total - demonstrations) * min(replies, limits.max_tokens or replies),
        context_tokens=total * limits.context_tokens,
        storage_bytes={
            "episodes": (total - episodes["probe"]) * limits.context_tokens * _BYTES_A_TOKEN,
            "models": (checkpoints + 1) * model * trains,
            # The last round's, a checkpoint and its successor are there at once.
            "optimizer": 3 * count_trained_parameters(shape, train) * _STATE_BYTES * trains,
        },
        gpus=(max if train.takes_turns else sum)(
            (
                train.gpus * train.pods * trains,
                0 if config.engine.url else config.engine.gpus * config.engine.replicas,
            )
        ),
    )
