"""This module renders `report.html`, a single file that fetches nothing.

The results and the charts are plain HTML, so they show even where scripts are blocked.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from lorimer.config.loading import flatten_settings
from lorimer.core.progress import Progress
from lorimer.core.records.tasks import PoolTask
from lorimer.core.redaction import redact_settings
from lorimer.evaluation.analysis import analyse_checkpoint
from lorimer.evaluation.batch_scores import BatchScores, EpisodeScore
from lorimer.evaluation.effects import estimate_factor_effects
from lorimer.evaluation.formatting import is_reliable
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint, StoredEvaluation
from lorimer.evaluation.similarity import measure_similarity
from lorimer.harness.whitebox.space import HarnessSpace, parse_levels
from lorimer.report import charts
from lorimer.report.costs import list_judge_costs, list_run_costs, sum_batch_costs
from lorimer.report.earlier_parts import build_held_out_charts, build_training_chart
from lorimer.report.embedded_data import embed_list
from lorimer.report.episodes import EpisodeFile, choose_episode_files, sample_episodes
from lorimer.report.findings import collect_findings
from lorimer.report.glossary import ACTION_TITLES, explain_checkpoint, explain_harness
from lorimer.report.heat_map import build_heat_map_rows
from lorimer.report.images import embed_images
from lorimer.report.metrics import Metric, list_metrics
from lorimer.report.rendering import compute_script_digest, create_environment, join_scripts
from lorimer.report.results import HeldOutResults, summarize_results
from lorimer.report.rounds import build_choice_rows, count_rejections, load_rounds
from lorimer.runs import outputs
from lorimer.runs.continuation.parts import EarlierPart, load_earlier_parts
from lorimer.runs.own_files import OwnFiles
from lorimer.runs.run import Run
from lorimer.runs.series.judgement import Judgement
from lorimer.store.base import Store
from lorimer.store.checksums import HTML_COMMENT, append_checksum_line
from lorimer.store.documents import load, load_if_exists
from lorimer.tasks.builtin.families.content import list_numbers, list_words
from lorimer.tasks.builtin.settings import BUILTIN

# Together with the page around them, these three stay under 10 MB.
_MAX_HEAT_MAP_BYTES = 1_500_000
_MAX_CHOICES_BYTES = 3_500_000
_MAX_EPISODES_BYTES = 3_500_000
# The episodes' images take up to this much more.
_MAX_IMAGES_BYTES = 4_000_000

# The scripts are joined into one, in this order.
_SCRIPTS = (
    "common",
    "address",
    "terms",
    "episode_image",
    "embedded_images",
    "episode_text",
    "episode",
    "sections",
    "grid",
    "metrics",
    "episode_list",
    "heat_values",
    "heat_map",
    "similarity_map",
    "choices",
    "start",
)


def render_report(run: Run) -> str:
    """Render a run's report from the stages that have finished, so it works while the run is going."""
    config = run.config
    models = run.load_scored_checkpoints()
    results = summarize_results(models)
    rounds = load_rounds(run)
    earlier_parts = load_earlier_parts(run)

    split = run.load_split() if run.ledger.is_done(run.graph.tasks) else None
    evaluations = {name: model.scores for name, model in models.items()}
    training_batches = [batch for summary in rounds for batch in summary.batches]
    episode_files = choose_episode_files(run, evaluations, results, rounds)

    training_episodes = _list_episodes(training_batches)
    metrics = list_metrics(_list_episodes(evaluations.values()) or training_episodes, training_episodes)
    tasks = [task for summary in rounds for task in summary.pool.tasks] + (split.held_out if split else [])

    # The last stage is the one that writes the final report, so the report does not wait for it.
    unfinished = [unit.key for unit in run.graph.units[:-1] if not run.ledger.is_done(unit)]
    judge = run.graph.judge
    held_out_content = list_words("held-out") + list_numbers("held-out") if config.tasks == BUILTIN else None

    return _render(
        "run.html.jinja",
        **_build_results_context(models, results, metrics, k=1, earlier_parts=earlier_parts),
        **_build_episodes_context(
            run.store, episode_files, [*training_batches, *evaluations.values()], tasks
        ),
        **_build_metrics_context(metrics),
        explanations=_explain_names(episode_files, evaluations, run.harnesses.space),
        model=config.model,
        limits=config.episode,
        settings=redact_settings(flatten_settings(config.model_dump())),
        config=config,
        run_file=run.file,
        cutoff=run.cutoff,
        judgement=load_if_exists(run.store, judge / outputs.JUDGEMENT, Judgement) if judge else None,
        next_step=unfinished[0] if unfinished else None,
        split=split,
        held_out_content=held_out_content,
        rounds=rounds,
        earlier_parts=earlier_parts,
        training_charts={
            metric.key: build_training_chart(earlier_parts, rounds, metric) for metric in metrics
        },
        action_titles=ACTION_TITLES,
        rejections=count_rejections(rounds),
        choices=embed_list(build_choice_rows(run, rounds), _MAX_CHOICES_BYTES),
        costs=list_run_costs(run, rounds, list(evaluations.values())),
    )


def write_report(run: Run) -> None:
    _write(run.own_files, render_report(run))


def write_evaluation_report(store: Store, progress: Progress | None = None) -> None:
    """Write the report of the finished evaluation that a store holds."""
    evaluation = load(store, outputs.EVALUATION, StoredEvaluation)
    models = {evaluation.checkpoint: evaluation}
    scores = evaluation.scores
    episode_file = EpisodeFile(evaluation.checkpoint, outputs.EPISODES, scores, is_held_out=True)
    metrics = list_metrics(scores.episodes)

    page = _render(
        "evaluation.html.jinja",
        **_build_results_context(models, summarize_results(models), metrics, evaluation.k),
        **_build_episodes_context(store, [episode_file], [scores], evaluation.tasks),
        **_build_metrics_context(metrics),
        explanations=_explain_names([episode_file], {evaluation.checkpoint: scores}, evaluation.space),
        model=evaluation.model,
        limits=evaluation.episode,
        settings=flatten_settings(evaluation.model_dump(include={"model", "seed", "episode", "sandbox"})),
        run_file=None,
        skipped=evaluation.skipped,
        costs=[sum_batch_costs("evaluation", [scores]), *list_judge_costs(store)],
    )
    _write(OwnFiles(store, progress), page)


def _list_episodes(batches: Iterable[BatchScores]) -> list[EpisodeScore]:
    return [episode for batch in batches for episode in batch.episodes]


def _build_metrics_context(metrics: Sequence[Metric]) -> dict[str, Any]:
    return {"metrics": metrics, "measure": metrics[0].measure, "script_metrics": list(map(asdict, metrics))}


def _explain_names(
    episode_files: Sequence[EpisodeFile], evaluations: Mapping[str, BatchScores], space: HarnessSpace
) -> dict[str, str]:
    """Return the explanation of each checkpoint and harness that the page's script may show."""
    batches = [*evaluations.values(), *(file.scores for file in episode_files)]
    harnesses = {harness for batch in batches for harness in batch.harnesses}
    explanations = {harness: explain_harness(harness, space) for harness in sorted(harnesses)}
    return explanations | {name: explain_checkpoint(name) for name in evaluations}


def _build_results_context(
    models: Mapping[str, ScoredCheckpoint],
    results: HeldOutResults | None,
    metrics: Sequence[Metric],
    k: int,
    earlier_parts: Sequence[EarlierPart] = (),
) -> dict[str, Any]:
    """Return the template's variables for the sections about held-out results."""
    if results is None:
        return {"results": None}
    last = models[results.last]
    similarity = measure_similarity(list(models.values()))

    effects_at_start = []
    # A model that never passes shows no effect of anything, and that is no finding.
    rewards_at_start = {episode.reward for episode in models[results.start].scores.episodes}
    if results.start != results.last and len(rewards_at_start) > 1:
        effects_at_start = estimate_factor_effects(models[results.start].scores.episodes, last.space)

    episodes = (episode for model in models.values() for episode in model.scores.episodes)
    compactions = [episode.compactions for episode in episodes if parse_levels(episode.harness)]
    analysis = analyse_checkpoint(last, k)
    harnesses = [harness for group in results.groups for harness in group.harnesses]
    return {
        "results": results,
        "harnesses": harnesses,
        "has_families": any(task.family for task in last.tasks),
        "space": last.space,
        "builds": last.builds,
        "analysis": analysis,
        "findings": collect_findings(models, results, analysis),
        "effects_at_start": effects_at_start,
        "never_compacted": bool(compactions) and not any(compactions),
        "held_out_charts": build_held_out_charts(earlier_parts, models, results, metrics),
        "similarity": similarity,
        "similarity_map": charts.build_similarity_map(similarity, results)
        if similarity and is_reliable(similarity)
        else None,
        "heat_map": embed_list(build_heat_map_rows(models, harnesses, metrics), _MAX_HEAT_MAP_BYTES),
    }


def _build_episodes_context(
    store: Store,
    episode_files: Sequence[EpisodeFile],
    all_batches: Sequence[BatchScores],
    tasks: Sequence[PoolTask],
) -> dict[str, Any]:
    """Return the template's variables for the section of transcripts."""
    sample = sample_episodes(store, episode_files, tasks)
    episodes = embed_list(sample, _MAX_EPISODES_BYTES)
    image_names = (name for episode in sample[: episodes.kept] for name in episode["images"])
    return {
        "episodes": episodes,
        "images": asdict(embed_images(store, image_names, _MAX_IMAGES_BYTES)),
        "episode_count": sum(len(batch.episodes) for batch in all_batches),
        "episode_sources": [file.title for file in episode_files],
        "episode_harnesses": sorted({harness for file in episode_files for harness in file.scores.harnesses}),
    }


def _render(template: str, **variables: Any) -> str:
    script = join_scripts(_SCRIPTS)
    digest = compute_script_digest(script)
    return (
        create_environment().get_template(template).render(script=script, script_digest=digest, **variables)
    )


def _write(own_files: OwnFiles, page: str) -> None:
    own_files.write(outputs.REPORT, append_checksum_line(page, HTML_COMMENT))
