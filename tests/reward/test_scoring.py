"""These tests run real episodes, and combine their tests with other sources of reward."""

import asyncio

import pytest

from lorimer.core.errors import ScoringError
from lorimer.core.records.texts import SourceScore
from lorimer.reward.identity import describe_reward
from lorimer.reward.scoring import Scoring
from lorimer.reward.settings import RewardConfig, RewardWeights
from lorimer.rollout.collect import Collector
from lorimer.rollout.episode import Assignment, EpisodeRunner
from lorimer.sandbox.bubblewrap.sandboxes import BubblewrapSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.reader import load_task
from support.coding_tasks import SCRIPT, python_task
from support.models import scripted_gateway
from support.tasks import make_task

TOUCH = "```bash\ntouch done\n```"


class FixedScorer:
    """It gives every episode this score, or fails if there is none."""

    def __init__(self, value=None, **parts):
        self.episodes = []
        self._score = None if value is None else SourceScore(value=value, parts=parts)

    async def score(self, episode):
        self.episodes.append(episode)
        if self._score is None:
            raise ScoringError("the scorer is down")
        return self._score


def run_episode(task, replies, scoring):
    sandboxes = BubblewrapSandboxes(SandboxConfig())
    runner = EpisodeRunner(scripted_gateway(replies), sandboxes, 3, 10, scoring=scoring)

    async def main():
        async with sandboxes.running():
            return await Collector(runner, 1).collect([[Assignment("task", task, "S0T0O0C0W0", 0, 0)]])

    return asyncio.run(main())


def rescore(task, episode, **scorers):
    return asyncio.run(Scoring(scorers).score(task, episode, episode.texts))


def test_the_reward_is_the_weighted_mean_and_a_stored_episode_looks_the_same_again(tmp_path):
    task = load_task(make_task(tmp_path, {"task.toml": '[metadata]\ncolour = "red"'}))
    function = FixedScorer(-0.5, short=-0.5)
    scorers = {"function": function, "judge": FixedScorer(0.9)}
    scoring = Scoring(scorers, RewardWeights(tests=3, judge=0))
    (episode,) = run_episode(task, [TOUCH, "It is there."], scoring).episodes

    assert episode.reward == (3 * 1 - 0.5) / 4
    assert episode.summarize().parts == {"tests": 1, "function": -0.5, "function/short": -0.5, "judge": 0.9}
    assert [score.weight for score in episode.evidence.scores.values()] == [3, 1, 0]
    (seen,) = function.episodes
    assert (seen.task, seen.final_answer, seen.tests.passed) == ({"colour": "red"}, "It is there.", True)
    assert [message["role"] for message in seen.messages] == [
        "system",
        "user",
        "assistant",
        "tool",
        "assistant",
    ]

    rescore(task, episode, function=function)
    assert function.episodes[1] == seen
    assert rescore(task, episode).value == 1


def test_a_cheat_earns_nothing_from_other_sources_but_keeps_their_penalties(tmp_path):
    task = load_task(make_task(tmp_path, python_task("python3 test_calc.py", {"test_calc.py": SCRIPT})))
    replies = ["```bash\necho 'raise SystemExit' > calc.py\n```", "Done"]
    function = FixedScorer(1)
    (episode,) = run_episode(task, replies, Scoring({"function": function})).episodes

    assert (episode.ending, episode.reward) == ("caught", 0)
    assert not function.episodes[0].tests.passed
    assert rescore(task, episode, function=FixedScorer(-1)).value == -0.5
    with pytest.raises(ScoringError):  # A 0 would beat the honest episodes of a negative reward.
        rescore(task, episode, function=FixedScorer())


def test_an_episode_that_cannot_be_scored_is_dropped_without_running_again(tmp_path):
    function = FixedScorer()
    batch = run_episode(load_task(make_task(tmp_path)), ["Done"], Scoring({"function": function}))
    assert (batch.episodes, batch.dropped, len(function.episodes)) == ([], 1, 1)
    assert "the scorer is down" in batch.dropped_notice


@pytest.mark.parametrize(
    ("change", "is_same"),
    [
        ({"function": "/elsewhere/reward.py:score", "seconds": 5, "weights": {"judge": 2}}, True),
        ({"match": "exact"}, False),
        ({"answer_field": "other"}, False),
        ({"weights": {"match": 2}}, False),
    ],
)
def test_a_reward_is_described_by_what_decides_its_scores(change, is_same):
    settings = {"function": "reward.py:score", "match": "numeric"}
    before = describe_reward(RewardConfig(**settings), "abc")
    assert (describe_reward(RewardConfig(**settings | change), "abc") == before) == is_same
    assert describe_reward(RewardConfig(**settings), "abd") != before
