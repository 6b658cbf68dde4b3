"""A trainer's state is loaded whole, or not at all."""

import pytest
import torch

from lorimer.core.errors import InputError
from lorimer.store.folder import FolderStore
from lorimer.training.checkpoints.state import TrainerState
from support.multimodal import edit_tensors, save_multimodal
from support.training import load_trainer, made_up_batch, save_model

NORM = "model.model.norm.weight"


def save_state_after_a_step(base, **settings):
    trainer = load_trainer(base, **settings)
    trainer.train_on_demonstrations(made_up_batch().episodes[:1])
    state = TrainerState(trainer, FolderStore(str(base.parent)))
    state.save("state")
    state.wait_for_upload()
    return trainer.policy.model


def load_state(base, **settings):
    trainer = load_trainer(base, **settings)
    TrainerState(trainer, FolderStore(str(base.parent))).load("state")
    return trainer.policy.model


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
        load_state(base)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_state_of_the_first_release_opens_though_it_holds_a_vision_tower(tmp_path, monkeypatch, lora_rank):
    base = save_multimodal(tmp_path / "base", "gemma3")
    with monkeypatch.context() as first_release:
        for module in ("architecture", "policy"):
            first_release.setattr(f"lorimer.model.{module}.find_non_text_modules", lambda model: set())
        saved = save_state_after_a_step(base, lora_rank=lora_rank)
    assert "vision_tower" in (tmp_path / "state/state.json").read_text()
    resumed = load_state(base, lora_rank=lora_rank).get_decoder()
    torch.testing.assert_close(resumed.state_dict(), saved.get_decoder().state_dict(), atol=0, rtol=0)
