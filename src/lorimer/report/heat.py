"""The heat map's data. The page's script draws it."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint


def heat_rows(models: Mapping[str, ScoredCheckpoint], harnesses: Sequence[str]) -> list[dict[str, object]]:
    """A task's `cells` are each the place of a checkpoint and of a harness, then passes and episodes."""
    columns = {name: at for at, name in enumerate(harnesses)}
    cells: dict[str, list[tuple[int, ...]]] = defaultdict(list)
    for at, model in enumerate(models.values()):
        played = Counter((one.task, one.harness) for one in model.sheet.episodes)
        passed = Counter((one.task, one.harness) for one in model.sheet.episodes if one.passed)
        for (task, harness), count in played.items():
            cells[task].append((at, columns[harness], passed[task, harness], count))
    families = {task.name: task.family for model in models.values() for task in model.tasks}
    return [{"task": task, "family": families.get(task), "cells": own} for task, own in cells.items()]
