"""A sequence of lam values or radii for L1 terms on a signal, which may have missing points.

    minimize  (1/2) sum w (y - b)² + sum_k lam_k ||D_k b||_1

A chain or a graph is solved by its proximal operator. A trend is solved by an active-set method, which starts
from the knots of the previous lam. Both return duals u. With the terms stacked in D, each solution is tested
for D'u = W (y - b), |u| <= lam, and u = lam sign(D b) on the nonzero rows. The multiplier of a radius is
found by `secant_search`.

A cyclic trend is solved as a trend on its periodic extension. The effect of the ends decays geometrically
with the number of knots in between, so one period far enough from both is exact to rounding error.

A point of weight 0 is free if every row that contains it has |u| = lam. It can then move until one of those
rows changes sign, and the tie rule selects the value that minimizes ||D b||².

Constraints are ignored at first, and a solution that satisfies them is kept. On a graph with the same bounds
at every point, clipping b keeps the sign of each row or makes it 0, so the clipped b has the same duals u.
A constraint on the sign of D b, as for a monotone or convex signal, only removes one bound on u.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from l1forms.linalg.operators.cyclic import CyclicOperator
from l1forms.linalg.operators.difference import DifferenceOperator
from l1forms.linalg.operators.graph import ChainOperator, GraphOperator
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.paths.batch import graph_gaps
from l1forms.paths.batch.secant_search import SecantSearch
from l1forms.problem.constraints import Constraints
from l1forms.problem.least_squares import SignalModel
from l1forms.problem.penalties import L1Penalty
from l1forms.problem.penalty_sum import ConcatenatedOperator
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.problem.tolerances import (
    CERTIFIED_TOLERANCE,
    MAX_GRADIENT_ALLOWANCE,
    MAX_RELATIVE_ALLOWANCE,
    ROW_TOLERANCE,
)
from l1forms.utils.typing import Array, Matrix

MIN_POINT_COUNT = 66  # for fewer, loading the compiled loops takes longer than it saves
DUAL_TOLERANCE = 2e-14  # for |u| - lam, relative to lam plus the scale of the data
TIE_TOLERANCE_FACTOR = 1000  # times that tolerance, for a dual at its bound
PADDING_KNOTS_PER_ORDER = 20  # on each side of a cyclic trend's period
PADDING_MARGIN = 1.3  # so that the padding changes at few points
MAX_PADDING_PERIODS = 32
MAX_GAP_AMPLIFICATION = 3000  # of an error in the rows of a trend, by a run of missing points
MAX_GAP_WEIGHT_RATIO = 100  # of the edges at adjacent gaps, whose normal equations square it


def solve_grid(
    problem: Problem, grid: Sequence[Hyperparameters], initial_signs: Array | None = None
) -> Iterator[Candidate | None] | None:
    """Return an iterator of a candidate, or None, for each point. Return None if no method here applies.

    Only a candidate that `is_converged` is checked and selected.
    """
    constraints = problem.constraints
    if constraints is not None:
        problem = replace(problem, constraints=None)
    if not _can_solve_grid(problem, grid) or (constraints is not None and constraints.fixed_row_count):
        return None
    solver: _SignalSolver
    if constraints is not None and (excluded_sign := _find_excluded_sign(problem, constraints)):
        solver = _TrendSolver(problem, initial_signs, excluded_sign)
        constraints = None
    elif isinstance(problem.operators[0], CyclicOperator):
        solver = _CyclicSolver(problem)
    elif isinstance(problem.operators[0], DifferenceOperator):
        solver = _TrendSolver(problem, initial_signs)
    else:
        solver = _GraphSolver(problem)
    if None in grid[0].lam:
        candidates = solver.iter_constrained_candidates([point.radius[0] or 0.0 for point in grid])
    else:
        candidates = (
            solver.solve_at(np.array(point.lam, float)) if all(point.lam) else None for point in grid
        )
    if constraints is None:
        return candidates
    can_clip = None not in grid[0].lam and _is_clipping_optimal(problem, constraints)
    return (_impose_constraints(solver, candidate, constraints, can_clip) for candidate in candidates)


def _find_excluded_sign(problem: Problem, constraints: Constraints) -> float:
    """Return -1 if the constraints are D b >= 0 for the only chain or trend, 1 for D b <= 0, or else 0."""
    D = problem.operators[0]
    A = constraints.operator
    if len(problem.operators) > 1 or not isinstance(D, ChainOperator | DifferenceOperator):
        return 0.0
    if A.shape != D.shape or (A.matrix != D.matrix).nnz:
        return 0.0
    if not constraints.lower.any() and (constraints.upper == np.inf).all():
        return -1.0
    return float(not constraints.upper.any() and (constraints.lower == -np.inf).all())


def _is_clipping_optimal(problem: Problem, constraints: Constraints) -> bool:
    """Return whether all points have the same bounds, and every row of D is a difference of two points."""
    return (
        isinstance(A := constraints.operator, SelectionOperator)
        and np.array_equal(A.columns, np.arange(problem.design.p))
        and bool(np.all(A.weights == 1))
        and all((limits == limits[0]).all() for limits in (constraints.lower, constraints.upper))
        and all(isinstance(D, GraphOperator) for D in problem.operators)
        and not any(D.matvec(np.ones(D.shape[1])).any() for D in problem.operators)
    )


def _impose_constraints(
    solver: _SignalSolver, candidate: Candidate | None, constraints: Constraints, can_clip: bool
) -> Candidate | None:
    """Return the constrained optimum from the unconstrained one, or None if it does not follow."""
    if candidate is None or not candidate.is_converged:
        return None
    assert candidate.duals is not None and candidate.active_masks is not None
    coef = candidate.coef
    active_masks = candidate.active_masks
    values = constraints.operator.matvec(coef)
    feasible_values = values.clip(constraints.lower, constraints.upper)
    constraint_duals = values - feasible_values
    if constraint_duals.any():
        bounds = np.repeat(candidate.lam, solver.row_counts)
        coef = feasible_values
        if not (can_clip and solver.break_ties(bounds, coef, np.concatenate(candidate.duals))):
            return None
        constraint_duals *= solver.weights
        active_masks = np.split(solver.D.matvec(coef) == 0, np.cumsum(solver.row_counts)[:-1])
    return candidate._replace(
        coef=coef,
        active_masks=[*active_masks, constraint_duals != 0],
        duals=[*candidate.duals, constraint_duals],
    )


def _can_solve_grid(problem: Problem, grid: Sequence[Hyperparameters]) -> bool:
    if not isinstance(problem.quadratic, SignalModel) or problem.design.p < MIN_POINT_COUNT:
        return False
    if not problem.penalties or (None in grid[0].lam and len(problem.penalties) > 1):
        return False
    if None in grid[0].lam and len(grid) == 1 and problem.design.has_full_column_rank:
        return False  # the solvers meet one radius faster
    if not all(isinstance(block, L1Penalty) for block in problem.row_blocks):
        return False
    operators = problem.operators
    if len(operators) == 1 and isinstance(operators[0], ChainOperator | DifferenceOperator | CyclicOperator):
        return True
    if None in grid[0].lam:
        return False
    missing_mask = problem.design.explicit_weights == 0
    if not (missing_mask.any() and all(isinstance(D, GraphOperator | SelectionOperator) for D in operators)):
        return False
    columns = sp.vstack([D.matrix[:, missing_mask] for D in operators], "csr")
    if graph_gaps.find_free_clusters(columns).shape[1]:
        return False  # a gap without an observed neighbor needs the last step of the tie rule
    entries = np.abs(columns.data)
    return not _has_adjacent_gaps(columns) or entries.max() <= MAX_GAP_WEIGHT_RATIO * entries.min()


def _has_adjacent_gaps(missing_columns: Matrix) -> bool:
    return bool(np.diff(missing_columns.tocsr().indptr).max(initial=0) > 1)


class _SignalSolver(ABC):
    """The data of the problem, the test of a solution, and the tie rule for free points."""

    excluded_sign = 0.0  # of the rows of D b

    def __init__(self, problem: Problem) -> None:
        operators = problem.operators
        self.D = operators[0] if len(operators) == 1 else ConcatenatedOperator(operators)
        self.row_counts = np.array([D.shape[0] for D in operators])
        self.y = problem.quadratic.y
        self.weights = problem.design.explicit_weights
        self.missing_indices = np.flatnonzero(self.weights == 0)
        y_scale = float(problem.quadratic.reference_scale[0])
        self.gradient_scale = y_scale * self.weights[self.weights > 0].min()
        row_sums = self.D.abs_matvec(np.ones(len(self.y)))
        self.column_sums = self.D.abs_rmatvec(np.ones(len(row_sums)))
        self.row_allowances = ROW_TOLERANCE * y_scale * row_sums
        self.dual_scales = 4 * self.gradient_scale / row_sums
        self.data_allowances = CERTIFIED_TOLERANCE.data * (y_scale * self.weights).clip(self.gradient_scale)

    @abstractmethod
    def minimize_objective(self, lams: Array) -> float:
        """Solve at `lams`, and return ||D b||_1, or NaN after a failure."""

    @abstractmethod
    def build_candidate(self, lams: Array) -> Candidate:
        """Test the solution of the last `minimize_objective`, and apply the tie rule."""

    def solve_at(self, lams: Array) -> Candidate | None:
        return None if np.isnan(self.minimize_objective(lams)) else self.build_candidate(lams)

    def iter_constrained_candidates(self, radii: Sequence[float]) -> Iterator[Candidate | None]:
        """Yield a candidate for each radius of the only term, or None if it is 0 or has no effect."""
        search = SecantSearch(lambda lam: self.minimize_objective(np.array([lam])), self.dual_scales.max())
        for radius in radii:
            lam = search.find_lam(radius) if radius > self.row_allowances.max() else None
            yield None if lam is None else self.build_candidate(np.array([lam]))

    def compute_dual_tolerances(self, bounds: Array) -> Array:
        return DUAL_TOLERANCE * (bounds + self.dual_scales)

    def clip_duals(self, duals: Array, bounds: Array) -> Array:
        sign = self.excluded_sign
        return duals.clip(-np.inf if sign < 0 else -bounds, np.inf if sign > 0 else bounds)

    def satisfies_kkt_conditions(self, bounds: Array, coef: Array, duals: Array) -> bool:
        """Return False also if the allowance for rounding in D'u is too large to prove anything."""
        duals = self.clip_duals(duals, bounds)
        dual_allowances = CERTIFIED_TOLERANCE.penalty * np.abs(duals).max() * self.column_sums
        if not dual_allowances.max() <= MAX_GRADIENT_ALLOWANCE * self.gradient_scale:
            return False
        residuals = self.D.rmatvec(duals) - self.weights * (self.y - coef)
        rows = self.D.matvec(coef)
        is_zero = np.abs(rows) <= self.row_allowances
        is_at_bound = duals * np.sign(rows) >= bounds * (1 - CERTIFIED_TOLERANCE.penalty)
        if self.excluded_sign:
            is_at_bound &= rows * self.excluded_sign < 0
        is_stationary = np.abs(residuals) <= self.data_allowances + dual_allowances
        return bool(is_stationary.all() and (is_zero | is_at_bound).all())

    @abstractmethod
    def has_only_free_ties(self, bound_signs: Array, free_indices: Array) -> bool:
        """Return whether the minimizers differ only at `free_indices`, and those share no row."""

    @abstractmethod
    def compute_gap_changes(self, bound_signs: Array, rows: Array, tolerance: float) -> Array | None:
        """Return the tie rule's change of every missing point, or None after a failure."""

    @cached_property
    def _missing_columns(self) -> Matrix:
        return self.D.matrix.tocsc()[:, self.missing_indices]

    @cached_property
    def _missing_rows(self) -> Matrix:
        """`_missing_columns` in CSR format."""
        return self._missing_columns.tocsr()

    def break_ties(self, bounds: Array, coef: Array, duals: Array) -> bool:
        """Apply the tie rule to the optimal `coef` in place. Return False if that is not possible."""
        if not len(self.missing_indices):
            return True
        tolerances = TIE_TOLERANCE_FACTOR * self.compute_dual_tolerances(bounds)
        if (tolerances > MAX_RELATIVE_ALLOWANCE * bounds).any():
            return False
        bound_signs = np.sign(duals) * (np.abs(duals) >= bounds - tolerances)
        bound_signs[bound_signs == self.excluded_sign] = 0.0
        return self.move_free_points(bound_signs, coef)

    def move_free_points(self, bound_signs: Array, coef: Array) -> bool:
        """Move each free point separately. `bound_signs` is 0 for a row with |u| < lam."""
        columns = self._missing_columns
        starts = columns.indptr[:-1]
        entries = columns.data
        entry_signs = bound_signs[columns.indices] * np.sign(entries)
        free_mask = np.logical_and.reduceat(entry_signs != 0, starts)
        free_indices = self.missing_indices[free_mask]
        if not self.has_only_free_ties(bound_signs, free_indices):
            return self.move_coupled_points(bound_signs, coef)
        if len(free_indices):
            roots = -self.D.matvec(coef)[columns.indices] / entries  # the change at which each row is zero
            changes = np.add.reduceat(entries**2 * roots, starts) / np.add.reduceat(entries**2, starts)
            lower = np.maximum.reduceat(np.where(entry_signs > 0, roots, -np.inf), starts)
            upper = np.minimum.reduceat(np.where(entry_signs < 0, roots, np.inf), starts)
            coef[free_indices] += changes.clip(lower, upper)[free_mask]
        return True

    def move_coupled_points(self, bound_signs: Array, coef: Array) -> bool:
        """Move all the missing points together, and return whether that converged."""
        tolerance = self.row_allowances[np.diff(self._missing_rows.indptr) > 0].min()
        changes = self.compute_gap_changes(bound_signs, self.D.matvec(coef), tolerance)
        if changes is not None:
            coef[self.missing_indices] += changes
        return changes is not None


class _GraphSolver(_SignalSolver):
    def __init__(self, problem: Problem) -> None:
        from l1forms.solvers.total_variation.prox import TotalVariationProx

        super().__init__(problem)
        self.prox = TotalVariationProx(problem.operators, problem.design.weights)

    def has_only_free_ties(self, bound_signs: Array, free_indices: Array) -> bool:
        return not _has_adjacent_gaps(self._missing_rows)

    def compute_gap_changes(self, bound_signs: Array, rows: Array, tolerance: float) -> Array | None:
        return graph_gaps.compute_gap_changes(self._missing_rows, rows, bound_signs, tolerance)

    def minimize_objective(self, lams: Array) -> float:
        self.result = self.prox.denoise_signal(self.y, lams)
        return float(np.abs(self.D.matvec(self.result.coef)).sum())

    def build_candidate(self, lams: Array) -> Candidate:
        coef = self.result.coef
        term_duals = self.prox.compute_duals(self.result)
        bounds = np.repeat(lams, self.row_counts)
        duals = np.concatenate(term_duals)
        is_converged = self.satisfies_kkt_conditions(bounds, coef, duals)
        if is_converged and not isinstance(self.D, ChainOperator):  # a chain's solver applies the tie rule
            is_converged = self.break_ties(bounds, coef, duals)
        active_masks = np.split(self.D.matvec(coef) == 0, np.cumsum(self.row_counts)[:-1])
        return Candidate(coef, lams.tolist(), active_masks, term_duals, is_converged=is_converged)


class _TrendSolver(_SignalSolver):
    """The kernel's points are `columns` of the signal. Its `rows` and `points` are those of D, in order."""

    def __init__(self, problem: Problem, initial_signs: Array | None, excluded_sign: float = 0.0) -> None:
        from l1forms.paths.batch import spline_kernels

        super().__init__(problem)
        self.kernels = spline_kernels
        self.excluded_sign = excluded_sign
        self.rows: Array | slice = slice(None)
        self.points: Array | slice = slice(None)
        self.kernel_rows: Array | slice = slice(None)  # for each row of the kernel, its row in D
        self.columns: Array | slice = slice(None)
        self._allocate_state(initial_signs)

    def _get_kernel_operator(self) -> DifferenceOperator | ChainOperator:
        assert isinstance(self.D, DifferenceOperator | ChainOperator)
        return self.D

    def _allocate_state(self, signs: Array | None) -> None:
        D = self._get_kernel_operator()
        self.order = D.shape[1] - D.shape[0]
        self.trend = self.kernels.build_trend(
            D, self.y[self.columns], self.weights[self.columns], self.excluded_sign
        )
        self.state = self.kernels.allocate_state(D.shape[1], self.order - 1)
        if signs is not None:
            self.state.signs[:] = signs[self.kernel_rows]
            self.state.signs[self.state.signs == self.excluded_sign] = 0.0

    def minimize_objective(self, lams: Array) -> float:
        state = self.state
        tolerances = self.compute_dual_tolerances(lams)[self.kernel_rows]
        if self.kernels.solve_trend(self.trend, state, lams[0], tolerances):
            return float(state.jumps[self.rows].sum())
        state.signs[:] = 0.0
        state.jumps[:] = 0.0
        return np.nan

    def build_candidate(self, lams: Array) -> Candidate:
        state = self.state
        coef = state.coef[self.points].copy()
        duals = self.clip_duals(state.duals[self.rows], lams)
        is_converged = self.satisfies_kkt_conditions(lams, coef, duals) and self.break_ties(lams, coef, duals)
        active_mask = state.signs[self.rows] == 0
        if (moved_mask := coef != state.coef[self.points]).any():
            changed_mask = self.D.abs_matvec(moved_mask.astype(float)) > 0
            active_mask[changed_mask] = (np.abs(self.D.matvec(coef)) <= self.row_allowances)[changed_mask]
        if not self.excluded_sign:
            return Candidate(coef, lams.tolist(), [active_mask], [duals], is_converged=is_converged)
        term_duals = duals.clip(-lams, lams)
        block_duals = [term_duals, duals - term_duals]
        return Candidate(
            coef, lams.tolist(), [active_mask, active_mask.copy()], block_duals, is_converged=is_converged
        )

    def has_only_free_ties(self, bound_signs: Array, free_indices: Array) -> bool:
        """The free points must share no row, and determine the spline together with the observed ones."""
        free_mask = np.zeros(len(self.y), bool)
        free_mask[free_indices] = True
        (free_points,) = free_mask[self.columns].nonzero()
        if (free_points[1:] - free_points[:-1] <= self.order).any():
            return False
        weights = self.trend.weights.copy()
        weights[free_points] = weights.max()
        return self.kernels.is_face_regular(self.trend, self.state, bound_signs[self.kernel_rows], weights)

    def compute_gap_changes(self, bound_signs: Array, rows: Array, tolerance: float) -> Array | None:
        if not self._has_short_gaps:
            return None
        return graph_gaps.minimize_row_squares(self._missing_rows, rows, bound_signs, tolerance)

    @cached_property
    def _has_short_gaps(self) -> bool:
        """Whether the missing columns of D are so well conditioned that small rows imply small errors."""
        entries = np.abs(self._missing_rows.data)
        run_lengths = np.diff(np.flatnonzero(self.weights), prepend=-1, append=len(self.weights))
        amplification = float(run_lengths.max()) ** self.order * entries.max() / entries.min()
        return amplification <= MAX_GAP_AMPLIFICATION and len(run_lengths) > self.order


class _CyclicSolver(_TrendSolver):
    """The kernel has at least `padding` rows of the periodic extension on each side of one period."""

    def __init__(self, problem: Problem) -> None:
        self.padding = problem.design.p
        super().__init__(problem, None)

    def _get_kernel_operator(self) -> DifferenceOperator:
        D = self.D
        assert isinstance(D, CyclicOperator)
        p = D.shape[0]
        # A missing point at an end could be undetermined there, though it is not in the cyclic problem.
        is_observed = self.weights > 0
        start = -self.padding
        start -= int(is_observed[(start + D.shift - np.arange(p)) % p].argmax())
        stop = p + self.padding
        stop += int(is_observed[(stop - 1 + D.order + D.shift + np.arange(p)) % p].argmax())
        unrolled, self.columns = D.unroll_rows(start, stop - start)
        self.kernel_rows = np.arange(start, stop) % p
        self.rows = slice(-start, p - start)
        self.points = (np.arange(p) - D.shift) % p - start
        return unrolled

    def minimize_objective(self, lams: Array) -> float:
        norm = super().minimize_objective(lams)
        signs = self.state.signs[self.rows]
        knot_count = np.count_nonzero(signs)
        if knot_count > self.order:  # with fewer, the effect of the ends decays too slowly
            period_count = min(PADDING_KNOTS_PER_ORDER * self.order / knot_count, MAX_PADDING_PERIODS)
            padding = int(period_count * len(signs))
            if not self.padding / 2 < padding <= self.padding:
                self.padding = int(PADDING_MARGIN * padding)
                self._allocate_state(signs)
                return super().minimize_objective(lams)
        return norm
