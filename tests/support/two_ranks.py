"""Under torchrun, this module trains two ranks on each case in the cases.json of the folder $CASES."""

import json
import os
from pathlib import Path

from torch._dynamo.utils import counters

from lorimer.core.records import Batch
from lorimer.store.documents import load
from lorimer.store.folder import FolderStore
from lorimer.training import compilation
from lorimer.training.checkpoints.state import TrainerState
from lorimer.training.distributed.reports import Report
from lorimer.training.distributed.torchrun import RankConnection, join_ranks
from support.training import load_trainer, save_outputs
from support.zero3 import releasing_every_parameter


def train(folder, name, model, settings, ranks=None, resume=None):
    """Take two steps, and save the state after each. With `resume`, start from that case's first state."""
    usual = {"learning_rate": 1e-3, "micro_batch_tokens": 70, "max_staleness": 1}
    trainer = load_trainer(folder / model, ranks, **usual | settings)
    store = FolderStore(str(folder))
    state = TrainerState(trainer, store)
    batch = load(store, f"{model}.json", Batch)

    updates = []
    if resume:
        state.load(f"{resume}/first")
    else:
        updates.append(trainer.train_on_batch(batch, 1.0, 0))
        state.save(f"{name}/first")
    updates.append(trainer.train_on_batch(batch, 1.0, 1))
    state.save(f"{name}/second")
    save_outputs(trainer, folder / name)
    state.wait_for_upload()
    trainer.close()
    if trainer.ranks.is_first:
        (folder / name / "updates.json").write_text(json.dumps([update.model_dump() for update in updates]))


def main():
    connection = RankConnection()
    # A case that compiles does so in spite of its short passes.
    compilation.MIN_TOKENS_TO_COMPILE = 2
    folder = Path(os.environ["CASES"])
    ranks = join_ranks()
    for case in json.loads((folder / "cases.json").read_text()):
        with releasing_every_parameter():
            train(folder, **case, ranks=ranks)
        ranks.barrier()
    (folder / f"graphs-{ranks.rank}.json").write_text(json.dumps(counters["stats"]["unique_graphs"]))
    ranks.barrier()
    connection.send(Report(kind="done"))
    connection.wait_until_stopped()


if __name__ == "__main__":
    main()
