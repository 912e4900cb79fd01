"""Gram matrices of a dense X that are summed in float32, which takes half the time of float64.

Their entries have about seven digits, so they serve only as preconditioners: the caller computes residuals in
float64, and forms the exact matrix if its iterative refinement would contract slowly. Below, A = sqrt(W) Xc.
"""

from typing import Literal

import numpy as np
from scipy.linalg import blas, lapack

from l1forms.linalg.factorization import factorize_shifted, replace_zeros, run_inverse_iteration
from l1forms.problem.design import DesignMatrix
from l1forms.utils.typing import Array

MIN_GRAM_DIMENSION = 200  # below it, the refinement's passes over X cost more than float32 saves
MIN_GRAM_FLOPS = 1e8
MAX_COLUMN_NORM = 1e12  # and its reciprocal is the minimum, so that the products stay in the range of float32
MAX_NORM_DOMINANCE = 1e4  # of a column's squared norm, over the estimate of the smallest eigenvalue of A A'
CHUNK_LENGTH = 4096  # of the sums in one BLAS call
MAX_CONTRACTION = 0.1  # the factor by which a step of iterative refinement must reduce the error
SAMPLE_ROWS_PER_COLUMN = 1.5
MAX_SAMPLE_FRACTION = 0.2  # of the rows
MAX_PROBE_ERROR = 1e-3  # relative


def prefers_single_precision(design: DesignMatrix) -> bool:
    """Return whether the smaller of A'A and A A' is worth approximating."""
    n, p = design.n, design.p
    if design.is_sparse or min(n, p) < MIN_GRAM_DIMENSION or n * p * min(n, p) < MIN_GRAM_FLOPS:
        return False
    norms = np.sort(design.column_norms)
    if not 1 / MAX_COLUMN_NORM < norms[0] <= norms[-1] < MAX_COLUMN_NORM:
        return False
    return p <= n or bool(n * norms[-1] ** 2 < MAX_NORM_DOMINANCE * np.sum(norms[:-n] ** 2))


def has_collinear_sample(design: DesignMatrix, shift: float) -> bool:
    """Return whether the first rows of a tall X predict that A'A + `shift` I is too ill-conditioned."""
    row_count = int(SAMPLE_ROWS_PER_COLUMN * design.p)
    if row_count > MAX_SAMPLE_FRACTION * design.n:
        return False
    sample = design.matrix[:row_count] - design.column_means
    sample *= design.column_norms / replace_zeros(np.linalg.norm(sample, axis=0))
    factorization = factorize_shifted(sample.T @ sample, shift)
    return factorization is None or factorization.is_ill_conditioned


def approximate_gram(design: DesignMatrix) -> Array:
    """Return A'A."""
    gram = _sum_outer_products(design.matrix, None if design.weights is None else design.sqrt_weights)
    means = design.column_means
    gram -= np.outer(design.weight_sum * means, means)
    return gram


def approximate_row_gram(design: DesignMatrix) -> Array:
    """Return A A'. It is not finite if a row of negligible weight overflows float32."""
    with np.errstate(over="ignore", invalid="ignore"):
        return design.whiten_columns(design.whiten_columns(_sum_outer_products(design.matrix.T)).T)


def _sum_outer_products(matrix: Array, row_scales: Array | None = None) -> Array:
    """Return B'B for B = diag(`row_scales`) `matrix`, which is converted in chunks of rows."""
    row_count, size = matrix.shape
    order: Literal["C", "F"] = "F" if matrix.flags.f_contiguous else "C"
    buffer = np.empty(size * min(row_count, CHUNK_LENGTH), np.float32)
    product = np.empty((size, size), np.float32)
    total = np.zeros((size, size))
    for start in range(0, row_count, CHUNK_LENGTH):
        rows = slice(start, start + CHUNK_LENGTH)
        source = matrix[rows]
        chunk = buffer[: source.size].reshape(source.shape, order=order)
        if row_scales is None:
            chunk[:] = source
        else:
            np.multiply(source, row_scales[rows, None], out=chunk)
        # SciPy's syrk would run on one thread.
        total += np.matmul(chunk.T, chunk, out=product)
    return total


def verify_full_rank(design: DesignMatrix, gram: Array) -> bool:
    """Return whether the columns of A are independent, and `gram` is a close preconditioner M of A'A.

    T = I - M⁻¹A'A maps each null vector of A to itself, and M nearly annihilates that vector. Inverse
    iteration with M converges to it from a random x, so ||T x|| << ||x||, with A'A x in float64, excludes it.
    """
    norms = design.column_norms
    factor, status = lapack.spotrf(gram.T.astype(np.float32), lower=True, clean=False, overwrite_a=True)
    if status:
        return False

    def solve(v: Array) -> Array:
        return blas.strsv(factor, blas.strsv(factor, v, lower=True), lower=True, trans=True)

    with np.errstate(over="ignore", invalid="ignore"):
        x = run_inverse_iteration(solve, norms)
        x /= np.linalg.norm(x)
        error = x - norms * solve(design.rmatvec(design.matvec(x / norms)))
        return bool(np.linalg.norm(error) <= MAX_PROBE_ERROR)
