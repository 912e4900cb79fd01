"""Ridge and minimum-norm least squares for a wide X, in the n-dimensional space of its rows.

For the whitened A = sqrt(W) Xc and K = A A',

    (A'A + shift I)⁻¹ A'v = A'a,    a = (K + shift I)⁻¹ v.

At shift = 0 this is the solution of A b = v with the minimum norm. No copy of X is made.
"""

import numpy as np
from scipy.linalg import blas

from l1forms.linalg.factorization import Factorization, factorize_shifted
from l1forms.linalg.operators.selection import IdentityOperator
from l1forms.problem.least_squares import QuadraticModel
from l1forms.problem.problem import Problem
from l1forms.utils.typing import Array

MAX_RELATIVE_RESIDUAL = 1e-10
REFINEMENT_STEPS = 3  # each gains about eight digits or more, given MIN_CHOLESKY_PIVOT


def is_plain_ridge(problem: Problem) -> bool:
    """Return whether there are no constraints, and the only term, if any, is ||b||²."""
    has_only_ridge = len(problem.penalties) <= 1 and all(
        penalty.is_quadratic and isinstance(penalty.operator, IdentityOperator)
        for penalty in problem.penalties
    )
    return has_only_ridge and problem.constraints is None


def is_wide_ridge(problem: Problem) -> bool:
    return is_plain_ridge(problem) and problem.quadratic.prefers_rows(problem.design.p)


def factorize_row_gram(
    quadratic: QuadraticModel, shift: float, row_gram: Array | None = None
) -> Factorization | None:
    """Factorize K + `shift` I, or return None if that is nearly singular. `row_gram` replaces the model's K.

    The intercept and the rows of weight 0 give K null vectors to which every whitened v is orthogonal. They
    get a positive eigenvalue, which leaves the solutions unchanged. A large sparse K is never formed.
    """
    design = quadratic.design
    if not quadratic.can_factorize(design.n):
        return quadratic.build_row_solver(design.matrix, shift)
    K = (quadratic.row_gram if row_gram is None else row_gram).copy()
    scale = float(K.diagonal().mean()) + shift
    if design.has_intercept:
        K = blas.dger(
            scale / design.weight_sum, design.sqrt_weights, design.sqrt_weights, a=K.T, overwrite_a=True
        ).T
    return factorize_shifted(K, np.where(design.sqrt_weights > 0, shift, scale))


def solve_min_norm(quadratic: QuadraticModel, fitted: Array) -> Array | None:
    """Return the b of minimum norm with Xc b = `fitted`, or None if the rows are nearly dependent."""
    design = quadratic.design
    factorization = factorize_row_gram(quadratic, 0.0)
    if factorization is None:
        return None
    coef = np.zeros(design.p)
    residuals = fitted
    for _ in range(REFINEMENT_STEPS):
        coef += design.multiply_whitened_adjoint(factorization.solve(design.sqrt_weights * residuals))
        residuals = fitted - design.matvec(coef)
    return coef if design.compute_norm(residuals) <= MAX_RELATIVE_RESIDUAL * quadratic.y_norm else None
