"""A run that has only its run.json, for tests that need its settings and its store but none of its stages."""

from lorimer.harness.harness_set import resolve_harnesses
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.store.documents import save


def save_bare_run(store, config, goal="train"):
    file = outputs.RunFile(
        id="bare",
        config=config,
        goal=goal,
        model_fingerprint="",
        model_revision=None,
        tasks_fingerprint="",
        harnesses=resolve_harnesses(config.harness, config.seed),
    )
    save(store, outputs.RUN_FILE, file)
    return Run(store)
