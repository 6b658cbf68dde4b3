"""Whole runs of a tiny vision model on MiniWoB's pages."""

import pytest
import torch

from lorimer.model.images.encoder import ENCODER_TENSOR
from lorimer.store.folder import FolderStore
from support.models import save_tiny_model
from support.packages import unpacked
from support.runs import read_json
from support.training import tensors_in
from support.vision import save_vision_model

pytestmark = pytest.mark.slow

CONFIG = """
model = "model"
tasks = "tasks"
rounds = 1
reward = { function = "reward.py:score", weights = { tests = 0 } }
harness = { train = ["S0T0O0C0W1"], held_out = [] }
episode = { max_turns = 2, reply_tokens = 8, image_edge = 64 }
curriculum = { probes = 0, select = 0 }
train = { steps = 2, tasks_per_step = 1, group_size = 2, learning_rate = 1e-3 }
evaluation = { episodes = 1, held_out = ["click-test-0"] }
"""
# Random replies never pass the tests, but this tells any two of them apart.
REWARD = "import zlib\ndef score(episode):\n    return zlib.crc32(ascii(episode.messages).encode()) / 2**32\n"


@pytest.fixture(scope="module")
def folder(lorimer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    save_vision_model(folder / "model", "qwen3_vl")
    flags = ["--page", "click-test", "--seeds", 3, "--out", folder / "tasks"]
    assert lorimer("tasks", "import", "miniwob", unpacked("miniwob==1.1.0") / "miniwob", *flags).code == 0
    (folder / "reward.py").write_text(REWARD)
    (folder / "config.toml").write_text(CONFIG)
    return folder


def run(lorimer, folder, out, *settings):
    return lorimer("run", folder / "config.toml", "--out", out, *(f"--set={one}" for one in settings))


def test_a_model_server_and_two_ranks_train_on_screenshots(lorimer, folder, tmp_path):
    warm_start = ["warm_start.demonstrations=2", "warm_start.epochs=3", "warm_start.batch_size=2"]
    result = run(lorimer, folder, tmp_path, "train.cpu_ranks=2", "train.image_encoder=true", *warm_start)
    assert result.code == 0, result.err
    assert "was sent images" not in result.err
    assert len(list(tmp_path.glob("prepare/warm-start/update-*.json"))) == 3
    for step in (1, 2):
        update = read_json(tmp_path / f"round-1/train/update-000{step}.json")
        assert update["gradient_norm"] > 0 and update["logprob_gap"] < 1e-3
    assert len(list(tmp_path.glob("images/*.png"))) == 3
    assert "at most 64 pixels" in (tmp_path / "model/README.md").read_text()


def test_a_model_that_reads_text_only_is_warned_of(lorimer, folder, tmp_path):
    model = save_tiny_model(tmp_path / "text")
    result = run(lorimer, folder, tmp_path / "run", f"model={model}", "train.steps=1")
    assert result.code == 0 and "the model was sent images" in result.err
    flags = [
        "--model",
        model,
        "--tasks",
        folder / "tasks",
        "--harness",
        "S0T0O0C0W0",
        "--out",
        tmp_path / "eval",
    ]
    assert "the model was sent images" in lorimer("eval", *flags, "--set=episode.reply_tokens=8").err


def test_a_trained_encoder_carries_over_through_stopped_runs(lorimer, folder, tmp_path, monkeypatch):
    write = FolderStore.write

    def stop_after_one_step(store, key, data):
        if key == "round-1/rollout/batch-0002.json":
            raise KeyboardInterrupt
        write(store, key, data)

    def read_encoder(model):
        return {name: tensor for name, tensor in tensors_in(model).items() if ENCODER_TENSOR.search(name)}

    monkeypatch.setattr(FolderStore, "write", stop_after_one_step)
    assert run(lorimer, folder, tmp_path / "a", "train.image_encoder=true").code == 130
    for earlier, later in ("ab", "bc"):
        result = run(lorimer, folder, tmp_path / later, f"continue_from={tmp_path / earlier}")
        assert result.code == 130, result.err

    base = read_encoder(folder / "model")
    trained, carried = (read_encoder(next(tmp_path.glob(f"{name}/prepare/inherit*/model"))) for name in "bc")
    assert any(not torch.equal(base[name], trained[name]) for name in base)
    torch.testing.assert_close(carried, trained, atol=0, rtol=0)
