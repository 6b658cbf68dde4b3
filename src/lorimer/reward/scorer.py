"""This module defines a scorer: a source of reward that reads a finished episode, outside its sandbox."""

from typing import Protocol

from lorimer.core.records.texts import SourceScore
from lorimer.reward.episode import RewardEpisode


class Scorer(Protocol):
    """A Scorer is a reward function, a match or a judge. `scoring.open_scoring` starts and stops them."""

    async def score(self, episode: RewardEpisode) -> SourceScore:
        """Return the episode's score, whose numbers must be finite. The caller fills in its weight.

        Many calls run at once, and none may block the event loop. A scorer makes its own retries, and then
        raises ScoringError, which drops the episode. NonRetryableError or InputError stops the run.
        """
