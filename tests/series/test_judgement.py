import random

import pytest

from lorimer.core.records.episodes import LostEpisode
from lorimer.core.records.tasks import PoolTask
from lorimer.evaluation.batch_scores import BatchScores, EpisodeScore
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint
from lorimer.runs.series.judgement import judge_candidate

TASKS = [PoolTask(name=str(at), digest=str(at)) for at in range(100)]


def scored(ours, theirs, lost=0):
    """Each harness passes its first so many tasks, or a set of them."""
    passed = {
        name: range(one) if isinstance(one, int) else one
        for name, one in (("ours", ours), ("theirs", theirs))
    }
    episodes = [
        EpisodeScore(task=str(at), harness=name, reward=at in own)
        for name, own in passed.items()
        for at in range(100)
    ]
    batch_scores = BatchScores(episodes=episodes[lost:], lost=[LostEpisode(task="0", harness="ours")] * lost)
    return ScoredCheckpoint(checkpoint="any", scores=batch_scores, tasks=TASKS)


@pytest.mark.parametrize(
    ("candidate", "start", "tolerance", "ruling", "reason"),
    [
        (scored(70, 50), scored(68, 50), 0, "promote", "better than the champion"),  # small gains add up
        (scored(52, 51), scored(50, 50), 0, "keep", "within noise"),
        (scored(90, 48), scored(50, 50), 0, "keep", "theirs fell from 50% to 48%"),
        (scored(90, 48), scored(50, 50), 0.02, "promote", "better than the champion"),
        (scored(99, 35), scored(50, 50), 0, "set-aside", "under theirs"),
        (scored(70, 70), scored(90, 90), 0, "set-aside", "worse than the model that it began with"),
        (scored(44, 46), scored(46, 48), 0, "go-back", "worse than the champion"),  # so do small losses
        (scored(90, 90, lost=30), scored(50, 50), 0, "keep", "lost 15%"),
    ],
)
def test_rulings(candidate, start, tolerance, ruling, reason):
    judgement = judge_candidate(candidate, start, scored(50, 50), "old", ["theirs"], tolerance)
    assert judgement.ruling == ruling and reason in judgement.reason


def test_a_target_that_was_not_scored_holds_promotion_back():
    assert (
        "not compared under other"
        in judge_candidate(scored(90, 90), *[scored(50, 50)] * 2, None, ["other"], 0).reason
    )


def test_equal_models_are_seldom_promoted_or_set_aside():
    rng = random.Random(0)

    def draw():
        return scored(*({at for at in range(100) if rng.random() < at / 100} for _ in range(2)))

    rulings = [judge_candidate(draw(), *[draw()] * 2, None, ["theirs"], 0).ruling for _ in range(200)]
    assert rulings.count("promote") <= 8 and rulings.count("set-aside") <= 16
