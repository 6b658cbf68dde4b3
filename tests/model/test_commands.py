"""What the commands do with a model's folder."""

import json
import shutil

import pytest
from transformers import AutoModelForImageTextToText

from lorimer.api.references import resolve_model
from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.deploy import uploads as inputs
from lorimer.model.loading.source import locate_model
from lorimer.store.folder import FolderStore
from lorimer.training.memory import read_dimensions
from support.multimodal import edit_tensors, save_multimodal
from support.runs import read_json, write_inputs
from support.training import save_model, tensors_in


@pytest.fixture
def compiled_config(tmp_path, tiny_model):
    """The config of a run whose model was saved after torch.compile."""
    model = shutil.copytree(tiny_model, tmp_path / "model")
    edit_tensors(model, lambda tensors: {f"_orig_mod.{name}": one for name, one in tensors.items()})
    return write_inputs(tmp_path, model)


@pytest.mark.parametrize("flags", [[], ["--set", "engine.kind=embedded"]], ids=["in process", "served"])
def test_a_run_refuses_a_bad_checkpoint_before_it_starts(lorimer, tmp_path, compiled_config, flags):
    result = lorimer("run", compiled_config, "--out", tmp_path / "run", *flags)
    assert result.code == 2
    assert "_orig_mod." in result.err
    assert not (tmp_path / "run/run.json").exists()


def test_the_doctor_finds_a_bad_checkpoint(lorimer, compiled_config):
    checks = lorimer("doctor", compiled_config, "--json").json()["checks"]
    (check,) = [one for one in checks if one["check"] == "model"]
    assert "_orig_mod." in check["detail"]


def test_memory_is_estimated_for_a_model_that_has_no_causal_class(tmp_path):
    tensors = tensors_in(save_multimodal(tmp_path, "mistral3"))
    assert read_dimensions(tmp_path).parameters == sum(one.numel() for one in tensors.values())


def test_a_model_whose_template_was_edited_is_uploaded_again(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "open_store", lambda root: FolderStore(str(tmp_path / "store")))
    model = save_model(tmp_path / "model", "llama")
    for template in ("first", "second"):
        (model / "chat_template.jinja").write_text(template)
        sent = inputs.upload_inputs(Config(model=str(model)), "s3://bucket", print)
        assert (locate_model(sent.model) / "chat_template.jinja").read_text() == template


@pytest.mark.long
def test_a_runs_base_is_refused_once_other_weights_lie_there(finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    stored = read_json(run / "run.json")
    del stored["checksum"]
    stored["config"]["model"] = str(save_model(tmp_path / "other", "llama"))
    (run / "run.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="no longer holds the weights"):
        resolve_model(f"{run}@base")


@pytest.mark.slow
def test_a_run_on_a_multimodal_model_publishes_the_whole_of_it(lorimer, tmp_path):
    base = save_multimodal(tmp_path / "base", "qwen3_5")
    settings = ["rounds=1", "train.steps=1", "warm_start.demonstrations=4", "evaluation.episodes=2"]
    flags = [word for setting in settings for word in ("--set", setting)]
    result = lorimer("run", write_inputs(tmp_path, base), "--out", tmp_path / "run", *flags)
    assert result.code == 0, result.err
    published = tmp_path / "run/model"
    assert read_json(published / "config.json") == read_json(base / "config.json")
    assert tensors_in(published).keys() == tensors_in(base).keys()
    _, report = AutoModelForImageTextToText.from_pretrained(published, output_loading_info=True)
    assert not report["missing_keys"]
