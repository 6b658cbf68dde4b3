"""This module tries a judge before any episode runs, so that a wrong setting costs no rollouts."""

import asyncio

from lorimer.core.errors import InputError, ScoringError
from lorimer.reward.episode import RewardEpisode
from lorimer.reward.judge.meter import JudgeMeter
from lorimer.reward.judge.rubric import list_rubric_fields
from lorimer.reward.judge.scorer import Judge
from lorimer.reward.judge.settings import JudgeConfig

_EXAMPLE_MESSAGES = [{"role": "user", "content": "Say OK."}, {"role": "assistant", "content": "OK"}]


def check_judge(config: JudgeConfig, meter: JudgeMeter) -> None:
    """Have the judge score a tiny episode by its rubric. Raise InputError unless it gives a verdict."""
    fields = dict.fromkeys(list_rubric_fields(config.rubric), "OK")
    episode = RewardEpisode(task=fields, messages=_EXAMPLE_MESSAGES)
    try:
        asyncio.run(Judge(config, meter).score(episode))
    except ScoringError as error:
        refuses_temperature = "temperature" in str(error) and config.temperature != 1
        advice = "; set reward.judge.temperature to 1" if refuses_temperature else ""
        raise InputError(f"{error}{advice}") from error
