"""This module builds the rows from which the page's script draws the heat map."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from lorimer.evaluation.batch_scores import EpisodeScore
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint
from lorimer.report.metrics import Metric


def build_heat_map_rows(
    models: Mapping[str, ScoredCheckpoint], harnesses: Sequence[str], metrics: Sequence[Metric]
) -> list[dict[str, object]]:
    """Return a row for each task.

    A cell holds the index of a checkpoint, the index of a harness, and then each metric's sum and count.
    """
    harness_index = {harness: index for index, harness in enumerate(harnesses)}
    cells_by_task: dict[str, list[object]] = defaultdict(list)
    for checkpoint_index, model in enumerate(models.values()):
        episodes_by_cell: dict[tuple[str, str], list[EpisodeScore]] = defaultdict(list)
        for episode in model.scores.episodes:
            episodes_by_cell[episode.task, episode.harness].append(episode)
        for (task, harness), episodes in episodes_by_cell.items():
            totals = [_sum_metric(metric, episodes) for metric in metrics]
            cells_by_task[task].append((checkpoint_index, harness_index[harness], *totals))

    families = {task.name: task.family for model in models.values() for task in model.tasks}
    return [
        {"task": task, "family": families.get(task), "cells": cells} for task, cells in cells_by_task.items()
    ]


def _sum_metric(metric: Metric, episodes: Sequence[EpisodeScore]) -> tuple[float, int]:
    values = [value for value in map(metric.read, episodes) if value is not None]
    return float(f"{sum(values):.6g}"), len(values)  # More digits would only make the file larger.
