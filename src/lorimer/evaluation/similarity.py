"""This module measures how alike harnesses are from their results alone, so it can place black boxes too.

A harness's profile is its pass rate, or its mean reward, on each unit. A unit is one checkpoint on one
subject, and a subject is a task or a family of tasks. The distance between two harnesses is the root mean
square difference of their profiles, after subtracting the part that sampling noise explains.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lorimer.core.records import Record
from lorimer.evaluation.intervals import ScoreRange, find_range
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint
from lorimer.harness.whitebox.space import parse_levels

_Floats = NDArray[np.float64]

_MIN_HARNESSES = 3
# Two harnesses need this many units in common to have a distance.
_MIN_SHARED_UNITS = 4
# A map needs a distance for at least this share of the pairs of harnesses.
_MIN_MEASURED_SHARE = 0.4
# Families replace tasks as subjects if less than this share of the task-harness pairs was run.
_MIN_DENSITY = 0.5
_NEIGHBOURS = 3
_SPLIT_HALF_TRIALS = 5
# Fewer distances often correlate by chance. Five harnesses have this many.
_MIN_PAIRS_TO_CORRELATE = 10


class Neighbour(Record):
    """A neighbour is a white-box harness, with its distance from another harness."""

    harness: str
    distance: float


class MapPoint(Record):
    """A map point is a harness's position on the similarity map, with its nearest white-box harnesses."""

    harness: str
    x: float
    y: float
    nearest: list[Neighbour]


class Similarity(Record):
    """A similarity holds the distances between harnesses, a map of them, and a check of their reliability."""

    places: list[MapPoint]
    distances: list[list[float | None]]
    """Rows and columns are in the order of `places`."""
    by_family: bool
    agreement: float | None
    """The correlation between the distances that two random halves of the subjects give."""


class _Counts(NamedTuple):
    """Each matrix has a row for each harness and a column for each unit. Scores lie between 0 and 1."""

    episodes: _Floats
    passes: _Floats
    """The sum of the scores."""
    partial_credit: _Floats
    """The sum of score * (1 - score), which is how much less the scores vary than passes and failures do."""

    def select(self, index: Any) -> "_Counts":
        return _Counts(*(matrix[index] for matrix in self))


def measure_similarity(models: Sequence[ScoredCheckpoint]) -> Similarity | None:
    """Measure the distances between harnesses. Return None if too few of them ran the same tasks."""
    harnesses = sorted({episode.harness for model in models for episode in model.scores.episodes})
    if len(harnesses) < _MIN_HARNESSES:
        return None

    families = _find_families_if_sparse(models, len(harnesses))
    reward_range = find_range([episode.reward for model in models for episode in model.scores.episodes])
    counts, subject_of_unit = _count_by_unit(models, harnesses, families, reward_range)
    squared = _compute_squared_distances(counts) * reward_range.span**2

    is_measured = ~np.isnan(squared) & ~np.eye(len(harnesses), dtype=bool)
    kept = np.flatnonzero(is_measured.any(1))
    if len(kept) < _MIN_HARNESSES or is_measured.sum() < _MIN_MEASURED_SHARE * len(kept) * (len(kept) - 1):
        return None
    harnesses = [harnesses[index] for index in kept]
    squared = squared[np.ix_(kept, kept)]

    points = []
    for harness, (x, y), row in zip(harnesses, _project_to_plane(squared).tolist(), squared, strict=True):
        points.append(MapPoint(harness=harness, x=x, y=y, nearest=_find_nearest(harness, harnesses, row)))

    distances = np.sqrt(np.maximum(squared, 0)).tolist()
    return Similarity(
        places=points,
        distances=[[None if np.isnan(value) else round(value, 4) for value in row] for row in distances],
        by_family=bool(families),
        agreement=_measure_split_half_agreement(counts.select(kept), subject_of_unit),
    )


def _find_families_if_sparse(models: Sequence[ScoredCheckpoint], harness_count: int) -> dict[str, str]:
    """Return each task's family, or nothing if the tasks met enough harnesses to be subjects themselves."""
    pairs = {(episode.task, episode.harness) for model in models for episode in model.scores.episodes}
    task_count = len({task for task, _ in pairs})
    if len(pairs) >= _MIN_DENSITY * harness_count * task_count:
        return {}
    return {task.name: task.family for model in models for task in model.tasks if task.family}


def _count_by_unit(
    models: Sequence[ScoredCheckpoint],
    harnesses: Sequence[str],
    families: Mapping[str, str],
    reward_range: ScoreRange,
) -> tuple[_Counts, NDArray[np.intp]]:
    """Return the counts, and the index of each unit's subject."""
    row_of_harness = {harness: row for row, harness in enumerate(harnesses)}
    column_of_unit: dict[tuple[int, str], int] = {}
    rows = []
    columns = []
    scores = []
    for model_index, model in enumerate(models):
        for episode in model.scores.episodes:
            unit = (model_index, families.get(episode.task, episode.task))
            rows.append(row_of_harness[episode.harness])
            columns.append(column_of_unit.setdefault(unit, len(column_of_unit)))
            scores.append(reward_range.normalize(episode.reward))

    episodes = np.zeros((len(harnesses), len(column_of_unit)))
    passes = np.zeros_like(episodes)
    partial_credit = np.zeros_like(episodes)
    np.add.at(episodes, (rows, columns), 1)
    np.add.at(passes, (rows, columns), scores)
    np.add.at(partial_credit, (rows, columns), [score * (1 - score) for score in scores])
    _, subject_of_unit = np.unique([subject for _, subject in column_of_unit], return_inverse=True)
    return _Counts(episodes, passes, partial_credit), subject_of_unit


def _compute_squared_distances(counts: _Counts) -> _Floats:
    """Return the squared distance of each pair of harnesses, or NaN where they share too few units.

    The estimates scatter around the true values, so those of identical harnesses may be negative.
    """
    episodes, passes, partial_credit = counts
    was_run = (episodes > 0).astype(float)
    rates = passes / np.maximum(episodes, 1)

    # A single episode shows no variance, so that is predicted from how hard its unit and its harness are.
    unit_episodes = episodes.sum(0)
    expected = _predict_means(passes, episodes)
    unit_variance = expected * (1 - expected) - _predict_means(partial_credit, episodes)
    predicted_variance = unit_variance * unit_episodes / np.maximum(unit_episodes - 1, 1)
    cell_variance = rates * (1 - rates) - partial_credit / np.maximum(episodes, 1)
    observed_variance = cell_variance / np.maximum(episodes - 1, 1)
    noise = np.where(episodes > 1, observed_variance, predicted_variance)

    # (a - b)² = a² + b² - 2ab, averaged over the units that both harnesses ran.
    sums_of_squares = ((rates**2 - noise) * was_run) @ was_run.T
    shared_units = was_run @ was_run.T
    squared = (sums_of_squares + sums_of_squares.T - 2 * rates @ rates.T) / np.maximum(shared_units, 1)
    squared[shared_units < _MIN_SHARED_UNITS] = np.nan
    np.fill_diagonal(squared, 0)
    return np.asarray(squared, float)


def _predict_means(sums: _Floats, episodes: _Floats) -> _Floats:
    """Predict each cell's mean as its unit's mean, plus how far its harness lies above that on average."""
    unit_means = sums.sum(0) / np.maximum(episodes.sum(0), 1)
    harness_offsets = (sums - episodes * unit_means).sum(1) / np.maximum(episodes.sum(1), 1)
    return np.asarray(np.clip(unit_means + harness_offsets[:, None], 0, 1), float)


def _project_to_plane(squared: _Floats) -> _Floats:
    """Place the harnesses by classical multidimensional scaling. An unknown distance is given the mean."""
    filled = np.where(np.isnan(squared), np.nanmean(squared), squared)
    centring = np.eye(len(filled)) - 1 / len(filled)
    eigenvalues, eigenvectors = np.linalg.eigh(-centring @ filled @ centring / 2)
    points = eigenvectors[:, [-1, -2]] * np.sqrt(np.maximum(eigenvalues[[-1, -2]], 0))

    # An eigenvector's sign is arbitrary, so each axis is turned to put its furthest point on the plus side.
    furthest = points[np.abs(points).argmax(0), [0, 1]]
    return np.asarray(np.round(points * np.where(furthest < 0, -1, 1), 4), float)


def _find_nearest(harness: str, harnesses: Sequence[str], squared: _Floats) -> list[Neighbour]:
    """Return the white-box harnesses that are nearest to one harness, given its row of the distances."""
    neighbours = []
    for index in np.argsort(squared):
        other = harnesses[index]
        if other != harness and parse_levels(other) and not np.isnan(squared[index]):
            neighbours.append(Neighbour(harness=other, distance=round(max(squared[index], 0) ** 0.5, 4)))
        if len(neighbours) == _NEIGHBOURS:
            break
    return neighbours


def _measure_split_half_agreement(counts: _Counts, subject_of_unit: NDArray[np.intp]) -> float | None:
    rng = np.random.default_rng(0)
    upper_triangle = np.triu_indices(len(counts.episodes), 1)
    correlations = []
    for _ in range(_SPLIT_HALF_TRIALS):
        shuffled_subjects = rng.permutation(subject_of_unit.max() + 1)
        in_first_half = shuffled_subjects[subject_of_unit] % 2 == 0
        halves = [
            _compute_squared_distances(counts.select(np.s_[:, half]))[upper_triangle]
            for half in (in_first_half, ~in_first_half)
        ]
        pairs = np.array(halves)
        pairs = pairs[:, ~np.isnan(pairs).any(0)]
        if pairs.shape[1] >= _MIN_PAIRS_TO_CORRELATE and (pairs.std(1) > 1e-9).all():
            correlations.append(np.asarray(np.corrcoef(pairs))[0, 1])
    return round(float(np.mean(correlations)), 2) if correlations else None
