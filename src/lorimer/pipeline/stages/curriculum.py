"""The curriculum stage turns the pool's pass rates into a plan: which tasks to keep, retire or rewrite."""

from collections import Counter, defaultdict
from dataclasses import replace

from lorimer.core.records.tasks import PassRate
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
from lorimer.tasks.miniwob.families import read_page_spec
from lorimer.tasks.task import Task

_ROUNDING = 1e-9


def curriculum(context: RunContext, number: int) -> None:
    """Plan round `number` and store the plan, unless the run has reached one of its limits."""
    run = context.run
    unit = run.graph.unit("curriculum", number)
    if number > 1 and not run.ledger.has_begun(unit):
        run.ledger.check_inputs(unit)
        cut_off_if_limit_reached(run, number - 1, run.config.train.steps, context.progress)
    # A run that has been cut off has fewer rounds, and this one may no longer be among them.
    if number <= run.graph.rounds:
        run.ledger.run_once(unit, lambda: run.save(unit / outputs.PLAN, _plan_round(context, number)))


def _plan_round(context: RunContext, number: int) -> outputs.Plan:
    candidates = _list_candidates(context, number)
    solution = _solve(context, number, candidates)

    unrewritable = [candidate.task for candidate in candidates if not candidate.offers]
    has_rows = any(entry.is_row for entry in context.run.load_pool(0))
    if unrewritable and not has_rows:
        tasks = format_count(len(unrewritable), "task")
        context.progress.say(f"round {number}: no writer can rewrite {tasks}")
    action_counts = Counter(choice.action for choice in solution.choices)
    if action_counts:
        choices = [f"{action} {format_count(count, 'task')}" for action, count in action_counts.items()]
        context.progress.say(f"round {number}: the curriculum chose to {', '.join(sorted(choices))}")
    return outputs.Plan(**dict(solution), unrewritable=unrewritable)


def _list_candidates(context: RunContext, number: int) -> list[Candidate]:
    """Return each task of the last round with its pass rate, and the rewrites that are worth offering."""
    run = context.run
    method = context.config.curriculum.method
    pass_rates = run.load_pass_rates(number - 1)
    entries = run.load_candidates(number - 1)
    if method != "easy-to-hard" and not context.config.curriculum.cover:
        # A row that has never been tried can only be kept, and a task that the plan leaves out is kept.
        entries = [entry for entry in entries if entry.name in pass_rates or not entry.is_row]
    tasks = run.sort_easiest_first(entries, pass_rates)
    offers_by_task = list_offers(tasks, context.config.synthesis_settings, context.custom.writer)
    if context.config.reward.reads_answers:  # A rewrite would keep the old task's answer.
        offers_by_task = {name: {} for name in offers_by_task}
    hopeless_rewrites = _find_hopeless_rewrites(context, number)

    candidates = []
    for entry in entries:
        task = tasks[entry.name]
        rate = pass_rates.get(entry.name, PassRate())
        offers = {}
        for action, offer in offers_by_task[entry.name].items():
            is_pointless = method == "paper" and is_futile(rate.mean, action)
            if not is_pointless and (entry.name, action) not in hopeless_rewrites:
                offers[action] = offer
        difficulty = _estimate_difficulty(task) if method == "easy-to-hard" else ()
        candidates.append(Candidate(entry.name, rate, find_skills(task), offers, difficulty))
    return candidates


def _find_hopeless_rewrites(context: RunContext, number: int) -> set[tuple[str, Action]]:
    """Return the last round's failed rewrites if no model writes, because they would fail in the same way."""
    if number == 1 or context.config.writer.is_model:
        return set()
    rewrites = context.run.load_synthesis(number - 1).rewrites
    return {(rewrite.parent, rewrite.action) for rewrite in rewrites if not rewrite.child}


def _estimate_difficulty(task: Task) -> tuple[int, int]:
    """Return a sort key: a generated task's depth plus breadth, then the length of instruction and oracle."""
    page = read_page_spec(task)
    if page:
        return page.depth, len(task.instruction)
    spec = read_builtin_spec(task)
    level = spec.depth + spec.breadth if spec else 0
    oracle_bytes = sum(step.oracle.stat().st_size for step in task.steps) if task.has_oracle else 0
    return level, len(task.instruction) + oracle_bytes


def _solve(context: RunContext, number: int, candidates: list[Candidate]) -> Solution:
    """Make the plan. While the coverage targets cannot all be met, warn and drop one of them."""
    config = context.config
    limits = _compute_limits(context, number, candidates)
    measured: dict[Action, list[tuple[PassRate, PassRate]]] = defaultdict(list)
    for rewrite in context.run.rewrites_before(number):
        if rewrite.before.attempts and rewrite.after.attempts:
            measured[rewrite.action].append((rewrite.before, rewrite.after))

    while True:
        try:
            return make_plan(config.curriculum.method, candidates, limits, measured, (config.seed, number))
        except InfeasiblePlan as error:
            if not error.skills:
                raise
            dropped = error.skills[-1]
            context.progress.warn(f"round {number}: planning without curriculum.cover.{dropped}: {error}")
            cover = {skill: target for skill, target in limits.cover.items() if skill != dropped}
            limits = replace(limits, cover=cover)


def _compute_limits(context: RunContext, number: int, candidates: list[Candidate]) -> PlanLimits:
    config = context.config
    settings = config.curriculum
    rewritable = sum(bool(candidate.offers) for candidate in candidates)
    select = rewritable if settings.select is None else min(settings.select, rewritable)

    if settings.method == "easy-to-hard":
        # Round r of R trains on r/R of the tasks.
        retire = len(candidates) * (config.rounds - number) // config.rounds
    else:
        retire = int(settings.retire_share * len(candidates))
        means = [candidate.rate.mean or 0 for candidate in candidates]
        if config.reward.sources and any(not -_ROUNDING <= mean <= 1 + _ROUNDING for mean in means):
            # Such a reward is no pass rate, so it does not show which tasks always pass or always fail.
            retire = 0

    budget = None
    if config.writer.token_budget and settings.method != "paper":
        tokens_left = max(config.writer.token_budget - count_spent_tokens(context.run.store), 0)
        rounds_left = context.run.graph.rounds - number + 1
        budget = tokens_left / rounds_left

    cover = {normalize_skill(skill): target for skill, target in settings.cover.items()}
    return PlanLimits(select=select, budget=budget, retire=retire, cover=cover)
