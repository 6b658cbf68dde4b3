"""The curriculum stage: from pass rates to a plan."""

from collections import Counter, defaultdict
from dataclasses import replace

from lorimer.core.records import PassRate
from lorimer.core.wording import format_count
from lorimer.curriculum.actions import Action, is_futile
from lorimer.curriculum.methods import make_plan
from lorimer.curriculum.milp import InfeasiblePlan, PlanLimits
from lorimer.curriculum.plan import Candidate, Solution
from lorimer.curriculum.skills import find_skills, normalize_skill
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.loop.limits import cut_off_if_limit_reached
from lorimer.runs import outputs
from lorimer.synthesis.writers.dispatch import list_offers
from lorimer.synthesis.writers.model.client import count_spent_tokens
from lorimer.tasks.builtin.generator import read_builtin_spec
from lorimer.tasks.task import Task


def curriculum(context: RunContext, number: int) -> None:
    run, step = context.run, context.run.graph.step("curriculum", number)
    if number > 1 and not run.ledger.has_begun(step):
        run.ledger.check_inputs(step)
        cut_off_if_limit_reached(run, number - 1, run.config.train.steps, context.progress)
    if number <= run.graph.rounds:
        run.ledger.run_once(step, lambda: run.save(step / outputs.PLAN, _plan(context, number)))


def _plan(context: RunContext, number: int) -> outputs.Plan:
    history = context.run.rewrites_before(number)
    seeds = _seeds(context, number)
    solution = _solve(context, number, seeds, history)
    if unrewritable := [seed.task for seed in seeds if not seed.offers]:
        context.progress.say(
            f"round {number}: no writer can rewrite {format_count(len(unrewritable), 'task')}"
        )
    if actions := Counter(choice.action for choice in solution.choices):
        listing = ", ".join(f"{action} {count}" for action, count in sorted(actions.items()))
        context.progress.say(f"round {number}: the curriculum chose to {listing}")
    return outputs.Plan(**dict(solution), unrewritable=unrewritable)


def _seeds(context: RunContext, number: int) -> list[Candidate]:
    run, config, rates = context.run, context.config, context.run.pass_rates(number - 1)
    tasks = run.tasks_easiest_first(number - 1)
    offers = list_offers(tasks, config.synthesis_settings, context.custom.writer)
    # Without a model, what failed in the last round would most likely fail again.
    history = run.load_synthesis(number - 1).rewrites if number > 1 else []
    failed = {(one.parent, one.action) for one in history if not (one.child or config.writer.is_model)}
    seeds = []
    for name in (entry.name for entry in run.candidates(number - 1)):
        rate = rates.get(name, PassRate())
        own = {
            action: offer
            for action, offer in offers[name].items()
            if (name, action) not in failed
            and not (config.curriculum.method == "paper" and is_futile(rate.mean, action))
        }
        seeds.append(
            Candidate(
                name,
                rate,
                find_skills(tasks[name]),
                own,
                _looks(tasks[name]) if config.curriculum.method == "easy-to-hard" else (),
            )
        )
    return seeds


def _looks(task: Task) -> tuple[int, int]:
    settings = read_builtin_spec(task)
    solution = sum(step.oracle.stat().st_size for step in task.steps) if task.has_oracle else 0
    return settings.depth + settings.breadth if settings else 0, len(task.instruction) + solution


def _solve(
    context: RunContext, number: int, seeds: list[Candidate], history: list[outputs.Rewrite]
) -> Solution:
    config, wanted = context.config, context.config.curriculum
    measured: dict[Action, list[tuple[PassRate, PassRate]]] = defaultdict(list)
    for one in history:
        if one.after.attempts and one.before.attempts:
            measured[one.action].append((one.before, one.after))
    rewritable = sum(bool(seed.offers) for seed in seeds)
    limits = PlanLimits(
        select=rewritable if wanted.select is None else min(wanted.select, rewritable),
        retire=int(wanted.retire_share * len(seeds)),
        cover={normalize_skill(skill): target for skill, target in wanted.cover.items()},
    )
    if wanted.method == "easy-to-hard":
        limits = replace(limits, retire=len(seeds) * (config.rounds - number) // config.rounds)
    if config.writer.token_budget and wanted.method != "paper":
        left = max(config.writer.token_budget - count_spent_tokens(context.run.store), 0)
        limits = replace(limits, budget=left / (context.run.graph.rounds - number + 1))
    while True:
        try:
            return make_plan(wanted.method, seeds, limits, measured, (config.seed, number))
        except InfeasiblePlan as error:
            if not error.skills:
                raise
            dropped = error.skills[-1]
            context.progress.warn(f"round {number}: planning without curriculum.cover.{dropped}: {error}")
            limits = replace(limits, cover={name: n for name, n in limits.cover.items() if name != dropped})
