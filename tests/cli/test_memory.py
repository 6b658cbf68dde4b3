import re
from pathlib import Path

import pytest
from transformers import AutoConfig

from lorimer.config.loading import load_config
from lorimer.training.memory import read_dimensions

EXAMPLES = sorted((Path(__file__).parents[2] / "examples/gpu").glob("*.toml"))
# From the makers' model cards.
_QWEN = {"vocab_size": 151936, "head_dim": 128, "num_attention_heads": 32}
SIZES = {
    "4B": {"model_type": "qwen3", "hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
    | {"num_key_value_heads": 8, "tie_word_embeddings": True},
    "30B": {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 48,
    }
    | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8},
}


def memory_check(lorimer, tmp_path, example, *flags, more=""):
    """With a config of the model's sizes in place of its download."""
    model = load_config(example).config.model
    AutoConfig.for_model(**_QWEN | SIZES[model.split("-")[1]]).save_pretrained(tmp_path / "model")
    text = (
        example.read_text().replace(model, str(tmp_path / "model")).replace("[train]\n", f"[train]\n{more}\n")
    )
    (tmp_path / "config.toml").write_text(text)
    checks = lorimer("doctor", tmp_path / "config.toml", "--json", *flags).json()["checks"]
    return next(one for one in checks if one["check"] == "memory")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_fits_as_it_says(lorimer, tmp_path, example):
    check = memory_check(lorimer, tmp_path, example, "--gpu-memory", 80)
    assert check["status"] == "ok", check["detail"]
    assert (
        re.search(r"Estimated: (\d+ GB)", example.read_text())[1]
        == re.search(r"about (\d+ GB)", check["detail"])[1]
    )
    assert round(read_dimensions(tmp_path / "model").parameters / 1e9, 1) in (4.0, 30.5)


def test_what_does_not_fit_names_remedies_that_work(lorimer, tmp_path):
    example = next(one for one in EXAMPLES if one.stem == "one-node")
    small = ("--gpu-memory", 32)
    check = memory_check(lorimer, tmp_path, example, *small)
    assert check["status"] == "failed" and "train.lora_rank, train.offload" in check["detail"]
    for remedy in ("lora_rank = 16", 'offload = "optimizer"'):
        assert memory_check(lorimer, tmp_path, example, *small, more=remedy)["status"] == "ok"
