"""The minimizer of a lasso's quadratic model, if it has about the signs of the current coefficients.

With a the L1 weights and s = a sign(b + d) the gradient of the norm, the step d solves

    H d + A mu = -(g + lam s),    A'(b + d) = c.

A has a unit vector for each coefficient that is 0, with c = 0, and for a radius also s, with c = radius.
These constraints are eliminated through the small matrix A'H⁻¹A. The last Newton steps share H, so one
Cholesky factorization serves them all, even if a few signs change.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from l1forms.linalg.factorization import Cholesky, factorize_cholesky
from l1forms.linalg.operator import scatter_values
from l1forms.optimality.newton.quadratic import MIN_APPROXIMATE_PIVOT, AnchoredModel
from l1forms.problem.least_squares import GramBlock
from l1forms.utils.typing import Array

MIN_RELATIVE_PIVOT = 1e-2  # of a column's norm; a smaller one may be the rounding error of a float32 Hessian
MIN_FACTORIZED_GRADIENT = 0.9  # of lam a; a zero coefficient with a smaller gradient is unlikely to enter
MAX_SIGN_PATTERNS = 4


class _Constraints(NamedTuple):
    """The indices of the zeros, A', W = L⁻¹A and (W'W)⁻¹, for H = L L' and the s whose bytes are `key`."""

    key: bytes
    zero_indices: Array
    rows: Array
    whitened: Array
    inverse_schur: Array


class SupportSolver:
    """Solves the models of one L1 term with `weights` and a `radius`, or a fixed lam if that is None."""

    def __init__(self, weights: Array, radius: float | None) -> None:
        self.weights = weights
        self.radius = radius
        self._gram: Array | None = None
        self._columns = np.empty(0, np.intp)  # those that are factorized
        self._cholesky: Cholesky | None = None
        self._constraints: _Constraints | None = None

    def solve_model(self, quadratic: AnchoredModel, lam: float) -> tuple[Array, float] | None:
        """Return the minimizer and its lam, or None if a few updates of the signs do not find it."""
        anchor = quadratic.anchor
        if quadratic.gram is not self._gram or np.count_nonzero(anchor[self._columns]) < np.count_nonzero(
            anchor
        ):
            self._factorize_hessian(quadratic, lam)
        columns = self._columns
        result = self._cholesky and self._search_signs(
            anchor[columns], quadratic.anchor_gradient[columns], lam
        )
        if result is None or len(columns) == len(anchor):
            return result
        coef = scatter_values(result[0], columns, len(anchor))
        gradient = quadratic.anchor_gradient + (coef - anchor).dot(quadratic.gram)
        gradient[columns] = 0.0
        return None if np.count_nonzero(np.abs(gradient) > result[1] * self.weights) else (coef, result[1])

    def find_independent_columns(self, quadratic: AnchoredModel) -> Array | None:
        """Return the factorized columns if their Hessian is that of `quadratic`, and far from singular."""
        if self._cholesky is None or self._gram is not quadratic.cached_gram:
            return None
        min_pivots = MIN_APPROXIMATE_PIVOT * quadratic.uncentered_norms[self._columns]
        return self._columns if (self._cholesky.pivots > min_pivots).all() else None

    def _factorize_hessian(self, quadratic: AnchoredModel, lam: float) -> None:
        """Factorize H on the support, and on the columns that may enter it unless they make H singular."""
        gram = self._gram = quadratic.gram
        self._constraints = self._cholesky = None
        in_support = (quadratic.anchor != 0) | (self.weights == 0)
        may_enter = np.abs(quadratic.anchor_gradient) >= MIN_FACTORIZED_GRADIENT * lam * self.weights
        for mask in in_support | may_enter, in_support:
            columns = self._columns = mask.nonzero()[0]
            if len(columns):
                block = GramBlock(np.arange(len(gram)), gram).get_submatrix(columns)
                min_pivots = MIN_RELATIVE_PIVOT * quadratic.uncentered_norms[columns]
                self._cholesky = factorize_cholesky(block, overwrite=True, min_pivot=min_pivots)
            if self._cholesky or len(columns) == np.count_nonzero(in_support):
                return

    def _search_signs(self, anchor: Array, gradient: Array, lam: float) -> tuple[Array, float] | None:
        """Run the primal-dual active-set method on the factorized columns."""
        assert self._cholesky
        factor = self._cholesky.factor
        weights = self.weights[self._columns]
        norm_gradient = weights * np.sign(anchor)
        for _ in range(MAX_SIGN_PATTERNS):
            if self.radius is not None and not np.count_nonzero(norm_gradient):
                break
            _, zeros, rows, whitened, inverse_schur = self._get_constraints(weights, norm_gradient)
            residuals = gradient + lam * norm_gradient
            residuals[zeros] = 0.0  # mu absorbs these entries, which do not tend to 0
            residuals = blas.dtrsv(factor, residuals, lower=True)
            excesses = rows.dot(anchor) - residuals.dot(whitened)
            if self.radius is not None:
                excesses[-1] -= self.radius
            multipliers = inverse_schur.dot(excesses)
            coef = anchor - blas.dtrsv(factor, residuals + whitened.dot(multipliers), lower=True, trans=True)
            coef[zeros] = 0.0
            if self.radius is not None:
                lam += multipliers[-1]
            if not lam > 0:
                break
            is_leaving = norm_gradient * coef < 0
            duals = multipliers[: len(zeros)] - gradient[zeros]
            is_entering = np.abs(duals) > lam * weights[zeros]
            if not (np.count_nonzero(is_leaving) or np.count_nonzero(is_entering)):
                return coef, lam
            norm_gradient[is_leaving] = 0.0
            norm_gradient[zeros] = np.copysign(weights[zeros], duals) * is_entering + 0.0
        return None

    def _get_constraints(self, weights: Array, norm_gradient: Array) -> _Constraints:
        assert self._cholesky
        key = norm_gradient.tobytes()
        if self._constraints is None or self._constraints.key != key:
            zeros = ((norm_gradient == 0) & (weights > 0)).nonzero()[0]
            rows = np.zeros((len(zeros) + (self.radius is not None), len(weights)))
            rows[np.arange(len(zeros)), zeros] = 1.0
            rows[len(zeros) :] = norm_gradient
            whitened = blas.dtrsm(1.0, self._cholesky.factor, rows.T, lower=True) if len(rows) else rows.T
            inverse_schur = np.linalg.inv(whitened.T.dot(whitened))
            self._constraints = _Constraints(key, zeros, rows, whitened, inverse_schur)
        return self._constraints
