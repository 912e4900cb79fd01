"""Matrix factorizations, each set up once and then applied to many right-hand sides.

The primitives come first: dense and banded Cholesky, symmetric SuperLU, banded LU and the Woodbury identity.
They report a singular matrix to the caller, and apply no tolerance of their own.

The functions that return a `Factorization` solve H x = v for H = F'F, which may be singular. Their argument
`scales` estimates the column norms of F, so the scaled H has a diagonal of at most about 1. The null space of
the scaled H gets the curvature `NULL_SPACE_CURVATURE`. A Newton step in it is therefore either negligible, or
so long that the ratio test stops it at a kink.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import blas, lapack, lu_factor, lu_solve, svd
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import SuperLU, splu

from l1forms.errors import SolveError
from l1forms.utils.arrays import EPS, to_dense
from l1forms.utils.blas_threads import call_factorization
from l1forms.utils.typing import Array, Matrix

NULL_SPACE_CURVATURE = 1e-11
RANK_TOLERANCE = 1e-13  # a smaller singular value of the scaled F counts as 0
SINGULAR_PIVOT = 64 * EPS  # a smaller LDL' pivot of the scaled H counts as 0
INVERSE_ITERATIONS = 3
THRESHOLD_ITERATIONS = 2  # of inverse iteration, where only the order of magnitude matters
MIN_CHOLESKY_PIVOT = 1e-4  # of the scaled H; below it, the SVD of F replaces the Cholesky factorization
MIN_WELL_CONDITIONED_PIVOT = 1e-2
MAX_BANDED_LU_WIDTH = 20  # lower plus upper bandwidth; above it, `factorize_square_sparse` uses SuperLU
MAX_QR_ITERATION_DIMENSION = 100  # of an SVD; a larger one uses divide and conquer
SVD_FLOPS_FACTOR = 6  # times the entries and the smaller dimension
MAX_SPARSE_PRODUCT_DENSITY = 0.1  # of F; above it, F'F is faster as a dense product
MIN_BORDER_DEGREE = 40  # non-zeros of a dense row of a sparse matrix, which also needs sqrt(size)
KKT_PANEL_SIZE = 4  # columns; SuperLU's default is nearly twice as slow where there is little fill
BORDER_ROW_SCALE = 2.0**-10
# Below the regularization of a KKT matrix, which is then the pivot. With several dense rows that are linearly
# dependent, such pivots would make their Schur complement singular.
SINGLE_BORDER_ROW_SCALE = 2.0**-40

# The stiffness of H = G + C'C is the largest squared entry of C, divided by the largest entry of G.
MAX_WELL_CONDITIONED_STIFFNESS = 1e3
MAX_NORMAL_EQUATIONS_STIFFNESS = 1e8
MAX_SADDLE_POINT_BANDWIDTH = 50
MIN_SADDLE_POINT_PIVOT = 1e-10

FACTORIZATION_SPEEDUP = 4  # of an operation in a factorization, over one in a matrix-vector product


type LinearMap = Callable[[Array], Array]


class Cholesky(NamedTuple):
    """A dense factorization A = L L'. Only the lower triangle of `factor` is defined."""

    factor: Array

    @property
    def pivots(self) -> Array:
        """The diagonal of L."""
        return self.factor.diagonal()

    def solve(self, rhs: Array) -> Array:
        """Return A⁻¹ `rhs`, for a vector or a matrix."""
        return lapack.dpotrs(self.factor, rhs, lower=True)[0]

    def solve_vector(self, rhs: Array) -> Array:
        """Return A⁻¹ `rhs` for a vector, by two BLAS triangular solves: half the time of `solve`."""
        return blas.dtrsv(self.factor, blas.dtrsv(self.factor, rhs, lower=True), lower=True, trans=True)


def factorize_cholesky(
    matrix: Array, *, overwrite: bool = False, min_pivot: Array | float | None = None
) -> Cholesky | None:
    """Factorize the symmetric `matrix` from its upper triangle. With `overwrite`, that may be in place.

    Return None unless it is positive definite and each pivot exceeds `min_pivot` (a scalar, or one per row).
    """
    factor, status = call_factorization(
        len(matrix) ** 3 / 3, lapack.dpotrf, matrix.T, lower=True, clean=False, overwrite_a=overwrite
    )
    return None if status or _has_small_pivot(factor, min_pivot) else Cholesky(factor)


def compute_upper_cholesky(matrix: Array, *, min_pivot: Array | float | None = None) -> Array | None:
    """Return the upper triangular R with R'R = `matrix`, or None as `factorize_cholesky` does."""
    factor, status = lapack.dpotrf(matrix)
    return None if status or _has_small_pivot(factor, min_pivot) else factor


def _has_small_pivot(factor: Array, min_pivot: Array | float | None) -> bool:
    return min_pivot is not None and bool(np.count_nonzero(factor.diagonal() > min_pivot) < len(factor))


class BandedCholesky(NamedTuple):
    """A factorization A = L L' in LAPACK's lower band storage: `bands[i - j, j]` is L[i, j]."""

    bands: Array

    @property
    def pivots(self) -> Array:
        """The diagonal of L."""
        return self.bands[0]

    def solve(self, rhs: Array) -> Array:
        """Return A⁻¹ `rhs`, for a vector or a matrix."""
        return lapack.dpbtrs(self.bands, rhs, lower=True)[0]


def factorize_banded_cholesky(bands: Array, *, overwrite: bool = False) -> BandedCholesky | None:
    """Factorize A, where `bands[i - j, j]` is A[i, j]. Return None unless A is positive definite.

    The factorization is in place if `overwrite` is true and `bands` is Fortran-contiguous.
    """
    factor, status = lapack.dpbtrf(bands, lower=True, overwrite_ab=overwrite)
    return None if status else BandedCholesky(factor)


def factorize_symmetric_sparse(matrix: Matrix) -> SuperLU | None:
    """Factorize a sparse symmetric `matrix` with diagonal pivots. Return None if a pivot is exactly zero.

    The pivots are `result.U.diagonal()`. Complex symmetric matrices are supported.
    """
    try:
        return splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options={"SymmetricMode": True})
    except RuntimeError:
        return None


def _find_dense_rows(degrees: Array) -> Array:
    """Return the mask of the rows to order last, from their non-zero counts: none if most are dense."""
    dense_mask = degrees > max(MIN_BORDER_DEGREE, np.sqrt(len(degrees)))
    return dense_mask & (np.count_nonzero(dense_mask) < len(degrees) / 2)


def factorize_bordered(matrix: Matrix, pivot_threshold: float) -> LinearMap:
    """Return a solver for a CSC `matrix` with a symmetric pattern and a full diagonal, by a sparse LU.

    A dense row that is a pivot row makes every row below it in that column dense. The dense rows and columns
    are therefore ordered last, and those rows are scaled down so that partial pivoting avoids them. SuperLU
    raises RuntimeError if `matrix` is singular.
    """
    degrees = np.diff(matrix.indptr)
    border_mask = _find_dense_rows(degrees)
    factorize = partial(
        splu, diag_pivot_thresh=pivot_threshold, relax=KKT_PANEL_SIZE, panel_size=KKT_PANEL_SIZE
    )
    if not border_mask.any():
        return factorize(matrix).solve
    inner = np.flatnonzero(~border_mask)
    border = np.flatnonzero(border_mask)
    pattern = matrix[:, inner][inner]
    pattern.data[:] = 1.0
    dominant = sp.csc_array(pattern + sp.diags_array(degrees[inner], dtype=float))  # only for its ordering
    order = np.append(
        inner[factorize(dominant).perm_c.argsort()], border[degrees[border].argsort(kind="stable")]
    )
    inverse_order = order.argsort()
    row_scales = np.where(
        border_mask[order], BORDER_ROW_SCALE if len(border) > 1 else SINGLE_BORDER_ROW_SCALE, 1.0
    )
    ordered = matrix[:, order][order]
    ordered.data *= row_scales[ordered.indices]
    lu = factorize(ordered, "NATURAL")

    def solve_system(rhs: Array) -> Array:
        scaled_rhs = (rhs[order].T * row_scales).T
        solution = lu.solve(scaled_rhs)
        solution += lu.solve(scaled_rhs - ordered @ solution)  # a tiny pivot loses digits in the border
        return solution[inverse_order]

    return solve_system


def estimate_factorization_flops(K: Matrix) -> float:
    """Return an upper bound for a sparse symmetric K: the work of a factorization that fills its envelope."""
    K = sp.csr_array(K + sp.eye_array(K.shape[0]))
    border_mask = _find_dense_rows(np.diff(K.indptr))
    inner = np.flatnonzero(~border_mask)
    inner_order = reverse_cuthill_mckee(K[inner][:, inner] if border_mask.any() else K, symmetric_mode=True)
    ranks = np.argsort(np.append(inner[inner_order], np.flatnonzero(border_mask)))
    first_columns = np.minimum.reduceat(ranks[K.indices], K.indptr[:-1])
    column_heights = np.cumsum(np.bincount(first_columns, minlength=len(ranks)) - 1.0)
    return float(column_heights @ column_heights)


class BandedLU:
    """An LU factorization with partial pivoting of a real or complex band matrix A.

    `bands[lower_width + upper_width + i - j, j]` is A[i, j]. It is Fortran-contiguous, has
    2 * `lower_width` + `upper_width` + 1 rows, and is overwritten.
    """

    def __init__(self, bands: Array, lower_width: int, upper_width: int) -> None:
        self._is_complex = bands.dtype.kind == "c"
        self._widths = (lower_width, upper_width)
        factorize = lapack.zgbtrf if self._is_complex else lapack.dgbtrf
        self._bands, self._swaps, status = factorize(bands, lower_width, upper_width, overwrite_ab=True)
        self.is_singular = bool(status)

    @property
    def pivots(self) -> Array:
        """The diagonal of U."""
        return self._bands[sum(self._widths)]

    def solve(self, rhs: Array) -> Array:
        """Return A⁻¹ `rhs`."""
        solve = lapack.zgbtrs if self._is_complex else lapack.dgbtrs
        return solve(self._bands, *self._widths, rhs, self._swaps)[0]


def factorize_square_sparse(matrix: Matrix) -> BandedLU | SuperLU:
    """Factorize a nonsingular sparse `matrix`, by a banded LU if its band is narrow without reordering."""
    matrix = sp.coo_array(matrix)
    offsets = matrix.row - matrix.col
    lower_width = int(offsets.max(initial=0))
    upper_width = -int(offsets.min(initial=0))
    if not matrix.nnz or lower_width + upper_width > MAX_BANDED_LU_WIDTH:
        return splu(matrix.tocsc())
    bands = np.zeros((2 * lower_width + upper_width + 1, matrix.shape[0]), order="F")
    bands[lower_width + upper_width + offsets, matrix.col] = matrix.data
    return BandedLU(bands, lower_width, upper_width)


class ReorderedBandedLU(NamedTuple):
    """A factorization of A by a `BandedLU` of A[order][:, order]."""

    lu: BandedLU
    order: Array
    inverse_order: Array

    def solve(self, rhs: Array) -> Array:
        """Return A⁻¹ `rhs`."""
        return self.lu.solve(rhs[self.order])[self.inverse_order]


class ReorderedBand:
    """A CSR matrix with a symmetric pattern and no duplicate entries, in reverse Cuthill-McKee order.

    The constructor allocates no band storage, so a caller can reject a large `bandwidth` cheaply.
    """

    def __init__(self, matrix: Matrix) -> None:
        self._values = matrix.data
        self._order = reverse_cuthill_mckee(matrix, symmetric_mode=True).astype(np.intp)
        self._inverse_order = np.empty_like(self._order)
        self._inverse_order[self._order] = np.arange(len(self._order))
        self._columns = self._inverse_order[matrix.indices]
        self._offsets = np.repeat(self._inverse_order, np.diff(matrix.indptr)) - self._columns
        self.bandwidth = int(np.abs(self._offsets).max(initial=0))

    def _build_bands(self) -> Array:
        bands = np.zeros((3 * self.bandwidth + 1, len(self._order)), self._values.dtype, order="F")
        bands[2 * self.bandwidth + self._offsets, self._columns] = self._values
        return bands

    @cached_property
    def _cached_bands(self) -> Array:
        return self._build_bands()

    def factorize(
        self, diagonal_shift: Array | None = None, lu_class: type[BandedLU] = BandedLU
    ) -> ReorderedBandedLU:
        """Factorize matrix + diag(`diagonal_shift`). Calls with a shift reuse the band storage."""
        if diagonal_shift is None:
            bands = self._build_bands()
        else:
            bands = self._cached_bands.copy("F")
            bands[2 * self.bandwidth] += diagonal_shift[self._order]
        lu = lu_class(bands, self.bandwidth, self.bandwidth)
        return ReorderedBandedLU(lu, self._order, self._inverse_order)


def factorize_capacitance(row_gram: Array) -> Cholesky | None:
    """Factorize I + F F', the capacitance matrix of I + F'F, in the memory of `row_gram` = F F'."""
    row_gram.flat[:: len(row_gram) + 1] += 1
    return factorize_cholesky(row_gram, overwrite=True)


def apply_woodbury(
    vector: Array, multiply: LinearMap, solve_capacitance: LinearMap, multiply_adjoint: LinearMap
) -> Array:
    """Return `vector` - Z C⁻¹ F `vector`, where the three maps apply F, C⁻¹ and Z.

    By the Woodbury identity this is (S + F'F)⁻¹ S `vector`, for Z = S⁻¹F' and C = I + F Z.
    """
    return vector - multiply_adjoint(solve_capacitance(multiply(vector)))


def build_woodbury_solver(solve_base: LinearMap, F: Array, signed_weight: float) -> LinearMap:
    """Return the solver of S + F'F / `signed_weight`, where `solve_base` applies S⁻¹ to a vector or matrix.

    A negative `signed_weight` makes the capacitance matrix indefinite, so it is factorized by LU.
    """
    Z = solve_base(F.T)
    capacitance = lu_factor(signed_weight * np.eye(len(F)) + F @ Z, check_finite=False)
    solve_capacitance = partial(lu_solve, capacitance, check_finite=False)
    return lambda rhs: apply_woodbury(solve_base(rhs), F.__matmul__, solve_capacitance, Z.__matmul__)


class Factorization(NamedTuple):
    """A solver of H x = v for a positive semidefinite H = F'F."""

    solve: LinearMap
    is_singular: Callable[[], bool]
    is_ill_conditioned: bool = False  # if true, a small residual does not imply a small error
    project_null_space: LinearMap | None = None  # the component of v outside the range of a singular H


def unscale_factorization(factorization: Factorization, scales: Array) -> Factorization:
    """Return the factorization of H from that of diag(1 / `scales`) H diag(1 / `scales`)."""
    solve = factorization.solve
    project = factorization.project_null_space or (lambda v: NULL_SPACE_CURVATURE * solve(v))
    return Factorization(
        lambda v: solve(v / scales) / scales,
        factorization.is_singular,
        factorization.is_ill_conditioned,
        lambda v: project(v / scales) * scales,
    )


def compute_dense_gram(C: Matrix) -> Array:
    """Return C'C as a row-major array, for a sparse `C` of any density."""
    factor = to_dense(C) if C.nnz > MAX_SPARSE_PRODUCT_DENSITY * np.prod(C.shape) else C
    return np.ascontiguousarray(to_dense(factor.T @ factor).T)


def replace_zeros(values: Array) -> Array:
    """Return the non-negative `values` with zeros replaced by the smallest positive entry, or by 1."""
    if np.count_nonzero(values) == values.size:
        return values
    return np.where(values > 0, values, values[values > 0].min() if values.any() else 1.0)


def factorize_diagonal(diagonal: Array, scales: Array) -> Factorization:
    """Factorize H = diag(`diagonal`)."""
    null_mask = diagonal <= (RANK_TOLERANCE * scales) ** 2
    is_singular = bool(null_mask.any())
    if is_singular:
        diagonal = np.where(null_mask, NULL_SPACE_CURVATURE * replace_zeros(scales) ** 2, diagonal)
    return Factorization(lambda v: v / diagonal, lambda: is_singular)


def factorize_dense(
    gram: Array,
    scales: Array,
    build_factor: Callable[[], Array],
    factorize_dependent: Callable[[], Factorization | None] = lambda: None,
) -> Factorization:
    """Factorize H = `gram` by Cholesky or, if a pivot is small, by the SVD of F = `build_factor()`.

    `factorize_dependent` is tried before the SVD.
    """
    if not len(gram):
        return factorize_diagonal(scales, scales)
    scales = replace_zeros(scales)
    cholesky = factorize_cholesky(gram)
    if cholesky is not None:
        smallest_pivot = float((cholesky.pivots / scales).min())
        if smallest_pivot > MIN_CHOLESKY_PIVOT:
            return Factorization(cholesky.solve, lambda: False, smallest_pivot < MIN_WELL_CONDITIONED_PIVOT)
    return factorize_dependent() or unscale_factorization(_factorize_by_svd(build_factor() / scales), scales)


def factorize_with_null_space(
    solve_consistent: LinearMap, null_vectors: Array, scales: Array
) -> Factorization:
    """Factorize H from a basis of its null space, and a map to any solution for a v in its range."""
    Q = np.linalg.qr(scales[:, None] * null_vectors)[0]

    def project_null_space(v: Array) -> Array:
        return Q @ (v @ Q)

    def solve(v: Array) -> Array:
        null_part = project_null_space(v)
        x = scales * solve_consistent(scales * (v - null_part))
        return x - project_null_space(x) + null_part / NULL_SPACE_CURVATURE

    return unscale_factorization(Factorization(solve, lambda: Q.size > 0, True, project_null_space), scales)


def factorize_shifted(gram: Array, shift: Array | float) -> Factorization | None:
    """Factorize H = `gram` + diag(`shift`), overwriting `gram`. Return None if H is nearly singular."""
    gram.flat[:: len(gram) + 1] += shift
    scales = np.sqrt(gram.diagonal())
    cholesky = factorize_cholesky(gram, overwrite=True, min_pivot=MIN_CHOLESKY_PIVOT * scales)
    if cholesky is None:
        return None
    is_ill_conditioned = bool((cholesky.pivots < MIN_WELL_CONDITIONED_PIVOT * scales).any())
    return Factorization(cholesky.solve_vector, lambda: False, is_ill_conditioned)


def compute_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """Return the thin SVD. Divide and conquer is much faster on a large matrix, but can fail to converge."""
    flops = SVD_FLOPS_FACTOR * matrix.size * min(matrix.shape)
    run_driver = partial(call_factorization, flops, svd, matrix, full_matrices=False, check_finite=False)
    if min(matrix.shape) > MAX_QR_ITERATION_DIMENSION:
        with suppress(np.linalg.LinAlgError):
            return run_driver(lapack_driver="gesdd")
    return run_driver(lapack_driver="gesvd")


def _factorize_by_svd(F: Matrix) -> Factorization:
    row_count, column_count = F.shape
    if row_count > column_count:
        F = np.linalg.qr(F, mode="r")
    _, singular_values, vectors = compute_svd(F)
    range_mask = singular_values > RANK_TOLERANCE * max(1.0, singular_values[0])
    singular_values = singular_values[range_mask]
    vectors = vectors[range_mask]
    is_singular = len(singular_values) < column_count

    def project_null_space(v: Array) -> Array:
        return v - (vectors @ v) @ vectors

    def solve(v: Array) -> Array:
        x = (vectors @ v / singular_values**2) @ vectors
        if not is_singular:
            return x
        # Project twice, since the division amplifies what one projection leaves in the range.
        return x + project_null_space(project_null_space(v)) / NULL_SPACE_CURVATURE

    return Factorization(solve, lambda: is_singular, True, project_null_space)


def run_inverse_iteration(solve: LinearMap, scales: Array, step_count: int = INVERSE_ITERATIONS) -> Array:
    """Return x / e, where e estimates the least eigenvalue of the scaled H, and x its unit eigenvector.

    `solve` applies H⁻¹. The start is pseudo-random.
    """
    vector = np.sin(np.arange(1.0, len(scales) + 1) ** 2)
    for _ in range(step_count):
        vector = scales * solve(scales * vector / np.linalg.norm(vector))
    return vector


def has_small_eigenvalue(solve: LinearMap, scales: Array, threshold: float = SINGULAR_PIVOT) -> bool:
    """Return whether the scaled H has an eigenvalue below `threshold`.

    The pivots miss a null vector whose last entries are tiny, as that of a spline between missing points.
    """
    return not threshold * np.linalg.norm(run_inverse_iteration(solve, scales, THRESHOLD_ITERATIONS)) < 1


def factorize_banded(bands: Array, squared_scales: Array) -> Factorization:
    """Factorize the H with `bands[i - j, j]` = H[i, j]. If H is singular, `bands` is regularized in place."""
    cholesky = factorize_banded_cholesky(bands)
    is_singular = (
        cholesky is None
        or bool((cholesky.pivots**2 < SINGULAR_PIVOT * squared_scales).any())
        or has_small_eigenvalue(cholesky.solve, np.sqrt(squared_scales))
    )
    if is_singular:
        bands[0] += NULL_SPACE_CURVATURE * squared_scales
        cholesky = factorize_banded_cholesky(bands)
    if cholesky is None:
        raise SolveError("The regularized banded Gram matrix is not positive definite.")
    solve = cholesky.solve
    return Factorization(
        solve, lambda: is_singular, False, lambda v: NULL_SPACE_CURVATURE * squared_scales * solve(v)
    )


def factorize_sparse(gram: Matrix, scales: Array) -> Factorization:
    """Factorize the sparse H = `gram` with diagonal pivots."""
    if gram.nnz == np.count_nonzero(gram.diagonal()):
        return factorize_diagonal(gram.diagonal(), scales)
    scales = replace_zeros(scales)
    gram = sp.diags_array(1 / scales) @ gram @ sp.diags_array(1 / scales)

    def factorize_shifted(shift: float) -> SuperLU | None:
        return factorize_symmetric_sparse(gram + shift * sp.eye_array(len(scales)))

    lu = factorize_shifted(0.0)
    is_singular = lu is None or bool(lu.U.diagonal().min() < SINGULAR_PIVOT)
    if is_singular:
        lu = factorize_shifted(NULL_SPACE_CURVATURE)
    if lu is None:
        raise SolveError("The regularized sparse Gram matrix is singular.")
    solve = lu.solve
    test_singularity = cache(lambda: is_singular or has_small_eigenvalue(solve, np.ones(len(scales))))
    return unscale_factorization(Factorization(solve, test_singularity), scales)


def factorize_stiff(gram: Matrix, C: Matrix, scales: Array) -> Factorization:
    """Factorize the sparse H = `gram` + C'C, where C'C may be so large that `gram` is lost in the sum."""
    gram_scale = gram.diagonal().max(initial=0)
    stiffness = np.abs(C.data).max(initial=0) ** 2 / gram_scale if gram_scale else 0.0
    if stiffness > MAX_NORMAL_EQUATIONS_STIFFNESS:
        factorization = _factorize_saddle_point(gram, C, gram_scale)
        if factorization is not None:
            return factorization
    is_ill_conditioned = stiffness > MAX_WELL_CONDITIONED_STIFFNESS
    return factorize_sparse(gram + C.T @ C, scales)._replace(is_ill_conditioned=is_ill_conditioned)


def _factorize_saddle_point(gram: Matrix, C: Matrix, gram_scale: float) -> Factorization | None:
    """Factorize [[gram, C'], [C, -I]] [x; C x] = [v; 0]. Return None if it is singular or not banded."""
    row_count, column_count = C.shape
    C = C / np.sqrt(gram_scale)
    matrix = sp.block_array([[gram / gram_scale, C.T], [C, -sp.eye_array(row_count)]], format="csr")
    band = ReorderedBand(matrix)
    if band.bandwidth > MAX_SADDLE_POINT_BANDWIDTH:
        return None
    reordered = band.factorize()
    if not np.abs(reordered.lu.pivots).min() > MIN_SADDLE_POINT_PIVOT:
        return None
    padding = np.zeros(row_count)

    def solve(v: Array) -> Array:
        return reordered.solve(np.append(v / gram_scale, padding))[:column_count]

    return Factorization(solve, lambda: False, is_ill_conditioned=True)
