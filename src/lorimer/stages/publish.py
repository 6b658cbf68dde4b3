"""The publish stage: the model, its tasks, the summary, the report, MLflow's version, and the series."""

import shutil

from lorimer.report.page import write_report
from lorimer.series.promotion import settle
from lorimer.series.retention import prune
from lorimer.stages import outputs
from lorimer.stages.model_card import CARD_FILE, PAGE_FILE, card_of, page_of
from lorimer.stages.workbench import Workbench

PRODUCTS = {"train": outputs.MODEL, "synthesize": outputs.NEW_TASKS, "evaluate": outputs.SUMMARY}


def publish(bench: Workbench) -> None:
    run = bench.run
    run.store.remove(outputs.FAILURE)
    if not all(map(run.store.exists, (PRODUCTS[run.file.goal], outputs.SUMMARY, outputs.REPORT))):
        run.store.remove(run.graph.publish.key)
    run.ledger.once(run.graph.publish, lambda: _publish(bench))
    if run.series and run.file.goal != "evaluate":
        settle(run, run.series, bench.progress)
        prune(run, run.series, bench.progress)


def _publish(bench: Workbench) -> None:
    run, last = bench.run, bench.run.graph.checkpoints[-1]
    if run.file.goal == "train":
        key, card = bench.weights_key(last), card_of(run, last, bench.tokenizer.template)
        run.store.folder(key, without=("",))  # raises if it has been pruned
        run.save(f"{key}/{CARD_FILE}", card)
        run.store.write(f"{key}/{PAGE_FILE}", page_of(run, card).encode(errors="replace"))
        run.store.copy(key, outputs.MODEL)
    if run.graph.rounds:
        with run.store.new_folder(outputs.NEW_TASKS) as folder:
            for entry in run.candidates(run.graph.rounds):
                shutil.copytree(run.task(entry).folder, folder / entry.name, symlinks=True)
    run.save(outputs.SUMMARY, outputs.Summary(evaluations=run.evaluations()))
    write_report(run)
    if bench.tracker:
        bench.tracker.publish(last)
