"""The curriculum stage: from pass rates to a plan of rewrites."""

from collections import Counter

from lorimer.curriculum.actions import is_futile
from lorimer.curriculum.milp import Candidate, Infeasible, solve
from lorimer.records import PassRate
from lorimer.stages import outputs
from lorimer.stages.workbench import Workbench
from lorimer.text import counted


def curriculum(bench: Workbench, number: int) -> None:
    step = bench.run.graph.step("curriculum", number)
    bench.run.ledger.once(step, lambda: bench.run.save(step / outputs.PLAN, _plan(bench, number)))


def _plan(bench: Workbench, number: int) -> outputs.Plan:
    run, wanted = bench.run, bench.config.curriculum
    pool, pass_rates, writer = run.pool(number - 1), run.pass_rates(number - 1), bench.writer
    candidates = [
        Candidate(entry.name, pass_rates.get(entry.name, PassRate()).mean, action, required=skills)
        for entry in pool
        for action, skills in writer.offers(run.task(entry)).items()
    ]
    candidates = [one for one in candidates if not is_futile(one.pass_rate, one.action)]
    rewritable = {candidate.task for candidate in candidates}
    select = len(rewritable) if wanted.select is None else min(wanted.select, len(rewritable))
    try:
        solution = solve(candidates, select, wanted.cover)
    except Infeasible as error:
        bench.progress.warn(f"round {number}: planning without curriculum.cover: {error}")
        solution = solve(candidates, select, {})
    unrewritable = [entry.name for entry in pool if entry.name not in rewritable]
    if unrewritable:
        bench.progress.say(
            f"round {number}: no writer can rewrite {counted(len(unrewritable), 'task')}; "
            f"{'it is trained as it is' if len(unrewritable) == 1 else 'they are trained as they are'}"
        )
    if actions := Counter(choice.action for choice in solution.choices):
        listing = ", ".join(f"{action} {count}" for action, count in sorted(actions.items()))
        bench.progress.say(f"round {number}: the curriculum chose to {listing}")
    return outputs.Plan(objective=solution.objective, choices=solution.choices, unrewritable=unrewritable)
