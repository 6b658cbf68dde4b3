"""Picking one column from each group, under a few rows that all groups share.

The linear relaxation is nearly whole, and its reduced costs say how much each column would lose. So HiGHS's
branching is given only the columns that could be part of a better answer than one in hand, which is exact.
"""

from dataclasses import dataclass, replace

import highspy
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from lorimer.core.errors import LorimerError

Numbers = NDArray[np.float64]
Indices = NDArray[np.intp]

_FIRST_CORE = 300
_ROUNDING = 1e-7
_STATUS = highspy.HighsModelStatus


@dataclass(frozen=True)
class Program:
    """Columns of group -1 belong to none: they take any amount from 0 up."""

    gains: Numbers
    groups: Indices
    rows: sparse.csc_array
    lowest: Numbers
    highest: Numbers

    def maximise(self, tolerance: float) -> Indices | None:
        """The picked columns of an answer within `tolerance` of the best, or None if there is no answer."""
        relaxed = self._solve(np.arange(len(self.gains)), None)
        if relaxed is None:
            return None
        bound, amounts, losses = relaxed
        needed = (amounts > _ROUNDING) | (self.groups < 0)
        others = np.flatnonzero(~needed)
        others = others[np.argsort(losses[others], kind="stable")]
        size, best = _FIRST_CORE, None
        while True:
            best = self._solve(np.union1d(np.flatnonzero(needed), others[:size]), tolerance) or best
            gap = bound - best[0] if best else np.inf
            promising = int(np.searchsorted(losses[others], gap - tolerance)) if gap > tolerance else 0
            if promising <= size:
                return np.flatnonzero((best[1] > 0.5) & (self.groups >= 0)) if best else None
            size = min(promising, 8 * size)

    def can_be_met(self, whole: bool) -> bool:
        aimless = replace(self, gains=np.zeros_like(self.gains))
        return (
            aimless.maximise(1) if whole else aimless._solve(np.arange(len(self.gains)), None)
        ) is not None

    def _solve(self, columns: Indices, tolerance: float | None) -> tuple[float, Numbers, Numbers] | None:
        """The objective, and every column's amount and loss. With no tolerance, it is the relaxation's."""
        amounts, losses = np.zeros_like(self.gains), np.zeros_like(self.gains)
        _, inverse, sizes = np.unique(self.groups[columns], return_inverse=True, return_counts=True)
        is_settled = (sizes[inverse] == 1) & (self.groups[columns] >= 0)
        amounts[columns[is_settled]] = 1
        free, used = columns[~is_settled], self.rows @ amounts
        lowest, highest = self.lowest - used, self.highest - used
        if len(free):
            solver = _run(
                _model(self.gains[free], self.groups[free], self.rows[:, free], lowest, highest), tolerance
            )
            if solver is None:
                return None
            solution = solver.getSolution()
            amounts[free], losses[free] = solution.col_value, np.abs(solution.col_dual)
        elif (lowest > _ROUNDING).any() or (highest < -_ROUNDING).any():
            return None
        return float(self.gains @ amounts), amounts, losses


def _model(
    gains: Numbers, groups: Indices, rows: sparse.csc_array, lowest: Numbers, highest: Numbers
) -> highspy.HighsLp:
    binding = np.flatnonzero(np.isfinite(lowest) | np.isfinite(highest))
    rows, lowest, highest = rows[binding], lowest[binding], highest[binding]
    grouped = np.flatnonzero(groups >= 0)
    names, numbers = np.unique(groups[grouped], return_inverse=True)
    one_each = sparse.csc_array((np.ones(len(grouped)), (numbers, grouped)), shape=(len(names), len(gains)))
    matrix, ones, kinds = (
        sparse.vstack([rows, one_each], format="csc"),
        np.ones(len(names)),
        highspy.HighsVarType,
    )
    model = highspy.HighsLp()
    model.sense_ = highspy.ObjSense.kMaximize
    model.num_row_, model.num_col_ = matrix.shape
    # No upper bounds, so that all of a column's loss shows in its reduced cost.
    model.col_cost_, model.col_lower_, model.col_upper_ = gains, [0] * len(gains), [np.inf] * len(gains)
    model.integrality_ = [kinds.kInteger if group >= 0 else kinds.kContinuous for group in groups]
    model.row_lower_, model.row_upper_ = [*lowest, *ones], [*highest, *ones]
    model.a_matrix_.start_, model.a_matrix_.index_ = matrix.indptr, matrix.indices
    model.a_matrix_.value_ = matrix.data
    return model


def _run(model: highspy.HighsLp, tolerance: float | None) -> highspy.Highs | None:
    solver = highspy.Highs()
    solver.silent()
    solver.setOptionValue("solve_relaxation", tolerance is None)
    # Each step of the simplex method would go through the shared rows, which are dense.
    solver.setOptionValue("solver", "ipx" if tolerance is None else "choose")
    solver.setOptionValue("dual_feasibility_tolerance", 1e-9)
    solver.setOptionValue("mip_rel_gap", 0.0)
    solver.setOptionValue("mip_abs_gap", tolerance or 0.0)
    # Presolve takes quadratic time on a row that holds every column.
    solver.setOptionValue("presolve", "off")
    solver.passModel(model)
    solver.run()
    status = solver.getModelStatus()
    if status not in (_STATUS.kOptimal, _STATUS.kInfeasible):
        raise LorimerError(f"HiGHS found no plan: {solver.modelStatusToString(status)}")
    return solver if status == _STATUS.kOptimal else None
