"""`python -m support.two_ranks FOLDER RANK` is one of two ranks, for each case in the folder's cases.json."""

import json
import sys
from pathlib import Path

import torch.distributed
from torch._dynamo.utils import counters

from lorimer.training import compilation
from lorimer.training.brief import Brief
from lorimer.training.distributed.ranks import Ranks
from lorimer.training.worker import Worker
from support.zero3 import releasing_every_parameter


def train(folder, name, model, settings, ranks=None, resume=None):
    """Two steps, with the state saved between them. With `resume`, only the second, from that case's."""
    model = str(folder / model)
    reference = model if settings.get("kl") and not settings.get("lora_rank") else None
    usual = {"learning_rate": 1e-3, "micro_batch_tokens": 70, "max_staleness": 1}
    limits = {"temperature": 1, "context_tokens": 999}
    worker = Worker(
        Brief(store=str(folder), model=model, reference=reference, settings=usual | settings, **limits), ranks
    )
    batch, updates = f"{Path(model).name}.json", []
    if resume:
        worker.load_state(f"{resume}/first")
    else:
        updates.append(worker.reinforce(batch, 0, None))
        worker.save_state(f"{name}/first", [])
    updates.append(worker.reinforce(batch, 1, None))
    worker.save_state(f"{name}/second", [])
    worker.save_model(f"{name}/model")
    if settings.get("lora_rank"):
        worker.save_adapter(f"{name}/adapter")
    worker.close()
    if not (ranks and ranks.rank):
        (folder / name / "updates.json").write_text(json.dumps([one.model_dump() for one in updates]))


if __name__ == "__main__":
    # A case that compiles does so in spite of its short passes.
    compilation.FEWEST_TOKENS_TO_COMPILE = 2
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    ranks = Ranks(rank, 2, torch.distributed.FileStore(str(folder / "meeting"), 2), rank)
    for case in json.loads((folder / "cases.json").read_text()):
        with releasing_every_parameter():
            train(folder, **case, ranks=ranks)
        ranks.barrier()
    (folder / f"graphs-{rank}.json").write_text(json.dumps(counters["stats"]["unique_graphs"]))
