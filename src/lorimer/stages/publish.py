"""The publish stage: the model folder, the summary, the report, and a model version in MLflow."""

import os
import shutil
from pathlib import Path

from lorimer.report.page import write_report
from lorimer.stages import outputs
from lorimer.stages.assignments import trained_harnesses
from lorimer.stages.model_card import ModelCard, write_card
from lorimer.stages.run import Run
from lorimer.stages.workbench import Workbench


def publish(bench: Workbench) -> None:
    run = bench.run
    if not all(map(run.store.exists, (outputs.MODEL, outputs.SUMMARY, outputs.REPORT))):
        run.store.remove(run.graph.publish.key)
    run.ledger.once(run.graph.publish, lambda: _publish(bench))


def _publish(bench: Workbench) -> None:
    run, last = bench.run, bench.run.graph.checkpoints[-1]
    with run.store.new_folder(outputs.MODEL) as folder:
        for file in run.store.folder(bench.weights_key(last)).iterdir():
            _link_or_copy(file, folder / file.name)
        write_card(folder, _card(run))
    run.save(outputs.SUMMARY, outputs.Summary(evaluations=run.evaluations()))
    write_report(run)
    bench.tracker.publish(last)


def _card(run: Run) -> ModelCard:
    return ModelCard(
        checkpoint=run.graph.checkpoints[-1].name,
        seen_harnesses=trained_harnesses(run, run.config.rounds),
        episode=run.config.episode,
        sandbox=run.config.sandbox,
    )


def _link_or_copy(source: Path, target: Path) -> None:
    """Only weights are linked: people edit the small files, and that must not change the checkpoint."""
    try:
        (os.link if source.suffix == ".safetensors" else shutil.copy)(source, target)
    except OSError:
        shutil.copy(source, target)
