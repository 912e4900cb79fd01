"""Mehrotra's predictor-corrector method, for L1 terms with any D, penalized squared terms and constraints.

Write D b = z₊ - z₋ and s± = lam ∓ u, all four non-negative. The KKT conditions are

    H b - c + D'u = 0,    z± s± = 0,

and for each constrained term

    sum(z₊ + z₋) + slack = radius,    slack lam = 0.

The lam of a constrained term is an additional unknown, which borders the Newton system.

Each finite side of a linear constraint is a further row a of D, written as a'b + z = limit, with the dual
u = s and z s = 0. An equality has no z, and a free dual. Each row of a stiff squared term, whose Hessian
would absorb H in rounding error, is an equality a'b - u / (2 lam) = 0.

Reference: Mehrotra (1992), "On the implementation of a primal-dual interior point method", SIAM Journal on
Optimization 2(4).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from l1forms.errors import SolveError
from l1forms.linalg.nested_differences import NestedDifferences
from l1forms.problem.problem import Hyperparameters
from l1forms.solvers.interior_point.kkt import (
    Hessian,
    KKTSolver,
)
from l1forms.solvers.interior_point.riccati import RiccatiFactorization
from l1forms.utils.typing import Array, Matrix

MAX_ITERATIONS = 100
MAX_LINEAR_ITERATIONS = 400  # without curvature, the knots of a long signal move a few rows at a time
MAX_WARM_START_ERROR = 0.9  # a less accurate warm start is ignored
REGULARIZATION = 1e-12  # of the dual diagonal, for graph rows and at most for dependent rows
EQUALITY_REGULARIZATION = 1e-9  # of the dual diagonal, which is 0 for an equality
MAX_UPDATED_RESIDUAL_GAP = 1e-9  # relative to ||y||²
TYPICAL_FEATURE_COUNT = 20  # of a smooth signal
FRACTION_TO_BOUNDARY = 0.995
MIN_RELIABLE_STEP_LENGTH = 0.3
MAX_INVERSE_STEP_LENGTH = 1e6  # a shorter step means that rounding error prevents progress

# Termination.
FEASIBILITY_TOLERANCE = 1e-6  # relative to the initial residual
MAX_CONSTRAINT_RESIDUAL = 1e-3  # likewise; a method that ends above it has found no feasible point
IDENTIFIED_GAP_TOLERANCE = 1e-6  # relative, once the active set is identified
GAP_TOLERANCE = 1e-13  # relative, otherwise
SPLINE_GAP_TOLERANCE = (
    1e-19  # adjacent rows have nearly equal duals, so only a small gap identifies the knots
)
ACCURATE_GAP_TOLERANCE = 1e-5  # relative; rounding errors have stopped a method that ends above it

# An indicator is the fraction of an entry of s that the predictor removes: near 1 if it converges to 0.
MIN_INDICATOR_MARGIN = 0.45  # from 1/2, for the active set to count as identified
MIN_IDENTIFYING_STEP_LENGTH = 0.9
MAX_ACTIVE_ROW_INDICATOR = 0.7
MAX_ACTIVE_INEQUALITY_INDICATOR = 0.7
MAX_ACTIVE_RADIUS_INDICATOR = 0.9


class L1Program(NamedTuple):
    """Minimize (1/2) b'H b - c'b, with each ||D_k b||_1 penalized by lam > 0 or bounded by radius > 0."""

    H: Hessian
    c: Array
    response_sum_squares: float  # or an upper bound
    D: Matrix  # the stacked rows of all terms, followed by one row for each of `limits`
    row_counts: Sequence[int]  # of the terms
    hyperparameters: Hyperparameters
    limits: Array = np.empty(0)  # of the inequalities a'b <= limit, followed by those of the equalities
    inequality_count: int = 0
    inverse_stiffness: Array = np.empty(
        0
    )  # 1 / (2 lam) for the last equalities, which are squared terms' rows
    gap_tolerance: float = GAP_TOLERANCE
    differences: NestedDifferences | None = None  # D, in the form whose products are accurate
    offsets: Array | float = 0.0  # subtracted from the terms' rows


class L1Solution(NamedTuple):
    coef: Array
    lam: Array
    active_mask: Array
    duals: Array
    is_accurate: bool  # whether the gap is within ACCURATE_GAP_TOLERANCE


class WarmStart(NamedTuple):
    """An approximate solution. It has no coefficients, because the other unknowns' steps do not need them."""

    rows: Array  # D b, including the constraints' rows
    duals: Array
    lam: Sequence[float]
    error: float  # the estimated relative error of `duals`


def build_row_slices(row_counts: Sequence[int]) -> list[slice]:
    return [slice(stop - count, stop) for stop, count in zip(np.cumsum(row_counts), row_counts)]


def solve_program(
    program: L1Program, kkt_solver: KKTSolver, warm_start: WarmStart | None = None
) -> L1Solution:
    """Follow the central path until the active set is identified, or rounding error prevents progress."""
    iterate = _PrimalDualIterate(program, kkt_solver, warm_start)
    with np.errstate(all="ignore"):
        for _ in range(MAX_ITERATIONS if program.H.scale == 1 else MAX_LINEAR_ITERATIONS):
            if not iterate.run_iteration():
                break
    if len(program.limits) and iterate.residual_fraction > MAX_CONSTRAINT_RESIDUAL:
        raise SolveError("The interior-point method found no point that satisfies the constraints.")
    return iterate.extract_solution()


class _Direction(NamedTuple):
    coef: Array
    duals: Array
    z: Array
    s: Array


class _PrimalDualIterate:
    """`z` concatenates z₊, z₋ and the slacks of the radii and inequalities.

    `s` concatenates s₊, s₋, the constrained terms' lam and the inequalities' duals.
    """

    def __init__(self, program: L1Program, kkt_solver: KKTSolver, warm_start: WarmStart | None) -> None:
        self.program = program
        self.kkt_solver = kkt_solver
        self.matvec = program.differences.matvec if program.differences else program.D.dot
        self.rmatvec = program.differences.rmatvec if program.differences else program.D.T.dot
        p = program.D.shape[1]
        hyperparameters = program.hyperparameters
        self.row_slices = build_row_slices(program.row_counts)
        self.constrained_terms = [k for k, radius in enumerate(hyperparameters.radius) if radius is not None]
        self.term_row_count = sum(program.row_counts)
        self.inequality_rows = slice(self.term_row_count, self.term_row_count + program.inequality_count)
        self.inequality_entries = slice(2 * self.term_row_count + len(self.constrained_terms), None)
        squared_norms = program.H.compute_squared_row_norms(program.D)
        if program.differences:
            squared_norms /= max(p / TYPICAL_FEATURE_COUNT, 1.0) ** (2 * program.differences.orders)
        self.inequality_limits = program.limits[: program.inequality_count]
        self.typical_slacks = np.sqrt(squared_norms[self.inequality_rows] * program.response_sum_squares / p)
        self.stiff_rows = slice(program.D.shape[0] - len(program.inverse_stiffness), None)
        self.coef = np.zeros(p)
        if warm_start is None or not self._initialize_warm(warm_start):
            self._initialize_centered()
        self.primal_residual = self._compute_primal_residual()
        self.residual_fraction = 1.0  # of the initial infeasibility
        self.indicators = np.zeros(len(self.s))

        self.regularization = kkt_solver.regularization * squared_norms
        equality_rows = slice(self.inequality_rows.stop, self.stiff_rows.start)
        self.regularization[equality_rows] += EQUALITY_REGULARIZATION * squared_norms[equality_rows]
        self.regularization[self.stiff_rows] += program.inverse_stiffness
        # With dependent rows, the duals drift by the rounding error of D b divided by the dual diagonal.
        first_columns = program.D.indices[program.D.indptr[:-1]]
        self.regularization_floor: Array | None = None
        if np.bincount(first_columns).max() > 1 and not program.differences:
            self.regularization_floor = REGULARIZATION * np.sqrt(
                squared_norms * program.response_sum_squares / p
            )
        self.max_regularization = REGULARIZATION * squared_norms

        # The gaps at which a penalized term's rows, or a constrained term's lam, are rounding error.
        self.min_gaps = []
        for rows, lam, radius in zip(self.row_slices, hyperparameters.lam, hyperparameters.radius):
            row_norms = np.sqrt(squared_norms[rows])
            scale = lam * row_norms.min() if radius is None else radius / row_norms.max()
            self.min_gaps.append(program.gap_tolerance * np.sqrt(program.response_sum_squares) * scale)

    def _initialize_centered(self) -> None:
        """Start at b = 0 and u = 0."""
        row_counts = self.program.row_counts
        mu_fraction = 1.0
        if self.program.differences and self.program.inequality_count:
            mu_fraction = 30.0  # duals that start too small grow in short steps
        elif self.constrained_terms and not self.program.differences:
            mu_fraction = 0.01  # the lam of a radius decreases slowly
        mu = (
            mu_fraction
            * self.program.response_sum_squares
            / (2 * self.term_row_count + self.program.inequality_count)
        )
        self.lam = np.array(
            [
                lam if radius is None else mu * (2 * row_count + 1) / radius
                for lam, radius, row_count in zip(*self.program.hyperparameters, row_counts)
            ]
        )
        row_lam = np.repeat(self.lam, row_counts)
        inequality_duals = mu / np.maximum(np.abs(self.inequality_limits), self.typical_slacks)
        self.s = np.concatenate([row_lam, row_lam, self.lam[self.constrained_terms], inequality_duals])
        self.z = mu / self.s
        self.duals = np.zeros(self.program.D.shape[0])
        self.duals[self.inequality_rows] = inequality_duals

    def _initialize_warm(self, start: WarmStart) -> bool:
        """Move `start` into the interior in proportion to its error. Return False if it is too inaccurate."""
        hyperparameters = self.program.hyperparameters
        row_counts = self.program.row_counts
        norms = np.array([np.abs(start.rows[rows]).sum() for rows in self.row_slices])
        new_values = np.array([lam or radius for lam, radius in zip(*hyperparameters)])
        old_values = np.where([lam is None for lam in hyperparameters.lam], norms, start.lam)
        relative_changes = 1 - np.minimum(new_values, old_values) / np.maximum(new_values, old_values)
        error = max(start.error, relative_changes.max(initial=0) ** 2)
        if error > MAX_WARM_START_ERROR or not all(0 < lam < np.inf for lam in start.lam):
            return False
        self.lam = np.array([lam or start_lam for lam, start_lam in zip(hyperparameters.lam, start.lam)])
        row_lam = np.repeat(self.lam, row_counts)
        multipliers = self.lam[self.constrained_terms]
        mu = error * max(10 * self.lam @ norms, 1e-3 * self.program.response_sum_squares) / len(start.rows)
        term_rows = start.rows[: self.term_row_count]
        self.duals = start.duals.copy()
        u = self.duals[: self.term_row_count]
        u[:] = (1 - error) * row_lam * np.clip(u / np.repeat(start.lam, row_counts), -1, 1)
        slacks = np.maximum(self.inequality_limits - start.rows[self.inequality_rows], 0)
        self.duals[self.inequality_rows] += mu / (slacks + error * self.typical_slacks)
        self.s = np.concatenate([row_lam - u, row_lam + u, multipliers, self.duals[self.inequality_rows]])
        self.z = (
            np.concatenate([term_rows, -term_rows, np.zeros(len(multipliers)), slacks]).clip(0) + mu / self.s
        )
        return True

    def split_vector(self, vector: Array) -> tuple[Array, Array, Array]:
        """Return views of the terms' three segments of a vector that has the layout of `z` and `s`."""
        row_count = self.term_row_count
        radius_entries = slice(2 * row_count, self.inequality_entries.start)
        return vector[:row_count], vector[row_count : 2 * row_count], vector[radius_entries]

    def stack_rows(self, term_values: Array, vector: Array, equality_value: float = 0.0) -> Array:
        """Return a value for each row of D. Those of the inequalities are their entries of `vector`."""
        if len(term_values) == len(self.duals):
            return term_values
        equality_count = len(self.duals) - self.inequality_rows.stop
        return np.concatenate(
            [term_values, vector[self.inequality_entries], np.full(equality_count, equality_value)]
        )

    def compute_regularization(self) -> Array:
        """Return the shift of the dual diagonal. With dependent rows, it increases as the duals decrease."""
        if self.regularization_floor is None:
            return self.regularization
        s_plus, s_minus, _ = self.split_vector(self.s)
        dual_scales = self.stack_rows((s_plus + s_minus) / 2, self.s, np.inf)
        return self.regularization + np.minimum(
            self.regularization_floor / dual_scales, self.max_regularization
        )

    def run_iteration(self) -> bool:
        """Take one predictor-corrector step. Return whether to continue."""
        z = self.z
        s = self.s
        system = _NewtonSystem(self)
        predictor = system.compute_direction(-z)
        indicators = -predictor.s / s  # those of z are 1 - indicators
        inverse_step_length = max(indicators.max(), 1 - indicators.min(), 1.0)
        if not np.isfinite(inverse_step_length):
            return False
        self.indicators = indicators
        step_length = 1 / inverse_step_length
        gap = z @ s
        if self.residual_fraction < FEASIBILITY_TOLERANCE and self._check_convergence(gap, step_length):
            self._take_step(predictor, step_length)
            return False

        second_order = predictor.z * predictor.s
        mu = (1 - step_length + step_length**2 * second_order.sum() / gap) ** 3 * gap / len(z)
        if (
            self.program.differences
        ):  # where a knot moves, the predictor is short and its error term is unreliable
            second_order *= min(step_length / MIN_RELIABLE_STEP_LENGTH, 1.0) ** 2
        corrector = system.compute_direction((mu - second_order) / s - z)
        inverse_step_length = -min((corrector.z / z).min(), (corrector.s / s).min())
        if not inverse_step_length < MAX_INVERSE_STEP_LENGTH:
            return False
        self._take_step(corrector, FRACTION_TO_BOUNDARY / max(inverse_step_length, FRACTION_TO_BOUNDARY))
        return True

    def _check_convergence(self, gap: float, step_length: float) -> bool:
        """Test the gap. If every indicator is near 0 or 1, a larger gap suffices."""
        is_identified = (
            step_length > MIN_IDENTIFYING_STEP_LENGTH
            and np.abs(self.indicators - 0.5).min() > MIN_INDICATOR_MARGIN
        )
        tolerance = IDENTIFIED_GAP_TOLERANCE if is_identified else self.program.gap_tolerance
        return self._is_gap_within(gap, tolerance)

    def _is_gap_within(self, gap: float, tolerance: float) -> bool:
        z_plus, z_minus, _ = self.split_vector(self.z)
        self.lam[self.constrained_terms] = self.split_vector(self.s)[2]
        if self.program.inequality_count and gap > tolerance * self.program.response_sum_squares:
            return False
        return all(
            gap <= tolerance * lam * (z_plus[rows].sum() + z_minus[rows].sum()) + min_gap
            for rows, lam, min_gap in zip(self.row_slices, self.lam, self.min_gaps)
        )

    def _compute_primal_residual(self) -> Array:
        program = self.program
        z_plus, z_minus, _ = self.split_vector(self.z)
        residual = self.matvec(self.coef)
        residual[: self.term_row_count] -= program.offsets
        residual[self.term_row_count :] -= program.limits
        residual += self.stack_rows(z_minus - z_plus, self.z)  # last, because z can be far below the limits
        residual[self.stiff_rows] -= program.inverse_stiffness * self.duals[self.stiff_rows]
        return residual

    def _take_step(self, direction: _Direction, step_length: float) -> None:
        # Near the solution, differences of b are mostly rounding error, so the residual is updated instead.
        is_updated = self.program.differences is not None and (
            self.z @ self.s < MAX_UPDATED_RESIDUAL_GAP * self.program.response_sum_squares
        )
        if is_updated:
            residual_change = self.compute_regularization() * direction.duals - self.primal_residual
            residual_change[self.stiff_rows] -= (
                self.program.inverse_stiffness * direction.duals[self.stiff_rows]
            )
            self.primal_residual += step_length * residual_change
        for values, change in zip((self.coef, self.duals, self.z, self.s), direction):
            values += step_length * change
        if not is_updated:
            self.primal_residual = self._compute_primal_residual()
        self.residual_fraction *= 1 - step_length

    def extract_solution(self) -> L1Solution:
        is_accurate = self._is_gap_within(self.z @ self.s, ACCURATE_GAP_TOLERANCE)
        plus_indicators, minus_indicators, radius_indicators = self.split_vector(self.indicators)
        is_radius_active = radius_indicators < MAX_ACTIVE_RADIUS_INDICATOR
        self.lam[self.constrained_terms] = np.where(is_radius_active, self.split_vector(self.s)[2], 0.0)
        penalized_mask = np.repeat(self.lam > 0, self.program.row_counts)
        zero_mask = np.maximum(plus_indicators, minus_indicators) < MAX_ACTIVE_ROW_INDICATOR
        is_at_limit = self.indicators < MAX_ACTIVE_INEQUALITY_INDICATOR
        active_mask = self.stack_rows(penalized_mask & zero_mask, is_at_limit, True)
        if self.program.differences:
            is_homogeneous = np.append(penalized_mask & (self.program.offsets == 0), self.program.limits == 0)
            is_homogeneous[self.stiff_rows] = False
            zero_mask = self.program.differences.find_implied_zeros(active_mask & is_homogeneous)
            active_mask |= zero_mask & is_homogeneous
        duals = self.duals * self.stack_rows(penalized_mask, is_at_limit, True)
        return L1Solution(self.coef, self.lam, active_mask, duals, is_accurate)


class _NewtonSystem:
    """The KKT conditions, linearized and factorized at an iterate.

    With R = z/s, complementarity gives dz = target - R ds, and ds± = dlam ∓ du. So the rows of D satisfy
    D db - (R₊ + R₋) du = -(g + (R₊ - R₋) dlam), and each radius adds one equation for its dlam.
    An inequality has ds = du, and so a'db - R du = -g.
    """

    def __init__(self, iterate: _PrimalDualIterate) -> None:
        self.iterate = iterate
        program = iterate.program
        self.ratios = iterate.z / iterate.s
        R_plus, R_minus, R_slack = iterate.split_vector(self.ratios)
        z_plus, z_minus, slack = iterate.split_vector(iterate.z)
        regularization = iterate.compute_regularization()
        dual_diagonal = iterate.stack_rows(R_plus + R_minus, self.ratios) + regularization
        self.solve_kkt = iterate.kkt_solver.factorize(dual_diagonal)
        self.dual_residual = program.c - program.H.matvec(iterate.coef) - iterate.rmatvec(iterate.duals)
        term_row_count = iterate.term_row_count
        self.constrained_slices = [iterate.row_slices[k] for k in iterate.constrained_terms]
        if not self.constrained_slices:
            return

        radii = [program.hyperparameters.radius[k] for k in iterate.constrained_terms]
        self.radius_residual = self._sum_by_term(z_plus + z_minus) + slack - radii
        self.ratio_difference = R_plus - R_minus
        regularization = regularization[:term_row_count]
        term_diagonal = dual_diagonal[:term_row_count]
        self.sensitivities = []  # (db, du, ds₊, ds₋) for a unit dlam of each constrained term
        coupling = []
        for rows in self.constrained_slices:
            r = np.zeros(len(program.c))
            g = np.zeros(len(dual_diagonal))
            g[rows] = self.ratio_difference[rows]
            if isinstance(self.solve_kkt, RiccatiFactorization):
                db, du, row_changes = self.solve_kkt.solve_with_rows(r, g)
            else:
                db, du = self.solve_kkt(r, g)
                row_changes = iterate.matvec(db)
            row_changes = row_changes[:term_row_count]
            ds_plus = -du[:term_row_count]
            ds_minus = -ds_plus
            if program.differences:  # 1 ∓ du, without cancellation
                ds_plus[rows] = ((2 * R_minus + regularization - row_changes) / term_diagonal)[rows]
                ds_minus[rows] = ((2 * R_plus + regularization + row_changes) / term_diagonal)[rows]
            else:
                ds_plus[rows] += 1
                ds_minus[rows] += 1
            self.sensitivities.append((db, du, ds_plus, ds_minus))
            coupling.append(self._sum_by_term(self.ratio_difference / term_diagonal * row_changes))
        # R₊ + R₋ - (R₊ - R₋)² / dual_diagonal, written without cancellation.
        row_diagonal = (4 * R_plus * R_minus + regularization * (R_plus + R_minus)) / term_diagonal
        self.schur_complement = np.diag(self._sum_by_term(row_diagonal) + R_slack) - coupling

    def _sum_by_term(self, values: Array) -> Array:
        return np.array([values[rows].sum() for rows in self.constrained_slices])

    def compute_direction(self, target: Array) -> _Direction:
        iterate = self.iterate
        target_plus, target_minus, target_slack = iterate.split_vector(target)
        g = iterate.primal_residual + iterate.stack_rows(target_minus - target_plus, target)
        db, du = self.solve_kkt(self.dual_residual, g)
        term_du = du[: iterate.term_row_count]  # a view
        ds = np.zeros(len(target))
        ds_plus, ds_minus, dlam = iterate.split_vector(ds)
        ds_plus -= term_du
        ds_minus += term_du
        if self.constrained_slices:
            row_excess = self.ratio_difference * term_du + target_plus + target_minus
            excess = self._sum_by_term(row_excess) + target_slack + self.radius_residual
            schur = self.schur_complement
            dlam[:] = excess / schur[0] if len(schur) == 1 else np.linalg.solve(schur, excess)
            for lam_change, sensitivities in zip(dlam, self.sensitivities):
                for values, sensitivity in zip((db, du, ds_plus, ds_minus), sensitivities):
                    values += lam_change * sensitivity
        ds[iterate.inequality_entries] = du[iterate.inequality_rows]
        return _Direction(db, du, target - self.ratios * ds, ds)
