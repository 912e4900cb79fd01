"""The proximal method of multipliers, for groups on a D whose rows can be dependent.

In isotropic total variation the norms of the optimal groups take every scale down to rounding, and many zero
groups have duals of norm lam. An active-set method then has no face to identify, and the subgradient v / |v|
of a small group is rounding error. This method keeps the duals u as unknowns and selects the face last.

With v = D b, a center c and a penalty parameter sigma, each subproblem is the strongly convex equation

    gradient Q(b) + D'u = 0,    u = projection of w = c + sigma v onto {|u_g| <= lam}.

Then c becomes u, and sigma grows. The KKT conditions hold for the rows v - (u - c) / sigma, so the iteration
ends when (u - c) / sigma is below the rounding error of D b. (Rockafellar, Math. Oper. Res. 1, 1976.)

A subproblem is solved by semismooth Newton steps on max(1, |w| / lam) u = w. Outside the ball that gives

    du = sigma lam / |w| (I - (p e' + e p') / 2) D db,    e = w / |w|,    p = (last estimate of u) / lam,

which, unlike the primal Hessian (p = e), stays accurate when a step rotates a small group.
(Hintermueller and Stadler, SIAM J. Sci. Comput. 28, 2006.)

For a bounded term, an outer Newton iteration sets lam so that P(v - (u - c) / sigma) equals the radius.
A linear constraint has u = w - sigma clip(w / sigma), and a squared term u = 2 lam v.

v is accumulated from the steps. Recomputed from b, its rounding error would be multiplied by sigma.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from l1forms.errors import SolveError
from l1forms.linalg.basis import SubsetBasis
from l1forms.linalg.factorization import Factorization, replace_zeros
from l1forms.optimality.complementarity import solve_complementarity
from l1forms.problem.constraints import Constraints
from l1forms.problem.least_squares import QuadraticModel
from l1forms.problem.penalties import GroupPenalty, StructuredPenalty
from l1forms.problem.problem import Candidate, Hyperparameters, Iterate, Problem
from l1forms.problem.tolerances import (
    ACCEPTABLE_TOLERANCE,
    MAX_RELATIVE_ALLOWANCE,
    TARGET_TOLERANCE,
    Tolerance,
    compute_error_ratio,
)
from l1forms.utils.arrays import EPS
from l1forms.utils.typing import Array, Matrix

MAX_SIGMA = 1e13  # relative to the curvature of the loss, which the Newton matrix must still resolve
MAX_INITIAL_SIGMA = 1e6
SIGMA_GROWTH = 10.0
MAX_SUBPROBLEMS = 100
MAX_LAM_UPDATES = 40
MIN_LAM_RATIO = 1e-3  # of consecutive values: at lam = 0 the minimizer need not be unique
SMALL_LAM_FRACTION = 1e-8  # relative to the lam at which a term's gradient has the size of the loss's
TIE_BREAKING_TOLERANCE = ACCEPTABLE_TOLERANCE._replace(data=SMALL_LAM_FRACTION)
MAX_NEWTON_STEPS = 80
MAX_NONMONOTONE_STEPS = 15
MAX_LINE_SEARCH_STEPS = 40
# Bounds on the directional derivative at the end of a step, relative to its magnitude at the start.
NONMONOTONE_OVERSHOOT = 10.0
MONOTONE_OVERSHOOT = 0.5
SUBPROBLEM_TOLERANCE = 1e-2  # relative to the change of the duals
ROW_TOLERANCE = 4 * EPS  # of an entry of D b
MAX_FINAL_ROW_ERROR = 4.0  # in row tolerances, once sigma cannot grow and convergence may be sublinear
MAX_ROW_DRIFT = 4.0  # of the accumulated v from D b, in row tolerances
MIN_RELATIVE_SCALE = 1 / 16  # of b, to its reference scale: the rounding of y remains where b is 0


class _Linearization(NamedTuple):
    """A penalty's value, which changes by subgradient' dv - lam_sensitivity dlam."""

    value: float
    subgradient: Array
    lam_sensitivity: float


class _Block[Source: StructuredPenalty | Constraints](ABC):
    """The rows of one penalty, or of the constraints, with their duals."""

    def __init__(self, source: Source, lam: float, quadratic: QuadraticModel, coef: Array) -> None:
        self.source = source
        self.operator = source.operator
        self.lam = lam
        self.unit_sigma = 1 / source.compute_group_norms(
            self.operator.matrix.power(2) @ replace_zeros(quadratic.design.column_norms) ** -2.0
        )
        self.sigma = self.unit_sigma
        self.rows = self.operator.matvec(coef)
        self.center = np.zeros(len(self.rows))
        self._offset = np.zeros(len(self.rows))  # `rows` approximates D b - offset

    @abstractmethod
    def compute_duals(self, rows: Array) -> Array:
        """Return u for v = `rows`."""

    @abstractmethod
    def factor_jacobian(self, dual_estimate: Array) -> Matrix:
        """Return a sparse C with du = C'C dv."""

    @abstractmethod
    def select_face(self, tolerance: Array) -> tuple[Array, Array]:
        """Return the active mask and the subgradient. A row within `tolerance` of its kink is active."""

    def compute_row_errors(self) -> Array:
        """Return the change in v after which the current duals satisfy complementarity."""
        return (self.compute_duals(self.rows) - self.center) / self.sigma

    def reset_drifted_rows(self, coef: Array, tolerance: Array) -> bool:
        """Recompute v if it is further than `tolerance` from D b, and return whether it was."""
        rows = self.operator.matvec(coef) - self._offset
        has_drifted = compute_error_ratio(rows - self.rows, tolerance) > 1
        if has_drifted:
            self.rows = rows
        return has_drifted

    def update_center(self) -> None:
        self.center = self.compute_duals(self.rows)


class _NormBlock(_Block[StructuredPenalty]):
    """A sum of Euclidean norms. An L1 term has groups of one row, and lam = inf fixes all rows at zero."""

    def __init__(self, source: StructuredPenalty, lam: float, quadratic: QuadraticModel, coef: Array) -> None:
        super().__init__(source, lam, quadratic, coef)
        sizes = source.group_sizes if isinstance(source, GroupPenalty) else np.ones(len(self.rows), int)
        self.groups = GroupPenalty(source.operator, group_sizes=sizes)

    def compute_duals(self, rows: Array) -> Array:
        return self.groups.project_duals(self.center + self.sigma * rows, self.lam, rows)

    def _compute_shrunk_rows(self) -> tuple[Array, Array]:
        """Return the norms and the directions of v - (u - c) / sigma, both 0 inside the ball."""
        shifted = self.center + self.sigma * self.rows
        norms = np.maximum(self.groups.compute_group_norms(shifted) - self.lam, 0) / self.sigma
        return norms, self.groups.compute_subgradient(shifted) * (norms > 0)

    def factor_jacobian(self, dual_estimate: Array) -> Matrix:
        """Use I - (p e' + e p') / 2 = I - m m' + h h', with m = (p + e) / 2 and h = (p - e) / 2."""
        groups = self.groups
        if self.lam == 0:
            return sp.csr_array((0, len(self.rows)))
        if self.lam == np.inf:
            return sp.diags_array(np.sqrt(self.sigma), format="csr")
        norms, direction = self._compute_shrunk_rows()
        estimate = groups.project_duals(dual_estimate / self.lam, 1.0, direction) * (norms > 0)
        scale = np.sqrt(self.sigma * self.lam / (self.lam + self.sigma * norms))
        mean = (estimate + direction) / 2
        contraction = 1 / (1 + np.sqrt(np.maximum(1 - groups.compute_group_products(mean, mean), 0)))
        factor = sp.diags_array(scale) - groups.build_radial_matrix(
            scale * contraction * mean
        ).T @ groups.build_radial_matrix(mean)
        return sp.vstack(
            [factor, groups.build_radial_matrix(scale * (estimate - direction) / 2)], format="csr"
        )

    def select_face(self, tolerance: Array) -> tuple[Array, Array]:
        norms, direction = self._compute_shrunk_rows()
        active_mask = norms <= tolerance
        return active_mask, direction * ~active_mask

    def linearize_penalty(self) -> _Linearization:
        norms, direction = self._compute_shrunk_rows()
        starts = self.groups.group_starts
        sensitivity = ((norms > 0) / self.sigma)[starts].sum()
        if not sensitivity:  # extrapolate from the lam at which the first group becomes non-zero
            margins = (
                self.groups.compute_group_norms(self.center + self.sigma * self.rows) - self.lam
            ) / self.sigma
            first = margins.argmax()
            return _Linearization(margins[first], direction, 1 / self.sigma[first])
        return _Linearization(norms[starts].sum(), direction, sensitivity)


class _SquaredBlock(_Block[StructuredPenalty]):
    """A squared term, whose duals are its gradient."""

    def compute_duals(self, rows: Array) -> Array:
        return 2 * self.lam * rows

    def factor_jacobian(self, dual_estimate: Array) -> Matrix:
        return np.sqrt(2 * self.lam) * sp.eye_array(len(self.rows), format="csr")

    def select_face(self, tolerance: Array) -> tuple[Array, Array]:
        return np.zeros(len(self.rows), bool), 2 * self.rows

    def compute_row_errors(self) -> Array:
        return np.zeros(len(self.rows))

    def linearize_penalty(self) -> _Linearization:
        return _Linearization(self.source.compute_value(self.rows), 2 * self.rows, 0.0)


class _ConstraintBlock(_Block[Constraints]):
    """Linear constraints. `rows` is measured from the nearer limit, so that it is accurate there."""

    def __init__(self, source: Constraints, quadratic: QuadraticModel, coef: Array) -> None:
        super().__init__(source, 0.0, quadratic, coef)
        self._update_offset()

    def _update_offset(self) -> None:
        offset = self.source.get_active_bounds(self.source.get_bound_side(self.rows + self._offset))
        self.rows = self.rows + (self._offset - offset)
        self._offset = offset

    def update_center(self) -> None:
        super().update_center()
        self._update_offset()

    def compute_duals(self, rows: Array) -> Array:
        above = self.center + self.sigma * (rows - (self.source.upper - self._offset))
        below = self.center + self.sigma * (rows - (self.source.lower - self._offset))
        return np.maximum(above, 0) + np.minimum(below, 0)

    def factor_jacobian(self, dual_estimate: Array) -> Matrix:
        active_mask, _ = self.select_face(np.zeros(len(self.rows)))
        return sp.diags_array(np.sqrt(self.sigma) * active_mask, format="csr")

    def select_face(self, tolerance: Array) -> tuple[Array, Array]:
        shifted = self.rows + self.center / self.sigma
        side = self.source.get_bound_side(shifted + self._offset)
        active_mask = side * (self.source.get_active_bounds(side) - self._offset - shifted) <= tolerance
        return active_mask, side * active_mask


def _compute_min_lams(scales: Array, was_zero: Array) -> Array:
    """Return the values below which lam is set to 0. They are lower once lam = 0 has been tried."""
    return scales * np.where(was_zero, TARGET_TOLERANCE.data, MIN_LAM_RATIO * SMALL_LAM_FRACTION)


def _safeguard_multipliers(lams: Array, proposed: Array, scales: Array, was_zero: Array) -> Array:
    """Return `proposed`, adjusted for a loss whose minimizer is not unique.

    There b follows the penalty as lam falls to 0, so lam is reduced in stages. It skips the values at which
    the penalty's gradient is rounding error, where the Newton matrix would be singular.
    """
    small_lams = SMALL_LAM_FRACTION * scales
    can_vanish = (lams < small_lams) & ~was_zero
    proposed = np.where(proposed < MIN_LAM_RATIO * lams, MIN_LAM_RATIO * lams * ~can_vanish, proposed)
    proposed = np.where((lams == 0) & (proposed > 0), np.maximum(proposed, small_lams), proposed)
    return proposed * (proposed > _compute_min_lams(scales, was_zero))


def has_coupled_groups(problem: Problem, hyperparameters: Hyperparameters) -> bool:
    """Return whether a group term on dependent rows has a positive lam or radius."""
    return any(
        isinstance(penalty, GroupPenalty) and bool(lam or radius) and penalty.is_coupled
        for penalty, lam, radius in zip(problem.penalties, hyperparameters.lam, hyperparameters.radius)
    )


class ProximalSolver:
    """The iteration for one problem, started at `candidate`."""

    def __init__(self, problem: Problem, hyperparameters: Hyperparameters, candidate: Candidate) -> None:
        self._problem = problem
        self._quadratic = problem.quadratic
        self._coef = candidate.coef
        self._sigma = 1.0
        self._was_feasible = False
        self._factorization: Factorization | None = None
        self._blocks: list[_NormBlock | _SquaredBlock | _ConstraintBlock] = []
        self._bounds: list[tuple[_NormBlock | _SquaredBlock, float]] = []
        for penalty, lam, radius, candidate_lam in zip(
            problem.penalties, hyperparameters.lam, hyperparameters.radius, candidate.lam
        ):
            if radius == 0:
                lam = np.inf
            elif lam is None:
                lam = float(candidate_lam) if 0 < candidate_lam < np.inf else 0.0
            block_type = _NormBlock if penalty.has_kink or radius == 0 else _SquaredBlock
            block = block_type(penalty, lam, problem.quadratic, candidate.coef)
            self._blocks.append(block)
            if radius:
                self._bounds.append((block, radius))
        if problem.constraints is not None:
            self._blocks.append(_ConstraintBlock(problem.constraints, problem.quadratic, candidate.coef))
        for index, duals in enumerate(candidate.duals or []):
            self._blocks[index].center = duals

    def solve_problem(self) -> Iterate:
        """Return an iterate that satisfies the KKT conditions to rounding, or raise SolveError."""
        self._sigma = self._choose_initial_sigma()
        for _ in range(MAX_SUBPROBLEMS):
            for block in self._blocks:
                block.sigma = self._sigma * block.unit_sigma
            self._solve_subproblem()
            if self._bounds:
                self._find_multipliers()
            is_converged = self._are_rows_converged()
            iterate = self._build_iterate()
            for block, tolerance in zip(self._blocks, self._compute_row_tolerances()):
                block.update_center()
                is_converged &= not block.reset_drifted_rows(self._coef, MAX_ROW_DRIFT * tolerance)
            if is_converged:
                return iterate
            self._sigma = min(SIGMA_GROWTH * self._sigma, MAX_SIGMA)
        raise SolveError(f"The method of multipliers did not converge in {MAX_SUBPROBLEMS} subproblems.")

    def _choose_initial_sigma(self) -> float:
        """Return a sigma for which the error of the candidate moves w by a fraction of the duals' size."""
        duals = self._compute_duals()
        error = self._measure_gradient(self._compute_gradient(duals)) + self._measure_dual_change(duals)
        size = self._measure_gradient(self._problem.sum_abs_adjoints([np.abs(u) for u in duals]))
        return float(np.clip(SUBPROBLEM_TOLERANCE * size / error, 1, MAX_INITIAL_SIGMA)) if error else 1.0

    def _compute_duals(self) -> list[Array]:
        return [block.compute_duals(block.rows) for block in self._blocks]

    def _compute_gradient(self, duals: list[Array]) -> Array:
        return self._problem.add_adjoints(duals, self._quadratic.compute_gradient(self._coef))

    def _measure_gradient(self, gradient: Array) -> float:
        return float(np.linalg.norm(gradient / replace_zeros(self._quadratic.design.column_norms)))

    def _measure_dual_change(self, duals: list[Array]) -> float:
        changes = [np.abs(u - block.center) for u, block in zip(duals, self._blocks)]
        return self._measure_gradient(self._problem.sum_abs_adjoints(changes))

    def _compute_row_tolerances(self) -> list[Array]:
        coef_scale = (
            self._quadratic.compute_coefficient_scale(self._coef)
            + MIN_RELATIVE_SCALE * self._quadratic.reference_scale
        )
        return [
            ROW_TOLERANCE * block.source.compute_group_norms(block.operator.abs_matvec(coef_scale))
            for block in self._blocks
        ]

    def _are_rows_converged(self) -> bool:
        tolerances = self._compute_row_tolerances()
        max_error = MAX_FINAL_ROW_ERROR if self._sigma == MAX_SIGMA else 1.0
        return all(
            compute_error_ratio(block.compute_row_errors(), tolerance) <= max_error
            for block, tolerance in zip(self._blocks, tolerances)
        )

    def _is_within_subproblem_tolerance(self, gradient: Array, duals: list[Array]) -> bool:
        """Return whether `gradient` is small enough for a subproblem that is not the last."""
        tolerance = SUBPROBLEM_TOLERANCE * self._measure_dual_change(duals)
        return self._measure_gradient(gradient) <= tolerance and not self._are_rows_converged()

    def _measure_stationarity(self, gradient: Array, duals: list[Array], tolerance: Tolerance) -> float:
        data_size = replace_zeros(self._quadratic.compute_gradient_scale(self._coef))
        dual_size = self._problem.sum_abs_adjoints(
            [block.source.compute_group_norms(u) for block, u in zip(self._blocks, duals)]
        )
        return compute_error_ratio(gradient, tolerance.data * data_size + tolerance.penalty * dual_size)

    def _solve_subproblem(self, estimates: list[Array] | None = None, min_steps: int = 0) -> None:
        """Solve the subproblem at fixed lam. The dual `estimates` default to the centers."""
        estimates = estimates or [block.center for block in self._blocks]
        previous_error = np.inf
        for step_count in range(MAX_NEWTON_STEPS):
            duals = self._compute_duals()
            gradient = self._compute_gradient(duals)
            error = self._measure_stationarity(gradient, duals, TARGET_TOLERANCE)
            if not np.isfinite(error):
                break
            is_stalled = error > previous_error / 2
            is_stationary = (
                self._measure_stationarity(gradient, duals, ACCEPTABLE_TOLERANCE) <= 1
                if is_stalled
                else error <= 1
            )
            if step_count >= min_steps and (
                is_stationary or self._is_within_subproblem_tolerance(gradient, duals)
            ):
                return
            previous_error = error
            overshoot = NONMONOTONE_OVERSHOOT if step_count < MAX_NONMONOTONE_STEPS else MONOTONE_OVERSHOOT
            estimates = self._take_newton_step(gradient, duals, estimates, overshoot)
        raise SolveError("Newton's method did not converge in a subproblem of the method of multipliers.")

    def _factorize_hessian(self, estimates: list[Array]) -> tuple[Factorization, list[Matrix]]:
        """Return the Newton matrix's factorization, and the factor of each block's Jacobian."""
        factors = [block.factor_jacobian(estimate) for block, estimate in zip(self._blocks, estimates)]
        curvature = sp.vstack([C @ block.operator.matrix for C, block in zip(factors, self._blocks)], "csr")
        self._factorization = self._quadratic.factorize_hessian(
            SubsetBasis(np.arange(self._quadratic.design.p), self._quadratic.design.p), curvature
        )
        return self._factorization, factors

    def _take_newton_step(
        self, gradient: Array, duals: list[Array], estimates: list[Array], overshoot: float
    ) -> list[Array]:
        """Update b and v, and return the new dual estimates.

        The line search uses derivatives only: differences of the objective would be rounding error.
        """
        factorization, factors = self._factorize_hessian(estimates)
        step = -factorization.solve(gradient)
        row_steps = [block.operator.matvec(step) for block in self._blocks]
        initial_derivative = gradient @ step
        fitted_step = self._quadratic.compute_fitted(step)
        loss_curvature = fitted_step @ self._quadratic.design.apply_weights(fitted_step)
        step_length = 1.0
        for _ in range(MAX_LINE_SEARCH_STEPS):
            derivative = initial_derivative + step_length * loss_curvature
            for block, row_step, u in zip(self._blocks, row_steps, duals):
                derivative += row_step @ (block.compute_duals(block.rows + step_length * row_step) - u)
            if derivative <= overshoot * abs(initial_derivative):
                break
            step_length /= 2
        self._coef = self._coef + step_length * step
        for block, row_step in zip(self._blocks, row_steps):
            block.rows = block.rows + step_length * row_step
        return [u + C.T @ (C @ row_step) for u, C, row_step in zip(duals, factors, row_steps)]

    def _find_multipliers(self) -> None:
        """Adjust lam until each bounded term meets its radius, or is within it at lam = 0."""
        blocks = [block for block, _ in self._bounds]
        radii = np.array([radius for _, radius in self._bounds])
        previous_change = np.zeros(len(blocks))
        was_zero = np.zeros(len(blocks), bool)
        for _ in range(MAX_LAM_UPDATES):
            duals = self._compute_duals()
            lams = np.array([block.lam for block in blocks])
            models = [block.linearize_penalty() for block in blocks]
            slacks = radii - [model.value for model in models]
            tolerances = self._compute_radius_tolerances(models, TARGET_TOLERANCE)
            self._was_feasible |= bool((slacks >= -tolerances).all())
            is_inactive = (lams == 0) & (slacks >= -self._compute_inactive_tolerances(models))
            was_zero |= lams == 0
            scales = self._compute_lam_scales(models)
            is_active = (np.abs(slacks) <= tolerances) & (lams > _compute_min_lams(scales, was_zero))
            if (is_inactive | is_active).all():
                return
            gradients = np.array(
                [block.operator.rmatvec(model.subgradient) for block, model in zip(blocks, models)]
            )
            factorization = self._factorization or self._factorize_hessian(duals)[0]
            responses = np.array([factorization.solve(gradient) for gradient in gradients])
            jacobian = gradients @ responses.T + np.diag([model.lam_sensitivity for model in models])
            predicted_slacks = slacks + responses @ self._compute_gradient(duals)
            change = solve_complementarity(
                jacobian + np.finfo(float).tiny, predicted_slacks, lams, tolerances
            )
            if self._is_within_subproblem_tolerance(np.abs(change) @ np.abs(gradients), duals):
                return
            if change @ previous_change < 0:  # bisect if the iteration oscillates
                change *= min(1, np.linalg.norm(previous_change) / np.linalg.norm(change) / 2)
            new_lams = _safeguard_multipliers(lams, lams + change, scales, was_zero)
            previous_change = (new_lams - lams) * (new_lams > 0)
            for block, lam in zip(blocks, new_lams):
                block.lam = float(lam)
            self._solve_subproblem(duals, min_steps=1)
        raise SolveError(f"The multipliers of the radii did not converge in {MAX_LAM_UPDATES} updates.")

    def _compute_inactive_tolerances(self, models: list[_Linearization]) -> Array:
        """Return how far each term may exceed its radius at lam = 0.

        If lam has decreased to 0 and the minimizer is not unique, b only approximates the minimizer of least
        norm. The tie-breaking step then computes that one, and the certificate tests it against the radius.
        """
        is_approximate = (
            self._was_feasible and self._factorization is not None and self._factorization.is_singular()
        )
        return self._compute_radius_tolerances(
            models, TIE_BREAKING_TOLERANCE if is_approximate else ACCEPTABLE_TOLERANCE
        )

    def _compute_lam_scales(self, models: list[_Linearization]) -> Array:
        """Return, for each bounded term, the lam at which its gradient has the size of the loss's."""
        data_size = self._measure_gradient(self._quadratic.compute_gradient_scale(self._coef))
        sizes = [
            self._measure_gradient(block.operator.abs_rmatvec(np.abs(model.subgradient)))
            for (block, _), model in zip(self._bounds, models)
        ]
        return np.array([data_size / size if size else 0.0 for size in sizes])

    def _compute_radius_tolerances(self, models: list[_Linearization], tolerance: Tolerance) -> Array:
        tolerances = []
        for (block, radius), model in zip(self._bounds, models):
            term_sum = np.abs(model.subgradient) @ block.operator.abs_matvec(np.abs(self._coef))
            error_bound = tolerance.data * radius + tolerance.penalty * term_sum
            tolerances.append(min(error_bound, MAX_RELATIVE_ALLOWANCE / 10 * radius))
        return np.array(tolerances)

    def _build_iterate(self) -> Iterate:
        iterate = Iterate(self._coef, [], [], [], [])
        for block, tolerance, duals in zip(
            self._blocks, self._compute_row_tolerances(), self._compute_duals()
        ):
            active_mask, subgradient = block.select_face(tolerance)
            iterate.lam.append(block.lam)
            iterate.active_masks.append(active_mask)
            iterate.subgradients.append(subgradient)
            iterate.duals.append(duals * active_mask)
        return iterate
