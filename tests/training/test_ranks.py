"""Two real ranks against one. They start once, and go through every case."""

import threading

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from lorimer.core.errors import LorimerError
from lorimer.core.records.episodes import Batch
from lorimer.store.documents import load
from lorimer.store.folder import FolderStore
from lorimer.training.checkpoints import model_files
from lorimer.training.checkpoints.state import TrainerState
from support.runs import read_json
from support.several_ranks import assert_same_update, moments, save_model_and_batch, train, train_on_ranks
from support.training import load_trainer, tensors_in

pytestmark = pytest.mark.long

# The experts replay a made-up routing, under which the batch's logprobs were not computed.
REPLAYED = {"replay_routing": True, "max_mismatch": 9}
# The model, what is learnt, and how it is spread.
CASES = {
    "zero-1": ("llama", {}, {"zero_stage": 1}),
    "zero-2": ("llama", {}, {"zero_stage": 2}),
    "zero-2-in-one-pass": ("llama", {}, {"zero_stage": 2, "micro_batch_tokens": 9999}),
    "zero-2-offload": ("llama", {}, {"zero_stage": 2, "offload": "optimizer"}),
    "zero-3": ("llama", {}, {}),
    "zero-3-offload": ("qwen3", {}, {"offload": "all", "activation_checkpointing": True}),
    "zero-3-deep": ("mistral", {}, {"activation_checkpointing": True}),
    "experts": (
        "qwen3_moe",
        {"minibatches": 2, "clip_low": 0.2, "clip_high": 0.2} | REPLAYED,
        {"activation_checkpointing": True},
    ),
    "hybrid": ("qwen3_next", {}, {}),
    "lora": ("qwen3_moe", {"lora_rank": 3, "kl": 0.1}, {"activation_checkpointing": True}),
    "ppo": ("llama", {"algorithm": "ppo", "kl": 0.1}, {}),
    "bfloat16": ("llama", {"precision": "bfloat16"}, {}),
    # test_sequence_parallel.py has more of these.
    "shared-experts": (
        "qwen3_moe",
        {"minibatches": 2, "clip_low": 0.2, "clip_high": 0.2} | REPLAYED,
        {"sequence_parallel": 2, "activation_checkpointing": True},
    ),
    "shared-hybrid": ("qwen3_next", {}, {"sequence_parallel": 2}),
    "shared-ppo": ("llama", {"algorithm": "ppo", "kl": 0.1}, {"sequence_parallel": 2, "zero_stage": 2}),
}
# This case has six layers, and the trainer's own thresholds. In the others, ZeRO-3 releases even the norms.
DEEP = "zero-3-deep"
RESUMED = ("zero-1", "zero-2-offload", "zero-3", "lora", "ppo", "bfloat16", "shared-ppo")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for kind in {kind for kind, _, _ in CASES.values()}:
        save_model_and_batch(folder, kind, num_hidden_layers=6 if kind == CASES[DEEP][0] else 2)
    cases = {
        name: {"name": name, "model": kind, "settings": what | how | {"cpu_ranks": 2}}
        for name, (kind, what, how) in CASES.items()
    }
    cases[DEEP]["usual_thresholds"] = True
    resumed = [cases[name] | {"name": f"{name}-resumed", "resume": name} for name in RESUMED]
    train_on_ranks(folder, 2, [*cases.values(), *resumed])
    return folder


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_give_the_same_update_as_one(folder, name):
    kind, settings, _ = CASES[name]
    train(folder, f"{name}-alone", kind, settings)
    slack = 300 if name == "bfloat16" else 1
    assert_same_update(folder / name, folder / f"{name}-alone", folder / kind, slack)


@pytest.mark.parametrize("name", ["zero-3", "experts", "lora", "shared-experts", "shared-hybrid", DEEP])
def test_zero_3_releases_the_layers_in_every_pass(folder, name):
    """Later passes matter too, because DeepSpeed keeps more once it has traced the order of the layers."""
    for rank in range(2):
        assert min(read_json(folder / name / f"seen-{rank}.json")["released"]) > (
            0.3 if name == DEEP else 0.99
        )


@pytest.mark.parametrize("name", ["experts", "shared-experts"])
def test_every_rank_replays_the_routing(folder, name):
    assert read_json(folder / name / "updates.json")[0]["replayed_rate"] == 1


def test_zero_2_releases_nothing(folder):
    assert set(read_json(folder / "zero-2/seen-0.json")["released"]) == {0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "sharing"),
    [
        ("qwen3", {"lora_rank": 3}, 1),
        ("qwen3_moe", REPLAYED, 1),
        pytest.param("qwen3_moe", REPLAYED, 2, id="shared"),
    ],
)
def test_two_ranks_with_compiled_layers_give_the_same_update_as_one_without(
    tmp_path, kind, settings, sharing
):
    save_model_and_batch(tmp_path, kind)
    as_on_gpus = {
        "cpu_ranks": 2,
        "activation_checkpointing": True,
        "compile": True,
        "sequence_parallel": sharing,
    }
    train_on_ranks(tmp_path, 2, [{"name": "two", "model": kind, "settings": settings | as_on_gpus}])
    # The norm and the two halves of attention each have a graph with gradients, and one without.
    assert read_json(tmp_path / "graphs-1.json") >= 6
    train(tmp_path, "one", kind, settings)
    torch.testing.assert_close(
        moments(tmp_path / "two/second"), moments(tmp_path / "one/second"), atol=1e-5, rtol=1e-3
    )


@pytest.mark.parametrize("name", RESUMED)
def test_a_state_resumes_exactly(folder, name):
    for part in ("second", "model"):
        resumed, unbroken = (tensors_in(folder / one / part) for one in (f"{name}-resumed", name))
        torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)


def test_a_state_of_two_ranks_opens_on_one(folder):
    train(folder, "narrowed", "llama", {}, resume="zero-3")
    torch.testing.assert_close(
        *(moments(folder / one / "second") for one in ("narrowed", "zero-3")), atol=1e-6, rtol=1e-3
    )


@torch.no_grad()
def test_an_adapter_saved_under_zero_3_is_whole_and_equals_the_merged_model(folder):
    base, merged = (AutoModelForCausalLM.from_pretrained(folder / one) for one in ("qwen3_moe", "lora/model"))
    tokens = torch.arange(2, 30)[None]
    before = base(tokens).logits
    assert {3} == {min(one.shape) for one in tensors_in(folder / "lora/adapter").values()}
    adapted = PeftModel.from_pretrained(base, folder / "lora/adapter")(tokens).logits
    assert torch.allclose(adapted, merged(tokens).logits, atol=1e-4) and not torch.allclose(
        adapted, before, atol=1e-2
    )


def test_a_large_model_is_written_in_shards_that_transformers_opens(folder, monkeypatch):
    monkeypatch.setattr(model_files, "_SHARD_BYTES", 40_000)
    trainer = load_trainer(folder / "llama")
    model_files.save_model(trainer, FolderStore(str(folder)), "sharded")
    opened = AutoModelForCausalLM.from_pretrained(folder / "sharded")
    assert len(list(folder.glob("sharded/*.safetensors"))) > 2
    torch.testing.assert_close(opened.state_dict(), trainer.policy.model.state_dict())


def test_training_goes_on_while_a_state_uploads_and_the_old_one_stays_until_then(folder, monkeypatch):
    store = FolderStore(str(folder))
    trainer = load_trainer(folder / "llama", max_mismatch=9)
    state = TrainerState(trainer, store)
    state.save("old")
    state.wait_for_upload()
    before = {name: one.clone() for name, one in trainer.policy.model.named_parameters(prefix="weight.model")}

    may_finish = threading.Event()
    write = FolderStore.write
    monkeypatch.setattr(FolderStore, "write", lambda *words: may_finish.wait(60) and write(*words))
    state.save("new", replaces=["old"])
    assert trainer.train_on_batch(load(store, "llama.json", Batch), 1.0).gradient_norm > 0
    assert (folder / "old/state.json").exists() and not (folder / "new/state.json").exists()

    may_finish.set()
    state.wait_for_upload()
    assert not (folder / "old").exists()
    torch.testing.assert_close(tensors_in(folder / "new"), before, atol=0, rtol=0)


def test_weights_that_are_not_finite_are_never_saved(folder):
    store = FolderStore(str(folder))
    trainer = load_trainer(folder / "llama")
    trainer.policy.model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(LorimerError, match=r"norm\.weight is no longer finite"):
        TrainerState(trainer, store).save("bad")
    with pytest.raises(LorimerError, match=r"norm\.weight is no longer finite"):
        model_files.save_model(trainer, store, "bad")
    assert not tensors_in(folder / "bad")
