from pathlib import Path

import pytest

from support.runs import read_json

pytestmark = pytest.mark.slow

QUICKSTART = Path(__file__).parents[2] / "examples" / "quickstart.toml"
SMALLER = """
    builtin.families=delete-file,follow-note builtin.count=4 builtin.held_out=4 builtin.max_depth=0
    harness.train=S0T0O0C0W0,S0T0O1C1W0 harness.held_out=S0T0O2C0W0 evaluation.episodes=4
    warm_start.demonstrations=12 warm_start.batch_size=4 train.steps=1 train.tasks_per_step=4
    curriculum.method=paper curriculum.probes=2
"""


def test_the_quickstart_in_small_with_its_real_model(lorimer, tmp_path):
    result = lorimer("run", QUICKSTART, "--out", tmp_path, *(f"--set={one}" for one in SMALLER.split()))
    assert result.code == 0, result.err
    rows = read_json(tmp_path / "summary.json")["evaluations"]
    passed = {
        name: sum(row["passed"] for row in rows if row["checkpoint"] == name) for name in ("base", "round-2")
    }
    assert passed["round-2"] > passed["base"]

    split = read_json(tmp_path / "prepare/tasks/split.json")
    parents = {task["name"] for task in split["train"]}
    for folder in (tmp_path / "round-1", tmp_path / "round-2"):
        pool = read_json(folder / "synthesis/pool.json")["tasks"]
        assert {task["parent"] for task in pool} == parents
        parents = {task["name"] for task in pool}
        assert {
            group[0]["task"] for group in read_json(folder / "rollout/batch-0001.json")["groups"]
        } == parents
        assert read_json(folder / "train/update-0001.json")["logprob_gap"] < 1e-3
    measured = read_json(tmp_path / "round-1/rollout/pass-rates.json")["tasks"]
    for choice in read_json(tmp_path / "round-2/curriculum/plan.json")["choices"]:
        assert (
            choice["pass_rate"]
            == measured[choice["task"]]["reward_sum"] / measured[choice["task"]]["attempts"]
        )

    report = (tmp_path / "report.html").read_text()
    assert all(task["name"] in report for task in split["held_out"]) and "needs a look first" in report
