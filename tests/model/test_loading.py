"""A model that is not whole is refused. transformers alone would fill its gaps with random weights."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

from lorimer.core.errors import InputError
from lorimer.model.loading.source import locate_model
from lorimer.model.policy import Policy
from support.multimodal import edit_json, edit_tensors, save_multimodal
from support.training import load_trainer, save_model

NORM = "model.norm.weight"
EXPERT = "model.layers.1.mlp.experts.3."


def without(start):
    return lambda tensors: {name: one for name, one in tensors.items() if not name.startswith(start)}


# Each fault is an edit of the tensors, and what the refusal says.
FAULTS = {
    "compiled": (
        lambda tensors: {f"_orig_mod.{name}": one for name, one in tensors.items()},
        r"missing: lm_head\.weight.*not in the model: _orig_mod\.lm_head\.weight",
    ),
    "missing": (without(NORM), f"missing: {NORM}"),
    "no head": (without("lm_head"), "missing: lm_head.weight"),
    "no expert": (without(EXPERT), "wrong shape: model.layers.1.mlp.experts"),
    "part of an expert": (without(f"{EXPERT}up_proj"), "do not fit together"),
    "misshapen": (
        lambda tensors: tensors | {NORM: torch.ones(1)},
        rf"wrong shape: {NORM} is \[1\], not \[32\]",
    ),
    "not finite": (
        lambda tensors: tensors | {NORM: tensors[NORM] * torch.nan},
        f"{NORM} holds values that are not finite",
    ),
    "integers": (
        lambda tensors: tensors | {NORM: tensors[NORM].to(torch.int8)},
        f"stores {NORM} as torch.int8",
    ),
    "unexpected": (
        lambda tensors: tensors | {"model.layers.0.self_attn.q_proj.bias": torch.ones(32)},
        "not in the model: model.layers.0.self_attn.q_proj.bias",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_model_with_wrong_tensors_is_refused(tmp_path, fault):
    edit, message = FAULTS[fault]
    edit_tensors(save_model(tmp_path, "qwen3_moe"), edit)
    with pytest.raises(InputError, match=message):
        Policy(tmp_path)


@pytest.mark.parametrize("fault", ["compiled", "misshapen", "unexpected"])
def test_it_is_refused_under_zero_3_too(tmp_path, fault):
    edit, message = FAULTS[fault]
    edit_tensors(save_model(tmp_path, "qwen3_moe"), edit)
    with pytest.raises(InputError, match=message):
        load_trainer(tmp_path, zero_stage=3)


def test_a_config_with_fewer_layers_than_the_weights_is_refused(tmp_path):
    edit_json(save_model(tmp_path, "llama") / "config.json", num_hidden_layers=1)
    with pytest.raises(InputError, match=r"not in the model: model\.layers\.1\."):
        Policy(tmp_path)


def test_a_multimodal_model_is_refused_for_a_gap_in_its_language_model(tmp_path):
    edit_tensors(save_multimodal(tmp_path, "qwen3_5"), without("model.language_model.norm"))
    with pytest.raises(InputError, match=f"missing: {NORM}"):
        Policy(tmp_path)


def test_a_head_of_its_own_is_refused_where_the_config_ties_it(tmp_path):
    edit_json(save_model(tmp_path, "llama") / "config.json", tie_word_embeddings=True)
    with pytest.raises(InputError, match=r"different values.*lm_head\.weight.*tie_word_embeddings"):
        Policy(tmp_path)


def test_a_masked_language_model_is_refused(tmp_path):
    config = AutoConfig.from_pretrained(save_model(tmp_path, "roberta"))
    AutoModelForMaskedLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="RobertaForMaskedLM, which is not a causal"):
        Policy(tmp_path)


def test_the_masks_that_old_checkpoints_store_are_no_fault(tmp_path):
    mask = {"transformer.h.0.attn.masked_bias": torch.tensor(-1e4)}
    edit_tensors(save_model(tmp_path, "gpt2"), lambda tensors: tensors | mask)
    assert Policy(tmp_path).model.config.model_type == "gpt2"


@pytest.fixture
def shards(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_model(tmp_path, "llama"))
    model.save_pretrained(tmp_path, max_shard_size="70kB")
    (tmp_path / "model.safetensors").unlink()
    return sorted(tmp_path.glob("*.safetensors"))


def test_a_missing_shard_is_named_before_anything_is_loaded(tmp_path, shards):
    shards[1].unlink()
    with pytest.raises(InputError, match=f"lacks {shards[1].name}"):
        locate_model(str(tmp_path))


def test_shards_beside_an_older_single_file_are_refused(tmp_path):
    """This is what transformers leaves when it saves shards over a single file."""
    model = AutoModelForCausalLM.from_pretrained(save_model(tmp_path, "llama"))
    model.save_pretrained(tmp_path, max_shard_size="70kB")
    with pytest.raises(InputError, match="two sets of weights"):
        locate_model(str(tmp_path))


def test_a_tensor_in_two_shards_is_refused_if_the_copies_differ(tmp_path, shards):
    name, tensor = next(iter(load_file(shards[0]).items()))
    edit_tensors(tmp_path, lambda tensors: tensors | {name: tensor}, shards[1].name)
    assert torch.equal(Policy(tmp_path).model.get_parameter(name), tensor)
    edit_tensors(tmp_path, lambda tensors: tensors | {name: tensor + 1}, shards[1].name)
    with pytest.raises(InputError, match=f"two shards.*different values of {name}"):
        Policy(tmp_path)


def test_a_shard_that_is_cut_short_is_named(tmp_path, shards):
    shards[1].write_bytes(shards[1].read_bytes()[:-8])
    with pytest.raises(InputError, match=shards[1].name):
        Policy(tmp_path)


@pytest.mark.parametrize("folder", ["adapter", "base"])
def test_an_adapter_is_no_model_even_beside_one(tmp_path, folder):
    base = AutoModelForCausalLM.from_pretrained(save_model(tmp_path / "base", "llama"))
    get_peft_model(base, LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / folder)
    with pytest.raises(InputError, match=r"holds a LoRA adapter.*merge"):
        locate_model(str(tmp_path / folder))


def test_a_models_own_code_is_refused_without_a_question(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda question: "y")
    (save_model(tmp_path, "llama") / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(tmp_path / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    with pytest.raises(InputError, match="custom code"):
        Policy(tmp_path)
    assert not (tmp_path / "ran").exists()
