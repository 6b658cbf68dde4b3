"""`python -m benchmarks.batches.steps STEP FOLDER` does one thing with the batch, and prints its costs.

Each step has a process of its own. Its memory is the peak above what the process held when the step began.
"""

import asyncio
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import pandas  # type: ignore[import-untyped]  # noqa: F401  (pyarrow imports it on first use)
import psutil

from benchmarks.batches.episodes import GROUP_SIZE, GROUPS, LAYERS, EpisodeMaker
from benchmarks.report.made_up import MadeUp
from lorimer.config.whole import Config
from lorimer.core.records.episodes import Episode
from lorimer.export.atif import write_atif
from lorimer.export.episodes import ExportedEpisode, list_stored_batches, read_episodes
from lorimer.export.writing import export_episodes
from lorimer.report.page import write_report
from lorimer.rollout.collect import Collector
from lorimer.rollout.episode import Assignment, EpisodeRunner
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.store.batches.index import BatchIndex, parts_folder
from lorimer.store.folder import FolderStore
from lorimer.store.ledger import GROUPS as GROUPS_FOLDER
from lorimer.store.ledger import JOURNAL

# This many finished episodes are being stored at any moment.
_CONCURRENCY = 8
_CONFIG = {"model": "made-up", "rounds": 1, "train": {"steps": 1}, "evaluation": {"episodes": 8}}


@dataclass
class Costs:
    cpu_seconds: float = 0.0
    memory_mb: float = 0.0
    file_mb: float = 0.0


class _MadeUpRunner:
    """This stands in for an EpisodeRunner, and counts the time that making the episodes takes."""

    def __init__(self, has_routing: bool) -> None:
        self.cpu_seconds = 0.0
        self._maker = EpisodeMaker(has_routing)

    async def run(self, assignment: Assignment) -> Episode:
        started = time.thread_time()
        episode = self._maker.make(assignment.name, assignment.harness, assignment.seed)
        self.cpu_seconds += time.thread_time() - started
        return episode


def journal(folder: Path, has_routing: bool = False) -> Costs:
    """Store each episode in its journal, and then its finished group, as `RolloutLoop` does."""
    run = MadeUp(folder, Config.model_validate(_CONFIG)).fill()
    unit = run.graph.unit("rollout", 1)
    runner = _MadeUpRunner(has_routing)

    async def run_groups() -> None:
        collector = Collector(cast(EpisodeRunner, runner), _CONCURRENCY)
        for slot, group_key in enumerate(_list_group_keys(run)):
            seeds = range(slot * GROUP_SIZE, (slot + 1) * GROUP_SIZE)
            harness = run.harnesses.train[0]
            group = [Assignment(f"train-{slot}", cast(Any, None), harness, 0, seed) for seed in seeds]
            run.save(group_key, await collector.collect_into(run.open_journal(unit, slot), [group]))

    with _measure() as costs:
        asyncio.run(run_groups())
    costs.cpu_seconds -= runner.cpu_seconds
    costs.file_mb = _measure_size(folder / (unit / JOURNAL))
    return costs


def write(folder: Path) -> Costs:
    """Join the finished groups into the batch, and remove their journals, as `RolloutLoop` does."""
    run = Run(FolderStore(str(folder)))
    key = run.batch_key(1, 1)
    with _measure() as costs:
        groups = [run.load(group_key, BatchIndex) for group_key in _list_group_keys(run)]
        run.save_batch(key, BatchIndex.merge(groups))
        for name in (GROUPS_FOLDER, JOURNAL):
            run.store.remove(run.graph.unit("rollout", 1) / name)
    costs.file_mb = _measure_size(folder / key) + _measure_size(folder / parts_folder(key))
    return costs


def read(folder: Path) -> Costs:
    run = Run(FolderStore(str(folder)))
    with _measure() as costs:
        run.load_tokens(run.batch_key(1, 1))
    return costs


def train(folder: Path, has_routing: bool = False) -> Costs:
    """Read the batch and take a GRPO step on it. All is real but the model's forward pass."""
    from torch import Tensor

    from benchmarks.gpu.models import REHEARSAL_SIZES, save_random_model
    from lorimer.model.policy import Policy
    from lorimer.training.packing import Pack
    from lorimer.training.scorer import Scorer
    from lorimer.training.settings import TrainConfig
    from lorimer.training.trainer import Trainer

    def look_up_scores(scorer: Scorer, pack: Pack, *_: object) -> tuple[Tensor, Tensor, Tensor]:
        """Give each target a logprob that has a gradient, at almost no cost."""
        weights = scorer.model.get_input_embeddings().get_parameter("weight")[:, 0]
        logprobs = weights[pack.targets % len(weights)] - 0.5
        return logprobs, -logprobs.detach(), logprobs.detach() * 0

    run = Run(FolderStore(str(folder)))
    # The model keeps its layers and experts, because they give the routing its size.
    sizes = REHEARSAL_SIZES | {"num_hidden_layers": LAYERS, "hidden_size": 8, "moe_intermediate_size": 4}
    model = save_random_model(folder / "tiny-model", "Qwen3-30B-A3B", **sizes)
    settings = TrainConfig(
        algorithm="grpo", micro_batch_tokens=65_536, max_mismatch=10, replay_routing=has_routing
    )
    trainer = Trainer(Policy(model), settings)
    with patch.object(Scorer, "forward", look_up_scores), _measure() as costs:
        metrics = trainer.train_on_batch(run.load_tokens(run.batch_key(1, 1)), temperature=1.0)
    if not metrics.gradient_norm:
        raise SystemExit("the step had no gradient")
    replayed = f"{metrics.replayed_rate:.0%} of them with routing"
    print(f"the step packed {metrics.tokens_computed:,} tokens, {replayed}", file=sys.stderr)
    return costs


def report(folder: Path) -> Costs:
    run = Run(FolderStore(str(folder)))
    with _measure() as costs:
        write_report(run)
    costs.file_mb = _measure_size(folder / outputs.REPORT)
    return costs


def export_parquet(folder: Path) -> Costs:
    out = folder / "export.parquet"
    with _measure() as costs:
        export_episodes(FolderStore(str(folder)), "parquet", out, ["training"], only_passed=False)
    costs.file_mb = _measure_size(out)
    return costs


def export_atif(folder: Path) -> Costs:
    """ATIF repeats the whole prompt in every step, so each file is removed once it has been written."""
    out = folder / "atif"
    store = FolderStore(str(folder))

    def remove_files_after(episodes: Iterable[ExportedEpisode]) -> Iterator[ExportedEpisode]:
        for episode in episodes:
            yield episode
            (file,) = out.iterdir()
            costs.file_mb += _measure_size(file)
            file.unlink()

    with _measure() as costs:
        model, batches = list_stored_batches(store)
        write_atif(remove_files_after(read_episodes(store, batches, ["training"], False)), model, out)
    return costs


def _list_group_keys(run: Run) -> list[str]:
    return [run.graph.unit("rollout", 1) / f"{GROUPS_FOLDER}/{slot}.json" for slot in range(GROUPS)]


@contextmanager
def _measure() -> Iterator[Costs]:
    """Fill in the block's CPU time, of all threads and the kernel, and its memory. It needs Linux."""
    costs = Costs()
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    bytes_before = psutil.Process().memory_info().rss
    started = time.process_time()
    yield costs
    costs.cpu_seconds = time.process_time() - started
    peak_kib = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    costs.memory_mb = (peak_kib * 1024 - bytes_before) / 1e6


def _measure_size(path: Path) -> float:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file()) / 1e6


STEPS: dict[str, Callable[[Path], Costs]] = {
    "journal": journal,
    "write": write,
    "read": read,
    "train": train,
    "report": report,
    "export-parquet": export_parquet,
    "export-atif": export_atif,
    "journal-with-routing": partial(journal, has_routing=True),
    "write-with-routing": write,
    "train-with-routing": partial(train, has_routing=True),
}

if __name__ == "__main__":
    print(json.dumps(vars(STEPS[sys.argv[1]](Path(sys.argv[2])))))
