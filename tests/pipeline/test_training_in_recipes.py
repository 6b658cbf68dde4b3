"""A tiny model takes a warm start and a training step inside real harnesses."""

import shutil

import pytest

from support.runs import read_groups, read_json
from support.tasks import make_task

CONFIG = """
model = "model"
tasks = "tasks"
rounds = 1
reward = {{ function = "reward.py:score", weights = {{ tests = 0 }} }}
harness = {{ train = ["{harness}"], held_out = [] }}
episode = {{ max_turns = 3, reply_tokens = 8, context_tokens = 16000 }}
warm_start = {{ demonstrations = 1, learning_rate = 1e-5 }}
curriculum = {{ probes = 0, select = 0 }}
train = {{ steps = 1, tasks_per_step = 1, group_size = 2 }}
evaluation.episodes = 1
"""
# Random replies never pass the tests, but this tells any two of them apart.
REWARD = "import zlib\ndef score(episode):\n    return zlib.crc32(ascii(episode.messages).encode()) / 2**32\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemini-cli", "opencode", "qwen-code", "terminus-2"])
def test_a_step_is_taken_on_the_tokens_that_were_sampled(lorimer, tiny_model, tmp_path, name):
    model_config = shutil.copytree(tiny_model, tmp_path / "model") / "config.json"
    model_config.write_text(model_config.read_text().replace('_embeddings": 2048', '_embeddings": 16000'))
    for task in "abcd":
        make_task(tmp_path / "tasks" / task, {"instruction.md": f"Create the file done, {task}.\n"})
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "config.toml").write_text(CONFIG.format(harness=f"{name}:compact"))

    run = tmp_path / "run"
    result = lorimer("run", tmp_path / "config.toml", "--out", run)

    assert result.code == 0, result.err
    assert "warm start: learnt from 1 demonstration" in result.err
    (group,) = read_groups(run, "round-1/rollout/batch-0001.json")
    assert [episode["harness"] for episode in group] == [f"{name}:compact"] * 2
    update = read_json(run / "round-1/train/update-0001.json")
    assert update["gradient_norm"] > 0 and update["logprob_gap"] < 1e-3
