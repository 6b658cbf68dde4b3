import json

from lorimer.core.records.episodes import LostEpisode
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.evaluation.scored_checkpoint import StoredEvaluation
from lorimer.sandbox.settings import SandboxConfig
from lorimer.store.documents import parse, serialize


def test_scores_are_stored_under_the_key_of_format_1():
    scores = BatchScores(episodes=[], lost=[LostEpisode(task="a", harness="S0T0O0C0W0")])
    evaluation = StoredEvaluation(
        checkpoint="base",
        scores=scores,
        tasks=[],
        model="m",
        k=1,
        sandbox=SandboxConfig(),
        seed=0,
        skipped=[],
    )

    data = serialize(evaluation)

    assert json.loads(data)["sheet"]["lost"] == [{"task": "a", "harness": "S0T0O0C0W0"}]
    assert parse(data, StoredEvaluation, "evaluation.json").scores == scores
