"""This module gives a finished episode its reward, by combining its tests' result with its scorers' scores.

It needs only what is stored of an episode, so a new episode and a stored one are scored by the same code.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from lorimer.core.concurrency import gather_or_cancel
from lorimer.core.errors import InputError
from lorimer.core.images import Image
from lorimer.core.records.episodes import CAUGHT, Episode, EpisodeOutcome
from lorimer.core.records.texts import EpisodeTexts, Evidence, SourceScore
from lorimer.reward.conversation import build_messages, find_final_answer, select_main_conversation
from lorimer.reward.episode import RewardEpisode, TestsResult
from lorimer.reward.function.code import RewardCode, read_reward_code
from lorimer.reward.function.scorer import open_function
from lorimer.reward.judge.meter import JudgeMeter
from lorimer.reward.judge.scorer import Judge
from lorimer.reward.matching.scorer import MatchScorer
from lorimer.reward.scorer import Scorer
from lorimer.reward.settings import FUNCTION, JUDGE, MATCH, TESTS, RewardConfig, RewardWeights


class ScoredTask(Protocol):
    """A ScoredTask is all that scoring needs of a task. A `Task` is one."""

    @property
    def metadata(self) -> dict[str, Any]: ...

    @property
    def instruction(self) -> str: ...

    @property
    def has_tests(self) -> bool: ...


@dataclass(frozen=True)
class Reward:
    """A Reward has the values of an episode's `reward`, `parts` and `evidence.scores`."""

    value: float
    parts: dict[str, float] = field(default_factory=dict)
    scores: dict[str, SourceScore] = field(default_factory=dict)

    def apply_to(self, episode: Episode) -> Episode:
        """Return the episode with this reward in place of its own."""
        evidence = (episode.evidence or Evidence()).model_copy(update={"scores": self.scores})
        return episode.model_copy(update={"reward": self.value, "parts": self.parts, "evidence": evidence})


@dataclass(frozen=True)
class Scoring:
    """A Scoring holds a run's scorers, by the names of their sources. With none, the tests alone count."""

    scorers: Mapping[str, Scorer] = field(default_factory=dict)
    weights: RewardWeights = field(default_factory=RewardWeights)

    async def score(
        self,
        task: ScoredTask,
        outcome: EpisodeOutcome,
        texts: EpisodeTexts,
        images: Mapping[str, Image] | None = None,
    ) -> Reward:
        """Return the reward of an episode that only its tests have scored, or of any stored episode.

        A whole `Episode` brings its own images. Those of a stored one are given in `images`.
        """
        if images is None:
            images = outcome.images if isinstance(outcome, Episode) else {}
        reward = await self._score_by_every_source(task, outcome, texts, images)
        if outcome.ending != CAUGHT:
            return reward
        # A cheat earns nothing, but keeps its penalties. Or else it could beat an honest failure.
        return replace(reward, value=min(reward.value, 0.0))

    async def _score_by_every_source(
        self, task: ScoredTask, outcome: EpisodeOutcome, texts: EpisodeTexts, images: Mapping[str, Image]
    ) -> Reward:
        tests = read_tests_result(task, outcome, texts)
        if tests and not self.scorers:
            return Reward(tests.reward, _name_parts(TESTS, tests.parts))

        scores = {TESTS: SourceScore(value=tests.reward, parts=tests.parts)} if tests else {}
        if not any(getattr(self.weights, name) for name in [*scores, *self.scorers]):
            raise InputError(
                f"nothing scores the task {outcome.task}, which has no tests; "
                "set reward.function, reward.match or reward.judge, with a weight above 0"
            )
        episode = build_reward_episode(task, outcome, texts, images)
        new_scores = await gather_or_cancel(scorer.score(episode) for scorer in self.scorers.values())
        scores.update(zip(self.scorers, new_scores, strict=True))
        return combine_scores(scores, self.weights)


@asynccontextmanager
async def open_scoring(
    config: RewardConfig,
    judge_meter: JudgeMeter | None = None,
    code: RewardCode | None = None,
    has_scored: bool = False,
) -> AsyncIterator[Scoring]:
    """Start the scorers that the config names, and stop them afterwards.

    `code` is the function's, if it has been read already. Otherwise it is read from where the config says.
    A function that `has_scored` episodes before is not taken to be broken if its first calls here fail.
    """
    scorers: dict[str, Scorer] = {}
    async with AsyncExitStack() as stack:
        if config.function and not code:
            code = await asyncio.to_thread(read_reward_code, config)
        if code:
            scorers[FUNCTION] = await stack.enter_async_context(open_function(code, config, has_scored))
        if config.match:
            scorers[MATCH] = MatchScorer(config)
        if config.judge.url:
            scorers[JUDGE] = Judge(config.judge, judge_meter or JudgeMeter())
        yield Scoring(scorers, config.weights)


def combine_scores(scores: Mapping[str, SourceScore], weights: RewardWeights) -> Reward:
    """Return the weighted mean of the sources' scores, with all their parts."""
    weighted = {
        name: score.model_copy(update={"weight": getattr(weights, name)}) for name, score in scores.items()
    }
    total = math.fsum(score.weight * score.value for score in weighted.values())
    total_weight = math.fsum(score.weight for score in weighted.values())

    parts: dict[str, float] = {}
    for name, score in scores.items():
        if len(scores) > 1:
            parts[name] = score.value
        parts |= _name_parts(name, score.parts)
    return Reward(total / total_weight, parts, weighted)


def build_reward_episode(
    task: ScoredTask, outcome: EpisodeOutcome, texts: EpisodeTexts, images: Mapping[str, Image]
) -> RewardEpisode:
    """Return what a scorer sees of an episode."""
    # Both lists of messages share these strings, so each image is sent to a worker once.
    image_urls = {name: image.encode_data_url() for name, image in images.items()}
    return RewardEpisode(
        task=task.metadata,
        messages=build_messages(select_main_conversation(texts.transcript), image_urls),
        final_answer=find_final_answer(texts.transcript, outcome.ending),
        tests=read_tests_result(task, outcome, texts),
        prompt=task.instruction,
        ending=outcome.ending,
        harness=outcome.harness,
        diff=texts.evidence.diff if texts.evidence else "",
        all_messages=build_messages(texts.transcript, image_urls),
    )


def read_tests_result(task: ScoredTask, outcome: EpisodeOutcome, texts: EpisodeTexts) -> TestsResult | None:
    """Return what the task's tests made of an episode, or None if it has no tests."""
    if not task.has_tests:
        return None
    evidence = texts.evidence or Evidence()
    if outcome.ending == CAUGHT:  # What the tests reported was forged.
        return TestsResult(0.0, output=evidence.output)
    reward = evidence.scores[TESTS].value if TESTS in evidence.scores else outcome.reward
    return TestsResult(reward, dict(evidence.parts), dict(evidence.tests), evidence.output)


def _name_parts(source: str, parts: Mapping[str, float]) -> dict[str, float]:
    return {f"{source}/{name}": value for name, value in parts.items()}
