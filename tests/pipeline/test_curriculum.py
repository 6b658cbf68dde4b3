import itertools
import json
import shutil
from collections import Counter

import pytest

from lorimer.core.errors import InfrastructureError
from lorimer.core.records.tasks import PassRate
from lorimer.rollout.episode import EpisodeRunner
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.store.locations import open_store
from support.runs import packed_in, read_json
from support.writers import endpoint, reply

pytestmark = pytest.mark.long

CONFIG = """
model = "{}"
builtin = {{ families = ["delete-file"], count = 6, held_out = 1, max_depth = 1, max_breadth = 0 }}
episode.reply_tokens = 1
curriculum.probes = 1
evaluation.episodes = 1
"""


@pytest.mark.parametrize(
    ("reward", "actions"), [(0, ["diversify", "reduce"]), (1, ["increase", "diversify"])]
)
def test_no_task_is_pushed_further_from_the_frontier(lorimer, tiny_model, tmp_path, reward, actions):
    config = tmp_path / "config.toml"
    config.write_text(CONFIG.format(tiny_model))
    run = tmp_path / "run"
    for words in (["start", "--config", config, "--field=curriculum.method=paper"], ["prepare"], ["probe"]):
        assert lorimer("stage", *words, "--run", run).code == 0
    file = run / "prepare/probes/pass-rates.json"
    rates = {name: {"attempts": 1, "reward_sum": reward} for name in read_json(file)["tasks"]}
    file.write_text(json.dumps({"format": 1, "tasks": rates}))
    assert lorimer("stage", "curriculum", "--run", run, "--round", 1).code == 0
    choices = read_json(run / "round-1/curriculum/plan.json")["choices"]
    assert [choice["action"] for choice in choices] == actions * 3  # seeds alternate between depths 0 and 1


def test_a_users_tasks_come_back_rewritten_probed_and_with_their_lineage(lorimer, tiny_config, tmp_path):
    assert (
        lorimer("run", tiny_config, "--out", tmp_path, "--goal=synthesize", "--set=curriculum.select=3").code
        == 0
    )
    rewrites = read_json(tmp_path / "round-1/synthesis/pool.json")["rewrites"]
    assert len(rewrites) == 3
    for one in rewrites:  # the untrained model passes nothing
        assert one["action"][0] == "reduce" and one["before"]["attempts"] and one["after"]["attempts"]
        assert (
            read_json(tmp_path / "new-tasks" / one["child"] / "lineage.json")["rewrites"][0]["parent"]
            == one["parent"]
        )
    # One at a time, since these differ in one letter, and together would overlap whichever is held out.
    checked = [lorimer("tasks", "check", folder).out for folder in (tmp_path / "new-tasks").iterdir()]
    assert checked == ["1 of 1 task ok\n"] * 3
    choices = packed_in(tmp_path / "report.html", "curriculum")
    assert any("passed 0 of 2; reduce in_depth expects" in choice["reason"] for choice in choices)
    assert [choice["diff"].startswith("=== ") for choice in choices] == [True] * 3


@pytest.mark.slow
def test_a_model_writes_within_its_budget_and_is_not_paid_again_on_resume(lorimer, tiny_config, tmp_path):
    words = itertools.count()
    with endpoint(lambda request: reply(word=f"w{next(words)}")) as server:
        flags = [
            *server.flags,
            "--set=writer.token_budget=4500",
            "--set=writer.max_tokens=300",
            "--set=curriculum.select=3",
        ]
        command = ["run", tiny_config, "--out", tmp_path, "--goal=synthesize", *flags]
        result = lorimer(*command)
        pool = read_json(tmp_path / "round-1/synthesis/pool.json")
        shutil.rmtree(tmp_path / "round-1/synthesis")
        assert result.code == lorimer(*command).code == 0
    assert pool == read_json(tmp_path / "round-1/synthesis/pool.json")
    assert len(server.requests) == 1 + 2 and "the writer took 2 calls, 2,000 tokens in" in result.err
    assert "the budget buys more elsewhere" in str(packed_in(tmp_path / "report.html", "curriculum"))


def test_a_writer_that_does_not_answer_stops_the_run_before_any_work(lorimer, tiny_config, tmp_path):
    with endpoint([404]) as server:
        result = lorimer("run", tiny_config, "--out", tmp_path, *server.flags)
    assert result.code == 2 and "writer: the model at" in result.err and not (tmp_path / "prepare").exists()


def test_a_task_that_cannot_be_run_takes_no_later_probes(lorimer, tiny_config, tmp_path, monkeypatch):
    run_episode = EpisodeRunner.run
    tries = Counter()

    async def losing_rewrites(self, assignment):
        if "-" in assignment.name:
            tries[assignment.seed] += 1
            raise InfrastructureError("its harness does not start")
        return await run_episode(self, assignment)

    monkeypatch.setattr(EpisodeRunner, "run", losing_rewrites)
    result = lorimer("run", tiny_config, "--out", tmp_path, "--goal=synthesize", "--set=curriculum.select=1")
    assert result.code == 0 and "its harness does not start" in result.err and len(tries) == 1


@pytest.mark.slow
def test_a_rewrite_that_overshoots_is_undone_once(lorimer, tiny_config, tmp_path):
    """Seeds are never passed, and their rewrites always."""
    fields = [f"--field={one}" for one in ("rounds=4", "warm_start.demonstrations=0", "curriculum.probes=0")]
    for words in (["start", "--config", tiny_config, *fields], ["prepare"], ["probe"]):
        assert lorimer("stage", *words, "--run", tmp_path).code == 0
    run = Run(open_store(str(tmp_path)))
    techniques = []
    for number in range(1, 5):
        rates = {
            one.name: PassRate(attempts=40, reward_sum=40 * ("-" in one.name))
            for one in run.load_pool(number - 1)
        }
        step = run.graph.unit("rollout", number - 1) if number > 1 else run.graph.probes
        for each in [
            step,
            *(run.graph.unit(name, number - 1) for name in ("train", "evaluate") if number > 1),
        ]:
            run.ledger.run_once(each, lambda: None)
        run.save(step / outputs.PASS_RATES, outputs.PassRates(tasks=rates))
        for stage in ("curriculum", "synthesis"):
            assert lorimer("stage", stage, "--run", tmp_path, "--round", number).code == 0
        techniques.append({one.technique for one in run.load_synthesis(number).rewrites})
    assert techniques[:3] == [{"opening"}, {"undo"}, {"opening"}] and techniques[3] == {"distractors"}


@pytest.mark.slow
def test_a_series_that_only_makes_tasks_names_the_model_it_used(lorimer, tiny_config, tiny_model, tmp_path):
    flags = ["--goal=synthesize", "--set=series=tasks", "--set=curriculum.select=0"]
    assert lorimer("run", tiny_config, "--out", tmp_path / "first", *flags).code == 0
    models = lorimer("series", "status", tmp_path / "tasks", "--json").json()["models"]
    assert models["latest"] == str(tiny_model)
