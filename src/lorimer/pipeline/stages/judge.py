"""The judge stage: a series' champion plays the episodes that the run's last checkpoint has played."""

from lorimer.core.seeds import derive_seed
from lorimer.inference.weight_sync import WeightsRef
from lorimer.pipeline.stages.evaluate import sit
from lorimer.pipeline.workbench import Workbench
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.runs.series.judgement import judged
from lorimer.runs.series.state import Series, series_of
from lorimer.store.ledger import WorkUnit
from lorimer.store.locations import open_store


def judge(bench: Workbench) -> None:
    if (step := bench.run.graph.judge) and (series := series_of(bench.run)):
        bench.run.ledger.run_once(step, lambda: _judge(bench, step, series))


def _judge(bench: Workbench, step: WorkUnit, series: Series) -> None:
    run, state = bench.run, series.state()
    start, *_, candidate = run.scored().values()
    champion, weights = start, WeightsRef(model=run.base_model)
    if state.champion:
        weights = WeightsRef(model=Run(open_store(series.locate(state.champion))).last_model)
    elif state.origin:
        weights = WeightsRef(**dict(state.origin))
    if weights.model != run.base_model:  # which this run has scored already
        sheet = sit(bench, "champion", bench.other_sampler(weights), step, derive_seed(weights.model))
        champion = start.model_copy(update={"sheet": sheet})
    tolerance = bench.config.promotion.tolerance
    run.save(
        step / outputs.JUDGEMENT,
        judged(candidate, start, champion, state.champion, run.harnesses.targets, tolerance),
    )
