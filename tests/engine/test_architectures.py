import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from lorimer.engine.base import Sampling
from lorimer.engine.embedded import EmbeddedEngine
from lorimer.errors import InputError
from lorimer.gateway.conversation import Message
from lorimer.gateway.template import ChatTemplate
from lorimer.model.policy import Policy
from lorimer.model.thread import run_beside_model
from support.models import plain_logprobs, tiny_tokenizer

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}


def saved(folder, kind):
    """A random base model: it has no chat template."""
    tokenizer = tiny_tokenizer(template=None)
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = AutoConfig.for_model(kind, intermediate_size=64, initializer_range=0.1, **SIZES, **tokens)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "qwen2", "qwen3", "mistral", "gemma3_text", "phi3"])
def test_other_architectures_sample_with_their_own_logprobs(tmp_path, kind):
    policy = Policy(saved(tmp_path, kind))
    prompt = ChatTemplate(policy.tokenizer, policy.stop_tokens).opening([Message("user", "Hello")], [])
    engine = EmbeddedEngine(policy.model, policy.stop_tokens, 200)
    reply = run_beside_model(engine.generate(prompt, Sampling(8, 1.0, 0)))
    expected = plain_logprobs(AutoModelForCausalLM.from_pretrained(tmp_path), prompt, reply.tokens)
    assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_recurrent_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="MambaForCausalLM is not supported"):
        Policy(saved(tmp_path, "mamba"))
