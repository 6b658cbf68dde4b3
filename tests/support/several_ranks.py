"""Training cases on real ranks, which start once for all of them. torchrun runs this module on each rank."""

import json
import math
import os
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters

from lorimer.core.progress import Progress
from lorimer.core.records.episodes import Batch
from lorimer.store.documents import load, save
from lorimer.store.folder import FolderStore
from lorimer.training import compilation
from lorimer.training.checkpoints.state import TrainerState
from lorimer.training.distributed.reports import RankMonitor, Report
from lorimer.training.distributed.torchrun import RankConnection, join_ranks, run_torchrun
from support.routing import batch_with_routing
from support.runs import read_json
from support.training import (
    REWARDS,
    changed,
    load_trainer,
    made_up_batch,
    save_model,
    save_outputs,
    tensors_in,
)
from support.vision import with_stored_images
from support.zero3 import releasing_every_parameter, watch_released_share


def save_model_and_batch(folder, kind, rewards=REWARDS, **sizes):
    batch = made_up_batch(save_model(folder / kind, kind, **sizes), rewards)
    batch = changed(batch, lambda call: {"versions": [0] * len(call.logprobs)})
    save(FolderStore(str(folder)), f"{kind}.json", batch)


def train_on_ranks(folder, count, cases, on_gpus=False):
    """Have that many ranks call `train` with the keywords of each case."""
    (folder / "cases.json").write_text(json.dumps(cases))
    deadline = time.monotonic() + 1800

    def check_deadline():
        assert time.monotonic() < deadline, "the ranks hang"

    import_path = os.pathsep.join(
        filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    )
    variables = {"CASES": str(folder), "PYTHONPATH": import_path}
    if not on_gpus:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    with run_torchrun(__name__, count, variables) as torchrun:
        RankMonitor(torchrun, Progress(), print).wait(check_deadline)


def train(folder, name, model, settings, ranks=None, resume=None, supervised=False, counts_activations=False):
    """Take two steps, and save the state after each. With `resume`, start from that case's first state."""
    usual = {"learning_rate": 1e-3, "micro_batch_tokens": 70, "max_staleness": 1}
    trainer = load_trainer(folder / model, ranks, **usual | settings)
    store = FolderStore(str(folder))
    state = TrainerState(trainer, store)
    batch = load(store, f"{model}.json", Batch)
    if settings.get("replay_routing"):  # JSON does not carry a routing.
        batch = batch_with_routing(batch)
    batch = with_stored_images(batch, store)
    seen = {"released": watch_released_share(trainer)}
    if counts_activations:
        seen["activation_bytes"] = watch_activation_bytes(trainer)
    if trainer.ranks.rank == 1:  # Ranks differ in whether they have room to keep attention's outputs.
        trainer._estimate_spare_bytes = lambda pack: math.inf

    def take_step(weight_version):
        if supervised:
            return trainer.train_on_demonstrations(batch.episodes)
        return trainer.train_on_batch(batch, 1.0, weight_version)

    updates = []
    if resume:
        state.load(f"{resume}/first")
    else:
        updates.append(take_step(0))
        state.save(f"{name}/first")
    updates.append(take_step(1))
    state.save(f"{name}/second")
    save_outputs(trainer, folder / name)
    state.wait_for_upload()
    trainer.close()
    (folder / name / f"seen-{trainer.ranks.rank}.json").write_text(json.dumps(seen))
    if trainer.ranks.is_first:
        (folder / name / "updates.json").write_text(json.dumps([update.model_dump() for update in updates]))


def watch_activation_bytes(trainer):
    """Return a list that gets the bytes that each forward pass saves for its backward pass, less weights."""
    bytes_by_pass = []
    usual_forward = trainer.scorer.forward

    def forward(*arguments):
        saved = {}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            scores = usual_forward(*arguments)
        weights = {parameter.untyped_storage().data_ptr() for parameter in trainer.scorer.parameters()}
        bytes_by_pass.append(sum(saved[address].nbytes() for address in saved.keys() - weights))
        return scores

    trainer.scorer.forward = forward
    return bytes_by_pass


def moments(state):
    return {name: one for name, one in tensors_in(state).items() if name.startswith("exp_avg.")}


def assert_same_update(several, one, start, slack=1):
    """Compare two cases' folders. AdamW's first moment after one step is a tenth of the gradient."""
    torch.testing.assert_close(
        moments(several / "first"), moments(one / "first"), atol=1e-6 * slack, rtol=1e-3 * slack
    )
    for figure in ("gradient_norm", "entropy", "value_loss", "kl", "loss"):
        ours, theirs = (
            [update[figure] for update in read_json(side / "updates.json")] for side in (several, one)
        )
        zero = 1e-6 * slack if figure == "loss" else 1e-6  # a group's losses may cancel out
        assert ours == pytest.approx(theirs, rel=1e-3 * min(slack, 50), abs=zero), figure
    before, ours, theirs = (tensors_in(place) for place in (start, several / "model", one / "model"))
    assert ours.keys() == before.keys()
    apart, moved = (sum((ours[key] - other[key]).abs().sum() for key in before) for other in (theirs, before))
    assert apart < moved * 1e-3 * min(slack, 100)


def main():
    connection = RankConnection()
    # A case that compiles does so in spite of its short passes.
    compilation.MIN_TOKENS_TO_COMPILE = 2
    folder = Path(os.environ["CASES"])
    ranks = join_ranks()
    for case in json.loads((folder / "cases.json").read_text()):
        has_usual_thresholds = case.pop("usual_thresholds", False)
        with nullcontext() if has_usual_thresholds else releasing_every_parameter():
            train(folder, **case, ranks=ranks)
        ranks.barrier()
    (folder / f"graphs-{ranks.rank}.json").write_text(json.dumps(counters["stats"]["unique_graphs"]))
    ranks.barrier()
    connection.send(Report(kind="done"))
    connection.wait_until_stopped()


if __name__ == "__main__":
    main()
