"""The judge stage decides whether a run's model should replace the champion of its series.

The champion runs the same episodes that the run's last checkpoint has run, so the two can be paired.
"""

from lorimer.core.seeds import derive_seed
from lorimer.inference.weight_sync import WeightsRef
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.stages.evaluate import score_on_held_out_tasks
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.runs.series.judgement import judge_candidate
from lorimer.runs.series.state import Series, SeriesState, find_series
from lorimer.store.ledger import WorkUnit
from lorimer.store.locations import open_store


def judge(context: RunContext) -> None:
    """Judge the run's last checkpoint. A run that belongs to no series has nothing to judge."""
    unit = context.run.graph.judge
    if not unit:
        return
    series = find_series(context.run)
    if series:
        context.run.ledger.run_once(unit, lambda: _compare_with_champion(context, unit, series))


def _compare_with_champion(context: RunContext, unit: WorkUnit, series: Series) -> None:
    run = context.run
    state = series.load_state()
    start, *_, candidate = run.load_scored_checkpoints().values()

    weights = _locate_champion(run, series, state)
    if weights.model == run.first_model:
        champion = start  # The run has scored its own base model already.
    else:
        sampler = context.engine.sampler_for(weights)
        scores = score_on_held_out_tasks(context, unit, "champion", sampler, derive_seed(weights.model))
        champion = start.model_copy(update={"scores": scores})

    tolerance = context.config.promotion.tolerance
    judgement = judge_candidate(candidate, start, champion, state.champion, run.harnesses.targets, tolerance)
    run.save(unit / outputs.JUDGEMENT, judgement)


def _locate_champion(run: Run, series: Series, state: SeriesState) -> WeightsRef:
    """Return the champion's weights. Until a model is promoted, the champion is the series' first model."""
    if state.champion:
        return WeightsRef(model=Run(open_store(series.locate(state.champion))).last_model)
    if state.origin:
        return WeightsRef(**dict(state.origin))
    return WeightsRef(model=run.first_model)
