"""Whole runs of a mixture of experts."""

import pytest

from lorimer.cli.main import main
from lorimer.pipeline.loop.train_loop import TrainLoop
from support.models import tiny_tokenizer
from support.runs import read_json, write_inputs
from support.training import save_model

pytestmark = pytest.mark.slow

# An untrained model passes no task, so its groups are flat.
SETTINGS = ["rounds=1", "warm_start.demonstrations=0", "train.skip_flat=false", "episode.max_turns=2"]
SETTINGS += ["train.steps=2", "train.group_size=2", "evaluation.episodes=2", "curriculum.probes=1"]
WARNING = "the trainer chooses its own experts"


def run(folder, kind, *settings, **sizes):
    """Return the `replayed_rate` of each step."""
    model = save_model(folder / "model", kind, **sizes)
    tiny_tokenizer().save_pretrained(model)
    words = ["run", str(write_inputs(folder, model)), "--out", str(folder / "run")]
    assert main([*words, *(f"--set={setting}" for setting in [*SETTINGS, *settings])]) == 0
    return [read_json(file)["replayed_rate"] for file in sorted((folder / "run").rglob("update-*.json"))]


def test_every_token_is_replayed_and_no_routing_stays_in_the_store(tmp_path, capsys):
    assert run(tmp_path, "qwen3_moe") == [1, 1]
    assert WARNING not in capsys.readouterr().err
    assert not list((tmp_path / "run").rglob("routing/*"))


def test_a_model_whose_routers_cannot_be_replayed_is_trained_with_one_warning(tmp_path, capsys):
    assert run(tmp_path, "phimoe", num_local_experts=4) == [0, 0]
    assert capsys.readouterr().err.count(WARNING) == 1


def test_routing_goes_once_a_checkpoint_covers_it_and_a_lost_one_is_reported(tmp_path, capsys, monkeypatch):
    batches_with_routing = []
    train_step = TrainLoop.train_step

    def observed_step(loop):
        parts = sorted((tmp_path / "run").rglob("batch-*/routing/*"))
        batches_with_routing.append(len({part.parent for part in parts}))
        if loop.steps_done == 3:
            parts[-1].unlink()
        train_step(loop)

    monkeypatch.setattr(TrainLoop, "train_step", observed_step)
    rates = run(tmp_path, "qwen3_moe", "train.steps=4", "train.checkpoint_steps=1")

    assert batches_with_routing == [1, 2, 2, 2]
    assert rates[:3] == [1, 1, 1] and rates[3] < 1
    assert "step 4/4: the stored routing of 1 episode is gone" in capsys.readouterr().err
