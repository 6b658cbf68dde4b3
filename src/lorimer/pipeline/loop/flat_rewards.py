"""Stopping a run in which nothing can be learnt."""

from itertools import islice, product

from lorimer.core.errors import NonRetryableError
from lorimer.core.records import is_flat
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.runs.run import Run


def check_rewards_vary(run: Run, number: int, at: int) -> None:
    """Of that batch and those before it, in earlier rounds too."""
    settings = run.config.train
    places = list(product(range(1, number + 1), range(1, settings.steps + 1)))[
        : (number - 1) * settings.steps + at
    ]
    if not settings.flat_steps or len(places) < settings.flat_steps:
        return
    passed = played = 0
    for place in islice(reversed(places), settings.flat_steps):
        if _teaches(sheet := run.load_scores(run.batch_key(*place)), by_groups=settings.algorithm != "ppo"):
            return
        passed, played = passed + sum(one.passed for one in sheet.episodes), played + len(sheet.episodes)
    remedy = (
        "The tasks are too easy: add harder ones"
        if 2 * passed > played
        else "Try a warm start, easier tasks, or higher limits under [episode]"
    )
    raise NonRetryableError(
        f"for {settings.flat_steps} steps, no group's episodes "
        "have differed in reward, so nothing can be learnt: "
        f"{passed:,} of {played:,} passed. {remedy}; or raise train.flat_steps to go on"
    )


def _teaches(sheet: BatchScores, by_groups: bool) -> bool:
    return not all(
        is_flat([one.reward for one in group]) for group in (sheet.groups if by_groups else [sheet.episodes])
    )
