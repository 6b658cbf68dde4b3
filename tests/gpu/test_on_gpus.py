"""`make test-gpu`: what only a GPU can show. A test that needs more GPUs than there are is skipped."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from lorimer.engine.embedded import EmbeddedEngine
from lorimer.gateway.engine import Sampling
from lorimer.model.policy import Policy
from lorimer.model.thread import run_beside_model
from lorimer.training.settings import TrainConfig
from lorimer.training.trainer import Trainer
from support.models import plain_logprobs
from support.runs import read_json
from support.training import changed, gradients_seen, made_up_batch, save_model, textbook_gradient

QUICKSTART = Path(__file__).parents[2] / "examples/quickstart.toml"
SHORT = "rounds=1 train.steps=4 curriculum.probes=0 curriculum.select=0 evaluation.episodes=12"


def test_there_is_a_gpu():
    assert torch.cuda.is_available()


@pytest.mark.parametrize("kind", ["llama", "qwen3", "qwen3_moe", "qwen3_next"])
def test_the_gradient_is_the_textbooks(tmp_path, kind):
    batch = made_up_batch(save_model(tmp_path, kind))
    trainer = Trainer(Policy(tmp_path, precision="float32"), TrainConfig(algorithm="grpo"))
    seen = gradients_seen(trainer)
    trainer.reinforce(batch, 1.0)
    torch.testing.assert_close(
        seen[0], textbook_gradient(tmp_path, batch), atol=1e-4, rtol=1e-2, check_device=False
    )


def test_the_embedded_engine_samples_with_the_models_logprobs(tiny_model):
    engine, prompt = EmbeddedEngine(Policy(tiny_model, precision="float32"), 200), list(range(2, 50))
    said = run_beside_model(engine.generate(prompt, Sampling(12, 1.0, 0)))
    expected = plain_logprobs(AutoModelForCausalLM.from_pretrained(tiny_model), prompt, said.tokens)
    assert said.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_episodes_of_64k_tokens_take_little_memory(tmp_path):
    policy = Policy(save_model(tmp_path, "qwen3", vocab_size=151_936, max_position_embeddings=1 << 17))
    long = {"parent": None, "added_token_ids": [7] * 32_000, "completion_token_ids": list(range(32_000))}
    batch = changed(made_up_batch(rewards=[[0, 1]]), lambda call: long | {"logprobs": [-12] * 32_000})
    torch.cuda.reset_peak_memory_stats()
    assert not Trainer(policy, TrainConfig(max_mismatch=9)).reinforce(batch, 1.0).skipped
    assert torch.cuda.max_memory_allocated() < 6e9  # their logits would take 19 GB


@pytest.mark.parametrize(
    ("gpus", "settings"),
    [
        (1, ""),
        (1, "train.gpus=1 engine.gpus=1 engine.gpu_share=0.4 train.lora_rank=16 train.max_staleness=1"),
        (2, "train.gpus=1 engine.gpus=1 train.max_staleness=1"),
        (4, "train.gpus=2 engine.gpus=1 engine.replicas=2 train.offload=optimizer"),
    ],
    ids=["embedded", "vllm-lora", "vllm-nccl", "zero-3-replicas"],
)
def test_a_run_whose_engine_and_trainer_agree_at_every_step(lorimer, tmp_path, gpus, settings):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"it needs {gpus} GPUs")
    result = lorimer(
        "run", QUICKSTART, "--out", tmp_path, *(f"--set={one}" for one in f"{SHORT} {settings}".split())
    )
    assert result.code == 0, result.err
    updates = [read_json(file) for file in tmp_path.glob("round-1/train/update-*.json")]
    assert any(one["gradient_norm"] for one in updates) and max(one["mismatch"] for one in updates) < 0.05
