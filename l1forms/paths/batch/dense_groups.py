"""The corrector for few columns, with L1, group and squared terms on any D, and linear constraints.

It is the iteration of `optimality.method_of_multipliers`, compiled for a dense Newton matrix. With the
squared terms in the Hessian G, and a row of an L1 term as a group of size 1, the KKT conditions are

    G b - X'y + D'u = 0,    ||u_g|| <= lam,    D_g b = t_g u_g with t_g >= 0, and t_g = 0 if ||u_g|| < lam.

All minimizers share u, so two of them differ by a d with G d = 0 and D_g d parallel to u_g, or D_g d = 0 if
||u_g|| < lam. The minimizer is unique if that implies d = 0.

Groups may overlap. A constraint is a group with lam = inf, whose row is measured from the bound on the side
of its dual, or from the nearest feasible value if the dual is 0.
"""

import numpy as np
import scipy.sparse as sp

from l1forms.linalg.factorization import factorize_cholesky, replace_zeros
from l1forms.paths.batch import dense_group_kernels as kernels
from l1forms.paths.batch.pivoting import MIN_DUAL_SLACK, ZERO_ROW_TOLERANCE
from l1forms.problem.penalties import GroupPenalty, SquaredPenalty
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.problem.tolerances import CERTIFIED_TOLERANCE, MAX_GRADIENT_ALLOWANCE
from l1forms.solvers.registry import make_zero_candidate
from l1forms.utils.typing import Array

LIMIT_TOLERANCE = 1e-14  # relative, for a dual whose norm equals lam
MIN_RELATIVE_SLACK = 1e-6  # of the dual of a group that is zero at every minimizer
MIN_RELATIVE_PIVOT = 1e-3  # of the Cholesky factor, for a matrix that is clearly nonsingular
MAX_ROW_SCALE_RATIO = 100  # of a row's scale to its smallest entry, which turns the row's error into b's
SCHEDULES = (
    kernels.Schedule(1e5, 30.0, 0.1, 0.5, 60),
    kernels.Schedule(0.1, 4.0, 1e-3, 1e-3, 300),
)  # tried in turn
MAX_DENSE_PRODUCT_ENTRIES = 20_000  # of D; up to here a dense product costs less than a sparse call
MAX_FAILURES = 3  # in succession; the later points go directly to the pipeline


class DenseGroupCorrector:
    """The state is b, for columns of unit norm, and then u."""

    def __init__(self, problem: Problem) -> None:
        quadratic = problem.quadratic
        p = problem.design.p
        self._problem = problem
        self._scales = scales = replace_zeros(problem.design.column_norms)
        self._gram = quadratic.gram / np.outer(scales, scales)
        self._correlations = -quadratic.compute_gradient(np.zeros(p)) / scales
        matrices = [D.matrix @ sp.diags_array(1 / scales) for D in problem.operators]
        self._squared_grams = {}
        self._row_slices = {}
        sizes = []
        row_count = 0
        for index, (penalty, matrix) in enumerate(zip(problem.row_blocks, matrices)):
            if isinstance(penalty, SquaredPenalty):
                self._squared_grams[index] = 2 * (matrix.T @ matrix).toarray()
                continue
            self._row_slices[index] = slice(row_count, row_count + matrix.shape[0])
            row_count += matrix.shape[0]
            sizes.append(
                penalty.group_sizes if isinstance(penalty, GroupPenalty) else np.ones(matrix.shape[0], int)
            )
        self._term_indices = np.repeat(list(self._row_slices), list(map(len, sizes)))
        self._group_sizes = np.concatenate(sizes)
        self._D = D = sp.vstack([matrices[index] for index in self._row_slices], "csr")
        D.eliminate_zeros()
        if D.shape[0] * p <= MAX_DENSE_PRODUCT_ENTRIES:
            self._D = D.toarray()
        self._D_transposed = self._D.T
        reciprocals = sp.csr_array((1 / np.abs(D.data), D.indices, D.indptr), D.shape)
        row_sums = replace_zeros(abs(D).sum(axis=1))
        row_scales = np.minimum(
            row_sums, MAX_ROW_SCALE_RATIO / replace_zeros(reciprocals.max(axis=1).toarray())
        )
        starts = np.append(0, self._group_sizes.cumsum())
        bounds = np.zeros((2, row_count))
        if (constraints := problem.constraints) is not None:
            bounds[:, row_count - len(constraints.lower) :] = constraints.lower, constraints.upper
        self._rows = kernels.GroupRows(
            D.indptr.astype(np.uintp),
            D.indices.astype(np.uintp),
            D.data,
            starts.astype(np.uintp),
            row_scales,
            np.minimum.reduceat(row_sums, starts[:-1]) ** -2.0,
            *bounds,
        )
        self._starts = starts[:-1]
        self._selecting_rows = np.flatnonzero(np.diff(D.indptr) == 1)
        self._selected_columns = D.indices[D.indptr[self._selecting_rows]]
        self._selecting_entries = D.data[D.indptr[self._selecting_rows]]
        self._is_strictly_convex = self._is_nonsingular(self._gram)
        self._scratch = np.empty((2, p, p)), np.empty((5, p)), np.empty((6, row_count))
        self._failure_count = 0
        self._latest = make_zero_candidate(problem)  # the pipeline's start after a failure

    def build_state(self, candidate: Candidate) -> Array:
        self._latest = candidate
        if candidate.duals is None:  # the result of a failure at the first point
            return np.append(candidate.coef * self._scales, np.zeros(self._D.shape[0]))
        return np.concatenate(
            [candidate.coef * self._scales, *(candidate.duals[i] for i in self._row_slices)]
        )

    def solve_point(self, point: Hyperparameters, state: Array | None) -> Candidate:
        row_count, p = self._D.shape
        y_norm = self._problem.quadratic.y_norm
        lam = np.array([*point.lam, np.inf], float)  # the last is that of the constraints
        limits = lam[self._term_indices]
        hessian = sum((lam[index] * gram for index, gram in self._squared_grams.items()), self._gram)
        start = np.zeros(p + row_count) if state is None else state
        constraints = self._problem.constraints
        for schedule in SCHEDULES if self._failure_count < MAX_FAILURES else ():
            coef = start[:p].copy()
            duals = start[p:].copy()
            D = self._rows
            if constraints is not None:
                D = D._replace(lower=D.lower.copy(), upper=D.upper.copy())
            if kernels.solve_problem(
                hessian, self._correlations, y_norm, D, limits, schedule, coef, duals, *self._scratch
            ):
                break
        else:
            self._failure_count += 1
            return self._latest._replace(is_converged=False)
        self._failure_count = 0

        # The KKT conditions, from b and u alone.
        scale = y_norm + np.abs(coef).sum()
        rows = self._D @ coef
        distances = np.abs(rows)
        row_tolerances = ZERO_ROW_TOLERANCE * scale * D.scales + LIMIT_TOLERANCE * distances
        targets = D.lower
        if constraints is not None:
            targets, distances = self._subtract_bounds(rows, duals)
        zero_mask = ~np.logical_or.reduceat(distances > row_tolerances, self._starts).repeat(
            self._group_sizes
        )
        fixed_indices = zero_mask[self._selecting_rows].nonzero()[0]
        if len(fixed_indices):
            fixed_values = targets[self._selecting_rows] / self._selecting_entries + 0.0
            coef[self._selected_columns[fixed_indices]] = fixed_values[fixed_indices]
        row_limits = limits.repeat(self._group_sizes)
        directions = duals / np.where(row_limits > 0, row_limits, 1.0)
        dual_fractions = np.sqrt(self._sum_by_group(directions * directions))
        lengths = np.maximum(self._sum_by_group(directions * rows), 0) * (
            dual_fractions >= 1 - LIMIT_TOLERANCE
        )
        is_complementary = (np.abs(rows - lengths * directions) <= row_tolerances) | (row_limits == 0)
        gradient = hessian @ coef - self._correlations + self._D_transposed @ duals
        allowance = CERTIFIED_TOLERANCE.data * scale
        is_selected = (
            np.abs(gradient).max() <= allowance <= MAX_GRADIENT_ALLOWANCE * y_norm
            and dual_fractions.max() <= 1 + LIMIT_TOLERANCE
            and is_complementary.all()
        )
        if is_selected and self._problem.breaks_ties and not self._is_strictly_convex:
            is_binding = np.abs(duals) * D.scales > MIN_DUAL_SLACK * allowance
            is_binding |= self._rows.lower == self._rows.upper
            unit_directions = directions * (dual_fractions > 1 - MIN_RELATIVE_SLACK)
            is_selected = self._is_unique(hessian, unit_directions, is_binding & (row_limits > 0))
        coef /= self._scales
        active_masks = []
        block_duals = []
        for index, operator in enumerate(self._problem.operators):
            row_slice = self._row_slices.get(index)
            active_masks.append(
                np.zeros(operator.shape[0], bool) if row_slice is None else zero_mask[row_slice]
            )
            block_duals.append(np.zeros(operator.shape[0]) if row_slice is None else duals[row_slice])
        return Candidate(coef, lam.tolist()[:-1], active_masks, block_duals, is_converged=bool(is_selected))

    def _subtract_bounds(self, rows: Array, duals: Array) -> tuple[Array, Array]:
        """Return each row's relevant bound and its distance from it, and subtract the value it must have."""
        lower = self._rows.lower
        upper = self._rows.upper
        targets = np.where(np.where(duals == 0, upper - rows < rows - lower, duals > 0), upper, lower)
        distances = np.abs(rows - targets)
        rows -= np.where(duals == 0, rows.clip(lower, upper), targets)
        return targets, distances

    def _sum_by_group(self, values: Array) -> Array:
        """Return, for each row, the sum of `values` over its group."""
        return np.add.reduceat(values, self._starts).repeat(self._group_sizes)

    def _is_unique(self, hessian: Array, directions: Array, penalized_mask: Array) -> bool:
        """Return whether the minimizer is unique, if D_g d must be parallel to these unit `directions`."""
        matrix = hessian.copy()
        weights = self._rows.unit_sigmas * penalized_mask[self._starts]
        for g, weight in enumerate(weights.tolist()):
            kernels.add_group_curvature(self._rows, g, weight, directions, directions, matrix)
        return self._is_nonsingular(matrix)

    @staticmethod
    def _is_nonsingular(matrix: Array) -> bool:
        min_pivots = MIN_RELATIVE_PIVOT * np.sqrt(np.maximum(matrix.diagonal(), 1.0))
        return factorize_cholesky(matrix, min_pivot=min_pivots) is not None
