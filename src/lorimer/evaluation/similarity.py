"""How alike harnesses are, from results alone, so that black boxes have a place among our own.

A harness's profile is its pass rate on each unit: one checkpoint on one task, or on one family of
tasks. Two harnesses are as far apart as their profiles, in the root mean square, once the part
that chance explains is taken off.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lorimer.core.records import Record
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint
from lorimer.harness.whitebox.space import parse_levels

_Array = NDArray[np.float64]

_LEAST_SHARED = 4
_LEAST_KNOWN = 0.4
_NEIGHBOURS = 3
_SPLITS = 5
# Fewer distances often correlate by chance. Five harnesses have this many.
_LEAST_PAIRS = 10
# Tasks stand for themselves if at least this share of their pairs with a harness was played.
_DENSE = 0.5


class Neighbour(Record):
    harness: str
    distance: float


class Place(Record):
    """`nearest` are white-box harnesses."""

    harness: str
    x: float
    y: float
    nearest: list[Neighbour]


class Similarity(Record):
    """`agreement` is the correlation between the distances that two halves of the tasks give."""

    places: list[Place]
    distances: list[list[float | None]]
    by_family: bool
    agreement: float | None


def measure_similarity(models: Sequence[ScoredCheckpoint]) -> Similarity | None:
    """None if too few harnesses have played the same tasks."""
    names = sorted({episode.harness for model in models for episode in model.sheet.episodes})
    if len(names) < 3:
        return None
    played = {(one.task, one.harness) for model in models for one in model.sheet.episodes}
    is_sparse = len(played) < _DENSE * len(names) * len({task for task, _ in played})
    families = {
        task.name: task.family for model in models for task in model.tasks if task.family and is_sparse
    }
    counts, passes, subjects = _tally(models, names, families)
    squares = _squared_distances(counts, passes)
    is_known = ~np.isnan(squares) & ~np.eye(len(names), dtype=bool)
    kept = np.flatnonzero(is_known.any(1))
    if len(kept) < 3 or is_known.sum() < _LEAST_KNOWN * len(kept) * (len(kept) - 1):
        return None
    names, counts, passes = [names[at] for at in kept], counts[kept], passes[kept]
    squares = squares[np.ix_(kept, kept)]
    distances = np.sqrt(np.maximum(squares, 0))
    places = [
        Place(harness=name, x=x, y=y, nearest=_nearest(names, name, squares[at]))
        for at, (name, (x, y)) in enumerate(zip(names, _flattened(squares).tolist(), strict=True))
    ]
    return Similarity(
        places=places,
        distances=[[None if np.isnan(one) else round(one, 4) for one in row] for row in distances.tolist()],
        by_family=bool(families),
        agreement=_agreement(counts, passes, subjects),
    )


def _tally(
    models: Sequence[ScoredCheckpoint], names: Sequence[str], families: dict[str, str]
) -> tuple[_Array, _Array, NDArray[np.intp]]:
    """Episodes and passes by harness and unit, and a number for each unit's task or family."""
    rows = {name: at for at, name in enumerate(names)}
    units: dict[tuple[int, str], int] = {}
    places = [
        (rows[one.harness], units.setdefault((at, families.get(one.task, one.task)), len(units)), one.passed)
        for at, model in enumerate(models)
        for one in model.sheet.episodes
    ]
    row, column, passed = np.array(places).T
    counts, passes = np.zeros((2, len(names), len(units)))
    np.add.at(counts, (row, column), 1)
    np.add.at(passes, (row, column), passed)
    return counts, passes, np.unique([subject for _, subject in units], return_inverse=True)[1]


def _squared_distances(counts: _Array, passes: _Array) -> _Array:
    """They scatter around the true ones, so those of twins may be negative."""
    is_played = (counts > 0).astype(float)
    rates = passes / np.maximum(counts, 1)
    # One episode shows no spread, so that is taken from how hard its unit and its harness are.
    units = passes.sum(0) / np.maximum(counts.sum(0), 1)
    offsets = (passes - counts * units).sum(1) / np.maximum(counts.sum(1), 1)
    expected = np.clip(units + offsets[:, None], 0, 1)
    spread = expected * (1 - expected) * counts.sum(0) / np.maximum(counts.sum(0) - 1, 1)
    chance = np.where(counts > 1, rates * (1 - rates) / np.maximum(counts - 1, 1), spread)
    own = ((rates**2 - chance) * is_played) @ is_played.T
    shared = is_played @ is_played.T
    squares = (own + own.T - 2 * rates @ rates.T) / np.maximum(shared, 1)
    squares[shared < _LEAST_SHARED] = np.nan
    np.fill_diagonal(squares, 0)
    return np.asarray(squares, float)


def _flattened(squares: _Array) -> _Array:
    """Classical scaling to two dimensions. A pair that shares too little gets the mean distance."""
    filled = np.where(np.isnan(squares), np.nanmean(squares), squares)
    centring = np.eye(len(filled)) - 1 / len(filled)
    values, vectors = np.linalg.eigh(-centring @ filled @ centring / 2)
    places = vectors[:, [-1, -2]] * np.sqrt(np.maximum(values[[-1, -2]], 0))
    furthest = places[np.abs(places).argmax(0), [0, 1]]
    return np.asarray(np.round(places * np.where(furthest < 0, -1, 1), 4), float)  # an axis has no sign


def _nearest(names: Sequence[str], name: str, squares: _Array) -> list[Neighbour]:
    others = [at for at in np.argsort(squares) if names[at] != name and not np.isnan(squares[at])]
    return [
        Neighbour(harness=names[at], distance=round(max(squares[at], 0) ** 0.5, 4))
        for at in [at for at in others if parse_levels(names[at])][:_NEIGHBOURS]
    ]


def _agreement(counts: _Array, passes: _Array, subjects: NDArray[np.intp]) -> float | None:
    rng, correlations = np.random.default_rng(0), []
    for _ in range(_SPLITS):
        is_first = rng.permutation(subjects.max() + 1)[subjects] % 2 == 0
        halves = [_squared_distances(counts[:, half], passes[:, half]) for half in (is_first, ~is_first)]
        pairs = np.array([half[np.triu_indices(len(half), 1)] for half in halves])
        pairs = pairs[:, ~np.isnan(pairs).any(0)]
        if pairs.shape[1] >= _LEAST_PAIRS and (pairs.std(1) > 1e-9).all():
            correlations.append(np.corrcoef(pairs)[0, 1])
    return round(float(np.mean(correlations)), 2) if correlations else None
