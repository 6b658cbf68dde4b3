"""A rewritten task keeps its seed's answer, so a reward that reads the answer rules rewrites out."""

from types import SimpleNamespace

import pytest

from lorimer.config.whole import Config
from lorimer.core.records.tasks import PoolTask
from lorimer.pipeline.stages.curriculum import _list_candidates
from lorimer.tasks.harbor.reader import load_task
from support.tasks import make_task

ENDPOINT = {"url": "http://writer.invalid/v1", "model": "big"}


@pytest.mark.parametrize(
    ("reward", "is_rewritten"),
    [
        ({}, True),
        ({"judge": ENDPOINT | {"rubric": "Be brief."}}, True),
        ({"judge": ENDPOINT | {"rubric": "It must say {{answer}}."}}, False),
        ({"match": "exact"}, False),
    ],
)
def test_rewrites_are_offered_unless_the_reward_reads_the_answer(tmp_path, reward, is_rewritten):
    task = load_task(make_task(tmp_path))
    run = SimpleNamespace(
        load_pass_rates=lambda number: {},
        load_candidates=lambda number: [PoolTask(name="a", digest="abc")],
        sort_easiest_first=lambda entries, pass_rates: {"a": task},
    )
    config = Config(model="none", writer=ENDPOINT, reward=reward)
    context = SimpleNamespace(run=run, config=config, custom=SimpleNamespace(writer=None))
    (candidate,) = _list_candidates(context, 1)
    assert bool(candidate.offers) == is_rewritten
