"""The publish stage: the model, its tasks, the summary, the report, and a model version in MLflow."""

import shutil

from lorimer.report.page import write_report
from lorimer.stages import outputs
from lorimer.stages.model_card import CARD_FILE, card_of
from lorimer.stages.series import make_latest
from lorimer.stages.workbench import Workbench

PRODUCTS = {"train": outputs.MODEL, "synthesize": outputs.NEW_TASKS, "evaluate": outputs.SUMMARY}


def publish(bench: Workbench) -> None:
    run = bench.run
    if not all(map(run.store.exists, (PRODUCTS[run.file.goal], outputs.SUMMARY, outputs.REPORT))):
        run.store.remove(run.graph.publish.key)
    run.ledger.once(run.graph.publish, lambda: _publish(bench))
    if run.file.goal != "evaluate":
        make_latest(run)


def _publish(bench: Workbench) -> None:
    run, last = bench.run, bench.run.graph.checkpoints[-1]
    if run.file.goal == "train":
        run.store.copy(bench.weights_key(last), outputs.MODEL)
        run.save(f"{outputs.MODEL}/{CARD_FILE}", card_of(run, last))
    if run.graph.rounds:
        with run.store.new_folder(outputs.NEW_TASKS) as folder:
            for entry in run.candidates(run.graph.rounds):
                shutil.copytree(run.task(entry).folder, folder / entry.name, symlinks=True)
    run.save(outputs.SUMMARY, outputs.Summary(evaluations=run.evaluations()))
    write_report(run)
    if bench.tracker:
        bench.tracker.publish(last)
