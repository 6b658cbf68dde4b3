"""This module scores one model, or gathers the scores of several in order to compare them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lorimer.api.evaluation.folder import EvaluationFolder
from lorimer.api.evaluation.models import EvaluatedModel, TokenModel
from lorimer.api.evaluation.suite import EvaluationRequest, EvaluationSuite
from lorimer.api.references import resolve_scores
from lorimer.core.errors import InputError
from lorimer.core.open_files import raise_open_file_limit
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint, StoredEvaluation
from lorimer.evaluation.summary import HarnessScore, score_by_harness
from lorimer.rollout.journal import Journal, open_temporary_journal
from lorimer.store.batches.index import BatchIndex


@dataclass(frozen=True)
class EvaluationResult:
    """An evaluation's result holds its scores, and where its report is if one was written."""

    evaluation: StoredEvaluation
    scores: list[HarnessScore]
    """One score for each harness, in the order in which they ran."""
    report: str | None = None


def evaluate_model(
    model: EvaluatedModel, request: EvaluationRequest, k: int = 1, out: str | None = None
) -> EvaluationResult:
    """Score one model. With `out`, store each episode there so that a repeat resumes, and write a report."""
    raise_open_file_limit()
    folder = None if out is None else EvaluationFolder(out, request.names, request.progress)
    suite = EvaluationSuite(request, model, folder.judge_meter if folder else None)
    model.check(suite.config.episode)
    suite.check_context(model)

    if folder is None:
        with open_temporary_journal() as journal:
            result, _ = _score(suite, model, k, journal)
        return result

    with folder.open_journal({"model": model.identify(), **suite.list_conditions()}) as journal:
        result, batch = _score(suite, model, k, journal)
        folder.save_reward(suite.collect_reward_inputs(), suite.reward_code)
        report = folder.save(result.evaluation, batch, result.scores)
    return replace(result, report=report)


def score_models(references: Sequence[str], request: EvaluationRequest) -> dict[str, ScoredCheckpoint]:
    """Score several models on the same episodes, all under the first one's limits."""
    models = [TokenModel(reference, request.names) for reference in dict.fromkeys(references)]
    for model in models:
        model.fetch()  # A wrong name is refused before any model is scored.
    if len(models) < 2:
        raise InputError("name at least two models")

    suite = EvaluationSuite(request, models[0])
    for model in models:
        suite.check_context(model)
    suite.check_tasks()
    scores = {}
    for model in models:
        request.progress.say(f"scoring {model.name}")
        with open_temporary_journal() as journal:
            scores[model.name], _ = suite.score(model, journal)
    return scores


def load_scores(references: Sequence[str]) -> dict[str, ScoredCheckpoint]:
    """Load the stored scores to compare. A run that is named alone is compared with its own start."""
    scores: dict[str, ScoredCheckpoint] = {}
    for reference in references:
        scores |= resolve_scores(reference, every_checkpoint=len(references) == 1)
    if len(scores) < 2:
        raise InputError(f"there is nothing to compare {next(iter(scores))} with; name another")
    return scores


def _score(
    suite: EvaluationSuite, model: EvaluatedModel, k: int, journal: Journal
) -> tuple[EvaluationResult, BatchIndex]:
    suite.check_tasks()
    scored, batch = suite.score(model, journal)
    evaluation = StoredEvaluation(
        **dict(scored),
        **suite.config.model_dump(include={"sandbox", "seed"}),
        model=model.name,
        k=k,
        skipped=suite.skipped,
    )

    episodes = scored.scores.episodes
    run_order = list(dict.fromkeys(episode.harness for episode in episodes))
    scores = score_by_harness(scored.checkpoint, episodes, scored.seen, scored.builds)
    scores.sort(key=lambda score: run_order.index(score.harness))
    return EvaluationResult(evaluation, scores), batch
