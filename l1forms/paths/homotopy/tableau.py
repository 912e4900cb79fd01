"""The homotopy on a dense tableau, for an X of full column rank. It serves both paths and grids.

Let R be the Cholesky factor of the Hessian, including any squared terms, and A = D R⁻¹. The dual problem is

    minimize ||y - A'u||² / 2  subject to  |u| <= c,

where c is each row's lam. Its solution gives R b = y - A'u and v = D b = A y - A A'u, and a row with v != 0
has u = c sign(v). At c = 0 this is least squares. As c increases, u and v are piecewise linear. When a row
reaches zero, or a dual reaches its bound, one principal pivot on A A' exchanges the two variables, so no
knot needs a factorization. Few rows are pivoted in NumPy, and more by the compiled loop of `batch`.

Reference: Tibshirani and Taylor (2011), "The solution path of the generalized lasso", Annals of Statistics
39(3).
"""

from collections.abc import Iterable, Sequence
from math import copysign, inf, sqrt
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from l1forms.linalg.factorization import compute_upper_cholesky
from l1forms.paths.base import FastPathError
from l1forms.paths.batch.grid_solutions import GridSolutions
from l1forms.paths.batch.parametric import ParametricSolver
from l1forms.paths.compression import compress_problem
from l1forms.paths.homotopy.problem import HomotopyProblem
from l1forms.paths.homotopy.segment import PathPoint, Segment
from l1forms.problem.least_squares import QuadraticModel
from l1forms.problem.penalties import L1Penalty, SquaredPenalty
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.problem.tolerances import MAX_RELATIVE_ALLOWANCE
from l1forms.utils.arrays import EPS
from l1forms.utils.typing import Array

MAX_TABLEAU_ROWS = 2000  # of all L1 terms together
MAX_ROWS_PER_COLUMN = 20
MAX_INTERPRETED_ROWS = 64  # up to here, loading the compiled loop takes longer than it saves
MAX_PIVOTS_PER_ROW = 12  # only rounding error can cause cycling
MIN_PIVOT = 1e-11  # a row with a smaller squared distance from the span of the active rows depends on them
MIN_RELATIVE_RATE = 1e-12  # a slack that decreases more slowly, relative to max(bound_rates), is constant
EVENT_TOLERANCE = 1e-12  # for an infeasible output of the compiled loop, relative to the norm of y
MIN_RIDGE_PIVOT = 1e-6  # squared, relative to the diagonal; below it the squared terms swamp the data
KKT_TOLERANCE = 1e-11  # for a zero row of A R b relative to the norm of y, and for a dual relative to c
MAX_FIT_ERROR = MAX_RELATIVE_ALLOWANCE / 10  # relative to the norm of y

# A path must also locate its knots. If a relative row value or distance between knots lies between the first
# two limits, it cannot be classified as zero or nonzero, and `pivoting` traces the path instead.
MAX_TIE = KKT_TOLERANCE / 16
MIN_SEPARATION = 1e-8
MIN_PATH_GRAM_RCOND = 1e-4


class _Knots(NamedTuple):
    """The knots in increasing order of lam, one per row of each array."""

    lams: Array
    duals: Array
    radii: Array


class _Solutions(NamedTuple):
    """Solutions at several values of lam, one per row of each array."""

    lam: Array
    coefs: Array
    duals: Array
    row_values: Array  # D b, with the rows of A scaled to unit norm
    active_masks: Array
    is_optimal: Array  # whether the KKT conditions hold


def can_solve_grid(compressed: Problem, hyperparameters: Hyperparameters) -> bool:
    """Return whether `solve_grid` handles `compressed` on a grid that contains `hyperparameters`."""
    penalties = compressed.penalties
    if compressed.constraints is not None or not compressed.design.has_full_column_rank:
        return False
    if not all(isinstance(penalty, L1Penalty | SquaredPenalty) for penalty in penalties):
        return False
    row_count = sum(penalty.operator.shape[0] for penalty in penalties if isinstance(penalty, L1Penalty))
    if None in hyperparameters.lam and not (len(penalties) == 1 and row_count > 0):
        return False  # a radius is supported only for a single L1 term
    return row_count <= min(MAX_TABLEAU_ROWS, MAX_ROWS_PER_COLUMN * compressed.design.p)


def solve_grid(compressed: Problem, grid: Sequence[Hyperparameters]) -> GridSolutions:
    """Return the optimum at each point of `grid`, or None where the KKT check fails."""
    p = compressed.design.p
    matrices = [penalty.operator.matrix for penalty in compressed.penalties]
    l1_indices = [index for index, penalty in enumerate(compressed.penalties) if penalty.has_kink]
    ridge_grams = {index: (M.T @ M).toarray() for index, M in enumerate(matrices) if index not in l1_indices}
    D = np.concatenate([np.zeros((0, p)), *(matrices[index].toarray() for index in l1_indices)])
    row_terms = np.array(l1_indices, int).repeat([matrices[index].shape[0] for index in l1_indices])
    term_index = max(l1_indices, default=-1)
    is_constrained = None in grid[0].lam
    values = np.array(
        [(point.radius if is_constrained else point.lam)[term_index] for point in grid] if len(D) else [],
        float,
    )
    lams = np.zeros((len(grid), len(matrices)))
    coefs = np.zeros((len(grid), p))
    duals = np.zeros((len(grid), len(D)))
    active_masks = np.zeros(duals.shape, bool)
    is_solved = np.zeros(len(grid), bool)
    for fixed_lams, indices in _group_grid_lines(grid, term_index):
        hessians = [2 * fixed_lams[index] * gram for index, gram in ridge_grams.items()]
        try:
            R, y = _absorb_squared_terms(compressed.quadratic, hessians)
        except FastPathError:
            continue
        lams[indices] = fixed_lams
        if not len(D):
            coefs[indices] = lapack.dtrtrs(R, y)[0]
            is_solved[indices] = True
            continue
        tableau = Tableau(R, y, D, np.array(fixed_lams)[row_terms], row_terms == term_index)
        line = (tableau.solve_at_radii if is_constrained else tableau.solve_at_lams)(values[indices])
        lams[indices, term_index] = line.lam
        coefs[indices] = line.coefs
        duals[indices] = line.duals
        active_masks[indices] = line.active_masks
        is_solved[indices] = line.is_optimal

    def split_rows(rows: Array) -> list[Array]:
        return [
            np.zeros(matrix.shape[0], rows.dtype) if index in ridge_grams else rows[row_terms == index]
            for index, matrix in enumerate(matrices)
        ]

    def build_candidate(i: int) -> Candidate:
        point_masks = split_rows(active_masks[i])
        return Candidate(coefs[i], lams[i].tolist(), point_masks, split_rows(duals[i]), is_converged=True)

    return GridSolutions(coefs, is_solved, build_candidate)


def compute_segments(problem: Problem, stacked: HomotopyProblem, lam_min: float) -> list[Segment]:
    """Return the segments from above lam_max down to `lam_min`.

    Raises FastPathError unless D is small enough to need no compiler, X is well conditioned, and every knot
    is unambiguous and satisfies the KKT conditions.
    """
    if not 0 < stacked.D.shape[0] <= MAX_INTERPRETED_ROWS:
        raise FastPathError
    compressed = compress_problem(problem, MIN_PATH_GRAM_RCOND)
    if compressed is None or not compressed.design.has_full_column_rank or not stacked.varying_mask.any():
        raise FastPathError
    hessians = [] if stacked.ridge is None else [(stacked.ridge.T @ stacked.ridge).toarray()]
    R, y = _absorb_squared_terms(compressed.quadratic, hessians)
    tableau = Tableau(R, y, stacked.D.matrix.toarray(), stacked.fixed_lams, stacked.varying_mask)
    solutions = tableau.solve_at_knots(lam_min)
    points = [PathPoint(*fields) for fields in zip(solutions.lam.tolist(), solutions.coefs, solutions.duals)]
    row_signs = np.where(solutions.active_masks, 0.0, np.sign(solutions.row_values))
    error_bounds = KKT_TOLERANCE * tableau.y_norm * tableau.row_norms
    segments = []
    for i in reversed(range(len(points) - 1)):
        signs = np.sign(row_signs[i] + row_signs[i + 1])
        face = stacked.get_face(signs == 0)
        segments.append(
            Segment(points[i + 1], points[i], signs, error_bounds, face.basis, face.operator, True, False)
        )
    return segments


def _group_grid_lines(
    grid: Sequence[Hyperparameters], term_index: int
) -> Iterable[tuple[tuple[float, ...], list[int] | slice]]:
    """Return the other terms' lam and the indices of each set of points that differ only in `term_index`."""
    if len(grid[0].lam) == 1 and term_index == 0:
        return [((0.0,), slice(None))]
    lines: dict[tuple[float, ...], list[int]] = {}
    for point_index, point in enumerate(grid):
        fixed_lams = tuple(0.0 if index == term_index else lam or 0.0 for index, lam in enumerate(point.lam))
        lines.setdefault(fixed_lams, []).append(point_index)
    return lines.items()


def _absorb_squared_terms(quadratic: QuadraticModel, hessians: list[Array]) -> tuple[Array, Array]:
    """Return the triangular R and the y whose least-squares objective includes the terms' `hessians`."""
    if not hessians:
        return quadratic.design.matrix, quadratic.y
    R = compute_upper_cholesky(sum(hessians, quadratic.gram))
    if R is None or (R.diagonal() ** 2 < MIN_RIDGE_PIVOT * (R * R).sum(axis=0)).any():
        raise FastPathError
    return R, lapack.dtrtrs(R, quadratic.design.rmatvec(quadratic.y), trans=True)[0]


def _is_ambiguous(relative_values: Array) -> bool:
    return bool(((relative_values > MAX_TIE) & (relative_values < MIN_SEPARATION)).any())


class Tableau:
    """The dual path for c = `fixed_lams` + lam `varying_mask`. Call one `solve_at_*` method per instance.

    The rows of A are scaled to unit norm. `T` is A A', pivoted on the active rows, whose `signs` are 0. `x`
    is u on the active rows and v on the others.
    """

    def __init__(self, R: Array, y: Array, D: Array, fixed_lams: Array, varying_mask: Array) -> None:
        A = lapack.dtrtrs(R, D.T, trans=True)[0].T
        self.R = R
        self.y = y
        self.y_norm = sqrt(y @ y)
        self.row_norms = np.sqrt(np.vecdot(A, A))
        self.A = A / self.row_norms[:, None]
        self.T = self.A @ self.A.T
        outputs = self.A @ y
        self._state = np.array([outputs, np.copysign(1.0, outputs)])  # one buffer, copied at each knot
        self.x, self.signs = self._state
        self.fixed_bounds = fixed_lams * self.row_norms
        self.bound_rates = varying_mask * self.row_norms

    def solve_at_lams(self, lams: Array) -> _Solutions:
        """Return the solutions of the penalized form."""
        if len(self.x) > MAX_INTERPRETED_ROWS:
            return self._solve_by_compiled_loop(self._start_solver(), lams, np.argsort(lams))
        return self._interpolate_solutions(self._compute_knots(lams.max()), lams)

    def solve_at_radii(self, radii: Array) -> _Solutions:
        """Return the solutions of the constrained form."""
        if len(self.x) > MAX_INTERPRETED_ROWS:
            solver = self._start_solver()
            lam_scale = float(np.abs(self.x).mean() / self.bound_rates.mean())
            lams = solver.find_lams(radii, self.bound_rates, np.zeros((2, len(self.x))), 0.0, lam_scale)
            solutions = self._solve_by_compiled_loop(solver, lams, np.argsort(-lams))
        else:
            knots = self._compute_knots(np.inf)
            lams = np.interp(-radii, np.maximum.accumulate(-knots.radii), knots.lams)
            solutions = self._interpolate_solutions(knots, lams)
        excess = (
            np.where(solutions.active_masks, 0.0, np.abs(solutions.row_values)) @ self.bound_rates - radii
        )
        error_bounds = KKT_TOLERANCE * self.y_norm * (~solutions.active_masks @ self.bound_rates)
        tolerances = np.minimum(error_bounds, MAX_RELATIVE_ALLOWANCE * radii)
        meets_radius = np.where(lams > 0, np.abs(excess), excess) <= tolerances
        return solutions._replace(is_optimal=solutions.is_optimal & meets_radius)

    def solve_at_knots(self, lam_min: float) -> _Solutions:
        """Return the solutions at `lam_min`, at each distinct knot above it, and at a lam above all knots."""
        if not self.y_norm:
            raise FastPathError
        knots = self._compute_knots(np.inf)
        lams = np.append(lam_min, knots.lams[knots.lams > lam_min])
        lam_scale = self.y_norm / self.bound_rates.max()
        distances = np.diff(lams) / (lams[1:] + lam_scale)
        lams = np.append(lams[np.append(True, distances > MAX_TIE)], 2 * lams[-1] + lam_scale)
        solutions = self._interpolate_solutions(knots, lams)
        is_complete = solutions.active_masks[-1, self.bound_rates > 0].all()
        if not (is_complete and solutions.is_optimal.all()):
            raise FastPathError
        if _is_ambiguous(distances) or _is_ambiguous(np.abs(solutions.row_values) / self.y_norm):
            raise FastPathError
        return solutions

    def _start_solver(self) -> ParametricSolver:
        bounds = np.zeros((2, len(self.x)))
        tolerance = EVENT_TOLERANCE * self.y_norm
        return ParametricSolver(self.T, self.x, 0, self.x, bounds, min_pivot=MIN_PIVOT, tolerance=tolerance)

    def _solve_by_compiled_loop(self, solver: ParametricSolver, lams: Array, order: Array) -> _Solutions:
        bounds = self.fixed_bounds + lams[order, None] * self.bound_rates
        outputs, signs = solver.solve_points(bounds[:, None] * [[-1.0], [1.0]])
        u = np.zeros(bounds.shape)
        u[order[: len(outputs)]] = np.where(signs, signs * bounds[: len(outputs)], outputs)
        return self._check_solutions(lams, u)

    def _interpolate_solutions(self, knots: _Knots, lams: Array) -> _Solutions:
        upper = knots.lams.searchsorted(lams, "right")
        lower = upper - 1
        lower_lams = knots.lams.take(lower)
        fractions = (lams - lower_lams) / (np.concatenate([knots.lams, [inf]]).take(upper) - lower_lams)
        u = knots.duals.take(lower, 0)
        return self._check_solutions(
            lams, u + fractions[:, None] * (knots.duals.take(upper, 0, mode="clip") - u)
        )

    def _check_solutions(self, lams: Array, u: Array) -> _Solutions:
        """Return the solutions of the duals `u`, and check the KKT conditions without using the tableau."""
        bounds = self.fixed_bounds + lams[:, None] * self.bound_rates
        u = np.minimum(np.maximum(u, -bounds), bounds)
        fitted = self.y - u @ self.A
        v = fitted @ self.A.T
        active_masks = np.abs(v) <= KKT_TOLERANCE * self.y_norm
        is_optimal = (active_masks | (u * np.sign(v) >= bounds * (1 - KKT_TOLERANCE))).all(axis=1)
        is_optimal &= np.abs(u).sum(axis=1) <= MAX_FIT_ERROR / EPS * self.y_norm  # large duals cancel in A'u
        coefs = lapack.dtrtrs(self.R, fitted.T)[0].T
        return _Solutions(lams, coefs, u / self.row_norms, v, active_masks, is_optimal)

    def _compute_knots(self, lam_stop: float) -> _Knots:
        """Return the knots from lam = 0 up to `lam_stop`."""
        if np.count_nonzero(self.fixed_bounds):  # first increase the other terms' lam from 0 to their values
            self._increase_bounds(np.zeros(len(self.x)), self.fixed_bounds, 1.0)
        return self._increase_bounds(self.fixed_bounds, self.bound_rates, float(lam_stop))

    def _increase_bounds(self, fixed_bounds: Array, bound_rates: Array, lam_stop: float) -> _Knots:
        """Pivot `T`, `x` and `signs` in place, with the dual bounds `fixed_bounds` + lam `bound_rates`."""
        T = self.T
        T_transposed = T.T
        x = self.x
        signs = self.signs
        row_count = len(x)
        dx = T @ (-signs * bound_rates)
        fixed_list = fixed_bounds.tolist()
        rate_list = bound_rates.tolist()
        sign_list = signs.tolist()
        min_rate = MIN_RELATIVE_RATE * max(rate_list)
        lam = 0.0
        lams = []
        states = []
        for _ in range(MAX_PIVOTS_PER_ROW * row_count):
            lams.append(lam)
            states.append(self._state.tobytes())

            # Ratio test: the first inactive row to reach zero, or active row whose dual reaches its bound.
            values = x.tolist()
            derivatives = dx.tolist()
            step = inf
            i = -1
            for j, sign in enumerate(sign_list):
                if sign:
                    rate = -sign * derivatives[j]
                    if rate > min_rate and sign * values[j] < step * rate and T.item(j, j) > MIN_PIVOT:
                        step = sign * values[j] / rate
                        i = j
                elif (rate := abs(derivatives[j]) - rate_list[j]) > min_rate:
                    slack = fixed_list[j] + lam * rate_list[j] - copysign(1.0, derivatives[j]) * values[j]
                    if slack < step * rate:
                        step = slack / rate
                        i = j
            step = max(step, 0.0)
            if lam + step >= lam_stop:
                if lam < lam_stop < inf:
                    x += (lam_stop - lam) * dx
                    lams.append(lam_stop)
                    states.append(self._state.tobytes())
                break
            lam += step
            blas.daxpy(dx, x, row_count, step)
            column = T[i].copy()
            pivot = column.item(i)
            side = sign_list[i]
            signs[i] = sign_list[i] = 0.0 if side else copysign(1.0, derivatives[i])
            x[i] = side * (fixed_list[i] + lam * rate_list[i])
            change = (derivatives[i] - sign_list[i] * rate_list[i]) / pivot
            blas.daxpy(column, dx, row_count, -change)
            dx[i] = side * rate_list[i] + change if side else -change
            T[i] = T[:, i] = 0.0  # so that the update defines these entries exactly
            column[i] = -copysign(1.0, pivot)
            blas.dger(
                -1 / pivot, column, column, 1, 1, T_transposed, 1, 1, 1
            )  # in place; keywords are slower
        knot_lams = np.array(lams)
        outputs, knot_signs = np.frombuffer(b"".join(states)).reshape(-1, 2, row_count).swapaxes(0, 1)
        duals = np.where(knot_signs, knot_signs * (fixed_bounds + knot_lams[:, None] * bound_rates), outputs)
        return _Knots(knot_lams, duals, knot_signs * outputs @ bound_rates)
