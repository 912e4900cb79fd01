"""A `Factorization` by conjugate gradients, which get a sparse preconditioner if they stall."""

from collections.abc import Callable
from functools import cache, cached_property, partial

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, SuperLU, cg

from l1forms.linalg.factorization import (
    FACTORIZATION_SPEEDUP,
    NULL_SPACE_CURVATURE,
    BandedCholesky,
    Factorization,
    LinearMap,
    estimate_factorization_flops,
    factorize_banded_cholesky,
    factorize_cholesky,
    factorize_symmetric_sparse,
    replace_zeros,
    unscale_factorization,
)
from l1forms.utils import limits
from l1forms.utils.typing import Array, Matrix

CG_TOLERANCE = 1e-9  # relative residual
PRECONDITIONED_CG_TOLERANCE = 1e-13
DEFINITE_CG_TOLERANCE = 1e-14
MAX_CG_ITERATIONS = 5000
TRIAL_CG_ITERATIONS = 30  # after which a sparse factorization is considered
MAX_BAND_FILL = 20  # entries of a band for each non-zero, up to which it is factorized as a band
CG_ITERATION_OVERHEAD = 1e5  # in multiply-adds
DENSE_SPEEDUP = 10  # of an operation in a dense factorization, over one in a sparse factorization
MAX_QUICK_CG_RESIDUAL = 1e-3  # after the trial; finishing then costs less than estimating the fill-in
MAX_CG_RECOVERY_ERROR = 1e-4  # in the test for singularity
QUICK_RECOVERY_TOLERANCE = 3e-6  # the relative residual at which that test is first tried


class _SparsePreconditioner:
    """A factorization of the scaled F'F, for a sparse F. Each step is taken only on demand."""

    def __init__(self, build_factor: Callable[[], Matrix], scales: Array) -> None:
        self._build_factor = build_factor
        self._scales = scales

    @cached_property
    def _factor(self) -> Matrix:
        return sp.csr_array(self._build_factor() @ sp.diags_array(1 / self._scales))

    @cached_property
    def _gram(self) -> Matrix:
        return self._factor.T @ self._factor + NULL_SPACE_CURVATURE * sp.eye_array(len(self._scales))

    @cached_property
    def iteration_cost(self) -> float:
        """The number of conjugate-gradient iterations that cost as much as the factorization."""
        iteration_work = 4 * self._factor.nnz + CG_ITERATION_OVERHEAD
        work = np.sum(np.diff(self._factor.indptr) ** 2.0)
        if work > min(MAX_CG_ITERATIONS * iteration_work, limits.SPARSE_ENTRIES):
            return np.inf
        if np.sqrt(self._sparse_flops * len(self._scales)) > limits.FACTOR_ENTRIES:  # bounds its entries
            return np.inf
        return (work + min(self._sparse_flops, self._dense_flops) / FACTORIZATION_SPEEDUP) / iteration_work

    @cached_property
    def _sparse_flops(self) -> float:
        return estimate_factorization_flops(self._gram)

    @property
    def _dense_flops(self) -> float:
        """The number of operations of a sparse factorization that cost as much as a dense one."""
        size = len(self._scales)
        return size**3 / (3 * DENSE_SPEEDUP) if size**2 <= limits.DENSE_ENTRIES else np.inf

    @cached_property
    def inverse(self) -> LinearOperator | None:
        size = len(self._scales)
        if self._dense_flops < self._sparse_flops:
            cholesky = factorize_cholesky(self._gram.toarray(order="C"), overwrite=True)
            return cholesky and LinearOperator((size, size), cholesky.solve_vector, dtype=float)
        lower = sp.tril(self._gram, format="coo")
        bandwidth = int((lower.row - lower.col).max())
        factorization: BandedCholesky | SuperLU | None
        if size * bandwidth <= MAX_BAND_FILL * lower.nnz:
            bands = np.zeros((bandwidth + 1, size), order="F")
            bands[lower.row - lower.col, lower.col] = lower.data
            factorization = factorize_banded_cholesky(bands, overwrite=True)
        else:
            factorization = factorize_symmetric_sparse(self._gram)
        return factorization and LinearOperator((size, size), factorization.solve, dtype=float)


def build_iterative_solver(
    multiply_hessian: LinearMap,
    scales: Array,
    build_sparse_factor: Callable[[], Matrix] | None = None,
    *,
    is_definite: bool = False,
) -> Factorization:
    """Solve by conjugate gradients, for an H that is too large to be dense. `multiply_hessian(x)` is H x.

    `build_sparse_factor` returns a sparse F such that F'F - H has low rank. Once the iterations have cost as
    much as a factorization of F'F, that becomes the preconditioner, and a few more iterations suffice.
    If H `is_definite`, it is not regularized, and is solved about as accurately as by a factorization.
    """
    scales = replace_zeros(scales)
    size = len(scales)
    regularization = 0.0 if is_definite else NULL_SPACE_CURVATURE
    tolerance = DEFINITE_CG_TOLERANCE if is_definite else CG_TOLERANCE

    product_count = 0  # over all right-hand sides

    def multiply_regularized(x: Array) -> Array:
        nonlocal product_count
        product_count += 1
        return multiply_hessian(x / scales) / scales + regularization * x

    H = LinearOperator((size, size), multiply_regularized, dtype=float)

    preconditioner = build_sparse_factor and _SparsePreconditioner(build_sparse_factor, scales)
    inverse = None

    def solve(v: Array, x: Array | None = None) -> Array:
        nonlocal inverse
        run_iterations = partial(cg, H, v, rtol=tolerance)
        if preconditioner and inverse is None:
            x, status = run_iterations(x, maxiter=TRIAL_CG_ITERATIONS)
            if status and np.linalg.norm(H @ x - v) <= MAX_QUICK_CG_RESIDUAL * np.linalg.norm(v):
                x, status = run_iterations(x, maxiter=3 * TRIAL_CG_ITERATIONS)
            if status and preconditioner.iteration_cost > MAX_CG_ITERATIONS:
                x, status = run_iterations(x, maxiter=MAX_CG_ITERATIONS)
            elif status and preconditioner.iteration_cost > product_count + 1:
                x, status = run_iterations(x, maxiter=int(preconditioner.iteration_cost - product_count))
            if not status or preconditioner.iteration_cost > MAX_CG_ITERATIONS:
                return x
            inverse = preconditioner.inverse
        if inverse is None:
            return run_iterations(x, maxiter=MAX_CG_ITERATIONS)[0]
        return run_iterations(x, rtol=PRECONDITIONED_CG_TOLERANCE, maxiter=TRIAL_CG_ITERATIONS, M=inverse)[0]

    @cache
    def is_singular() -> bool:
        """A random x can be recovered from H x only if H is nonsingular."""
        if is_definite:
            return False
        x = np.random.default_rng(0).standard_normal(size)
        v = H @ x - NULL_SPACE_CURVATURE * x
        estimate = None
        if inverse is None:  # a rough solve suffices if H is well conditioned
            estimate = cg(H, v, rtol=QUICK_RECOVERY_TOLERANCE, maxiter=2 * TRIAL_CG_ITERATIONS)[0]
            if np.abs(estimate - x).max() <= MAX_CG_RECOVERY_ERROR:
                return False
        return bool(np.abs(solve(v, estimate) - x).max() > MAX_CG_RECOVERY_ERROR)

    return unscale_factorization(Factorization(solve, is_singular), scales)
