"""Certified solutions of models whose terms are all squared, and too stiff for Newton's method on the face.

`solvers.smoothing` solves the KKT conditions in first-order form. The certificate tests that system's
equations, with the successive differences and their multipliers as witnesses. Each equation is compared with
its own terms, so no allowance contains lam |D|'|D||b|.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from l1forms.errors import SolveError
from l1forms.linalg.operators.cyclic import CyclicOperator
from l1forms.linalg.operators.difference import DifferenceOperator
from l1forms.optimality.certificate import CERTIFICATE_TOLERANCE, Certificate
from l1forms.problem.least_squares import SignalModel
from l1forms.problem.penalties import StructuredPenalty
from l1forms.problem.problem import Hyperparameters, Iterate, Problem
from l1forms.problem.tolerances import ROW_TOLERANCE, compute_error_ratio
from l1forms.solvers.smoothing import (
    BANDED_OPERATORS,
    MIN_STIFFNESS,
    Smoother,
    SmoothingIterate,
    is_banded,
    is_quadratic,
    is_shift_invariant,
    remove_intercept,
)
from l1forms.utils.typing import Array


def solve_if_stiff(
    problem: Problem, hyperparameters: Hyperparameters, start_lam: Sequence[float]
) -> tuple[Iterate, Certificate, bool] | None:
    """Return the iterate, its certificate and whether it is unique, or None to use Newton's method."""
    if not is_quadratic(problem, hyperparameters):
        return None
    signal_problem = remove_intercept(problem)
    centered_problem, y_mean = _center_signal(signal_problem or problem)
    smoother = Smoother(centered_problem)
    lam = [start if user_lam is None else user_lam for user_lam, start in zip(hyperparameters.lam, start_lam)]
    bounded_index = hyperparameters.lam.index(None) if None in hyperparameters.lam else None
    min_lam = 0.0
    if not is_banded(problem, hyperparameters):
        has_bounded_trend = bounded_index is not None and isinstance(
            problem.penalties[bounded_index].operator, DifferenceOperator | CyclicOperator
        )
        if not smoother.is_affordable() or not (has_bounded_trend or smoother.is_stiff(lam)):
            return None
        if bounded_index is not None and not smoother.is_stiff(
            [user_lam or 0.0 for user_lam in hyperparameters.lam]
        ):
            min_lam = MIN_STIFFNESS / smoother.stiffnesses[bounded_index]
    active_terms = [user_lam != 0 for user_lam in hyperparameters.lam]
    if not smoother.is_regular(active_terms if any(active_terms) else [True] * len(lam)):
        return None
    try:
        if bounded_index is None:
            iterate = smoother.solve_at_lam(lam)
        else:
            iterate = smoother.find_multiplier(
                lam, bounded_index, hyperparameters.radius[bounded_index] or 0.0, min_lam
            )
    except np.linalg.LinAlgError as error:
        raise SolveError(str(error)) from error
    if min_lam and bounded_index is not None and iterate.lam[bounded_index] <= min_lam:
        return None
    certificate = compute_first_order_certificate(smoother, hyperparameters, iterate)
    coef = iterate.unknowns[: problem.design.p] + y_mean
    is_unique = smoother.is_regular([value > 0 for value in iterate.lam])
    if signal_problem is not None:  # the intercept absorbs any shift, so take the least ||b||
        coef -= coef.mean()
        is_unique = False
    result = Iterate(
        coef,
        iterate.lam,
        [np.zeros(len(rows), bool) for rows in iterate.rows],
        [2 * rows * ~_get_fixed_mask(penalty) for penalty, rows in zip(problem.penalties, iterate.rows)],
        [np.zeros(len(rows)) for rows in iterate.rows],
        has_exact_subgradients=True,
    )
    if problem.constraints is not None:  # the fixed rows, whose duals are in the first-order system
        row_count = problem.constraints.fixed_row_count
        result.lam = [*result.lam, 0.0]
        result.active_masks.append(np.ones(row_count, bool))
        result.subgradients.append(np.zeros(row_count))
        result.duals.append(np.zeros(row_count))
    return result, certificate, is_unique


def _get_fixed_mask(penalty: StructuredPenalty) -> Array:
    return np.zeros(penalty.operator.shape[0], bool) if penalty.fixed_mask is None else penalty.fixed_mask


def _center_signal(problem: Problem) -> tuple[Problem, float]:
    """Return the problem without the mean of y, and that mean, if a term is on a graph.

    Around a cycle of the graph, D b is known only as accurately as b is.
    """
    quadratic = problem.quadratic
    has_graph = not all(isinstance(penalty.operator, BANDED_OPERATORS) for penalty in problem.penalties)
    if not (isinstance(quadratic, SignalModel) and has_graph and is_shift_invariant(problem)):
        return problem, 0.0
    y_mean = float(quadratic.design.compute_mean(quadratic.y))
    return replace(problem, quadratic=SignalModel(quadratic.y - y_mean, quadratic.design.weights)), y_mean


def compute_first_order_certificate(
    smoother: Smoother, hyperparameters: Hyperparameters, iterate: SmoothingIterate
) -> Certificate:
    """Test the bound, the gradient of the true loss, and each equation that links b to its rows."""
    system = smoother.build_system(iterate.lam)
    coefficients = system.levels[0]
    coef = iterate.unknowns[coefficients]
    witnesses = iterate.unknowns.copy()
    for index, rows in enumerate(iterate.rows):
        witnesses[system.dual_slices[index]] = system.blocks[index].weights * smoother.to_target(index, rows)
    penalty_levels = slice(coefficients.stop, system.dual_slices[len(iterate.rows) - 1].stop)
    residuals = system.matrix @ witnesses
    magnitudes = system.bound_magnitudes(witnesses, np.abs(coef).max())
    term_sizes = abs(system.matrix) @ magnitudes
    adjoints = system.matrix[coefficients, penalty_levels]
    residuals[coefficients] = smoother.quadratic.compute_gradient(coef) + adjoints @ witnesses[penalty_levels]
    term_sizes[coefficients] = abs(adjoints) @ magnitudes[penalty_levels]
    allowances = ROW_TOLERANCE * term_sizes
    allowances[coefficients] += CERTIFICATE_TOLERANCE * smoother.quadratic.compute_gradient_scale(coef)
    feasibility = 0.0
    for index, radius in enumerate(hyperparameters.radius):
        if radius is not None:
            excess = iterate.compute_norm(index) / radius - 1
            feasibility = abs(excess) if iterate.lam[index] else max(excess, 0.0)
    return Certificate(
        feasibility,
        face=CERTIFICATE_TOLERANCE
        * compute_error_ratio(residuals[penalty_levels], allowances[penalty_levels]),
        stationarity=CERTIFICATE_TOLERANCE
        * compute_error_ratio(residuals[coefficients], allowances[coefficients]),
        duality=0.0,
    )
