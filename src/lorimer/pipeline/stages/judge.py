"""The judge stage: a series' champion plays the episodes that the run's last checkpoint has played."""

from lorimer.core.seeds import derive_seed
from lorimer.inference.weight_sync import WeightsRef
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.stages.evaluate import sit
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.runs.series.judgement import judge_candidate
from lorimer.runs.series.state import Series, find_series
from lorimer.store.ledger import WorkUnit
from lorimer.store.locations import open_store


def judge(context: RunContext) -> None:
    if (step := context.run.graph.judge) and (series := find_series(context.run)):
        context.run.ledger.run_once(step, lambda: _judge(context, step, series))


def _judge(context: RunContext, step: WorkUnit, series: Series) -> None:
    run, state = context.run, series.load_state()
    start, *_, candidate = run.scored().values()
    champion, weights = start, WeightsRef(model=run.base_model)
    if state.champion:
        weights = WeightsRef(model=Run(open_store(series.locate(state.champion))).last_model)
    elif state.origin:
        weights = WeightsRef(**dict(state.origin))
    if weights.model != run.base_model:  # which this run has scored already
        sheet = sit(
            context, "champion", context.engine.sampler_for(weights), step, derive_seed(weights.model)
        )
        champion = start.model_copy(update={"sheet": sheet})
    tolerance = context.config.promotion.tolerance
    run.save(
        step / outputs.JUDGEMENT,
        judge_candidate(candidate, start, champion, state.champion, run.harnesses.targets, tolerance),
    )
