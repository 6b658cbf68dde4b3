"""Two real ranks against one. They start once, and go through every case."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from lorimer.core.errors import InputError, LorimerError
from lorimer.store.documents import save
from lorimer.store.folder import FolderStore
from lorimer.training.brief import Brief
from lorimer.training.checkpoints import model_files as weights
from lorimer.training.crew import Crew
from lorimer.training.processes import Place, Processes
from lorimer.training.worker import Worker
from support import two_ranks
from support.runs import read_json
from support.training import changed, made_up_batch, save_model, tensors_in

pytestmark = pytest.mark.long

TESTS = Path(__file__).parents[1]
# The model, what is learnt, and how it is spread.
CASES = {
    "zero-1": ("llama", {}, {"zero_stage": 1}),
    "zero-2": ("llama", {}, {"zero_stage": 2}),
    "zero-2-in-one-pass": ("llama", {}, {"zero_stage": 2, "micro_batch_tokens": 9999}),
    "zero-2-offload": ("llama", {}, {"zero_stage": 2, "offload": "optimizer"}),
    "zero-3": ("llama", {}, {}),
    "zero-3-offload": ("qwen3", {}, {"offload": "all", "activation_checkpointing": True}),
    "experts": (
        "qwen3_moe",
        {"minibatches": 2, "clip_low": 0.2, "clip_high": 0.2},
        {"activation_checkpointing": True},
    ),
    "hybrid": ("qwen3_next", {}, {}),
    "lora": ("qwen3_moe", {"lora_rank": 3, "kl": 0.1}, {"activation_checkpointing": True}),
    "ppo": ("llama", {"algorithm": "ppo", "kl": 0.1}, {}),
    "bfloat16": ("llama", {"precision": "bfloat16"}, {}),
}
RESUMED = ("zero-1", "zero-2-offload", "zero-3", "lora", "ppo", "bfloat16")


def save_model_and_batch(folder, kind):
    batch = made_up_batch(save_model(folder / kind, kind))
    batch = changed(batch, lambda call: {"versions": [0] * len(call.logprobs)})
    save(FolderStore(str(folder)), f"{kind}.json", batch)


def train_on_two_ranks(folder, cases):
    (folder / "cases.json").write_text(json.dumps(cases))
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", two_ranks.__name__, folder]
    ranks = [subprocess.Popen([*command, rank], env=variables, cwd=TESTS) for rank in "01"]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for kind in {kind for kind, _, _ in CASES.values()}:
        save_model_and_batch(folder, kind)
    cases = {
        name: {"name": name, "model": kind, "settings": what | how | {"cpu_ranks": 2}}
        for name, (kind, what, how) in CASES.items()
    }
    resumed = [cases[name] | {"name": f"{name}-resumed", "resume": name} for name in RESUMED]
    train_on_two_ranks(folder, [*cases.values(), *resumed])
    return folder


def moments(state):
    return {name: one for name, one in tensors_in(state).items() if name.startswith("exp_avg.")}


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_give_the_same_update_as_one(folder, name):
    """AdamW's step says little of a gradient's size, so its first moment is compared too."""
    kind, settings, _ = CASES[name]
    two_ranks.train(folder, f"{name}-alone", kind, settings)
    two, one, slack = folder / name, folder / f"{name}-alone", 300 if name == "bfloat16" else 1
    torch.testing.assert_close(
        moments(two / "first"), moments(one / "first"), atol=1e-6 * slack, rtol=1e-3 * slack
    )
    for figure in ("gradient_norm", "entropy", "value_loss", "kl"):
        ours, theirs = (
            [update[figure] for update in read_json(side / "updates.json")] for side in (two, one)
        )
        assert ours == pytest.approx(theirs, rel=1e-3 * min(slack, 50), abs=1e-6)
    start, ours, theirs = (tensors_in(place) for place in (folder / kind, two / "model", one / "model"))
    assert ours.keys() == start.keys()
    apart, moved = (sum((ours[key] - other[key]).abs().sum() for key in start) for other in (theirs, start))
    assert apart < moved * 1e-3 * min(slack, 100)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "settings"), [("qwen3", {"lora_rank": 3}), ("qwen3_moe", {})])
def test_two_ranks_with_compiled_layers_give_the_same_update_as_one_without(tmp_path, kind, settings):
    save_model_and_batch(tmp_path, kind)
    as_on_gpus = {"cpu_ranks": 2, "activation_checkpointing": True, "compile": True}
    train_on_two_ranks(tmp_path, [{"name": "two", "model": kind, "settings": settings | as_on_gpus}])
    # The norm and the two halves of attention each have a graph with gradients, and one without.
    assert read_json(tmp_path / "graphs-1.json") >= 6
    two_ranks.train(tmp_path, "one", kind, settings)
    torch.testing.assert_close(
        moments(tmp_path / "two/second"), moments(tmp_path / "one/second"), atol=1e-5, rtol=1e-3
    )


@pytest.mark.parametrize("name", RESUMED)
def test_a_checkpoint_resumes_exactly(folder, name):
    for part in ("second", "model"):
        resumed, unbroken = (tensors_in(folder / one / part) for one in (f"{name}-resumed", name))
        torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)


def test_a_checkpoint_of_two_ranks_opens_on_one(folder):
    two_ranks.train(folder, "narrowed", "llama", {}, resume="zero-3")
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


def brief(folder, **settings):
    return Brief(
        store=str(folder), model=str(folder / "llama"), settings=settings, temperature=1, context_tokens=99
    )


def test_a_large_model_is_written_in_shards_that_transformers_opens(folder, monkeypatch):
    monkeypatch.setattr(weights, "_SHARD_BYTES", 40_000)
    (worker := Worker(brief(folder))).save_model("sharded")
    opened = AutoModelForCausalLM.from_pretrained(folder / "sharded")
    assert len(list(folder.glob("sharded/*.safetensors"))) > 2
    torch.testing.assert_close(opened.state_dict(), worker.policy.model.state_dict())


def test_training_goes_on_while_a_checkpoint_uploads_and_the_old_one_stays_until_then(folder, monkeypatch):
    worker, may_finish, write = Worker(brief(folder, max_mismatch=9)), threading.Event(), FolderStore.write
    worker.save_state("old", [])
    worker.wait()
    before = {name: one.clone() for name, one in worker.policy.model.named_parameters(prefix="weight.model")}
    monkeypatch.setattr(FolderStore, "write", lambda *words: may_finish.wait(60) and write(*words))
    worker.save_state("new", ["old"])
    assert worker.reinforce("llama.json", 0, None).gradient_norm > 0
    assert (folder / "old/state.json").exists() and not (folder / "new/state.json").exists()
    may_finish.set()
    worker.wait()
    assert not (folder / "old").exists()
    torch.testing.assert_close(tensors_in(folder / "new"), before, atol=0, rtol=0)


def test_weights_that_are_not_finite_reach_no_checkpoint(folder):
    worker = Worker(brief(folder))
    worker.policy.model.model.norm.weight.data[0] = torch.nan
    for saving in (lambda: worker.save_state("bad", []), lambda: worker.save_model("bad")):
        with pytest.raises(LorimerError, match=r"norm\.weight is no longer finite"):
            saving()
    assert not tensors_in(folder / "bad")


def test_when_one_rank_is_killed_the_stage_hears_why_and_none_is_left(folder, tmp_path):
    with Processes(
        brief(folder, cpu_ranks=2), Place(address=str(tmp_path / "meeting")), {"CUDA_VISIBLE_DEVICES": ""}
    ) as own:
        crew = Crew(own)
        assert crew.describe() == "GRPO in float32 on cpu with ZeRO-3 over 2 ranks"
        own.ranks[1].kill()
        with pytest.raises(LorimerError, match=r"rank 1 was killed.*train\.micro_batch_tokens"):
            crew.reinforce("llama.json", 0, None)
    assert all(rank.returncode is not None for rank in own.ranks.values())


def test_a_ranks_refusal_reaches_the_stage_as_it_was(tmp_path):
    with (
        pytest.raises(InputError, match=r"holds no usable config\.json"),
        Processes(brief(tmp_path), Place(address=str(tmp_path / "m")), {}) as own,
    ):
        Crew(own).describe()
