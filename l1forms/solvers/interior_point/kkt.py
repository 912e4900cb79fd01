"""The Newton systems of the interior-point method, for a vector `dual_diagonal` = d >= 0:

    H x + D'u = r,    D x - diag(d) u = -g.

This is the augmented system. Eliminating u gives the normal equations with K = H + D' diag(1/d) D, which is
dense, banded or sparse. Each `build_` function does the work that does not depend on d.

Reference: Wright (1997), Primal-Dual Interior-Point Methods, SIAM, chapter 11.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import LinAlgError

from l1forms.linalg.band_kernels import NarrowBandedLU
from l1forms.linalg.factorization import (
    BandedLU,
    LinearMap,
    ReorderedBand,
    build_woodbury_solver,
    factorize_banded_cholesky,
    factorize_cholesky,
    factorize_symmetric_sparse,
)
from l1forms.linalg.fill_in import DENSE_ROW_FACTOR, check_factor_size
from l1forms.linalg.operator import build_csr, get_entries, scatter_values
from l1forms.utils.arrays import to_dense
from l1forms.utils.jit import jit_fastmath
from l1forms.utils.typing import Array, Matrix

type KKTSolve = Callable[[Array, Array], tuple[Array, Array]]  # (r, g) -> (x, u)
type KKTFactorizer = Callable[[Array], KKTSolve]  # takes d
type NormalFactorizer = Callable[[Array, Array], LinearMap | None]  # takes 1/d and a shift of K's diagonal

MAX_CHOLESKY_BANDWIDTH = 100  # a sparse K with a wider band gets a general sparse factorization
MAX_LU_BANDWIDTH = 32  # a wider augmented system is factorized only within MAX_LU_FLOPS
MAX_LU_FLOPS = 30_000_000
MAX_COMPILED_LU_BANDWIDTH = 12
MIN_COMPILED_LU_SIZE = 500  # a smaller system does not repay the time to load a compiled loop
MAX_BORDER_ROWS = 200  # dense rows of D that are kept out of a sparse K
MAX_AUGMENTED_ONLY_SIZE = 2000  # of a sparse system, below which preparing K costs more than it saves

# Values of d, for a row of unit norm.
MIN_ACCURATE_DUAL_DIAGONAL = 1e-10  # above it, K retains enough digits of H
NORMAL_REGULARIZATION = 1e-14
LOW_RANK_REGULARIZATION = 1e-7
AUGMENTED_REGULARIZATION = 1e-40

# Shifts of the diagonal of H, relative to it. Those for K are tried in turn until it is positive definite.
NORMAL_SHIFTS = (1e-15, 1e-11, 1e-7, 1e-3)
LOW_RANK_SHIFTS = (1e-8, 1e-5)
AUGMENTED_SHIFT = 1e-15
WOODBURY_REGULARIZATION = 1e-14


class Hessian(NamedTuple):
    """H = scale base + sign F'F, for a dense or sparse `base` and a dense F with few rows.

    A `scale` other than 1 requires the Riccati solver and no F. `base` then still gives the units of b.
    """

    base: Matrix
    F: Array | None = None
    sign: float = 1.0
    scale: float = 1.0

    def matvec(self, x: Array) -> Array:
        return (
            self.scale * (self.base @ x)
            if self.F is None
            else self.base @ x + self.sign * ((self.F @ x) @ self.F)
        )

    def compute_diagonal_scales(self) -> Array:
        """Return the diagonal of base + F'F, with its zeros replaced by its mean."""
        diagonal = self.base.diagonal() + (0 if self.F is None else np.einsum("ij,ij->j", self.F, self.F))
        return np.where(diagonal > 0, diagonal, diagonal.mean() or 1.0)

    def compute_squared_row_norms(self, D: Matrix) -> Array:
        """Return the squared norms of the rows of D, in coordinates where the diagonal scales are 1."""
        return np.add.reduceat(D.data**2 / self.compute_diagonal_scales()[D.indices], D.indptr[:-1])


class KKTSolver(NamedTuple):
    factorize: KKTFactorizer
    regularization: float  # the minimum d that it supports, for a row of unit norm


def build_normal_equations_solver(H: Hessian, D: Matrix, regularization: float) -> KKTSolver:
    """Solve by a Cholesky factorization of K, in which H is lost to rounding if d < `regularization`."""
    diagonal_scales = H.compute_diagonal_scales()
    D_transposed = D.T
    is_low_rank = H.F is not None and H.sign > 0  # then the base alone is singular
    build_factorizer = _build_sparse_factorizer if sp.issparse(H.base) else _build_dense_factorizer
    factorize_normal = build_factorizer(H.base, D)

    def factorize_kkt(dual_diagonal: Array) -> KKTSolve:
        row_weights = 1 / dual_diagonal
        for shift in LOW_RANK_SHIFTS if is_low_rank else NORMAL_SHIFTS:
            solve_base = factorize_normal(row_weights, shift * diagonal_scales)
            if solve_base is not None:
                break
        else:
            raise LinAlgError("The Newton system is not positive definite.")
        solve_normal = solve_base
        if H.F is not None:
            solve_normal = build_woodbury_solver(solve_base, H.F, H.sign * (1 - WOODBURY_REGULARIZATION))

        def solve_kkt(r: Array, g: Array) -> tuple[Array, Array]:
            x = solve_normal(r - D_transposed @ (row_weights * g))
            return x, row_weights * (D @ x + g)

        return solve_kkt

    if is_low_rank:
        regularization = max(regularization, LOW_RANK_REGULARIZATION)
    return KKTSolver(factorize_kkt, regularization)


def build_augmented_solver(H: Hessian, D: Matrix) -> KKTSolver:
    """Solve for an ill-conditioned D, such as high-order differences, whose condition number K would square.

    If the augmented system is small or has a narrow band, it replaces K once d becomes small.
    """
    factorize_augmented = _build_band_factorizer(H, D) if H.F is None else None
    if factorize_augmented is None:
        return build_normal_equations_solver(H, D, NORMAL_REGULARIZATION)
    has_positive_diagonal = H.base.diagonal().all()
    if sp.issparse(H.base) and (sum(D.shape) < MAX_AUGMENTED_ONLY_SIZE or not has_positive_diagonal):
        return KKTSolver(factorize_augmented, AUGMENTED_REGULARIZATION)
    factorize_normal = build_normal_equations_solver(H, D, NORMAL_REGULARIZATION).factorize
    threshold = (
        MIN_ACCURATE_DUAL_DIAGONAL * H.compute_squared_row_norms(D) if has_positive_diagonal else np.inf
    )

    def factorize_kkt(dual_diagonal: Array) -> KKTSolve:
        if (dual_diagonal > threshold).all():
            return factorize_normal(dual_diagonal)
        return factorize_augmented(dual_diagonal)

    return KKTSolver(factorize_kkt, AUGMENTED_REGULARIZATION)


def build_bordered_solver(
    H: Hessian, D: Matrix, build_solver: Callable[[Hessian, Matrix], KKTSolver]
) -> KKTSolver:
    """Keep dense rows A of D, such as a sum of all coefficients, out of a sparse K, which they would fill.

    `build_solver` handles the other rows. The duals of A solve a system with the matrix A K⁻¹A' + diag(d).
    """
    p = D.shape[1]
    dense_mask = np.diff(D.indptr) > max(DENSE_ROW_FACTOR * np.sqrt(p), MAX_CHOLESKY_BANDWIDTH)
    if not sp.issparse(H.base) or not 0 < np.count_nonzero(dense_mask) <= MAX_BORDER_ROWS:
        return build_solver(H, D)
    sparse_mask = ~dense_mask
    A = D[dense_mask].toarray()
    inner_solver = build_solver(H, D[sparse_mask])
    zero_rows = np.zeros(np.count_nonzero(sparse_mask))

    def factorize_kkt(dual_diagonal: Array) -> KKTSolve:
        solve_inner = inner_solver.factorize(dual_diagonal[sparse_mask])
        x_responses, u_responses = map(np.array, zip(*(solve_inner(row, zero_rows) for row in A)))
        schur_complement = A @ x_responses.T + np.diag(dual_diagonal[dense_mask])

        def solve_kkt(r: Array, g: Array) -> tuple[Array, Array]:
            x, inner_duals = solve_inner(r, g[sparse_mask])
            border_duals = np.linalg.solve(schur_complement, A @ x + g[dense_mask])
            u = scatter_values(border_duals, dense_mask, len(g))
            u[sparse_mask] = inner_duals - border_duals @ u_responses
            return x - border_duals @ x_responses, u

        return solve_kkt

    return KKTSolver(factorize_kkt, inner_solver.regularization)


def _build_band_factorizer(H: Hessian, D: Matrix) -> KKTFactorizer | None:
    """Prepare a banded LU of the equilibrated augmented system. Return None if the band is too wide."""
    row_count, p = D.shape
    size = p + row_count
    if H.base.size + D.nnz > MAX_LU_BANDWIDTH * size + 100_000:
        return None
    dual_scales = H.compute_squared_row_norms(D) ** -0.5
    scales = np.concatenate([H.compute_diagonal_scales() ** -0.5, dual_scales])
    H_values, H_rows, H_columns = get_entries(H.base)
    D_values, D_rows, D_columns = get_entries(D)
    rows = np.concatenate([H_rows, D_rows + p, D_columns])
    columns = np.concatenate([H_columns, D_columns, D_rows + p])
    values = np.concatenate([H_values, D_values, D_values]) * scales[rows] * scales[columns]
    band = ReorderedBand(build_csr(values, rows, columns, (size, size)))
    if band.bandwidth > MAX_LU_BANDWIDTH and size * band.bandwidth**2 > MAX_LU_FLOPS:
        return None
    primal_shift = np.full(p, AUGMENTED_SHIFT)
    dual_factors = -(dual_scales**2)
    is_compiled = band.bandwidth <= MAX_COMPILED_LU_BANDWIDTH and size >= MIN_COMPILED_LU_SIZE
    lu_class = NarrowBandedLU if is_compiled else BandedLU

    def factorize_kkt(dual_diagonal: Array) -> KKTSolve:
        lu = band.factorize(np.concatenate([primal_shift, dual_diagonal * dual_factors]), lu_class)

        def solve_kkt(r: Array, g: Array) -> tuple[Array, Array]:
            solution = lu.solve(np.concatenate([r, -g]) * scales) * scales
            return solution[:p], solution[p:]

        return solve_kkt

    return factorize_kkt


def _build_dense_factorizer(H: Array, D: Matrix) -> NormalFactorizer:
    row_count, p = D.shape
    dense_D = to_dense(D) if D.nnz > row_count * p / 8 else None

    def factorize_normal(row_weights: Array, shift: Array) -> LinearMap | None:
        if dense_D is None:
            K = H.copy("C")
            _add_weighted_gram(K.ravel(), p, D.indptr, D.indices, D.data, row_weights)
        else:
            scaled = dense_D * np.sqrt(row_weights)[:, None]
            K = H + scaled.T @ scaled
        K.flat[:: p + 1] += shift
        cholesky = factorize_cholesky(K, overwrite=True)
        return None if cholesky is None else cholesky.solve_vector  # a dense base has no low-rank term

    return factorize_normal


def _build_sparse_factorizer(H: Matrix, D: Matrix) -> NormalFactorizer:
    lower = sp.tril(H, format="coo")
    row_spans = D.indices[D.indptr[1:] - 1] - D.indices[D.indptr[:-1]]
    bandwidth = int(max(row_spans.max(initial=0), (lower.row - lower.col).max(initial=0)))

    def factorize_general(row_weights: Array, shift: Array) -> LinearMap | None:
        lu = factorize_symmetric_sparse(H + D.T @ (sp.diags_array(row_weights) @ D) + sp.diags_array(shift))
        return None if lu is None else lu.solve

    if bandwidth > MAX_CHOLESKY_BANDWIDTH:
        check_factor_size(H, D)
        return factorize_general
    bands = np.zeros((H.shape[0], bandwidth + 1))
    bands[lower.col, lower.row - lower.col] = lower.data

    def factorize_banded(row_weights: Array, shift: Array) -> LinearMap | None:
        K = bands.copy()
        K[:, 0] += shift
        _add_weighted_gram(K.ravel(), bandwidth, D.indptr, D.indices, D.data, row_weights)
        cholesky = factorize_banded_cholesky(K.T, overwrite=True)
        return None if cholesky is None else cholesky.solve

    return factorize_banded


@jit_fastmath
def _add_weighted_gram(
    K: Array, stride: int, indptr: Array, indices: Array, data: Array, row_weights: Array
) -> None:
    """Add one triangle of D' diag(row_weights) D to K, which stores entry (i, j) at i * stride + j."""
    for row in range(len(row_weights)):
        stop = np.uint64(indptr[row + 1])
        for a in range(np.uint64(indptr[row]), stop):
            for b in range(a, stop):
                K[np.uint64(indices[a] * stride + indices[b])] += row_weights[row] * data[a] * data[b]
