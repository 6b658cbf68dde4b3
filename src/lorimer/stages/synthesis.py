"""The synthesis stage: carry out the plan, and let through what passes the gate."""

import tempfile
from pathlib import Path

from lorimer.curriculum.actions import Action
from lorimer.seeds import derive_seed
from lorimer.stages import outputs
from lorimer.stages.workbench import Workbench
from lorimer.text import counted


def synthesis(bench: Workbench, number: int) -> None:
    step = bench.run.graph.step("synthesis", number)
    bench.run.ledger.once(step, lambda: bench.run.save(step / outputs.POOL, _rewrite(bench, number)))


def _rewrite(bench: Workbench, number: int) -> outputs.Pool:
    run, writer = bench.run, bench.writer
    plan = run.load(run.graph.step("curriculum", number) / outputs.PLAN, outputs.Plan)
    pool = {entry.name: entry for entry in run.pool(number - 1)}
    folders, parents = {}, {}
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        for index, choice in enumerate(plan.choices):
            folder, seed = Path(scratch, str(index)), derive_seed(bench.config.seed, number, choice.task)
            action = Action(choice.action, choice.direction)
            name = writer.rewrite(run.task(pool[choice.task]), action, seed, folder)
            folders[name], parents[name] = folder, choice.task
        accepted, rejected = bench.admit(f"round {number}: checking new tasks", folders)
    for entry in accepted:
        pool[parents[entry.name]] = entry.model_copy(update={"parent": parents[entry.name]})
    for task in rejected:
        bench.progress.warn(f"round {number}: the gate rejected {task.name}: {'; '.join(task.problems)}")
    if accepted:
        bench.progress.say(f"round {number}: synthesized {counted(len(accepted), 'task')}")
    return outputs.Pool(tasks=list(pool.values()), rejected=rejected)
