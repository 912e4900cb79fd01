"""The normal equations, for problems with squared L2 terms only. Nothing here imports numba.

    b = H⁻¹ X'y,    H = X'X + 2 sum_k lam_k D_k'D_k.

For a radius on P = ||D b||², Newton's method is applied to 1 / sqrt(P), which is concave in lam and nearly
linear. With s = 2 D'D b, the derivatives are db/dlam = -H⁻¹s and dP/dlam = -s'H⁻¹s. If factorizing H costs
far more than solving with it, a Krylov model of P(lam) gives a more accurate step from the same
factorization. For a plain ridge with a wide X, the same search runs in the space of the rows.

The first solve of a large plain ridge searches with a single-precision Gram matrix, and then refines b and
lam with float64 residuals.

Reference: Moré and Sorensen (1983), "Computing a trust region step", SIAM Journal on Scientific and
Statistical Computing 4(3).
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from l1forms.linalg.basis import SubsetBasis
from l1forms.linalg.factorization import Factorization, LinearMap, factorize_shifted
from l1forms.problem.least_squares import MAX_FULL_GRAM_COLUMNS, QuadraticModel
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.problem.row_gram import factorize_row_gram, is_plain_ridge, is_wide_ridge
from l1forms.problem.single_precision import (
    MAX_CONTRACTION,
    approximate_gram,
    approximate_row_gram,
    has_collinear_sample,
)
from l1forms.solvers.multiplier_search import (
    NormEvaluation,
    bisect_geometrically,
    find_multiplier,
)
from l1forms.solvers.smoothing import is_banded
from l1forms.utils.arrays import EPS
from l1forms.utils.typing import Array

MAX_NEWTON_STEPS = 60
LAM_TOLERANCE = 1e-7  # relative; a linear step of this size leaves an error of the order of EPS
MIN_KRYLOV_LAM_CHANGE = 1e-4  # relative; a smaller Newton step is accurate enough
INITIAL_LAM_FRACTION = 0.05  # of the lam that equals half the mean eigenvalue of the Gram matrix
MAX_KRYLOV_DIMENSION = 12
KRYLOV_BREAKDOWN_TOLERANCE = 1e-6  # relative norm of a new vector after orthogonalization
KRYLOV_RADIUS_TOLERANCE = 1e-10
REFINEMENT_TOLERANCE = (
    1e-9  # relative; times the error of a float32 matrix, such a step leaves a residual of EPS
)


class _RidgeSolution(NamedTuple):
    coef: Array
    meets_radius: bool = False  # if so, `coef` already includes the last Newton step in lam
    factorization: Factorization | None = None

    @property
    def is_converged(self) -> bool:
        return self.factorization is not None and not self.factorization.is_ill_conditioned


class _RidgeSystem:
    """(G + 2 lam I) x = `rhs`, for a plain ridge.

    For a wide X, G = K, b = A'x and P = x'K x, as in `row_gram`. Otherwise G = A'A, b = x and P = x'x.
    """

    def __init__(self, quadratic: QuadraticModel, *, is_approximate: bool) -> None:
        design = quadratic.design
        self.quadratic = quadratic
        self.is_wide = quadratic.prefers_rows(design.p)
        self.is_approximate = is_approximate
        self.gram = None
        if not self.is_wide:
            self.rhs = -quadratic.compute_gradient(np.zeros(design.p))
            self.gram = approximate_gram(design)
            return
        self.rhs = design.sqrt_weights * quadratic.y
        if quadratic.can_factorize(design.n):
            self.gram = approximate_row_gram(design) if is_approximate else quadratic.row_gram

    def factorize(self, lam: float) -> Factorization:
        """Factorize G + 2 `lam` I. Raise LinAlgError if it is too ill-conditioned for G's precision."""
        if self.is_wide:
            factorization = factorize_row_gram(self.quadratic, 2 * lam, self.gram)
        else:
            assert self.gram is not None
            factorization = factorize_shifted(self.gram.copy(), 2 * lam)
        if factorization is None or (self.is_approximate and factorization.is_ill_conditioned):
            raise np.linalg.LinAlgError("The Gram matrix of the ridge is nearly singular.")
        return factorization

    def multiply_exactly(self, x: Array) -> Array:
        """Return G x, from two passes over X."""
        design = self.quadratic.design
        fitted = design.matvec(self.compute_coef(x))
        return design.sqrt_weights * fitted if self.is_wide else design.rmatvec(fitted)

    def apply_metric(self, x: Array) -> Array:
        """Return half the gradient of P."""
        if not self.is_wide:
            return x
        return self.multiply_exactly(x) if self.gram is None else self.gram @ x

    def compute_coef(self, x: Array) -> Array:
        return self.quadratic.design.multiply_whitened_adjoint(x) if self.is_wide else x


def solve(
    problem: Problem, hyperparameters: Hyperparameters, warm_start: Candidate | None = None
) -> Candidate:
    lam = [value or 0.0 for value in hyperparameters.lam]
    zero_coef = np.zeros(problem.design.p)
    quadratic = problem.quadratic
    if warm_start is None and _claim_single_precision(problem, hyperparameters):
        with suppress(np.linalg.LinAlgError), np.errstate(invalid="ignore"):
            return _solve_plain_ridge(_RidgeSystem(quadratic, is_approximate=True), hyperparameters, None)
    if is_wide_ridge(problem):
        with suppress(np.linalg.LinAlgError):
            return _solve_plain_ridge(
                _RidgeSystem(quadratic, is_approximate=False), hyperparameters, warm_start
            )
    if None not in hyperparameters.lam:
        return Candidate(zero_coef, lam)  # the refinement's first Newton step solves the normal equations
    if is_banded(problem, hyperparameters):  # `smoothing` searches for lam, from any warm start
        return Candidate(zero_coef, warm_start.lam if warm_start else lam)

    term_index = hyperparameters.lam.index(None)
    D = problem.penalties[term_index].operator
    correlations = -quadratic.compute_gradient(zero_coef)
    if not (D.shape[0] and correlations.any()):
        return Candidate(zero_coef, lam)

    balanced_lam = compute_balanced_lam(problem, term_index)
    initial_lam = balanced_lam
    if warm_start is not None and 0 < warm_start.lam[term_index] < np.inf:
        initial_lam = warm_start.lam[term_index]
    radius = hyperparameters.radius[term_index] or 0.0
    lam[term_index], evaluation = find_multiplier(
        partial(_evaluate_norm, problem, correlations, tuple(lam), term_index, radius),
        initial_lam,
        safeguard=bisect_geometrically,
        max_steps=MAX_NEWTON_STEPS,
        negligible_lam=np.sqrt(EPS) * balanced_lam,
    )
    solution = evaluation.result
    if solution.meets_radius:
        lam[term_index] = evaluation.newton_lam
    return Candidate(solution.coef, lam, is_converged=solution.is_converged)


def compute_balanced_lam(problem: Problem, term_index: int) -> float:
    """Return the lam of a squared term at which tr X'X = tr 2 lam D'D."""
    column_norms = problem.design.column_norms
    return column_norms @ column_norms / (2 * problem.penalties[term_index].operator.matrix.power(2).sum())


def _claim_single_precision(problem: Problem, hyperparameters: Hyperparameters) -> bool:
    """Return whether to approximate the Gram matrix. A ridge needs no exact one to prove uniqueness."""
    design = problem.design
    if not (is_plain_ridge(problem) and any([*hyperparameters.lam, *hyperparameters.radius])):
        return False
    return (
        problem.quadratic.can_factorize(min(design.n, design.p))
        and problem.quadratic.claim_single_precision()
        and not has_collinear_sample(design, 2 * (hyperparameters.lam[0] or 0.0))
    )


def _solve_plain_ridge(
    system: _RidgeSystem, hyperparameters: Hyperparameters, warm_start: Candidate | None
) -> Candidate:
    """Raise LinAlgError if `system` is too ill-conditioned."""
    design = system.quadratic.design
    lam = [value or 0.0 for value in hyperparameters.lam]
    radius = None
    solution = None
    if None in hyperparameters.lam:
        radius = hyperparameters.radius[0] or 0.0
        typical_lam = float(design.column_norms @ design.column_norms) / (2 * len(system.rhs))
        initial_lam = INITIAL_LAM_FRACTION * typical_lam
        if warm_start is not None and 0 < warm_start.lam[0] < np.inf:
            initial_lam = warm_start.lam[0]
        lam[0], evaluation = find_multiplier(
            partial(_evaluate_ridge_norm, system, radius),
            initial_lam,
            safeguard=bisect_geometrically,
            max_steps=MAX_NEWTON_STEPS,
            negligible_lam=np.sqrt(EPS) * typical_lam,
        )
        if evaluation.result.meets_radius:
            solution = evaluation.result
            lam[0] = evaluation.newton_lam
        elif system.is_approximate:
            raise np.linalg.LinAlgError("Only the exact Gram matrix can show that the radius is inactive.")
    if solution is None:
        factorization = system.factorize(sum(lam))
        solution = _RidgeSolution(factorization.solve(system.rhs), False, factorization)
    x = solution.coef
    if system.is_approximate:
        x, lam[0] = _refine_solution(system, solution, lam[0], radius)
    return Candidate(system.compute_coef(x), lam, is_converged=solution.is_converged)


def _refine_solution(
    system: _RidgeSystem, solution: _RidgeSolution, lam: float, radius: float | None
) -> tuple[Array, float]:
    """Return x and lam after Newton steps with exact residuals. Raise LinAlgError if they contract slowly.

    With H = G + 2 lam I from `solution`, a step solves H dx + 2 x dlam = rhs - H x and P + dP = `radius`.
    """
    assert solution.factorization is not None and system.gram is not None
    solve = solution.factorization.solve
    scales = np.sqrt(system.gram.diagonal() + 2 * lam)
    x = solution.coef
    previous_size = initial_size = np.linalg.norm(scales * x)
    while True:
        product = system.multiply_exactly(x)
        step = solve(system.rhs - product - 2 * lam * x)
        if radius is not None:
            half_gradient = product if system.is_wide else x
            sensitivity = 2 * solve(x)
            lam_change = (half_gradient @ (x + 2 * step) - radius) / (2 * half_gradient @ sensitivity)
            step -= lam_change * sensitivity
            lam += float(lam_change)
        x = x + step
        size = np.linalg.norm(scales * step)
        if not (lam >= 0 and size <= MAX_CONTRACTION * previous_size):
            raise np.linalg.LinAlgError("The single-precision Gram matrix is a poor preconditioner.")
        if size <= REFINEMENT_TOLERANCE * initial_size:
            return x, lam
        previous_size = size


def _evaluate_ridge_norm(system: _RidgeSystem, radius: float, lam: float) -> NormEvaluation[_RidgeSolution]:
    """Like `_evaluate_norm`, for the unknown x of `system`."""
    factorization = system.factorize(lam)
    x = factorization.solve(system.rhs)
    half_gradient = system.apply_metric(x)
    improve_lam = None
    if system.gram is not None:  # otherwise each solve costs as much as a Newton step
        improve_lam = partial(
            _solve_krylov_model, lambda v: 2 * factorization.solve(v), system.apply_metric, x, lam, radius
        )
    sensitivity = 2 * factorization.solve(x)
    norm = float(x @ half_gradient)
    return _propose_lam(
        factorization, x, sensitivity, norm, 2 * half_gradient @ sensitivity, radius, lam, improve_lam
    )


def _evaluate_norm(
    problem: Problem,
    correlations: Array,
    fixed_lam: tuple[float, ...],
    term_index: int,
    radius: float,
    lam: float,
) -> NormEvaluation[_RidgeSolution]:
    """Solve the normal equations with `lam` for term `term_index` and `fixed_lam` for the other terms."""
    D = problem.penalties[term_index].operator
    factorization = _factorize_hessian(problem, [*fixed_lam[:term_index], lam, *fixed_lam[term_index + 1 :]])
    coef = factorization.solve(correlations)
    rows = D.matvec(coef)
    norm = float(rows @ rows)
    norm_gradient = 2 * D.rmatvec(rows)
    sensitivity = factorization.solve(norm_gradient)  # -db/dlam
    decrease_rate = norm_gradient @ sensitivity  # -dP/dlam

    def apply_response(v: Array) -> Array:
        return 2 * D.matvec(factorization.solve(D.rmatvec(v)))

    improve_lam = None
    if _is_factorization_costly(problem):
        improve_lam = partial(_solve_krylov_model, apply_response, np.asarray, rows, lam, radius)
    return _propose_lam(factorization, coef, sensitivity, norm, decrease_rate, radius, lam, improve_lam)


def _propose_lam(
    factorization: Factorization,
    coef: Array,
    sensitivity: Array,
    norm: float,
    decrease_rate: float,
    radius: float,
    lam: float,
    improve_lam: Callable[[], float] | None,
) -> NormEvaluation[_RidgeSolution]:
    """Return the Newton step in lam. If it is small enough, it is applied to `coef` and is final."""
    if not decrease_rate > 0:
        return NormEvaluation(_RidgeSolution(coef), norm - radius, lam, is_final=True)

    lam_change = 2 * norm * (np.sqrt(norm / radius) - 1) / decrease_rate
    if abs(lam_change) <= LAM_TOLERANCE * lam:
        solution = _RidgeSolution(coef - lam_change * sensitivity, True, factorization)
        return NormEvaluation(solution, norm - radius, lam + lam_change, is_final=True)

    if abs(lam_change) <= MIN_KRYLOV_LAM_CHANGE * lam:
        improve_lam = None
    return NormEvaluation(_RidgeSolution(coef), norm - radius, lam + lam_change, False, improve_lam)


def _factorize_hessian(problem: Problem, lam: list[float]) -> Factorization:
    p = problem.design.p
    factors = [
        np.sqrt(2 * term_lam) * penalty.operator.matrix
        for term_lam, penalty in zip(lam, problem.penalties)
        if term_lam
    ]
    penalty_factor = factors[0] if len(factors) == 1 else sp.vstack(factors, format="csr")
    return problem.quadratic.factorize_hessian(SubsetBasis(np.arange(p), p), penalty_factor)


def _is_factorization_costly(problem: Problem) -> bool:
    """Return whether H gets a dense p by p factorization, which costs many solves."""
    p = problem.design.p
    return MAX_FULL_GRAM_COLUMNS < p <= 1.5 * problem.design.n and problem.quadratic.can_factorize(p)


def _solve_krylov_model(
    apply_response: LinearMap, apply_metric: LinearMap, rows: Array, lam: float, radius: float
) -> float:
    """Return lam + d with ||(I + d T)⁻¹ rows||² = radius, for T projected on a Krylov space.

    `apply_response` applies T, which is 2 D H⁻¹D'. The squared norm of v is v @ `apply_metric(v)`.
    """
    weighted_rows = apply_metric(rows)
    initial_norm = rows @ weighted_rows
    basis = rows[None] / np.sqrt(initial_norm)
    weighted_basis = weighted_rows[None] / np.sqrt(initial_norm)
    images = []
    while True:
        vector = apply_response(basis[-1])
        images.append(vector)
        components = weighted_basis @ vector
        vector = vector - components @ basis
        vector -= weighted_basis @ vector @ basis  # Gram-Schmidt with one reorthogonalization
        weighted_vector = apply_metric(vector)
        vector_norm = np.sqrt(max(float(vector @ weighted_vector), 0.0))
        is_independent = vector_norm > KRYLOV_BREAKDOWN_TOLERANCE * np.linalg.norm(components)
        if len(basis) == MAX_KRYLOV_DIMENSION or not is_independent:
            break
        basis = np.vstack([basis, vector / vector_norm])
        weighted_basis = np.vstack([weighted_basis, weighted_vector / vector_norm])

    eigenvalues, eigenvectors = np.linalg.eigh(images @ weighted_basis.T)
    eigenvalues = eigenvalues.clip(EPS / lam, 1 / lam)
    squared_components = eigenvectors[0] ** 2 * initial_norm
    lam_change = -0.999 * lam
    for _ in range(MAX_NEWTON_STEPS):  # 1 / sqrt(P) is concave, so the iterates increase to the root
        shrinkage = 1 / (1 + lam_change * eigenvalues)
        norm = squared_components @ shrinkage**2
        if norm <= radius * (1 + KRYLOV_RADIUS_TOLERANCE):
            break
        half_decrease_rate = squared_components @ (eigenvalues * shrinkage**3)
        lam_change += norm * (np.sqrt(norm / radius) - 1) / half_decrease_rate
    return lam + float(lam_change)
