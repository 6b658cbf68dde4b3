"""This module stops a run whose rewards never vary, because nothing can be learnt from them."""

from lorimer.core.errors import NonRetryableError
from lorimer.core.records.episodes import is_flat
from lorimer.evaluation.batch_scores import BatchScores, EpisodeScore
from lorimer.evaluation.formatting import describe_scores
from lorimer.evaluation.rewards import PASS_RATE, choose_measure
from lorimer.runs.run import Run


def check_rewards_vary(run: Run, round_number: int, step: int) -> None:
    """Raise if the last `train.flat_steps` batches up to this one, in any round, were all flat."""
    settings = run.config.train
    steps_taken = (round_number - 1) * settings.steps + step
    if not settings.flat_steps or steps_taken < settings.flat_steps:
        return

    episodes: list[EpisodeScore] = []
    for index in reversed(range(steps_taken - settings.flat_steps, steps_taken)):
        rounds_before, steps_before = divmod(index, settings.steps)
        scores = run.load_scores(run.batch_key(rounds_before + 1, steps_before + 1))
        if _has_signal(scores, within_groups=settings.compares_within_groups):
            return
        episodes += scores.episodes

    may_be_shaped = run.config.reward.may_be_shaped
    if choose_measure(episodes, may_be_shaped) != PASS_RATE:
        remedy = "Check that the reward tells better attempts from worse, and that the tasks suit the model"
    elif 2 * sum(episode.passed for episode in episodes) > len(episodes):
        remedy = "The tasks are too easy: add harder ones"
    else:
        remedy = "Try a warm start, easier tasks, or higher limits under [episode]"
    raise NonRetryableError(
        f"for {settings.flat_steps} steps, no group's episodes have differed in reward, so nothing can be "
        f"learnt: {describe_scores(episodes, may_be_shaped)}. {remedy}; or raise train.flat_steps to go on"
    )


def _has_signal(scores: BatchScores, within_groups: bool) -> bool:
    """Tell whether the rewards that the algorithm compares with each other differ anywhere in the batch."""
    compared = scores.groups if within_groups else [scores.episodes]
    return any(not is_flat([episode.reward for episode in episodes]) for episodes in compared)
