"""A tokenizer is loaded whole, or not at all. transformers alone would make up what is missing."""

import json

import pytest

from lorimer.core.errors import InputError
from lorimer.gateway.template import load_template
from lorimer.model.policy import Policy
from lorimer.model.tokenizer import load_tokenizer
from support.models import CHATML, chat_template_of, tiny_tokenizer
from support.multimodal import edit_json, save_multimodal
from support.training import save_model


def without_vocabulary(folder):
    """Gemma's class would then give the unknown token for every text."""
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GemmaTokenizer")
    (folder / "tokenizer.json").unlink()


def without_settings(folder):
    (folder / "tokenizer_config.json").rename(folder / "special_tokens_map.json")
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))


@pytest.mark.parametrize("load", [Policy, load_template])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without_vocabulary, "no vocabulary file"),
        (without_settings, r"lacks tokenizer_config\.json"),
        (lambda folder: (folder / "chat_template.jinja").write_text(""), r"chat_template\.jinja is empty"),
        (lambda folder: (folder / "generation_config.json").write_text("{"), r"generation_config\.json"),
    ],
    ids=["vocabulary", "settings", "template", "stop tokens"],
)
def test_a_missing_or_damaged_file_is_refused(tmp_path, load, damage, message):
    damage(save_model(tmp_path, "llama"))
    with pytest.raises(InputError, match=message):
        load(tmp_path)


def test_a_tokenizer_that_is_larger_than_its_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="the model has only 300"):
        Policy(save_model(tmp_path, "llama", vocab_size=300))


def test_an_added_token_without_an_embedding_is_refused_if_the_template_uses_it(tmp_path):
    save_model(tmp_path, "llama")
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<added>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    assert "<added>" in Policy(tmp_path).tokenizer.get_added_vocab()
    (tmp_path / "chat_template.jinja").write_text("<added>" + CHATML)
    with pytest.raises(InputError, match=f"needs {len(tokenizer)} embeddings"):
        Policy(tmp_path)


def test_a_template_that_only_a_processor_would_read_is_used(tmp_path):
    save_model(tmp_path, "llama")
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    assert load_tokenizer(tmp_path).chat_template == CHATML


def test_a_template_saved_on_windows_is_the_same(tmp_path):
    save_model(tmp_path, "llama")
    (tmp_path / "chat_template.jinja").write_text(CHATML, encoding="utf-8-sig", newline="\r\n")
    assert load_tokenizer(tmp_path).chat_template == CHATML


def test_the_gateway_finds_the_stop_tokens_of_a_multimodal_models_text_config(tmp_path):
    (save_multimodal(tmp_path, "qwen3_5") / "generation_config.json").unlink()
    text_config = json.loads((tmp_path / "config.json").read_text())["text_config"]
    edit_json(tmp_path / "config.json", text_config=text_config | {"eos_token_id": 7})
    assert load_template(tmp_path).stop_tokens == Policy(tmp_path).stop_tokens == {1, 7}


def test_gpt_oss_stops_at_the_end_of_a_call_although_its_folder_does_not_say_so(tmp_path):
    save_model(tmp_path, "llama")
    tokenizer = tiny_tokenizer(chat_template_of("gptoss"))
    tokenizer.add_tokens(["<|end|>", "<|call|>", "<|return|>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    stops = tokenizer.convert_ids_to_tokens(list(load_template(tmp_path).stop_tokens))
    assert {"<|call|>", "<|return|>"} <= set(stops)
    assert "<|end|>" not in stops
