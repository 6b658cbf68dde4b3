"""The trainer's gradient, against that of an untouched transformers model in float32."""

import random

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM

from benchmarks.gpu.work import multi_turn_group
from lorimer.model.adapters import add_adapter
from lorimer.model.policy import Policy
from lorimer.store.folder import FolderStore
from lorimer.training.checkpoints.state import TrainerState
from lorimer.training.distributed.ranks import Ranks
from lorimer.training.settings import TrainConfig
from lorimer.training.trainer import Trainer, load_trainable_policy
from support.training import (
    gradients_seen,
    made_up_batch,
    replies,
    sampled_tokens,
    save_model,
    scored,
    tensors_in,
    textbook_gradient,
)
from support.zero3 import releasing_every_parameter

# On a GPU, the episodes are long enough for segments. In both cases, they are long enough for compiling.
DEVICE, EPISODE_TOKENS = ("cuda", 12_000) if torch.cuda.is_available() else ("cpu", 600)
SIZES = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 32_768,
    "initializer_range": 0.02,
}
# With every expert in use, rounding cannot change which of them a token is sent to.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
OWN_SIZES = {
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gpt_oss": {
        "head_dim": 64,
        "intermediate_size": 64,
        "sliding_window": 128,
        "num_local_experts": 4,
        "num_experts_per_tok": 4,
    },
}
# These tensors' gradients are sums over all tokens, which bfloat16 blurs in plain transformers too.
LONG_SUMS = ("A_log", "dt_bias", "_proj_bias")
AS_ON_A_GPU = {"precision": "bfloat16", "activation_checkpointing": True, "compile": True}


@pytest.mark.parametrize("kind", ["llama", "qwen3", "qwen3_moe", "qwen3_next", "gpt_oss"])
def test_the_gradient_in_float32(tmp_path, kind):
    batch = made_up_batch(save_model(tmp_path, kind))
    trainer = Trainer(Policy(tmp_path, precision="float32"), TrainConfig(algorithm="grpo"))
    seen = gradients_seen(trainer)
    trainer.train_on_batch(batch, 1.0)
    torch.testing.assert_close(
        seen[0], textbook_gradient(tmp_path, batch), atol=1e-4, rtol=1e-2, check_device=False
    )


def gradient_by_transformers(folder, batch, settings, dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE)
    if settings.lora_rank:
        add_adapter(model, settings.lora_rank, settings.lora_alpha)
    for episode, advantage in scored(batch):
        (-advantage * torch.cat(replies(model, episode)).sum() / sampled_tokens(batch)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    return {name: one.grad.cpu() for name, one in model.named_parameters() if one.requires_grad}


def gradient_by_lorimer(folder, batch, settings):
    """Return it from a checkpoint, where AdamW's first moment after one step is a tenth of it."""
    ranks = Ranks()
    policy = load_trainable_policy(folder, settings, SIZES["max_position_embeddings"])
    trainer = Trainer(policy, settings, ranks)
    trainer.train_on_batch(batch, 1.0)
    state = TrainerState(trainer, FolderStore(str(folder / "run")))
    state.save("state")
    state.wait_for_upload()
    prefix = "exp_avg.model."
    saved = tensors_in(folder / "run")
    return {name.removeprefix(prefix): 10 * one for name, one in saved.items() if name.startswith(prefix)}


def measure_errors(actual, expected):
    # An adapter's second factor starts at 0, so its first has no gradient yet.
    return {
        name: ((actual[name] - one).norm() / one.norm()).item() for name, one in expected.items() if one.any()
    }


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("qwen3", {}),
        ("qwen3", {"lora_rank": 8}),
        ("qwen3", {"compile": False, "activation_checkpointing": False, "offload": "optimizer"}),
        ("qwen3", {"zero_stage": 3}),
        ("qwen3", {"zero_stage": 3, "lora_rank": 8, "offload": "all"}),
        ("qwen3_moe", {}),
        ("qwen3_moe", {"zero_stage": 3}),
        # Its episodes are not packed, so on a CPU its passes are too short to be compiled.
        ("qwen3_5_text", {"compile": DEVICE == "cuda"}),
        ("gpt_oss", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value) or "defaults",
)
def test_the_gradient_of_a_long_group_in_bfloat16(tmp_path, record_property, kind, keys):
    save_model(tmp_path, kind, **SIZES | OWN_SIZES[kind])
    batch = multi_turn_group(random.Random(0), EPISODE_TOKENS)
    without_an_engine = {"importance": "none", "max_mismatch": 99}
    settings = TrainConfig(
        algorithm="grpo", micro_batch_tokens=2 * EPISODE_TOKENS, **AS_ON_A_GPU | without_an_engine | keys
    )
    expected = gradient_by_transformers(tmp_path, batch, settings)
    torch.compiler.reset()
    counters.clear()
    with releasing_every_parameter():
        actual = gradient_by_lorimer(tmp_path, batch, settings)
    # The norm and the two halves of attention each have a graph with gradients, and one without.
    assert (counters["stats"]["unique_graphs"] >= 6) == settings.compile
    assert actual.keys() == expected.keys()
    errors = measure_errors(actual, expected)
    long_sums = [name for name in errors if name.endswith(LONG_SUMS)]
    if long_sums:
        plain = measure_errors(gradient_by_transformers(tmp_path, batch, settings, torch.bfloat16), expected)
        for name in long_sums:
            record_property(name, f"{errors[name]:.3f}, and {plain[name]:.3f} for transformers in bfloat16")
            assert errors.pop(name) < max(0.05, 2 * plain[name]), name
    worst = max(errors, key=errors.get)
    record_property("largest error", f"{errors[worst]:.3f} in {worst}")
    assert errors[worst] < 0.05, worst
