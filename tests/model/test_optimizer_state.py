"""An optimizer's checkpoint is loaded whole, or not at all."""

import pytest
import torch

from lorimer.core.errors import InputError
from lorimer.core.records import Batch
from lorimer.training.brief import Brief
from lorimer.training.worker import Worker
from support.multimodal import edit_tensors, save_multimodal
from support.training import made_up_batch, save_model

NORM = "model.model.norm.weight"


def worker_for(base, **settings):
    store = str(base.parent)
    return Worker(Brief(store=store, model=str(base), settings=settings, temperature=1, context_tokens=999))


def save_state_after_a_step(base, **settings):
    worker = worker_for(base, **settings)
    (base.parent / "batch.json").write_text(Batch(groups=made_up_batch().groups[:1]).model_dump_json())
    worker.imitate("batch.json", 0, 1)
    worker.save_state("state", [])
    worker.wait()
    return worker.policy.model


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: {name: tensors[name] for name in tensors if name != f"exp_avg.{NORM}"}, "missing"),
        (lambda tensors: tensors | {f"weight.{NORM}": torch.ones(1)}, "wrong shape"),
    ],
)
def test_a_part_with_a_missing_or_misshapen_tensor_is_refused(tmp_path, edit, message):
    base = save_model(tmp_path / "base", "llama")
    save_state_after_a_step(base)
    (tmp_path / "state/part-0/checksums.json").unlink()
    edit_tensors(tmp_path / "state/part-0", edit, "tensors.safetensors")
    with pytest.raises(InputError, match=f"part-0 is damaged.*{message}.*{NORM}"):
        worker_for(base).load_state("state")


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_state_of_the_first_release_opens_though_it_holds_a_vision_tower(tmp_path, monkeypatch, lora_rank):
    base = save_multimodal(tmp_path / "base", "gemma3")
    with monkeypatch.context() as first_release:
        for module in ("architecture", "policy"):
            first_release.setattr(f"lorimer.model.{module}.modules_for_other_media", lambda model: set())
        saved = save_state_after_a_step(base, lora_rank=lora_rank)
    assert "vision_tower" in (tmp_path / "state/state.json").read_text()
    worker = worker_for(base, lora_rank=lora_rank)
    worker.load_state("state")
    resumed = worker.policy.model.get_decoder()
    torch.testing.assert_close(resumed.state_dict(), saved.get_decoder().state_dict(), atol=0, rtol=0)
