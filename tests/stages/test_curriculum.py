import itertools
import json
import shutil

import pytest

from support.runs import read_json
from support.writers import endpoint, reply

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
    (config := tmp_path / "config.toml").write_text(CONFIG.format(tiny_model))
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
    assert lorimer("tasks", "check", tmp_path / "new-tasks").out == "3 of 3 tasks ok\n"
    assert "passed 0 of 2; reduce in_depth expects" in (tmp_path / "report.html").read_text()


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
    assert "the budget buys more elsewhere" in (tmp_path / "report.html").read_text()


def test_a_writer_that_does_not_answer_stops_the_run_before_any_work(lorimer, tiny_config, tmp_path):
    with endpoint([404]) as server:
        result = lorimer("run", tiny_config, "--out", tmp_path, *server.flags)
    assert result.code == 2 and "writer: the model at" in result.err and not (tmp_path / "prepare").exists()
