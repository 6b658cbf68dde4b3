"""The whole pipeline in this process, with the model kept loaded."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import product

from lorimer.core.progress import WorkKind
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.drivers.local_round import rollout_and_train
from lorimer.pipeline.episodes.assignments import list_evaluated_harness_sets
from lorimer.pipeline.stages.curriculum import curriculum
from lorimer.pipeline.stages.evaluate import evaluate
from lorimer.pipeline.stages.judge import judge
from lorimer.pipeline.stages.prepare import prepare, probe
from lorimer.pipeline.stages.publish import publish
from lorimer.pipeline.stages.synthesis import synthesis
from lorimer.pipeline.stages.warm_start import warm_start
from lorimer.report.page import write_report
from lorimer.runs.names import FINAL_STAGES, ROUNDS, SETUP_STAGES
from lorimer.runs.run import Run
from lorimer.tasks.builtin.settings import BUILTIN

STAGE_FUNCTIONS: dict[str, Callable[..., None]] = {
    **{stage.__name__: stage for stage in (prepare, probe, curriculum, synthesis, evaluate, judge, publish)},
    "warm-start": warm_start,
    "rollout": rollout_and_train,
}
_REPORT_GROWTH = 1.3


def run_pipeline(context: RunContext, until: tuple[str, int | None] | None = None) -> None:
    """`until` is a stage and its round, which is left out with all that follow."""
    for stage, number, work in _stages(context):
        if (stage, number) == until:
            return
        # The number of tasks is known only after prepare, and that of rewrites only after synthesis.
        if stage in ("prepare", "warm-start", "probe", "curriculum", "rollout"):
            context.progress.expect(_work_left(context.run, number or 1))
        work(context) if number is None else work(context, number)


def _stages(context: RunContext) -> Iterator[tuple[str, int | None, Callable[..., None]]]:
    run, goal = context.run, context.run.file.goal
    yield from ((stage, None, STAGE_FUNCTIONS[stage]) for stage in SETUP_STAGES[goal])
    reported = 0
    for number, stage in product(range(1, run.graph.rounds + 1), ROUNDS[goal]):
        if number <= run.graph.rounds and stage != "train":  # a limit may have ended the rounds
            yield stage, number, STAGE_FUNCTIONS[stage]
            # It reads every round, so in a long run it is written less and less often.
            if stage == "evaluate" and _REPORT_GROWTH * reported <= number < run.graph.rounds:
                write_report(run)
                reported = number
    yield from ((stage, None, STAGE_FUNCTIONS[stage]) for stage in FINAL_STAGES[goal])


def _work_left(run: Run, first: int) -> Counter[WorkKind]:
    """Rounds before `first` are done."""
    config, graph, is_done = run.config, run.graph, run.ledger.is_done
    if graph.rounds and config.tasks != BUILTIN and not is_done(graph.tasks):
        return Counter()  # Most of the work depends on how many of the user's tasks pass the gate.
    seeds = len(run.pool(0)) if is_done(graph.tasks) else config.builtin.count
    per_step = config.train.tasks_per_step * config.train.group_size
    work: Counter[WorkKind] = Counter()
    if not is_done(graph.tasks) and config.tasks == BUILTIN and not run.file.earlier:
        work["gate"] += seeds + config.builtin.held_out
    if graph.warm_start and not is_done(graph.warm_start):
        work["imitation"] += config.warm_start.demonstrations
    if graph.rounds and not is_done(graph.probes):
        work["probe"] += seeds * config.curriculum.probes
    scores = config.evaluation.episodes * len(list_evaluated_harness_sets(run))
    openers = [one.scored_by for one in graph.checkpoints if one.scored_by.key.startswith("prepare/")]
    work["evaluation"] += scores * sum(step in graph.steps and not is_done(step) for step in openers)
    has_begun = True  # once one round has not, the store need not be asked about the rest
    for number in range(first, graph.rounds + 1):
        if not (has_begun := has_begun and is_done(graph.step("synthesis", number))):
            work.update({"gate": seeds // 2, "probe": seeds // 2 * config.curriculum.probes})
        if run.file.goal == "train" and not (has_begun and is_done(graph.step("evaluate", number))):
            work["evaluation"] += scores
        if run.file.goal == "train" and not (has_begun and is_done(graph.step("train", number))):
            played = run.batch_count(number) if has_begun else 0
            work["rollout"] += (config.train.steps - played) * per_step
            relearnt = played % config.train.checkpoint_steps
            # Beside a server, updates are counted in the time that rollouts take.
            work["update"] += (
                0 if config.needs_server else (config.train.steps - played + relearnt) * per_step
            )
    return work
