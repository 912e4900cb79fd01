"""The KKT conditions, tested on the model's own data.

The refinement supplies the face's null-space basis and the duals of the active rows as witnesses. Each
residual is compared with a bound on its rounding error. Where that bound is too large to prove anything, as
for high-order differences, the duals are recomputed from the gradient and compared with lam directly.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from l1forms.linalg.basis import Basis
from l1forms.linalg.operator import scatter_values
from l1forms.linalg.operators.selection import IdentityOperator
from l1forms.linalg.spline_face import SplineFace
from l1forms.problem.constraints import Constraints
from l1forms.problem.least_squares import QuadraticModel
from l1forms.problem.problem import Hyperparameters, Iterate, Problem
from l1forms.problem.tolerances import (
    CERTIFIED_TOLERANCE,
    MAX_RELATIVE_ALLOWANCE,
    ROW_TOLERANCE,
    ErrorBounds,
    Tolerance,
    compute_error_ratio,
)
from l1forms.utils.arrays import EPS
from l1forms.utils.typing import Array

CERTIFICATE_TOLERANCE = CERTIFIED_TOLERANCE.data
BOUND_TOLERANCE = 4 * EPS  # relative, of a constraint's limit
MIN_DATA_TOLERANCE = 32 * EPS
MAX_UNCHECKED_RESIDUAL = 10  # in tangent tolerances; a larger residual must leave the duals unchanged
# The factor by which terms cancel in X b, at which the data tolerance starts to shrink, and at which it is 0.
MIN_PENALIZED_CANCELLATION = 1e3
MAX_CANCELLATION = 1e13


@dataclass(frozen=True)
class Certificate:
    """The residuals of the KKT conditions, each scaled so that its test passes up to `tolerance`.

    Attributes
    ----------
    feasibility : float
        The radii and constraints hold, and lam > 0 only where a norm equals its radius.
    face : float
        The rows reported as zero are zero, and the others have the reported signs.
    stationarity : float
        The gradient of Q + sum lam P vanishes along the face.
    duality : float
        Feasible duals of the zero rows cancel the rest of the gradient.
    tolerance : float
        The largest residual that passes.

    Examples
    --------
    >>> lf.lasso(None, [4.0, 2.0]).solve(radius=3).certificate.ok
    True
    """

    feasibility: float
    face: float
    stationarity: float
    duality: float
    tolerance: float = CERTIFICATE_TOLERANCE

    @property
    def residual(self) -> float:
        """The largest of the four residuals."""
        return _get_max_residual([self.feasibility, self.face, self.stationarity, self.duality])

    @property
    def ok(self) -> bool:
        """Whether every residual is within the tolerance."""
        return self.residual <= self.tolerance


def compute_certificate(
    problem: Problem,
    hyperparameters: Hyperparameters,
    iterate: Iterate,
    basis: Basis,
    quadratic_null_basis: Basis | None = None,
) -> Certificate:
    """Test `iterate`. `basis` spans its face, and `quadratic_null_basis` its squared terms' null space."""
    quadratic = problem.quadratic
    error_bounds = ErrorBounds(problem, iterate)
    gradient = quadratic.compute_gradient(iterate.coef)
    if not gradient.flags.writeable:
        gradient = gradient.copy()
    tolerance = _compute_gradient_tolerance(quadratic, iterate.coef)
    feasibility_errors = [0.0]
    face_errors = [0.0]
    for term_index, penalty in enumerate(problem.penalties):
        lam = iterate.lam[term_index]
        radius = hyperparameters.radius[term_index]
        active_mask = iterate.active_masks[term_index]
        D = error_bounds.operators[term_index]
        rows = D.matvec(iterate.coef)
        if np.count_nonzero(active_mask & (rows != 0)):
            row_tolerance = ROW_TOLERANCE * error_bounds.row_scales[term_index]
            face_errors.append(compute_error_ratio(rows * active_mask, row_tolerance))
        support = (~active_mask).nonzero()[0]
        rows = rows[support]
        subgradient = iterate.subgradients[term_index][support]
        support_penalty = penalty.select_rows(support)
        if not _is_valid_multiplier(lam, hyperparameters.lam[term_index], radius):
            feasibility_errors.append(np.inf)
        elif 0 < lam < np.inf:
            if penalty.has_kink:  # each group's subgradient has norm 1, and the direction of its rows
                norm_errors = support_penalty.compute_group_norms(subgradient) - 1
                face_errors.append(compute_error_ratio(norm_errors, ROW_TOLERANCE))
                misalignment = rows - support_penalty.compute_group_norms(rows) * subgradient
                if np.count_nonzero(misalignment):
                    row_tolerance = 2 * ROW_TOLERANCE * error_bounds.row_scales[term_index][support]
                    face_errors.append(compute_error_ratio(misalignment, row_tolerance))
            else:
                subgradient = 2 * rows
            gradient += D.rmatvec(scatter_values(lam * subgradient, support, len(active_mask)))
        if radius is not None:
            excess = support_penalty.compute_value(rows) - radius
            violation = np.array(excess if lam > 0 else max(excess, 0.0))
            norm_tolerance = error_bounds.compute_norm_tolerance(term_index, radius, CERTIFIED_TOLERANCE)
            feasibility_errors.append(compute_error_ratio(violation, norm_tolerance))
    if problem.constraints is not None:
        feasibility_errors.append(_measure_constraint_violation(problem.constraints, iterate, error_bounds))
    if spline_block := problem.find_spline_face(iterate.active_masks):
        face_errors.append(_measure_distance_to_face(quadratic, iterate.coef, spline_block[1]))
    stationarity = compute_error_ratio(
        basis.rmatvec(gradient), error_bounds.compute_reduced_tolerance(tolerance, basis)
    )
    if quadratic_null_basis is not None:
        null_space_error = _measure_stationarity_without_squares(
            problem, iterate, quadratic_null_basis, tolerance
        )
        stationarity = _get_max_residual([stationarity, null_space_error])
    duals = [
        block.project_duals(u * active_mask, max(lam, 0.0), subgradient)
        for block, u, active_mask, lam, subgradient in zip(
            problem.row_blocks, iterate.duals, iterate.active_masks, iterate.lam, iterate.subgradients
        )
    ]
    duality = measure_dual_residual(problem, iterate, gradient, duals, error_bounds, tolerance)
    residuals = _get_max_residual(feasibility_errors), _get_max_residual(face_errors), stationarity, duality
    return Certificate(*(CERTIFICATE_TOLERANCE * residual for residual in residuals))


def measure_dual_residual(
    problem: Problem,
    iterate: Iterate,
    gradient: Array,
    duals: list[Array],
    error_bounds: ErrorBounds,
    tolerance: Tolerance,
) -> float:
    """Return the residual of gradient + sum D'u = 0 for feasible `duals`, in units of its allowance.

    `gradient` includes the non-zero rows' subgradients, through `Problem.get_face_operators`.
    """
    is_constrained_trend = problem.has_spline_operator and problem.constraints is not None
    if is_constrained_trend and iterate.lam == [0, 0] and not duals[0].any():
        iterate = iterate.copy()  # only the constraints have duals, so their face is the one to test
        iterate.active_masks[0] = np.zeros_like(iterate.active_masks[0])
        error_bounds = ErrorBounds(problem, iterate)
    residual = problem.add_face_adjoints(gradient, duals, iterate.active_masks)
    if spline_block := problem.find_spline_face(iterate.active_masks):
        allowance = error_bounds.compute_normal_tolerance(tolerance, duals)
        block_index, face = spline_block
        tangent_error = compute_error_ratio(face.basis.rmatvec(residual), face.basis.abs_rmatvec(allowance))
        exact_duals = compute_spline_duals(iterate, block_index, face, residual)
        violations = compute_spline_violations(
            problem, iterate, spline_block, exact_duals, error_bounds, tolerance
        )
        normal_error = compute_error_ratio(
            problem.row_blocks[block_index].operator.rmatvec(violations), allowance
        )
        return _get_max_residual([tangent_error, normal_error])
    tangent_tolerance = error_bounds.compute_tangent_tolerance(tolerance)
    tangent_error = compute_error_ratio(residual, tangent_tolerance)
    if tangent_error <= 1:
        return tangent_error  # the duals' own rounding errors would only increase the allowance
    error = compute_error_ratio(residual, error_bounds.compute_normal_tolerance(tolerance, duals))
    if not error <= 1 or all(type(D) is IdentityOperator for D in problem.operators):
        return error  # for the identity, the allowance is already relative to each dual
    if tangent_error > MAX_UNCHECKED_RESIDUAL:
        unexplained = residual * (np.abs(residual) > tangent_tolerance)
        return max(error, _measure_dual_correction(problem, iterate, duals, unexplained))
    return error


def compute_spline_duals(iterate: Iterate, block_index: int, face: SplineFace, residual: Array) -> Array:
    """Return the duals of a spline block's active rows that cancel `residual`, a sum of face adjoints."""
    known_duals = iterate.compute_scaled_subgradients()[block_index]
    duals = face.solve_duals(face.rmatvec(known_duals) - residual, known_duals[face.knots])
    return duals * iterate.active_masks[block_index]


def compute_spline_violations(
    problem: Problem,
    iterate: Iterate,
    spline_block: tuple[int, SplineFace],
    duals: Array,
    error_bounds: ErrorBounds,
    tolerance: Tolerance,
) -> Array:
    """Return how far each of a spline block's `duals` lies outside its feasible set, beyond its allowance."""
    block_index, face = spline_block
    lam = max(iterate.lam[block_index], 0.0)
    excess = duals - problem.row_blocks[block_index].project_duals(
        duals, lam, iterate.subgradients[block_index]
    )
    allowance = error_bounds.compute_spline_dual_tolerance(tolerance, face, _get_dual_scale(lam, duals))
    return excess - excess.clip(-allowance, allowance)


def _is_valid_multiplier(lam: float, user_lam: float | None, radius: float | None) -> bool:
    if radius is None:
        return 0 <= lam < np.inf and lam == user_lam
    return 0 <= lam < np.inf or (lam == np.inf and radius == 0)


def _get_dual_scale(lam: float, duals: Array) -> float:
    return lam if 0 < lam < np.inf else float(np.abs(duals).max(initial=0))


def _measure_dual_correction(
    problem: Problem, iterate: Iterate, duals: list[Array], residual: Array
) -> float:
    """Return the change in the duals that would cancel `residual`, in units of the largest allowed change."""
    corrections = problem.stack_active_rows(iterate.active_masks).solve_duals(residual)
    errors = [
        compute_error_ratio(correction, MAX_RELATIVE_ALLOWANCE * _get_dual_scale(lam, u))
        for correction, lam, u in zip(corrections, iterate.lam, duals)
        if lam > 0 or u.any()
    ]
    return _get_max_residual([0.0, *errors])


def _measure_distance_to_face(quadratic: QuadraticModel, coef: Array, face: SplineFace) -> float:
    """Return the distance from `coef` to the splines. Small rows of D b would not show that it is small."""
    projection = face.basis.matvec(face.compute_coordinates(coef))
    allowance = CERTIFICATE_TOLERANCE * quadratic.compute_coefficient_scale(coef).max()
    return compute_error_ratio(coef - projection, allowance)


def _measure_stationarity_without_squares(
    problem: Problem, iterate: Iterate, basis: Basis, tolerance: Tolerance
) -> float:
    """Test stationarity on the squared terms' null space, where their rounding errors do not enter."""
    iterate = iterate.copy()
    for term_index, penalty in enumerate(problem.penalties):
        if penalty.is_quadratic:
            iterate.lam[term_index] = 0.0
    gradient = problem.add_face_adjoints(
        problem.quadratic.compute_gradient(iterate.coef),
        iterate.compute_scaled_subgradients(),
        iterate.active_masks,
    )
    allowance = ErrorBounds(problem, iterate).compute_reduced_tolerance(tolerance, basis)
    return compute_error_ratio(basis.rmatvec(gradient), allowance)


def _get_max_residual(residuals: Sequence[float]) -> float:
    """Return the maximum, or NaN if any residual is NaN."""
    return math.nan if math.isnan(sum(residuals)) else max(residuals)


def _compute_gradient_tolerance(quadratic: QuadraticModel, coef: Array) -> Tolerance:
    """Return the tolerance, reduced where huge coefficients that cancel in X b would widen the allowance."""
    design = quadratic.design
    if design.has_full_column_rank or quadratic.y_norm == 0:
        return CERTIFIED_TOLERANCE
    magnitude = float(design.column_norms.dot(np.abs(coef)))
    cancellation = magnitude / quadratic.y_norm  # an upper bound
    if cancellation >= MIN_PENALIZED_CANCELLATION:
        cancellation = magnitude / (quadratic.y_norm + design.compute_norm(quadratic.compute_fitted(coef)))
    if cancellation < MIN_PENALIZED_CANCELLATION:
        return CERTIFIED_TOLERANCE
    if cancellation < MAX_CANCELLATION:
        reduced = MIN_PENALIZED_CANCELLATION * CERTIFIED_TOLERANCE.data / cancellation
        return CERTIFIED_TOLERANCE._replace(data=max(reduced, MIN_DATA_TOLERANCE))
    return CERTIFIED_TOLERANCE._replace(data=0.0)


def _measure_constraint_violation(
    constraints: Constraints, iterate: Iterate, error_bounds: ErrorBounds
) -> float:
    """Return the largest distance of a row from its feasible interval or, if it is active, from its limit."""
    rows = error_bounds.operators[-1].matvec(iterate.coef)
    active_mask = iterate.active_masks[-1]
    bound_side = iterate.subgradients[-1]
    if (active_mask & (bound_side == 0) & (constraints.lower < constraints.upper)).any():
        return np.inf
    nearest = np.where(
        active_mask,
        constraints.get_active_bounds(bound_side),
        rows.clip(constraints.lower, constraints.upper),
    )
    allowance = ROW_TOLERANCE * error_bounds.row_scales[-1] + BOUND_TOLERANCE * np.abs(nearest)
    return compute_error_ratio(rows - nearest, allowance)
