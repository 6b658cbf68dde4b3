"""This module scores stored episodes again, with the code that scores new ones."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lorimer.api.argument_names import ArgumentNames
from lorimer.api.regrade.changes import RegradeResult, Totals
from lorimer.api.regrade.groups import (
    EpisodeFilter,
    StoredGroup,
    UnreadableGroup,
    add_images,
    list_groups,
    read_groups,
    sample_groups,
)
from lorimer.api.regrade.settings import announce_reward, build_reward
from lorimer.api.regrade.stored import open_stored_work
from lorimer.api.stored_reward import refuse_untrusted_reward
from lorimer.core.concurrency import gather_or_cancel
from lorimer.core.errors import InputError, NonRetryableError, ScoringError
from lorimer.core.progress import Progress
from lorimer.core.records.texts import EpisodeTexts, SourceScore
from lorimer.core.redaction import redact
from lorimer.export.episodes import BatchSource, list_stored_batches
from lorimer.reward.checks import load_function
from lorimer.reward.episode import RewardEpisode
from lorimer.reward.function.code import RewardCode
from lorimer.reward.judge.checks import check_judge
from lorimer.reward.judge.meter import JudgeMeter
from lorimer.reward.scoring import Scoring, open_scoring
from lorimer.reward.settings import JUDGE, RewardConfig
from lorimer.store.base import Store

_DEFAULT_JUDGED_EPISODES = 200
_MIN_GROUPS_AT_ONCE = 16
# A reward that has failed on this many episodes in a row is broken, and is not tried on the rest.
_MAX_FAILURES_IN_A_ROW = 50


@dataclass(frozen=True)
class RegradeRequest:
    """A RegradeRequest says which episodes to score, and under what reward.

    Without `limit` or `everything`, a new judge scores a sample, and any other reward scores all.
    """

    config_file: Path | None
    overrides: Sequence[str]
    trusts_reward: bool
    wanted: EpisodeFilter
    limit: int | None
    everything: bool
    names: ArgumentNames


def regrade_episodes(store: Store, request: RegradeRequest, progress: Progress) -> RegradeResult:
    """Score the chosen episodes of a run or an evaluation, and return what changes. Nothing is written."""
    _, batches = list_stored_batches(store)
    work = open_stored_work(store, progress)
    reward = build_reward(work.reward, request.config_file, request.overrides, request.names)
    matching = list_groups(work, batches, request.wanted)
    if not matching:
        raise InputError(f"{store.locate()} holds no finished batch with such episodes")

    # A judge does not always repeat itself, so asking the same one again would pay for noise.
    keeps_verdicts = bool(reward.judge.url) and reward.judge.judges_like(work.reward.judge)
    asks_judge = bool(reward.judge.url) and not keeps_verdicts
    if not request.config_file and not request.trusts_reward:
        refuse_untrusted_reward(reward, request.overrides, request.names, asks_judge)
    code = load_function(reward, progress.warn)
    announce_reward(work, reward, code, progress)

    meter = JudgeMeter()
    if keeps_verdicts:
        progress.say("the judge is unchanged, so its stored verdicts are used, and it is not asked")
    if asks_judge:
        check_judge(reward.judge, meter)

    limit = request.limit or (_DEFAULT_JUDGED_EPISODES if asks_judge and not request.everything else None)
    chosen = sample_groups(matching, limit) if limit else matching
    result = RegradeResult(
        matching_episodes=sum(place.size for place in matching),
        chosen_episodes=sum(place.size for place in chosen),
        totals={_name_part(place.batch): Totals() for place in chosen},
    )
    groups = read_groups(store, work, chosen)
    if code or asks_judge:  # No other source looks at images.
        groups = (add_images(store, group) for group in groups)
    with progress.phase("regrading", "evaluation", result.chosen_episodes) as advance:
        regrader = _Regrader(groups, result, keeps_verdicts, advance)
        try:
            asyncio.run(regrader.run(reward, meter, code))
        except KeyboardInterrupt:  # The verdicts so far have been paid for, and are stored nowhere.
            if not (asks_judge and result.regraded_episodes):
                raise
            result.stopped = "it was interrupted"
    result.judge_usage = meter.usage
    result.sort()
    return result


class _Regrader:
    """A _Regrader scores several groups at once, and reads the next whenever one is done."""

    def __init__(
        self,
        groups: Iterator[StoredGroup | UnreadableGroup],
        result: RegradeResult,
        keeps_verdicts: bool,
        on_each: Callable[[], None],
    ) -> None:
        self._groups = groups
        self._result = result
        self._keeps_verdicts = keeps_verdicts
        self._on_each = on_each
        self._reading = asyncio.Lock()
        self._failures_in_a_row = 0

    async def run(self, reward: RewardConfig, meter: JudgeMeter, code: RewardCode | None) -> None:
        groups_at_once = max(reward.judge.concurrency, _MIN_GROUPS_AT_ONCE)
        async with open_scoring(reward, meter, code) as scoring:
            await gather_or_cancel(self._regrade_groups(scoring) for _ in range(groups_at_once))

    async def _regrade_groups(self, scoring: Scoring) -> None:
        while not self._result.stopped:
            async with self._reading:
                group = await asyncio.to_thread(next, self._groups, None)
            if group is None:
                return
            if isinstance(group, UnreadableGroup):
                self._result.unreadable[group.reason] += group.place.size
            else:
                await self._regrade_group(scoring, group)

    async def _regrade_group(self, scoring: Scoring, group: StoredGroup) -> None:
        indexes = range(group.place.size)
        rewards = await gather_or_cancel(self._regrade_episode(scoring, group, index) for index in indexes)
        before = [group.outcomes[index].reward for index in indexes if rewards[index] is not None]
        after = [reward for reward in rewards if reward is not None]
        self._result.add_group(group.place.id, group.outcomes[0].task, before, after)

    async def _regrade_episode(self, scoring: Scoring, group: StoredGroup, index: int) -> float | None:
        """Return an episode's new reward, or None if a scorer failed on it."""
        episode_id = f"{group.place.id}-{index:02}"
        outcome = group.outcomes[index]
        texts = group.texts[index]
        images = group.images[index] if group.images else {}
        if self._keeps_verdicts:
            scoring = replace(scoring, scorers={**scoring.scorers, JUDGE: _StoredVerdict(texts)})

        try:
            reward = await scoring.score(group.task, outcome, texts, images)
        except ScoringError as error:
            self._note_failure(episode_id, error)
            return None
        except (NonRetryableError, InputError) as error:
            # The calls that are under way may have been paid for, so they are finished and shown.
            self._result.stopped = self._result.stopped or redact(str(error))
            return None
        self._failures_in_a_row = 0
        self._result.add_episode(_name_part(group.place.batch), episode_id, outcome, reward)
        self._on_each()
        return reward.value

    def _note_failure(self, episode_id: str, error: ScoringError) -> None:
        self._result.failed[episode_id] = redact(str(error))
        self._on_each()
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
            self._result.stopped = f"the reward failed on {_MAX_FAILURES_IN_A_ROW} episodes in a row"


@dataclass(frozen=True)
class _StoredVerdict:
    """This `Scorer` repeats what the judge said of one episode when it ran."""

    texts: EpisodeTexts

    async def score(self, episode: RewardEpisode) -> SourceScore:
        if not self.texts.evidence or JUDGE not in self.texts.evidence.scores:
            raise ScoringError("no verdict of the judge is stored with this episode")
        return self.texts.evidence.scores[JUDGE]


def _name_part(batch: BatchSource) -> str:
    """Return the name of the summary's row for a batch. All the steps of a round share one."""
    return f"round-{batch.round} training" if batch.round else batch.name.replace("-", " of ", 1)
