"""A semismooth Newton augmented Lagrangian method, for graph terms with a wide X.

Each outer iteration takes the proximal step b⁺ = argmin Q + sum lam P + ||b - b⁰||² / (2 sigma), via its dual

    minimize over r  (1/2) ||r||² + y'r + ||prox(b⁰ - sigma X'r)||² / (2 sigma),

where prox is the total-variation proximal operator at sigma lam. Its Jacobian averages over clusters, so the
size of a Newton system is min(cluster count, n). A radius adds one row to X, the subgradient of its norm. The
entry of r for that row is the scaled multiplier, and is kept non-negative.

Reference: Li, Sun and Toh (2018), "On efficiently solving the subproblems of a level-set method for fused
lasso problems", SIAM Journal on Optimization 28(2).
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, cg

from l1forms.errors import SolveError
from l1forms.linalg.factorization import factorize_cholesky
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.solvers.total_variation.prox import ProxResult, TotalVariationProx
from l1forms.utils.jit import jit_fastmath
from l1forms.utils.typing import Array

MAX_OUTER_ITERATIONS = 60
MAX_NEWTON_STEPS = 40  # in one outer iteration
MAX_TOTAL_NEWTON_STEPS = 250  # with a dense X
MAX_INTERIOR_POINT_COLUMNS = 7000  # with a larger sparse X, the interior-point method is no alternative
MAX_RELATIVE_SIGMA = 1e14  # sigma times tr X'X
SQUARED_STATIONARITY_TOLERANCE = 1e-18  # of ||b⁺ - b⁰||² relative to ||sigma X'r||²
RADIUS_TOLERANCE = 1e-9
MIN_GRADIENT_TOLERANCE = 1e-12  # of the dual gradient, relative to ||y||
CG_TOLERANCE = 1e-2
MAX_CG_ITERATIONS = 2000
ARMIJO_FRACTION = 1e-4
MIN_STEP_LENGTH = 1e-10
RELATIVE_OBJECTIVE_ERROR = 1e-14
DIAGONAL_REGULARIZATION = 1e-14  # relative


def solve(
    problem: Problem, hyperparameters: Hyperparameters, warm_start: Candidate | None = None
) -> Candidate:
    """Return a candidate. The method always starts from b = 0, and ignores `warm_start`."""
    if not (problem.quadratic.y_norm and problem.design.column_norms.any()):
        return Candidate(np.zeros(problem.design.p), [lam or 0.0 for lam in hyperparameters.lam])
    method = _AugmentedLagrangian(problem, hyperparameters)
    for _ in range(MAX_OUTER_ITERATIONS):
        if method.run_outer_iteration():
            break
        if method.exceeds_budget():
            raise SolveError("The fit nearly interpolates y, and the interior-point method is faster.")
    return method.build_candidate()


class _DualIterate(NamedTuple):
    r: Array  # the whitened residuals, followed by one entry for each radius
    correlations: Array  # X'r
    lam: Array
    primal: ProxResult
    objective: float


class _AugmentedLagrangian:
    def __init__(self, problem: Problem, hyperparameters: Hyperparameters) -> None:
        self.quadratic = problem.quadratic
        design = self.design = problem.design
        self.prox = TotalVariationProx([penalty.operator for penalty in problem.penalties])
        self.y = design.sqrt_weights * self.quadratic.y
        radii = hyperparameters.radius
        self.constrained_terms = [k for k, radius in enumerate(radii) if radius is not None]
        self.radii = np.array([radii[k] for k in self.constrained_terms], float)
        self.constraint_scales = self.quadratic.y_norm / self.radii  # of the additional rows of X
        self.coef = np.zeros(design.p)
        self.lam = np.array([lam or 0.0 for lam in hyperparameters.lam])
        self.sigma_unit = 1 / float(design.column_norms @ design.column_norms)
        self.sigma = 30 * min(design.n, design.p) * self.sigma_unit
        self.residuals = np.zeros(design.n)
        self.correlations = np.zeros(design.p)
        self.newton_step_count = 0
        self.matvec_count = 0

    def exceeds_budget(self) -> bool:
        """Return whether the work so far exceeds the estimated total of the interior-point method."""
        if not self.design.is_sparse:
            return self.newton_step_count > MAX_TOTAL_NEWTON_STEPS
        p = self.design.p
        work = self.matvec_count * (40 * self.design.matrix.size + 2e6)
        return p <= MAX_INTERIOR_POINT_COLUMNS and work > max(p, 2000) ** 3

    def run_outer_iteration(self) -> bool:
        """Take one proximal step, to an accuracy proportional to its length. Return whether to stop."""
        n = self.design.n
        previous_multipliers = self.lam[self.constrained_terms] / self.constraint_scales
        self.linear_term = np.concatenate(
            [self.y, self.constraint_scales * self.radii - previous_multipliers]
        )
        iterate = self._evaluate_dual(
            np.concatenate([self.residuals, previous_multipliers]), self.correlations
        )
        min_tolerance = MIN_GRADIENT_TOLERANCE * self.quadratic.y_norm
        for step_count in range(MAX_NEWTON_STEPS + 1):  # noqa: B007
            coef_change = iterate.primal.coef - self.coef
            multiplier_change = iterate.r[n:] - previous_multipliers
            distance = np.sqrt(coef_change @ coef_change / self.sigma + multiplier_change @ multiplier_change)
            next_iterate = self._take_newton_step(iterate, max(distance, min_tolerance))
            if next_iterate is None:
                break
            iterate = next_iterate
        self.newton_step_count += step_count
        self.primal = iterate.primal
        self.primal_sigma = self.sigma
        self.coef = iterate.primal.coef
        self.lam = iterate.lam
        self.residuals = iterate.r[:n]
        self.correlations = iterate.correlations

        if step_count < MAX_NEWTON_STEPS:
            squared_gradient = self.correlations @ self.correlations
            max_squared_change = SQUARED_STATIONARITY_TOLERANCE * self.sigma**2 * squared_gradient
            meets_radii = np.abs(multiplier_change) <= RADIUS_TOLERANCE * self.constraint_scales * self.radii
            if coef_change @ coef_change <= max_squared_change and meets_radii.all():
                return True
            growth_factor = _choose_sigma_growth(step_count)
            self.sigma *= growth_factor
            self.constraint_scales *= np.sqrt(growth_factor)
        return self.sigma > MAX_RELATIVE_SIGMA * self.sigma_unit

    def build_candidate(self) -> Candidate:
        active_masks = [D.matvec(self.coef) == 0 for D in self.prox.operators]
        duals = [u / self.primal_sigma for u in self.prox.compute_duals(self.primal)]
        return Candidate(self.coef, list(self.lam), active_masks, duals)

    def _evaluate_dual(self, r: Array, correlations: Array) -> _DualIterate:
        """Project the multipliers in `r` to be non-negative, in place, and evaluate the dual objective."""
        n = self.design.n
        lam = self.lam
        if self.constrained_terms:
            r[n:] = np.maximum(r[n:], 0)
            lam = lam.copy()
            lam[self.constrained_terms] = r[n:] * self.constraint_scales
        primal = self.prox.denoise_signal(self.coef - self.sigma * correlations, self.sigma * lam)
        objective = r.dot(r) / 2 + r.dot(self.linear_term) + primal.coef.dot(primal.coef) / (2 * self.sigma)
        return _DualIterate(r, correlations, lam, primal, objective)

    def _take_newton_step(self, iterate: _DualIterate, tolerance: float) -> _DualIterate | None:
        """Return the next iterate, or None if the gradient is within `tolerance` or the line search fails.

        The Hessian is I + sigma A'A, where A has one row for each non-zero cluster. With a sparse X, only the
        columns of A for the radii are formed.
        """
        coef = iterate.primal.coef
        design = self.design
        n = design.n
        radius_count = len(self.constrained_terms)
        clusters = self.prox.find_clusters(coef)
        cluster_values = clusters.compute_coordinates(coef)
        is_thresholded = self.prox.threshold_term_index is not None
        support = np.flatnonzero(cluster_values) if is_thresholded else np.arange(len(cluster_values))
        cluster_norms = np.sqrt(clusters.counts[support])
        coordinates = cluster_values[support] * cluster_norms  # in the orthonormal cluster basis
        A = np.zeros((len(support), radius_count + (0 if design.is_sparse else n)))
        for j, k in enumerate(self.constrained_terms):
            D = self.prox.operators[k]
            subgradient = clusters.rmatvec(D.rmatvec(np.sign(D.matvec(coef))))
            A[:, j - radius_count] = self.constraint_scales[j] * subgradient[support] / cluster_norms
        if design.is_sparse:
            fitted = np.concatenate(
                [design.sqrt_weights * self.quadratic.compute_fitted(coef), coordinates @ A]
            )
        else:
            cluster_rows = np.full(len(cluster_values) + 1, -1)
            cluster_rows[support] = np.arange(len(support))
            _sum_cluster_columns(
                A,
                design.matrix.T,
                design.column_means,
                design.sqrt_weights,
                cluster_rows[clusters.labels],
                1 / cluster_norms,
            )
            fitted = coordinates.dot(A)

        gradient = iterate.r + self.linear_term - fitted
        for j in range(-radius_count, 0):
            if iterate.r[j] == 0 and gradient[j] > 0:  # an inactive radius
                gradient[j] = 0.0
                A[:, j] = 0.0
        if np.sqrt(gradient.dot(gradient)) <= tolerance:
            return None
        if design.is_sparse:
            basis = sp.csc_array(clusters.matrix[:, support] / cluster_norms)
            direction = self._compute_sparse_direction(basis, A, gradient)
        else:
            direction = _compute_dense_direction(A, self.sigma, gradient)
        return self._search_line(iterate, direction, float(gradient @ direction))

    def _compute_sparse_direction(self, basis: sp.sparray, radius_columns: Array, gradient: Array) -> Array:
        """Return the Newton direction by conjugate gradients, with X centered implicitly."""
        n = self.design.n
        sqrt_weights = self.design.sqrt_weights
        B = sp.csr_array(sp.diags_array(sqrt_weights) @ (self.design.matrix @ basis))
        transposed = sp.csr_array(B.T)
        means = basis.T @ self.design.column_means

        def multiply_hessian(r: Array) -> Array:
            self.matvec_count += 1
            z = self.sigma * (transposed @ r[:n] - (sqrt_weights @ r[:n]) * means + radius_columns @ r[n:])
            return r + np.concatenate([B @ z - (means @ z) * sqrt_weights, z @ radius_columns])

        hessian = LinearOperator((len(gradient), len(gradient)), multiply_hessian, dtype=float)
        return -cg(hessian, gradient, rtol=CG_TOLERANCE, maxiter=MAX_CG_ITERATIONS)[0]

    def _search_line(self, iterate: _DualIterate, direction: Array, derivative: float) -> _DualIterate | None:
        """Backtrack by quadratic interpolation until the Armijo condition holds. Return None on failure."""
        correlation_change = self.design.multiply_whitened_adjoint(direction[: self.design.n])
        coef = iterate.primal.coef
        error_bound = RELATIVE_OBJECTIVE_ERROR * (abs(iterate.objective) + coef @ coef / self.sigma)
        step_length = 1.0
        while step_length > MIN_STEP_LENGTH:
            trial = self._evaluate_dual(
                iterate.r + step_length * direction, iterate.correlations + step_length * correlation_change
            )
            increase = trial.objective - iterate.objective
            if increase <= ARMIJO_FRACTION * step_length * derivative + error_bound:
                return trial
            linear_change = derivative * step_length
            step_length *= min(0.5, max(0.1, linear_change / (2 * (linear_change - increase))))
        return None


def _choose_sigma_growth(newton_step_count: int) -> float:
    """Return the factor for sigma: the easier the last subproblem was, the larger."""
    if newton_step_count < 4:
        return 5.0
    return 3.0 if newton_step_count < 15 else 1.5


def _compute_dense_direction(A: Array, sigma: float, gradient: Array) -> Array:
    """Return -(I + sigma A'A)⁻¹ gradient via the smaller Gram matrix, or -gradient if Cholesky fails."""
    if not len(A):
        return -gradient
    is_wide = len(A) < A.shape[1]
    K = A @ A.T if is_wide else A.T @ A
    K.flat[:: len(K) + 1] = K.diagonal() * (1 + DIAGONAL_REGULARIZATION) + 1 / sigma
    cholesky = factorize_cholesky(K, overwrite=True)
    if cholesky is None:
        return -gradient
    if is_wide:
        return cholesky.solve_vector(A.dot(gradient)).dot(A) - gradient
    return -cholesky.solve_vector(gradient) / sigma


@jit_fastmath
def _sum_cluster_columns(
    A: Array, columns: Array, means: Array, sqrt_weights: Array, row_indices: Array, scales: Array
) -> None:
    """Add the scaled, whitened column j of X to row `row_indices[j]` of A, if that is not negative."""
    for j, row in enumerate(row_indices):
        if row >= 0:
            scale = scales[row]
            mean = means[j]
            for i in range(columns.shape[1]):
                A[row, i] += scale * sqrt_weights[i] * (columns[j, i] - mean)
