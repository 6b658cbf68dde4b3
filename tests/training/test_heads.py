"""The trainer's logprobs are the model's own, whatever the model does before and after its head."""

import pytest
import torch

from lorimer.core.errors import InputError
from lorimer.model.policy import Policy
from lorimer.training.lm_head import LOGITS_PER_CHUNK, LogitTransform, make_test_logits
from lorimer.training.settings import TrainConfig
from lorimer.training.trainer import Trainer
from support.training import gradients_seen, made_up_batch, save_model, textbook_gradient

MAMBA = {
    "mamba_d_ssm": 32,
    "mamba_n_heads": 2,
    "mamba_d_head": 16,
    "mamba_d_state": 8,
    "mamba_chunk_size": 16,
}
LATENT_ATTENTION = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8}
HEADS = {
    "falcon_h1": {"lm_head_multiplier": 0.04, **MAMBA},
    # Granite divides its logits by this setting, HyperCLOVA X multiplies them, and MiniCPM3 scales the input.
    "hyperclovax": {"logits_scaling": 3.0},
    "minicpm3": {"dim_model_base": 8, "v_head_dim": 16, **LATENT_ATTENTION},
    "recurrent_gemma": {"logits_soft_cap": 2.0, "lru_width": 32, "block_types": ["recurrent", "attention"]},
    "modernbert-decoder": {"cls_token_id": 0, "sep_token_id": 1},
}


@pytest.mark.parametrize("kind", HEADS)
def test_the_logprobs_and_the_gradient_are_the_models_own(tmp_path, monkeypatch, kind):
    monkeypatch.setitem(LOGITS_PER_CHUNK, "cpu", 2000)
    save_model(tmp_path, kind, **HEADS[kind])
    batch = made_up_batch(tmp_path, rewards=[[1, 0]])
    trainer = Trainer(Policy(tmp_path), TrainConfig(algorithm="grpo"))
    gradients = gradients_seen(trainer)
    assert trainer.train_on_batch(batch, 1.0).logprob_gap < 1e-4
    torch.testing.assert_close(gradients[0], textbook_gradient(tmp_path, batch), atol=1e-5, rtol=1e-3)


def test_a_scale_a_cap_and_a_cut_vocabulary_are_measured_together():
    probe = make_test_logits(100, torch.device("cpu"))
    transform = LogitTransform.measure(probe, 30 * (probe[..., :90] / 4 / 30).tanh())
    assert (transform.vocabulary, transform.scale, transform.cap) == pytest.approx((90, 0.25, 30))


@pytest.mark.parametrize("change", [lambda logits: logits.clamp(-20, 20), lambda logits: logits.cumsum(-1)])
def test_any_other_change_to_the_logits_is_refused(change):
    probe = make_test_logits(100, torch.device("cpu"))
    with pytest.raises(InputError, match="cannot be trained"):
        LogitTransform.measure(probe, change(probe))
