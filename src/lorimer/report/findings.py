"""This module works out what the report says below its verdict, where a bare figure would mislead."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from lorimer.evaluation.analysis import Analysis
from lorimer.evaluation.batch_scores import BatchScores, EpisodeScore
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint
from lorimer.harness.whitebox.space import parse_levels
from lorimer.report.results import HeldOutResults, PassCount, count_passes

# If at least this share of a checkpoint's episodes had a reply cut off, the limit may have set its score.
_NOTABLE_CUT_OFF_SHARE = 0.1


@dataclass(frozen=True)
class Findings:
    """Findings hold the figures that the report's first section needs besides the held-out results."""

    totals: dict[str, PassCount]
    """Each checkpoint's figures, over all harnesses."""
    by_harness: dict[str, PassCount]
    """The last checkpoint's figures under each harness. They are estimated as those of a card are."""
    is_worst_beyond_chance: bool
    """Whether the worst harness is below the mean, even allowing for its being the lowest of many."""
    often_cut_off: list[str]
    """The checkpoints whose replies were often cut off by a limit on tokens."""
    episodes_with_unseen_images: int
    """The number of evaluation episodes in which the model was sent images that it could not see."""
    most_white_box_calls: int
    """This can exceed `episode.max_turns`, which does not count plans, checks and summaries."""


def collect_findings(
    models: Mapping[str, ScoredCheckpoint], results: HeldOutResults, analysis: Analysis
) -> Findings:
    totals = {name: count_passes(model.scores) for name, model in models.items()}
    worst = analysis.worst
    mean = analysis.mean.reward
    episodes = [episode for model in models.values() for episode in model.scores.episodes]
    white_box_calls = [episode.turns for episode in episodes if parse_levels(episode.harness)]

    return Findings(
        totals=totals,
        by_harness=_count_by_harness(models[results.last].scores),
        is_worst_beyond_chance=bool(worst and mean and worst.reward.high < mean.value),
        often_cut_off=[name for name, count in totals.items() if _is_often_cut_off(count)],
        episodes_with_unseen_images=sum(episode.unseen_images > 0 for episode in episodes),
        most_white_box_calls=max(white_box_calls, default=0),
    )


def _count_by_harness(scores: BatchScores) -> dict[str, PassCount]:
    episodes: dict[str, list[EpisodeScore]] = defaultdict(list)
    for episode in scores.episodes:
        episodes[episode.harness].append(episode)

    counts = {}
    for harness in scores.harnesses:
        lost = [episode for episode in scores.lost if episode.harness == harness]
        counts[harness] = count_passes(BatchScores(episodes=episodes[harness], lost=lost))
    return counts


def _is_often_cut_off(count: PassCount) -> bool:
    return count.cut_off > 0 and count.cut_off >= _NOTABLE_CUT_OFF_SHARE * count.episodes
