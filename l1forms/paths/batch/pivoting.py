"""A grid by parametric principal pivoting, for any X, L1 and squared terms, and constraints.

With the squared terms in the Hessian G, and c = X'y, the KKT conditions are

    G b - c + u_0 + A'u_1 = 0,    v = (b, A b - a),    lower <= u <= upper,

where u_i is at its upper bound if v_i > 0, and at its lower bound if v_i < 0. A row of an L1 term has the
bounds -lam and lam, and a constraint v_i >= 0 has -inf and 0. Rows that select one coefficient, and have
their kink at 0, add their bounds to those of u_0. The other rows form A.

Along a segment between two grid points the solution is piecewise linear, with one pivot at each knot. If X or
the rows are dependent, b or u can jump at a knot, which takes a 2 x 2 pivot. The first segment starts at
b = 0, with bounds wide enough to make that optimal. The radii of a single L1 term are converted to lam values
by a first pass along its path.

Reference: Best (1996), "An algorithm for the solution of the parametric quadratic programming problem", in
Applied Mathematics and Parallel Computing.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from l1forms.linalg.factorization import replace_zeros
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.paths.batch.parametric import ParametricSolver
from l1forms.problem.constraints import Constraints
from l1forms.problem.least_squares import SignalModel
from l1forms.problem.penalties import L1Penalty, SquaredPenalty
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.problem.tolerances import CERTIFIED_TOLERANCE, MAX_GRADIENT_ALLOWANCE
from l1forms.utils.typing import Array

MAX_TABLEAU_ROWS = 1200
MAX_LASSO_COLUMNS = 2000  # the limit without rows in A, which take many more pivots, on a long line
MIN_LONG_LINE_POINTS = 20
MIN_ROWS_FOR_FEW_POINTS = 65  # below both limits, loading the compiled loops takes longer than it saves
MIN_POINTS_FOR_FEW_ROWS = 8
MAX_ROWS_CUBED_PER_POINT = 400**3  # a tableau that serves few points costs more than a solve at each
MAX_STORED_OUTPUTS = 1_000_000  # rows times points, for one tableau
MIN_PIVOT = 1e-8
MAX_RESTARTS = 3
MAX_COUPLED_SCALE_RATIO = 1e4  # of the columns that rows combine; it amplifies the errors of the zero rows
EVENT_TOLERANCE = 1e-11  # for an infeasible output, relative to the norm of y
ZERO_ROW_TOLERANCE = 1e-13  # relative to the norm of y plus that of b
RADIUS_TOLERANCE = 1e-11  # relative
MIN_DUAL_SLACK = 100  # in allowances, for an active row that is active at every minimizer


class TableauRows(NamedTuple):
    """The rows of the tableau, for coefficients that are multiplied by `column_scales`. A has unit rows."""

    column_scales: Array
    A: Array
    offsets: Array  # a
    block_indices: Array  # for each row of A, its block in `Problem.row_blocks`
    block_rows: Array  # its row in that block
    row_factors: Array  # the ratio of that row to the row of A
    term_weights: Array  # for each term and row, the dual's bound at lam = 1
    constraint_bounds: Array  # the lower and the upper bounds at lam = 0: zero or infinite


def can_solve_grid(problem: Problem, grid: Sequence[Hyperparameters]) -> bool:
    """Return whether `solve_grid` applies, and is expected to be faster than a solve at each point."""
    if isinstance(problem.quadratic, SignalModel) or not problem.quadratic.y_norm:
        return False
    if None in grid[0].lam and not (len(problem.penalties) == 1 and problem.penalties[0].has_kink):
        return False
    if problem.constraints is None and not any(penalty.has_kink for penalty in problem.penalties):
        return False
    if (row_count := count_tableau_rows(problem)) is None:
        return False
    if row_count < MIN_ROWS_FOR_FEW_POINTS and len(grid) < MIN_POINTS_FOR_FEW_ROWS:
        return False
    points_per_tableau = count_points_per_hessian(problem, grid)
    if row_count == problem.design.p and points_per_tableau >= MIN_LONG_LINE_POINTS:
        return row_count <= MAX_LASSO_COLUMNS
    return row_count <= MAX_TABLEAU_ROWS and row_count**3 <= MAX_ROWS_CUBED_PER_POINT * points_per_tableau


def count_tableau_rows(problem: Problem) -> int | None:
    """Return the size of the tableau, or None unless every term is L1 or squared."""
    if not all(isinstance(penalty, L1Penalty | SquaredPenalty) for penalty in problem.penalties):
        return None
    row_count = problem.design.p
    for penalty in problem.penalties:
        if penalty.has_kink and not isinstance(penalty.operator, SelectionOperator):
            row_count += penalty.operator.shape[0]
    if (constraints := problem.constraints) is not None:
        limits = np.array([constraints.lower, constraints.upper])
        is_selection = isinstance(constraints.operator, SelectionOperator)
        row_count += int((np.isfinite(limits) & ~((limits == 0) & is_selection)).sum())
    return row_count


def compute_squared_grams(problem: Problem) -> dict[int, Array]:
    """Return D'D for each squared term, by its index."""
    return {
        index: (penalty.operator.matrix.T @ penalty.operator.matrix).toarray()
        for index, penalty in enumerate(problem.penalties)
        if penalty.is_quadratic
    }


def is_badly_scaled(rows: TableauRows) -> bool:
    """Return whether the rows of A combine columns whose scales differ too much for the tableau."""
    if not len(rows.A):
        return False
    scales = rows.column_scales[(rows.A[np.count_nonzero(rows.A, axis=1) > 1] != 0).any(axis=0)]
    return bool(scales.max(initial=0) > MAX_COUPLED_SCALE_RATIO * scales.min(initial=np.inf))


def solve_grid(problem: Problem, grid: Sequence[Hyperparameters]) -> list[Candidate | None]:
    """Return the optimum at each point of `grid`, or None where it is not proved optimal and unique."""
    quadratic = problem.quadratic
    is_constrained = None in grid[0].lam
    values = np.array([point.radius if is_constrained else point.lam for point in grid], float)
    squared_grams = compute_squared_grams(problem)
    candidates: list[Candidate | None] = [None] * len(grid)
    correlations = -quadratic.compute_gradient(np.zeros(problem.design.p))
    rows = build_tableau_rows(problem)
    if is_badly_scaled(rows):
        return candidates
    has_two_norms = len(problem.penalties) == 2 and not squared_grams
    for group in _group_by_hessian(problem, grid):
        hessians = (2 * values[group[0], index] * gram for index, gram in squared_grams.items())
        system = TableauSystem(sum(hessians, quadratic.gram), correlations, rows, quadratic.y_norm)
        lams = system.find_lams(values[:, 0])[:, None] if is_constrained else values
        pending = _order_by_shells(lams, group) if has_two_norms else order_points(lams, group)
        failure_count = 0
        while len(pending) and failure_count <= MAX_RESTARTS:
            indices = pending[: 1 + MAX_STORED_OUTPUTS // len(system.constants)]
            solutions = system.solve_points(lams[indices])
            reached = indices[: len(solutions.values)]
            is_accepted = solutions.is_optimal
            if problem.breaks_ties and not problem.design.has_full_column_rank:
                is_accepted = is_accepted & solutions.is_unique
            if is_constrained:
                is_accepted = is_accepted & _meets_radii(
                    rows, solutions, lams[reached, 0], values[reached, 0]
                )
            solved = _build_candidates(problem, rows, lams[reached], solutions)
            for index, candidate in compress(zip(reached.tolist(), solved), is_accepted.tolist()):
                candidates[index] = candidate
            pending = pending[len(indices) :]
            if np.count_nonzero(solutions.is_optimal) < len(indices):
                # A new tableau discards the rounding errors. It retries each failed point except the first.
                failed_indices = np.delete(indices, np.flatnonzero(solutions.is_optimal))
                failure_count += 1
                pending = np.append(failed_indices[failed_indices != indices[0]], pending)
    return candidates


def _meets_radii(rows: TableauRows, solutions: _Solutions, lams: Array, radii: Array) -> Array:
    """Return whether the term's norm equals each radius, or is below it at lam = 0."""
    excess = np.abs(solutions.values) @ rows.term_weights[0] - radii
    return np.where(lams > 0, np.abs(excess), excess) <= RADIUS_TOLERANCE * radii


def count_points_per_hessian(problem: Problem, grid: Sequence[Hyperparameters]) -> float:
    return len(grid) / len(_group_by_hessian(problem, grid))


def _group_by_hessian(problem: Problem, grid: Sequence[Hyperparameters]) -> list[list[int]]:
    """Group the indices of the points that have the same lam in every squared term."""
    squared_indices = [index for index, penalty in enumerate(problem.penalties) if penalty.is_quadratic]
    if not squared_indices:
        return [list(range(len(grid)))]
    groups: dict[tuple[float | None, ...], list[int]] = {}
    for point_index, point in enumerate(grid):
        groups.setdefault(tuple([point.lam[index] for index in squared_indices]), []).append(point_index)
    return list(groups.values())


def order_points(lams: Array, point_indices: list[int]) -> Array:
    """Reverse every second line of the grid, so that consecutive points are adjacent."""
    indices = np.array(point_indices)
    if lams.shape[1] < 2:
        return indices
    line_starts = 1 + np.flatnonzero(np.diff(lams[indices, :-1], axis=0).any(axis=1))
    lines = np.split(indices, line_starts)
    return np.concatenate([line[::-1] if number % 2 else line for number, line in enumerate(lines)])


def _order_by_shells(lams: Array, point_indices: list[int]) -> Array:
    """Order a grid of two L1 terms by the rank of the larger lam, and then by the difference of the ranks.

    The larger lam determines the size of the face. This order lowers it once, not once on each line.
    """
    first, second = (np.unique(-axis, return_inverse=True)[1] for axis in lams[point_indices].T)
    shells = np.minimum(first, second)
    return np.array(point_indices)[np.lexsort(((first - second) * (-1) ** shells, shells))]


def build_tableau_rows(problem: Problem) -> TableauRows:
    p = problem.design.p
    term_count = len(problem.penalties)
    column_scales = replace_zeros(problem.design.column_norms)
    coef_weights = np.zeros((term_count, p))
    coef_bounds = np.zeros((2, p))
    sources = []  # of the rows of A: the block's index, its rows, their sign, and the block's offsets
    for index, penalty in enumerate(problem.penalties):
        D = penalty.operator
        if penalty.has_kink and isinstance(D, SelectionOperator):
            coef_weights[index] = D.abs_rmatvec(np.ones(D.shape[0])) / column_scales
        elif penalty.has_kink:
            sources.append((index, np.arange(D.shape[0]), 1, np.zeros(D.shape[0])))
    if (constraints := problem.constraints) is not None:
        D = constraints.operator
        for sign, limits in (1, constraints.lower), (-1, constraints.upper):
            row_mask = np.isfinite(limits)
            if isinstance(D, SelectionOperator):
                coef_bounds[0, D.columns[(limits == 0) & (sign * D.weights > 0)]] = -np.inf
                coef_bounds[1, D.columns[(limits == 0) & (sign * D.weights < 0)]] = np.inf
                row_mask &= limits != 0
            if row_mask.any():
                sources.append((term_count, np.flatnonzero(row_mask), sign, limits))
    blocks = [(np.zeros((0, p)), np.zeros(0), np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    if not sources:
        return TableauRows(column_scales, *blocks[0], coef_weights, coef_bounds)
    for index, indices, sign, limits in sources:
        matrix = problem.operators[index].matrix[indices].toarray() / column_scales
        factors = sign * np.linalg.norm(matrix, axis=1)
        block_indices = np.full(len(indices), index)
        blocks.append((matrix / factors[:, None], limits[indices] / factors, block_indices, indices, factors))
    A, offsets, block_indices, block_rows, row_factors = map(np.concatenate, zip(*blocks))
    row_weights = (block_indices == np.arange(term_count)[:, None]) * row_factors
    row_bounds = np.where(block_indices == term_count, [[-np.inf], [0.0]], 0.0)
    return TableauRows(
        column_scales,
        A,
        offsets,
        block_indices,
        block_rows,
        row_factors,
        term_weights=np.hstack([coef_weights, row_weights]),
        constraint_bounds=np.hstack([coef_bounds, row_bounds]),
    )


def _build_candidates(
    problem: Problem, rows: TableauRows, lams: Array, solutions: _Solutions
) -> list[Candidate]:
    """Return the solutions in the problem's units. If A has rows, add the faces and duals of its blocks."""
    p = problem.design.p
    coefs = solutions.values[:, :p] / rows.column_scales
    if not len(rows.A):
        return [Candidate(coef, lam, is_converged=True) for coef, lam in zip(coefs, lams.tolist())]
    capacities = lams @ rows.term_weights[:, :p]
    penalty_duals = solutions.duals[:, :p].clip(-capacities, capacities)
    active_masks = []
    duals = []
    for index, block in enumerate(problem.row_blocks):
        D = block.operator
        masks = np.zeros((len(lams), D.shape[0]), bool)
        u = np.zeros(masks.shape)
        if isinstance(D, SelectionOperator) and isinstance(block, L1Penalty):
            masks = coefs[:, D.columns] == 0
            fractions = penalty_duals / np.where(capacities > 0, capacities, 1.0)
            u = lams[:, [index]] * fractions[:, D.columns] * np.sign(D.weights)
        elif isinstance(D, SelectionOperator) and isinstance(block, Constraints):
            masks = (coefs[:, D.columns] == 0) & ((block.lower == 0) | (block.upper == 0))
            remainders = (solutions.duals[:, :p] - penalty_duals) * rows.column_scales
            u = masks * remainders[:, D.columns] / D.weights
        for side_mask in rows.row_factors > 0, rows.row_factors < 0:  # a constraint can have both sides
            indices = np.flatnonzero(side_mask & (rows.block_indices == index))
            masks[:, rows.block_rows[indices]] |= solutions.values[:, p + indices] == 0
            u[:, rows.block_rows[indices]] += solutions.duals[:, p + indices] / rows.row_factors[indices]
        active_masks.append(masks)
        duals.append(u)
    return [
        Candidate(
            coefs[i], lam, [masks[i] for masks in active_masks], [u[i] for u in duals], is_converged=True
        )
        for i, lam in enumerate(lams.tolist())
    ]


class _Solutions(NamedTuple):
    """The solutions at the leading points of a sequence, one for each row of the arrays."""

    values: Array  # of all rows, with exact zeros; the coefficients are first
    duals: Array
    is_optimal: Array
    is_unique: Array


class TableauSystem:
    """The KKT conditions for one Hessian, as the tableau in which only the coefficients' rows are active."""

    def __init__(self, hessian: Array, correlations: Array, rows: TableauRows, y_norm: float) -> None:
        p = len(hessian)
        self.coef_count = p
        self.rows = rows
        self.y_norm = y_norm
        self.constants = np.concatenate([correlations / rows.column_scales, -rows.offsets])
        self.matrix = np.empty((len(self.constants),) * 2)
        self.matrix[p:, p:] = 0.0
        np.multiply(hessian, -1 / rows.column_scales, out=self.matrix[:p, :p])
        self.matrix[:p, :p] *= 1 / rows.column_scales[:, None]
        self.matrix[p:, :p] = rows.A
        self.matrix[:p, p:] = rows.A.T

    def solve_points(self, lams: Array) -> _Solutions:
        """Solve at each row of `lams` in turn, until the pivoting fails."""
        bounds = self.compute_bounds(lams)
        outputs, signs = self.start_solver(bounds[0]).solve_points(bounds)
        return self.check_solutions(outputs, signs, bounds[: len(outputs)])

    def find_lams(self, radii: Array) -> Array:
        """Return the multiplier of each radius of the only term."""
        (weights,) = self.rows.term_weights
        lam = self.y_norm / (weights.mean() or 1.0)
        solver = self.start_solver(self.compute_bounds(np.array([[lam]]))[0])
        return solver.find_lams(radii, weights, self.rows.constraint_bounds, lam, lam)

    def compute_bounds(self, lams: Array) -> Array:
        rates = self.rows.term_weights[:, None] * [[-1.0], [1.0]]
        bounds = (lams @ rates.reshape(len(rates), 2 * len(self.constants))).reshape(len(lams), 2, -1)
        return np.add(bounds, self.rows.constraint_bounds, out=bounds)

    def start_solver(self, first_bounds: Array) -> ParametricSolver:
        p = self.coef_count
        outputs = self.constants - first_bounds[1, p:] @ self.matrix[p:]
        outputs[p:] = np.abs(outputs[p:])  # the first segment removes this relaxation
        bounds = first_bounds.copy()
        bounds[:, :p] += 2 * np.abs(outputs[:p]).max() * np.array([[-1.0], [1.0]])
        tolerance = EVENT_TOLERANCE * self.y_norm
        return ParametricSolver(
            self.matrix, self.constants, p, outputs, bounds, min_pivot=MIN_PIVOT, tolerance=tolerance
        )

    def check_solutions(self, outputs: Array, signs: Array, bounds: Array) -> _Solutions:
        """Test the KKT conditions without the tableau.

        The Hessian is nonsingular on the face of every tableau. The minimizer is therefore unique if the dual
        of each active row is strictly inside its bounds.
        """
        from l1forms.paths.batch import pivoting_kernels as kernels

        p = self.coef_count
        A = self.rows.A
        values = np.empty(outputs.shape)
        duals = np.empty(outputs.shape)
        kernels.split_outputs(outputs, signs, bounds, values, duals)
        coefs = values[:, :p]
        scales = self.y_norm + np.abs(coefs).sum(axis=1)
        products = coefs @ self.matrix[:p]
        products += self.constants
        allowances = CERTIFIED_TOLERANCE.data * scales
        if len(A):
            values[:, p:] = products[:, p:]
            products[:, :p] -= duals[:, p:] @ A
            allowances += CERTIFIED_TOLERANCE.penalty * (np.abs(duals[:, p:]) @ np.abs(A)).max(axis=1)
        is_optimal = np.abs(duals[:, :p] - products[:, :p]).max(axis=1) <= allowances
        is_optimal &= allowances <= MAX_GRADIENT_ALLOWANCE * self.y_norm
        is_unique = np.empty(len(outputs), bool)
        kernels.check_rows(
            values,
            duals,
            signs,
            bounds,
            ZERO_ROW_TOLERANCE * scales,
            MIN_DUAL_SLACK * allowances,
            is_optimal,
            is_unique,
        )
        return _Solutions(values, duals, is_optimal, is_unique)
