"""Newton's method on one face, b = origin + N z.

With H the Hessian in z, g the gradient of Q + sum lam P, and G those of the constrained norms, a step is

    H dz + G dlam = -g,    G' dz <= radius - P,    lam + dlam >= 0,    one of each pair with equality.

For L1 terms the first step is exact, and any later ones only remove rounding errors.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from l1forms.errors import SolveError
from l1forms.linalg.basis import Basis, RunBasis
from l1forms.linalg.factorization import NULL_SPACE_CURVATURE, Factorization, replace_zeros
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.linalg.stacked import restrict_rows
from l1forms.optimality.complementarity import solve_complementarity
from l1forms.optimality.null_conditions import NullConditions, find_null_directions, linearize_null_conditions
from l1forms.problem.constraints import Constraints
from l1forms.problem.penalties import GroupPenalty
from l1forms.problem.problem import Hyperparameters, Iterate, Problem
from l1forms.problem.tolerances import (
    ACCEPTABLE_TOLERANCE,
    ROW_TOLERANCE,
    TARGET_TOLERANCE,
    ErrorBounds,
    Tolerance,
    compute_error_ratio,
)
from l1forms.utils.arrays import EPS
from l1forms.utils.typing import Array, Matrix

MAX_NEWTON_STEPS = 60
MAX_LINEAR_STEPS = 6  # after which a stalled iteration on a regular linear system ends
MAX_STALE_HESSIAN_ERROR = 1e4  # in allowances; above it a curved Hessian is factorized at each step
MIN_RELATIVE_STEP = 1e-14  # of z, below which a step is rounding error
MAX_LOCAL_STEP = 1e-3  # likewise; after a longer one, a curved term has another Hessian
MAX_LONG_STEPS = 30  # after which such steps are rounding error too
MAX_CORRECTION_STEP = 1e-9  # relative to z; a smaller step is added to b, which has more digits
MAX_BLOCK_PIVOT_GROWTH = 1e3  # of the coefficients, in a step that activates several rows
STEP_TIE_TOLERANCE = 1e-12  # relative, between the step lengths of rows that reach zero together
MIN_REFERENCE_FRACTION = 1e-6  # of the reference scale, in the lower bound on a group's norm
CANCELLATION_TOLERANCE = 2 * EPS  # relative, of a gradient that is zero in exact arithmetic
DIRECTION_TOLERANCE = 4 * EPS  # relative, of a group whose direction is rounding error
MIN_GRADIENT = 1e-140  # a smaller gradient would underflow when squared
MAX_ALLOWANCE_RATIO = 1e3  # of a squared term's rounding error to the data's, for the plain stationarity test

MAX_LINEAR_LAM_CHANGE = 0.1  # relative; beyond it a squared norm is far from linear in lam
MULTIPLIER_TOLERANCE = 1e-6  # relative; linearized steps remove the remaining error
MAX_MULTIPLIER_STEPS = 100
MIN_LAM_RATIO = 1e-9  # of a new multiplier to the old one, below which it is 0
MAX_NEGLIGIBLE_GRADIENT = 0.25  # in allowances, of a term's gradient for which its multiplier is 0
# Relative to ||y||, for the same test. With nearly equal columns, a tiny gradient moves the fit far.
MAX_NEGLIGIBLE_FITTED_CHANGE = 1e-7


class _Crossing(NamedTuple):
    """The rows of one block that a step takes through zero or past a limit."""

    row_mask: Array
    step_lengths: Array
    subgradient: Array


class Face:
    """The problem with the active rows of `iterate` fixed.

    The constructor projects `iterate` onto the face, and the methods move it, in place.
    """

    def __init__(self, problem: Problem, hyperparameters: Hyperparameters, iterate: Iterate) -> None:
        self.problem = problem
        self.hyperparameters = hyperparameters
        self.iterate = iterate
        self.stacked_operator = problem.stack_active_rows(iterate.active_masks)
        self.basis = self.stacked_operator.basis
        self.operators = problem.get_face_operators(iterate.active_masks)
        self._constrained_terms = [index for index, radius in enumerate(hyperparameters.radius) if radius]
        self._curved_terms = [index for index, penalty in enumerate(problem.penalties) if penalty.is_curved]
        self._hessian_cache: tuple[list[int], Factorization] | None = None
        self._stabilized_cache: tuple[Factorization, Factorization, NullConditions | None] | None = None
        self._active_values = self._get_active_values()
        self._origin = self._compute_origin()
        self._z = self.basis.compute_coordinates(
            iterate.coef if self._origin is None else iterate.coef - self._origin
        )
        iterate.coef = self._compute_coef(self._z)
        self.error_bounds = ErrorBounds(problem, iterate)

    def _get_active_values(self) -> list[Array | float]:
        """Return, for each block, the value of its active rows."""
        values: list[Array | float] = [0.0] * len(self.problem.penalties)
        if self.problem.constraints is not None:
            limits = self.problem.constraints.get_active_bounds(self.iterate.subgradients[-1])
            values.append(limits * self.iterate.active_masks[-1])
        return values

    def _compute_origin(self) -> Array | None:
        """Return the point of the face that is nearest to 0 in b or X b, or None if that is 0."""
        if self.problem.constraints is None or not np.any(self._active_values[-1]):
            return None
        targets = [
            value + np.zeros(len(mask)) for value, mask in zip(self._active_values, self.iterate.active_masks)
        ]
        origin = self.stacked_operator.solve_particular(targets)
        if (norms := self.problem.mixed_column_norms) is None:
            z = self.basis.compute_coordinates(origin)
        else:  # measure the distance in X b, or origin + N z would cancel in the columns of large norm
            z = self.basis.factorize_gram(norms**2).solve(self.basis.rmatvec(norms**2 * origin))
        origin = origin - self.basis.matvec(z)
        residuals = [
            value - block.operator.matvec(origin)
            for block, value in zip(self.problem.row_blocks, self._active_values)
        ]
        return origin + self.stacked_operator.solve_particular(residuals)

    def _compute_coef(self, z: Array) -> Array:
        coef = self.basis.matvec(z)
        return self._set_active_coefficients(coef if self._origin is None else self._origin + coef)

    def _set_active_coefficients(self, coef: Array) -> Array:
        """Set each coefficient that is itself an active row to its exact value, in place."""
        blocks = self.problem.row_blocks
        if len(blocks) > 1:
            for block_index in reversed(range(len(blocks))):
                D = blocks[block_index].operator
                if isinstance(D, SelectionOperator):
                    active_mask = self.iterate.active_masks[block_index]
                    coef[D.columns[active_mask]] = (self._active_values[block_index] / D.weights)[
                        active_mask
                    ] + 0.0
        return coef

    def get_curved_term_indices(self) -> list[int]:
        """Return the terms that contribute to the Hessian."""
        return [index for index in self._curved_terms if 0 < self.iterate.lam[index] < np.inf]

    def compute_hessian_factor(self) -> Matrix | None:
        """Return a sparse C such that the penalties add C'C to the Hessian in z, or None."""
        factors = [
            np.sqrt(self.iterate.lam[index]) * self._build_term_hessian_factor(index, self.basis)
            for index in self.get_curved_term_indices()
        ]
        if not factors:
            return None
        return factors[0] if len(factors) == 1 else sp.vstack(factors, format="csr")

    def _build_term_hessian_factor(self, term_index: int, basis: Basis | None = None) -> Matrix:
        """Return a sparse C such that C'C is the Hessian of a term's norm in b, or on `basis`."""
        quadratic = self.problem.quadratic
        penalty = self.problem.penalties[term_index]
        coef = self.iterate.coef
        D = penalty.operator
        group_norms = penalty.compute_group_norms(D.matvec(coef))
        scale = quadratic.compute_coefficient_scale(coef) + MIN_REFERENCE_FRACTION * quadratic.reference_scale
        min_norms = EPS * penalty.compute_group_norms(D.abs_matvec(scale))
        group_norms = replace_zeros(np.maximum(group_norms, min_norms))
        subgradient = self.iterate.subgradients[term_index]
        if (
            isinstance(penalty, GroupPenalty)
            and basis
            and basis.shape[1] < penalty.group_sizes.max(initial=0) / 2
        ):
            # The factor of a large group is dense, and its product with a narrow basis is not.
            return penalty.multiply_hessian_factor(group_norms, subgradient, basis.restrict_columns(D.matrix))
        factor = penalty.compute_hessian_factor(group_norms, subgradient) @ D.matrix
        if isinstance(basis, RunBasis) and penalty.is_quadratic:
            return restrict_rows(factor, basis)  # rounding errors within a long run would widen the band
        return factor if basis is None else basis.restrict_columns(factor)

    def compute_quadratic_null_basis(self) -> Basis | None:
        """Return the squared terms' null space on the face, if their rounding error dominates."""
        squared_terms = [
            index for index in self.get_curved_term_indices() if self.problem.penalties[index].is_quadratic
        ]
        if not squared_terms:
            return None
        allowance = self.error_bounds.compute_tangent_tolerance(TARGET_TOLERANCE)
        data_allowance = self.error_bounds.compute_tangent_tolerance(TARGET_TOLERANCE._replace(penalty=0.0))
        if (allowance <= MAX_ALLOWANCE_RATIO * data_allowance).all():
            return None
        masks = [mask | (index in squared_terms) for index, mask in enumerate(self.iterate.active_masks)]
        return self.problem.stack_active_rows(masks).basis

    @property
    def is_factorized(self) -> bool:
        return self._hessian_cache is not None

    @property
    def factorization(self) -> Factorization:
        """Of the Hessian in z. It may be that of an earlier iterate, but always has the current terms."""
        term_indices = self.get_curved_term_indices()
        if self._hessian_cache is None or self._hessian_cache[0] != term_indices:
            factorization = self.problem.quadratic.factorize_hessian(
                self.basis, self.compute_hessian_factor()
            )
            self._hessian_cache = term_indices, factorization
        return self._hessian_cache[1]

    @cached_property
    def _null_directions(self) -> Matrix | None:
        """The null space of X on the face, if a single curved term determines the position along it."""
        if len(self.problem.penalties) != 1 or not self._curved_terms or self.hyperparameters.lam[0] == 0:
            return None
        if not (self._constrained_terms or self.problem.design.factor_columns):
            return None  # in penalized form, only a known rank deficiency justifies the cost
        return find_null_directions(self.problem, self.iterate)

    def _get_step_factorization(self) -> tuple[Factorization, NullConditions | None]:
        """Return `factorization`, with the null-space conditions of X added if it is ill-conditioned."""
        factorization = self.factorization
        if self._stabilized_cache is None or self._stabilized_cache[0] is not factorization:
            self._stabilized_cache = factorization, *self._stabilize_hessian(factorization)
        return self._stabilized_cache[1:]

    def _stabilize_hessian(self, factorization: Factorization) -> tuple[Factorization, NullConditions | None]:
        if not factorization.is_ill_conditioned or self._null_directions is None:
            return factorization, None
        conditions = linearize_null_conditions(
            self.problem, self.iterate, self.basis, self._null_directions, self._build_term_hessian_factor(0)
        )
        if conditions is None:
            return factorization, None
        hessian_factor = self.compute_hessian_factor()
        rows = [conditions.jacobian] if hessian_factor is None else [hessian_factor, conditions.jacobian]
        return self.problem.quadratic.factorize_hessian(self.basis, sp.vstack(rows, format="csr")), conditions

    @cached_property
    def loss_gradient(self) -> Array:
        """The gradient of Q in b. It is cached, so read it only after the last step."""
        return self.problem.quadratic.compute_gradient(self.iterate.coef)

    def compute_norm_gradient(self, term_index: int) -> Array:
        """Return the gradient in z of a term's norm, or zeros if it is only cancellation error."""
        D = self.operators[term_index]
        subgradient = self.iterate.subgradients[term_index]
        gradient = self.basis.rmatvec(D.rmatvec(subgradient))
        if isinstance(D, SelectionOperator) and len(self.problem.row_blocks) == 1:
            return gradient
        error_bound = CANCELLATION_TOLERANCE * self.basis.abs_rmatvec(D.abs_rmatvec(np.abs(subgradient)))
        return np.zeros(len(gradient)) if (np.abs(gradient) <= error_bound).all() else gradient

    def minimize_objective(self, block_pivoting: bool = False, is_converged: bool = False) -> bool:
        """Move to the face's minimizer and return True, or activate the first blocking row and return False.

        With `block_pivoting`, every row that the full step would take through zero is activated. With
        `is_converged`, an iterate that is already stationary stays.
        """
        previous_error = np.inf
        step_norms = [np.inf, np.inf]
        for step_count in range(MAX_NEWTON_STEPS):
            self._update_subgradients()
            gradient, norm_gradients = self._compute_gradients()
            slacks = {index: self._compute_radius_slack(index) for index in self._constrained_terms}
            error = (
                self._measure_error(gradient, slacks, TARGET_TOLERANCE)
                if step_count or is_converged
                else np.inf
            )
            is_stalled = error > previous_error / 2
            may_accept = is_converged or is_stalled
            z_size = np.abs(self._z).max(initial=0) if step_count else 0.0
            is_step_long = bool(self._curved_terms) and step_norms[-1] > MAX_LOCAL_STEP * z_size
            if error <= 1 or (
                may_accept and self._measure_error(gradient, slacks, ACCEPTABLE_TOLERANCE) <= 1
            ):
                # In an ill-conditioned system the residual is small long before the error is.
                is_contracting = MIN_RELATIVE_STEP * z_size < step_norms[-1] <= step_norms[-2] / 2
                is_moving = is_contracting or (is_step_long and step_count < MAX_LONG_STEPS)
                if is_converged or not (is_moving and self.factorization.is_ill_conditioned):
                    return True
            if self._curved_terms:
                is_slow = error > min(MAX_STALE_HESSIAN_ERROR, max(previous_error / 2, 1))
                if step_count and (is_slow or (is_step_long and self.factorization.is_ill_conditioned)):
                    self._hessian_cache = None
            elif step_count > MAX_LINEAR_STEPS and is_stalled and not self.factorization.is_singular():
                break
            previous_error = error
            dz, lam = self._compute_step(gradient, norm_gradients, slacks)
            step_norms.append(np.abs(dz).max(initial=0))
            if not self._take_step(dz, lam, block_pivoting):
                return False
        raise SolveError("Newton's method did not converge on the face.")

    def minimize_along(self, direction: Array) -> None:
        """Minimize Q + sum lam P along a descent direction, up to the first blocking row or radius."""
        quadratic = self.problem.quadratic
        dz = self.basis.compute_coordinates(direction)
        gradient, norm_gradients = self._compute_gradients()
        hessian_factor = self.compute_hessian_factor()
        fitted_change = quadratic.compute_fitted(direction)
        curvature = fitted_change @ quadratic.design.apply_weights(fitted_change)
        if hessian_factor is not None:
            curvature += np.sum((hessian_factor @ dz) ** 2)
        curvature += NULL_SPACE_CURVATURE * np.sum(
            (replace_zeros(quadratic.design.column_norms) * direction) ** 2
        )
        step_length = max(-gradient @ dz, 0.0) / curvature
        for index in self._constrained_terms:
            norm_rate = norm_gradients[index] @ dz
            if self.iterate.lam[index] == 0 and norm_rate > 0:
                step_length = min(step_length, max(self._compute_radius_slack(index), 0.0) / norm_rate)
        self._take_step(step_length * dz, self.iterate.lam, block_pivoting=False)

    def _compute_gradients(self) -> tuple[Array, list[Array]]:
        """Return the gradients in z of Q + sum lam P, and of each P."""
        norm_gradients = [self.compute_norm_gradient(index) for index in range(len(self.problem.penalties))]
        gradient = self.basis.rmatvec(self.problem.quadratic.compute_gradient(self.iterate.coef))
        for lam, norm_gradient in zip(self.iterate.lam, norm_gradients):
            if lam < np.inf:
                gradient = gradient + lam * norm_gradient
        return gradient, norm_gradients

    def _update_subgradients(self) -> None:
        """Recompute the subgradients of curved terms and those with lam = 0, where the rows define them."""
        iterate = self.iterate
        has_changed = False
        for index, penalty in enumerate(self.problem.penalties):
            if not penalty.is_curved and iterate.lam[index] != 0:
                continue
            rows = iterate.compute_rows(self.problem, index)
            subgradient = penalty.compute_subgradient(rows)
            if penalty.has_kink:
                group_norms = penalty.compute_group_norms(rows)
                row_scales = penalty.compute_group_norms(
                    self.operators[index].abs_matvec(np.abs(iterate.coef))
                )
                is_defined = group_norms > DIRECTION_TOLERANCE * row_scales
                if penalty.is_curved and self.problem.constraints is not None:
                    # The basis of the constraints adds other groups' rounding error to a released group.
                    is_defined &= group_norms > ROW_TOLERANCE * self.error_bounds.row_scales[index]
                if self._tracks_subgradient(index):  # v / |v| is less accurate than a subgradient that fits v
                    misalignment = penalty.compute_group_norms(
                        rows - group_norms * iterate.subgradients[index]
                    )
                    is_defined &= misalignment > ROW_TOLERANCE / 2 * self.error_bounds.row_scales[index]
                subgradient = np.where(is_defined, subgradient, iterate.subgradients[index])
            iterate.subgradients[index] = subgradient
            has_changed = True
        if has_changed:
            self.error_bounds = ErrorBounds(self.problem, iterate)

    def _tracks_subgradient(self, term_index: int) -> bool:
        """Return whether a term has groups whose rows lose digits by cancellation in D b."""
        penalty = self.problem.penalties[term_index]
        return penalty.is_curved and penalty.has_kink and not isinstance(penalty.operator, SelectionOperator)

    def _rotate_subgradients(self, dz: Array) -> None:
        """Apply the step `dz` to the subgradients directly, before it is rounded into b."""
        iterate = self.iterate
        for index in filter(self._tracks_subgradient, self._curved_terms):
            penalty = self.problem.penalties[index]
            subgradient = iterate.subgradients[index]
            rows = penalty.compute_group_norms(iterate.compute_rows(self.problem, index)) * subgradient
            rows += self.operators[index].matvec(self.basis.matvec(dz)) * ~iterate.active_masks[index]
            is_aligned = penalty.compute_group_products(rows, subgradient) > 0
            iterate.subgradients[index] = np.where(is_aligned, penalty.compute_subgradient(rows), subgradient)

    def _compute_radius_slack(self, term_index: int) -> float:
        rows = self.operators[term_index].matvec(self.iterate.coef)
        norm = self.iterate.subgradients[term_index] @ rows / self.problem.penalties[term_index].degree
        return self.hyperparameters.radius[term_index] - norm

    def _compute_radius_tolerance(self, term_index: int, tolerance: Tolerance) -> float:
        radius = self.hyperparameters.radius[term_index] or 0.0
        return self.error_bounds.compute_norm_tolerance(term_index, radius, tolerance)

    def _measure_error(self, gradient: Array, slacks: dict[int, float], tolerance: Tolerance) -> float:
        """Return the largest residual of stationarity and of the radii, in units of its allowance."""
        error = compute_error_ratio(
            gradient, self.error_bounds.compute_reduced_tolerance(tolerance, self.basis)
        )
        for index, slack in slacks.items():
            if self.iterate.lam[index] > 0 or slack < 0:
                error = max(error, abs(slack) / self._compute_radius_tolerance(index, tolerance))
        return error

    def _prepare_step(self, gradient: Array) -> tuple[Factorization, Array]:
        """Return the factorization and the gradient of a Newton step at fixed lam."""
        factorization, conditions = self._get_step_factorization()
        if conditions:
            gradient = gradient + conditions.compute_gradient(self.iterate.subgradients[0])
        if factorization.project_null_space and factorization.is_singular():
            # Rounding error must not move the iterate along the null space, away from a selected minimizer.
            null_component = factorization.project_null_space(gradient)
            if self._measure_error(null_component, {}, ACCEPTABLE_TOLERANCE) <= 1:
                gradient = gradient - null_component
        return factorization, gradient

    def _compute_step(
        self, gradient: Array, norm_gradients: list[Array], slacks: dict[int, float]
    ) -> tuple[Array, list[float]]:
        """Return the Newton step in z, and the multipliers at its end."""
        factorization, gradient = self._prepare_step(gradient)
        lam = self.iterate.lam[:]
        dz = -factorization.solve(gradient)
        varying_terms = []
        for index, slack in slacks.items():
            if np.abs(norm_gradients[index]).max(initial=0) > MIN_GRADIENT:
                varying_terms.append(index)
            elif slack > self._compute_radius_tolerance(index, ACCEPTABLE_TOLERANCE):
                lam[index] = 0.0
        if not varying_terms:
            return dz, lam
        G = np.array([norm_gradients[index] for index in varying_terms])
        responses = np.array([factorization.solve(row) for row in G])
        old_lam = np.array([lam[index] for index in varying_terms])
        predicted_slacks = np.array([slacks[index] for index in varying_terms]) - G @ dz
        slack_errors = np.zeros(1)
        if len(varying_terms) > 1:
            slack_errors = np.array(
                [self._compute_radius_tolerance(index, ACCEPTABLE_TOLERANCE) for index in varying_terms]
            )
        lam_change = solve_complementarity(G @ responses.T, predicted_slacks, old_lam, slack_errors)
        if self._needs_exact_step(varying_terms[0], lam_change[0]):
            return self._solve_squared_bound(varying_terms[0])
        # A multiplier is 0 if its gradient is rounding error. A stiff term's own error does not count.
        tolerance = TARGET_TOLERANCE
        if set(varying_terms) & set(self._curved_terms):
            tolerance = tolerance._replace(penalty=0.0)
        allowance = self.error_bounds.compute_reduced_tolerance(tolerance, self.basis)
        max_fitted_change = MAX_NEGLIGIBLE_FITTED_CHANGE * self.problem.quadratic.y_norm
        for index, row, response, old, new in zip(varying_terms, G, responses, old_lam, old_lam + lam_change):
            is_negligible = new <= MIN_LAM_RATIO * old or (
                compute_error_ratio(new * row, allowance) <= MAX_NEGLIGIBLE_GRADIENT
                and new * np.sqrt(abs(row @ response)) <= max_fitted_change
            )
            lam[index] = 0.0 if is_negligible else float(new)
        return dz - lam_change @ responses, lam

    def _needs_exact_step(self, term_index: int, lam_change: float) -> bool:
        """Return whether a linearized step could exceed a radius and activate conflicting constraints."""
        if self.problem.constraints is None or self._constrained_terms != [term_index]:
            return False
        is_squared = self.problem.penalties[term_index].is_quadratic
        return is_squared and abs(lam_change) > MAX_LINEAR_LAM_CHANGE * self.iterate.lam[term_index]

    def _solve_squared_bound(self, term_index: int) -> tuple[Array, list[float]]:
        """Return the step to the face's minimizer within a squared term's radius, and its multipliers.

        This is Newton's method on 1/sqrt(P), which is concave in lam (Moré and Sorensen, 1983).
        """
        iterate = self.iterate
        quadratic = self.problem.quadratic
        D = self.operators[term_index]
        radius = self.hyperparameters.radius[term_index] or 0.0
        initial_lam = iterate.lam[term_index]
        max_lam = (quadratic.y_norm + quadratic.design.column_norms @ np.abs(iterate.coef)) ** 2 / (
            EPS * radius
        )
        for _ in range(MAX_MULTIPLIER_STEPS):
            self._hessian_cache = None
            factorization, gradient = self._prepare_step(self._compute_gradients()[0])
            dz = -factorization.solve(gradient)
            rows = D.matvec(iterate.coef + self.basis.matvec(dz))
            norm = rows @ rows
            norm_gradient = self.basis.rmatvec(D.rmatvec(2 * rows))
            rate = norm_gradient @ factorization.solve(norm_gradient)
            excess = 2 * norm * (np.sqrt(norm / radius) - 1)
            if excess > rate * max_lam:
                break  # the active constraints keep the norm above the radius
            current_lam = iterate.lam[term_index]
            lam_change = -current_lam if excess <= -rate * current_lam else excess / rate
            if abs(lam_change) <= MULTIPLIER_TOLERANCE * current_lam:
                lam = iterate.lam[:]
                iterate.lam[term_index] = initial_lam
                return dz, lam
            iterate.lam[term_index] += lam_change
        raise SolveError("No multiplier meets the radius on the face.")

    def _take_step(self, dz: Array, lam: list[float], block_pivoting: bool) -> bool:
        """Take the longest fraction of the step that changes no sign, and return whether it is 1."""
        iterate = self.iterate
        if np.abs(dz).max(initial=0) < MAX_CORRECTION_STEP * np.abs(self._z).max(initial=0):
            coef = self._set_active_coefficients(iterate.coef + self.basis.matvec(dz))
        else:
            coef = self._compute_coef(self._z + dz)
        if not np.isfinite(coef).all():
            raise SolveError("A step on the face overflowed.")
        target = Iterate(coef, lam, iterate.active_masks, iterate.subgradients, iterate.duals)
        error_bounds = ErrorBounds(self.problem, target)
        crossings = self._find_crossings(target, error_bounds)
        if not crossings:
            self._rotate_subgradients(dz)
            self._z = self._z + dz
            self.error_bounds = error_bounds
            iterate.coef = coef
            iterate.lam = lam
            return True
        step_length = min(crossing.step_lengths.min() for crossing in crossings.values())
        if np.abs(coef).max() >= MAX_BLOCK_PIVOT_GROWTH * np.abs(iterate.coef).max():
            block_pivoting = False
        for block_index, (row_mask, step_lengths, subgradient) in crossings.items():
            if not block_pivoting:
                row_mask[row_mask] = step_lengths <= step_length * (1 + STEP_TIE_TOLERANCE)
            is_constraint = self.problem.row_blocks[block_index] is self.problem.constraints
            iterate.activate_rows(block_index, row_mask, subgradient if is_constraint else 0.0)
        iterate.coef = iterate.coef + step_length * (coef - iterate.coef)
        iterate.lam = [
            old if old == new else old + step_length * (new - old) for old, new in zip(iterate.lam, lam)
        ]
        return False

    def _find_crossings(self, target: Iterate, error_bounds: ErrorBounds) -> dict[int, _Crossing]:
        """Return, by block, the inactive rows whose slack at `target` is negative beyond rounding error."""
        crossings = {}
        for index, (block, D) in enumerate(zip(self.problem.row_blocks, self.operators)):
            rows = D.matvec(target.coef)
            subgradient = target.subgradients[index]
            is_inactive = ~target.active_masks[index]
            if isinstance(block, Constraints):
                subgradient = np.where(is_inactive, block.get_bound_side(rows), subgradient)
            elif target.lam[index] == 0:
                radius = self.hyperparameters.radius[index] or np.inf
                if block.compute_value(rows * is_inactive) <= radius:
                    continue  # with lam = 0 and an inactive radius, the signs do not matter
            final_slack = block.compute_slack(rows, subgradient)
            row_mask = (final_slack < 0) & is_inactive
            if row_mask.any():
                row_mask &= final_slack < -ROW_TOLERANCE * error_bounds.row_scales[index]
            if row_mask.any():
                slack = np.maximum(block.compute_slack(D.matvec(self.iterate.coef), subgradient), 0)[row_mask]
                crossings[index] = _Crossing(row_mask, slack / (slack - final_slack[row_mask]), subgradient)
        return crossings
