"""This module solves a multiple-choice MILP with HiGHS.

    maximise    gains . x
    subject to  lower <= matrix @ x <= upper
                in each group of columns, one x is 1 and the others are 0

The matrix has few rows, so the solution of the linear relaxation is nearly integral. A column's reduced cost
in that solution is a lower bound on how much the objective loses by picking it. HiGHS therefore branches only
over a core: the columns that could be part of a better solution than the best one so far. This is exact.
"""

from dataclasses import dataclass, replace

import highspy
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from lorimer.core.errors import LorimerError

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

# A column that belongs to no group is continuous, and may take any value from 0 up.
NO_GROUP = -1

_FIRST_CORE_SIZE = 300
_CORE_GROWTH = 8
_EPSILON = 1e-7


@dataclass(frozen=True)
class _SolverResult:
    """A result has an entry for every column. Columns that the solver was not given are 0."""

    objective: float
    values: Floats
    reduced_costs: Floats


@dataclass(frozen=True)
class MultipleChoiceMilp:
    """This is the problem in the module's docstring. `groups` gives the group of each column."""

    gains: Floats
    groups: Indices
    matrix: sparse.csc_array
    lower: Floats
    upper: Floats

    def maximize(self, tolerance: float) -> Indices | None:
        """Return the picked columns of a solution within `tolerance` of the best, or None if infeasible."""
        relaxation = self._solve_relaxation()
        if relaxation is None:
            return None

        is_always_in_core = (relaxation.values > _EPSILON) | (self.groups == NO_GROUP)
        spare_columns = np.flatnonzero(~is_always_in_core)
        spare_columns = spare_columns[np.argsort(relaxation.reduced_costs[spare_columns], kind="stable")]
        spare_costs = relaxation.reduced_costs[spare_columns]

        best = None
        core_size = _FIRST_CORE_SIZE
        while True:
            core = np.union1d(np.flatnonzero(is_always_in_core), spare_columns[:core_size])
            best = self._solve(core, tolerance) or best
            gap = relaxation.objective - best.objective if best else np.inf
            # Only a column whose reduced cost is below the gap could improve on the best solution.
            promising = int(np.searchsorted(spare_costs, gap - tolerance)) if gap > tolerance else 0
            if promising <= core_size:
                break
            core_size = min(promising, _CORE_GROWTH * core_size)

        if best is None:
            return None
        return np.flatnonzero((best.values > 0.5) & (self.groups != NO_GROUP))

    def is_feasible(self, integral: bool) -> bool:
        """Return whether the constraints can be met, either by integers or in the linear relaxation."""
        without_objective = replace(self, gains=np.zeros_like(self.gains))
        if integral:
            return without_objective.maximize(tolerance=1) is not None
        return without_objective._solve_relaxation() is not None

    def _solve_relaxation(self) -> _SolverResult | None:
        return self._solve(np.arange(len(self.gains)), tolerance=None)

    def _solve(self, columns: Indices, tolerance: float | None) -> _SolverResult | None:
        """Solve with only these columns, or return None if that is infeasible.

        A tolerance of None asks for the linear relaxation.
        """
        values = np.zeros_like(self.gains)
        reduced_costs = np.zeros_like(self.gains)

        # A column that is alone in its group must be picked, so HiGHS need not see it.
        groups = self.groups[columns]
        _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
        is_forced = (group_sizes[group_indices] == 1) & (groups != NO_GROUP)
        values[columns[is_forced]] = 1
        free = columns[~is_forced]
        forced_activity = self.matrix @ values
        rest = MultipleChoiceMilp(
            gains=self.gains[free],
            groups=self.groups[free],
            matrix=self.matrix[:, free],
            lower=self.lower - forced_activity,
            upper=self.upper - forced_activity,
        )

        if len(free):
            solution = _run_highs(_build_highs_model(rest), tolerance)
            if solution is None:
                return None
            values[free] = solution.col_value
            reduced_costs[free] = np.abs(solution.col_dual)
        elif (rest.lower > _EPSILON).any() or (rest.upper < -_EPSILON).any():
            return None
        return _SolverResult(float(self.gains @ values), values, reduced_costs)


def _build_highs_model(problem: MultipleChoiceMilp) -> highspy.HighsLp:
    column_count = len(problem.gains)
    bounded_rows = np.flatnonzero(np.isfinite(problem.lower) | np.isfinite(problem.upper))

    # Each group gets a row that makes its columns sum to 1.
    grouped_columns = np.flatnonzero(problem.groups != NO_GROUP)
    group_ids, group_rows = np.unique(problem.groups[grouped_columns], return_inverse=True)
    group_sums = sparse.csc_array(
        (np.ones(len(grouped_columns)), (group_rows, grouped_columns)), shape=(len(group_ids), column_count)
    )
    matrix = sparse.vstack([problem.matrix[bounded_rows], group_sums], format="csc")
    ones = np.ones(len(group_ids))

    model = highspy.HighsLp()
    model.sense_ = highspy.ObjSense.kMaximize
    model.num_row_, model.num_col_ = matrix.shape
    model.col_cost_ = problem.gains
    model.col_lower_ = [0] * column_count
    # The columns have no upper bounds, so that all of a column's loss shows in its reduced cost.
    model.col_upper_ = [np.inf] * column_count
    types = highspy.HighsVarType
    model.integrality_ = [
        types.kContinuous if group == NO_GROUP else types.kInteger for group in problem.groups
    ]
    model.row_lower_ = [*problem.lower[bounded_rows], *ones]
    model.row_upper_ = [*problem.upper[bounded_rows], *ones]
    model.a_matrix_.start_ = matrix.indptr
    model.a_matrix_.index_ = matrix.indices
    model.a_matrix_.value_ = matrix.data
    return model


def _run_highs(model: highspy.HighsLp, tolerance: float | None) -> highspy.HighsSolution | None:
    is_relaxation = tolerance is None
    solver = highspy.Highs()
    solver.silent()
    solver.setOptionValue("solve_relaxation", is_relaxation)
    # The interior-point method is used because each simplex step would go through the dense shared rows.
    solver.setOptionValue("solver", "ipx" if is_relaxation else "choose")
    solver.setOptionValue("dual_feasibility_tolerance", 1e-9)
    solver.setOptionValue("mip_rel_gap", 0.0)
    solver.setOptionValue("mip_abs_gap", tolerance or 0.0)
    # Presolve takes quadratic time on a row that holds every column.
    solver.setOptionValue("presolve", "off")
    solver.passModel(model)
    solver.run()

    status = solver.getModelStatus()
    if status == highspy.HighsModelStatus.kInfeasible:
        return None
    if status != highspy.HighsModelStatus.kOptimal:
        raise LorimerError(f"HiGHS found no plan: {solver.modelStatusToString(status)}")
    return solver.getSolution()
