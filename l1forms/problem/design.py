"""The design matrix: a column-major copy of X, its row weights, and products with the centered matrix.

With an intercept, the model uses the centered matrix Xc = X - 1 m', where m holds the weighted column means.
Xc is never formed, so a sparse X stays sparse: each product subtracts the mean from its result. That would
cancel digits in a column whose mean dominates its spread, so such a column is shifted when X is copied.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.linalg import blas

from l1forms.utils.arrays import EPS, compute_max, make_aligned, make_filled, make_readonly, to_dense
from l1forms.utils.typing import Array, Matrix
from l1forms.utils.validation import MAX_MAGNITUDE, validate_finite

TILE_ENTRY_COUNT = 153_216  # a tile of X with this many entries stays in the processor's cache
MAX_UNTILED_ENTRIES = 20_000
MIN_TILE_ROW_COUNT = 504
CACHE_ALIASING_STRIDE = 1024  # in bytes; rows that are a multiple of this apart map to the same cache sets
MAX_MEAN_SQUARE_FRACTION = 0.8  # of a column's sum of squares; above it |mean| > 2 sd
CONSTANT_COLUMN_TOLERANCE = 2 * EPS  # of the shift; a smaller root mean square is rounding error
MAX_FULL_PRODUCT_ENTRIES = 200_000  # up to this size, X b does not skip the zeros of b
MAX_COLUMN_COPY_ENTRIES = 200_000  # the largest dense submatrix that X b copies
MAX_SUPPORT_FRACTION_DENSE = 1 / 2  # of the columns; X b uses only the support of b if it is smaller
MAX_SUPPORT_FRACTION_SPARSE = 1 / 16
MIN_GRAM_CHUNK_ROW_COUNT = 500
MAX_UNCOMPILED_ENTRIES = 600_000  # of an X whose weighted moments are computed without numba
MAX_UNCOMPILED_ROWS = 15_000


@dataclass(frozen=True, eq=False)
class DesignMatrix:
    """An immutable n x p matrix X, dense or sparse, with row weights w. W is diag(w).

    Attributes
    ----------
    stored_matrix
        The array behind `matrix`, or None if a subclass builds `matrix` on demand.
    weights
        w, or None if every weight is 1.
    shift
        The constant that was subtracted from each column: `matrix` = X - 1 shift'.
    column_means
        The weighted mean of each column of `matrix`, or 0 without an intercept.
    column_norms
        The weighted norm of each column of Xc.
    has_full_column_rank
        True if the columns are known to be independent. False means unknown.
    factor_columns
        For each factor, the indices of the indicator columns, which sum to 1.
    """

    n: int
    p: int
    stored_matrix: Matrix | None
    is_sparse: bool
    weights: Array | None
    weight_sum: float
    has_intercept: bool
    shift: Array
    column_means: Array
    column_norms: Array
    has_full_column_rank: bool = False
    factor_columns: tuple[Array, ...] = ()

    @cached_property
    def matrix(self) -> Matrix:
        """X - 1 shift', as a Fortran-ordered array or in CSC format."""
        return self.stored_matrix

    @cached_property
    def explicit_weights(self) -> Array:
        """w as an array, even if `weights` is None."""
        return make_filled(self.n, 1.0) if self.weights is None else self.weights

    @cached_property
    def sqrt_weights(self) -> Array:
        return np.sqrt(self.explicit_weights)

    def apply_weights(self, values: Array) -> Array:
        """Return W `values`. Without weights this is `values` itself, not a copy."""
        return values if self.weights is None else self.weights * values

    def compute_mean(self, values: Matrix) -> Matrix:
        """Return the weighted mean of a vector, or of each column of a matrix."""
        return values.T.dot(self.explicit_weights) / self.weight_sum

    def compute_norm(self, values: Array) -> float:
        """Return sqrt(sum w values²)."""
        return math.sqrt(values.dot(self.apply_weights(values)))

    def compute_product_norm(self, b: Array) -> float:
        """Return the weighted norm of Xc b."""
        return self.compute_norm(self.matvec(b))

    def center_values(self, values: Array) -> Array:
        """Return `values` minus their weighted mean if there is an intercept, and unchanged otherwise."""
        return values - self.compute_mean(values) if self.has_intercept else values

    def compute_intercept(self, center: float, b: Array) -> float:
        """Return the intercept b0 for which b0 + X b = `center` + Xc b."""
        return float(center - self.column_means.dot(b) - self.shift.dot(b)) if self.has_intercept else 0.0

    def matvec(self, b: Array) -> Array:
        """Return Xc b, for a vector or a matrix `b`."""
        matrix = self.matrix
        if matrix.size <= MAX_FULL_PRODUCT_ENTRIES or b.ndim > 1:
            return self.center_values(matrix.dot(b))
        max_fraction = MAX_SUPPORT_FRACTION_SPARSE if self.is_sparse else MAX_SUPPORT_FRACTION_DENSE
        if np.count_nonzero(b) >= max_fraction * self.p:
            return self.center_values(matrix @ b)
        support = (b != 0).nonzero()[0]
        if self.is_sparse or self.n * len(support) < MAX_COLUMN_COPY_ENTRIES:
            return self.center_values(matrix[:, support] @ b[support])
        sparse_row = sp.csr_array((b[support], support, [0, len(support)]), (1, self.p))
        return self.center_values((sparse_row @ matrix.T)[0])

    def rmatvec(self, residuals: Array) -> Array:
        """Return Xc' W `residuals`. With an intercept, `residuals` must be centered."""
        return self.matrix.T.dot(self.apply_weights(residuals))

    def multiply_transposed(self, values: Array) -> Array:
        """Return `matrix`' `values`, with no weights and no centering."""
        return self.matrix.T @ values

    def _is_all_columns(self, column_indices: Array) -> bool:
        return len(column_indices) == self.p and np.array_equal(column_indices, np.arange(self.p))

    def select_columns(self, column_indices: Array) -> DesignMatrix:
        """Return the design of these columns. It is this one if they are all the columns in order."""
        if self._is_all_columns(column_indices):
            return self
        return DesignMatrix(
            stored_matrix=self.matrix[:, column_indices], **self.select_fields(column_indices)
        )

    def select_fields(self, column_indices: Array) -> dict[str, Any]:
        """Return the required fields of the design of these columns, except `stored_matrix`."""
        return {
            "n": self.n,
            "p": len(column_indices),
            "is_sparse": self.is_sparse,
            "weights": self.weights,
            "weight_sum": self.weight_sum,
            "has_intercept": self.has_intercept,
            "shift": self.shift[column_indices],
            "column_means": self.column_means[column_indices],
            "column_norms": self.column_norms[column_indices],
        }

    def with_weights(self, weights: Array, moments: tuple[Array, Array] | None = None) -> DesignMatrix:
        """Return the design with other row weights, positive only where these are. It shares `matrix`.

        `moments` has sum w x and sum w x² for each column, if they are known.
        """
        sums, sums_of_squares = moments or self.compute_column_moments(weights, weights)[::2]
        weight_sum = float(weights.sum())
        means = sums / weight_sum if self.has_intercept and weight_sum else np.zeros(self.p)
        squared_norms = np.maximum(sums_of_squares - weight_sum * means**2, EPS * sums_of_squares)
        return replace(
            self,
            stored_matrix=self.stored_matrix if moments else self.matrix,
            weights=weights,
            weight_sum=weight_sum,
            column_means=means,
            column_norms=np.sqrt(squared_norms) * (self.column_norms > 0),
            has_full_column_rank=False,
        )

    def compute_column_moments(self, weights: Array, values: Array, *, is_compiled: bool = False) -> Array:
        """Return the rows sum w x, sum v x and sum w x² by column x of `matrix`, for other `weights`.

        `is_compiled` selects numba even for a small X, for a caller that has loaded it.
        """
        matrix = self.matrix
        moment_weights = np.array([weights, values])
        if not is_compiled and matrix.size <= MAX_UNCOMPILED_ENTRIES and self.n <= MAX_UNCOMPILED_ROWS:
            return _compute_moments(matrix, moment_weights, is_weighted=True)
        from l1forms.problem import design_kernels

        moments = np.zeros((3, self.p))
        if self.is_sparse:
            design_kernels.scan_sparse_columns(
                matrix.indptr, matrix.indices, matrix.data, moment_weights.T.copy(), moments
            )
        else:
            design_kernels.add_dense_moments(matrix.T, moment_weights, moments)
        return moments

    def compute_moments(self, weights: Array, dtype: type = float) -> tuple[Array, Array]:
        """Return `matrix`' w and `matrix`' W `matrix` for other `weights`, for a dense X.

        The products within a chunk of rows are summed in `dtype`.
        """
        weight_scale = float(weights.max()) or 1.0
        sqrt_weights = np.sqrt(weights / weight_scale)
        chunk_row_count = max(2 * TILE_ENTRY_COUNT // self.p, MIN_GRAM_CHUNK_ROW_COUNT)
        buffer: Array = np.empty((self.p + 1, min(chunk_row_count, self.n)), dtype)
        products: Any = None
        for start in range(0, self.n, chunk_row_count):
            rows = slice(start, start + chunk_row_count)
            chunk = buffer[:, : len(sqrt_weights[rows])]
            chunk[-1] = sqrt_weights[rows]
            self._scale_chunk(start, sqrt_weights[rows], buffer)
            chunk_products = np.multiply(chunk @ chunk.T, weight_scale, dtype=float)
            products = np.add(products, chunk_products, out=products) if start else chunk_products
        return products[-1, :-1], products[:-1, :-1]

    def _scale_chunk(self, start: int, scales: Array, out: Array) -> None:
        """Set row j of `out` to `scales` times the entries of column j from row `start` on."""
        np.multiply(self.matrix.T[:, start : start + len(scales)], scales, out=out[: self.p, : len(scales)])

    def multiply_whitened_adjoint(self, values: Array) -> Array:
        """Return Xc' sqrt(W) `values`, for any `values`."""
        weighted = values * self.sqrt_weights
        return self.matrix.T.dot(weighted) - self.column_means * weighted.sum()

    def build_unshifted_matrix(self) -> Matrix:
        """Return X, which is `matrix` with `shift` added back."""
        if not self.shift.any():
            return self.matrix
        if self.is_sparse:
            return self.matrix + sp.csr_array(np.ones((self.n, 1))) @ sp.csr_array(self.shift[None])
        return self.matrix + self.shift

    def get_weighted_columns(self, column_indices: Array) -> Matrix:
        """Return a copy of these columns of `matrix`, times sqrt(w) and not centered."""
        is_whole = self.is_sparse and self._is_all_columns(column_indices)
        columns = self.matrix.copy() if is_whole else self.matrix[:, column_indices]
        if self.weights is not None and self.is_sparse:
            columns.data *= self.sqrt_weights[columns.indices]
        elif self.weights is not None:
            columns *= self.sqrt_weights[:, None]
        return columns

    def whiten_columns(self, columns: Matrix) -> Array:
        """Return the n-row matrix `columns` as a dense array, centered and times sqrt(w)."""
        centered = self.center_values(to_dense(columns))
        return centered if self.weights is None else self.sqrt_weights[:, None] * centered

    def compute_gram_rows(self, column_indices: Array, first_row: int = 0) -> Array:
        """Return the rows from `first_row` on of Xc' W Xc, restricted to `column_indices`.

        A dense X is read in chunks of rows, so that no second copy of it is made.
        """
        column_count = len(column_indices)
        if self.is_sparse:
            columns = self.get_weighted_columns(column_indices)
            trailing_columns = columns[:, first_row:] if first_row else columns
            gram_rows = (trailing_columns.T @ columns).toarray(order="C")
        elif self.weights is None and not first_row and column_count == self.p:
            gram_rows = self.matrix.T.dot(self.matrix)
        else:
            gram_rows = np.zeros((column_count - first_row, column_count))
            chunk_row_count = max(column_count, MIN_GRAM_CHUNK_ROW_COUNT)
            for start in range(0, self.n, chunk_row_count):
                chunk = self.matrix.T[column_indices, start : start + chunk_row_count]
                if self.weights is not None:
                    chunk *= self.sqrt_weights[start : start + chunk_row_count]
                gram_rows[:, :first_row] += chunk[first_row:] @ chunk[:first_row].T
                gram_rows[:, first_row:] += chunk[first_row:] @ chunk[first_row:].T
        if self.has_intercept and gram_rows.size:
            scaled_means = math.sqrt(self.weight_sum) * self.column_means[column_indices]
            gram_rows = blas.dger(
                -1.0, scaled_means, scaled_means[first_row:], a=gram_rows.T, overwrite_a=True
            ).T
        return gram_rows

    def compute_gram(self, columns: Matrix) -> Array:
        """Return the dense A'A, for A = `whiten_columns(columns)`. Sparse columns are not made dense."""
        if not sp.issparse(columns):
            whitened = self.whiten_columns(columns)
            return whitened.T @ whitened
        gram = self.compute_uncentered_gram(columns).toarray()
        if self.has_intercept:
            means = self.compute_mean(columns)
            return gram - self.weight_sum * np.outer(means, means)
        return gram

    def compute_uncentered_gram(self, columns: Matrix) -> Matrix:
        """Return the sparse B' W B, for sparse `columns` B."""
        return columns.T @ (columns if self.weights is None else sp.diags_array(self.weights) @ columns)

    def compute_row_gram(self, columns: Matrix) -> Array:
        """Return the n x n matrix A A', for A = `whiten_columns(columns)`."""
        return self.whiten_row_products(columns @ columns.T)

    def whiten_row_products(self, products: Matrix) -> Array:
        """Return `compute_row_gram(columns)`, from `products` = `columns` `columns`'."""
        return self.whiten_columns(self.whiten_columns(products).T)


class IdentityDesign(DesignMatrix):
    """X = I with no intercept: the design of a signal. `matrix` is built only if it is read."""

    @classmethod
    def from_weights(cls, point_count: int, weights: Array | None) -> IdentityDesign:
        zeros = np.broadcast_to(0.0, point_count)
        return cls(
            n=point_count,
            p=point_count,
            stored_matrix=None,
            is_sparse=True,
            weights=weights,
            weight_sum=float(point_count if weights is None else weights.sum()),
            has_intercept=False,
            shift=zeros,
            column_means=zeros,
            column_norms=np.broadcast_to(1.0, point_count) if weights is None else np.sqrt(weights),
            has_full_column_rank=weights is None or bool(weights.all()),
        )

    @cached_property
    def matrix(self) -> Matrix:
        return sp.eye_array(self.p, format="csc")

    def matvec(self, b: Array) -> Array:
        return b

    def rmatvec(self, residuals: Array) -> Array:
        return self.apply_weights(residuals)

    def multiply_transposed(self, values: Array) -> Array:
        return values


def build_design(
    X: Matrix,
    y: Array,
    weights: Array | None,
    has_intercept: bool,
    *,
    has_full_column_rank: bool = False,
    factor_columns: tuple[Array, ...] = (),
    may_compile: bool = False,
) -> tuple[DesignMatrix, Array]:
    """Validate and copy X. Return its design and Xc' W y, which the same pass over X computes.

    With an intercept, `y` must be centered, and a column with |mean| > 2 sd is shifted by one of its own
    entries. In a sparse X such a column is almost full already. A column that varies only in its last bits
    becomes exactly 0 on the rows of positive weight.

    `may_compile` allows numba for a large X, for a caller whose solver will load it anyway.
    """
    n, p = X.shape
    is_sparse = sp.issparse(X)
    is_weighted = weights is not None
    moment_weights = np.empty((2, n))
    moment_weights[0] = 1.0 if weights is None else weights
    moment_weights[1] = y if weights is None else weights * y
    row_weights = moment_weights[0]
    weight_sum = float(n if weights is None else weights.sum())

    with np.errstate(over="ignore", invalid="ignore"):
        copy_matrix = _copy_sparse if is_sparse else _copy_dense
        is_compiled = may_compile and X.size > MAX_UNCOMPILED_ENTRIES
        matrix, (sums, correlations, sums_of_squares) = copy_matrix(
            X, moment_weights, is_weighted, is_compiled
        )
        means = sums * (has_intercept / weight_sum)
    # A NaN, infinite or huge entry shows in its sum of squares, so valid input needs no second pass.
    if not compute_max(sums_of_squares) < MAX_MAGNITUDE**2 * min(compute_max(row_weights), 1.0):
        validate_finite("X", X)

    shift = np.zeros(p)
    shifted_mask = sums * means > MAX_MEAN_SQUARE_FRACTION * sums_of_squares
    if np.count_nonzero(shifted_mask):
        shift[shifted_mask] = to_dense(matrix[[row_weights.argmax()]])[0, shifted_mask]
        if is_sparse:
            matrix = sp.csc_array(matrix - sp.csc_array(np.ones((n, 1))) @ sp.csc_array(shift[None]))
            moments = _compute_moments(matrix, moment_weights, is_weighted)
        else:
            moments = _copy_with_moments(matrix, matrix, moment_weights, is_weighted, shift)
        sums, correlations, sums_of_squares = moments
        means = sums / weight_sum
        error_bounds = weight_sum * (CONSTANT_COLUMN_TOLERANCE * shift) ** 2
        constant_mask = (sums_of_squares > 0) & (sums_of_squares <= error_bounds)
        if constant_mask.any():
            _zero_entries(matrix, row_weights > 0, constant_mask)
            for moment in means, correlations, sums_of_squares:
                moment[constant_mask] = 0.0

    sums_of_squares -= sums * means
    sums_of_squares[sums_of_squares < MAX_MAGNITUDE**-2] = 0.0  # their reciprocals would overflow
    design = DesignMatrix(
        n=n,
        p=p,
        stored_matrix=matrix,
        is_sparse=is_sparse,
        weights=weights,
        weight_sum=weight_sum,
        has_intercept=has_intercept,
        shift=shift,
        column_means=means,
        column_norms=np.sqrt(sums_of_squares),
        has_full_column_rank=has_full_column_rank,
        factor_columns=factor_columns,
    )
    return design, correlations


def _copy_sparse(
    X: Matrix, moment_weights: Array, is_weighted: bool, is_compiled: bool
) -> tuple[Matrix, Array]:
    """Return a copy of X in canonical CSC format, and its moments as in `_compute_moments`."""
    matrix = sp.csc_array(X, copy=True)
    if is_compiled:
        from l1forms.problem.design_kernels import scan_sparse_columns

        moments = np.empty((3, X.shape[1]))
        if scan_sparse_columns(matrix.indptr, matrix.indices, matrix.data, moment_weights.T.copy(), moments):
            matrix.has_canonical_format = True
            return matrix, moments
    matrix.sum_duplicates()
    return matrix, _compute_moments(matrix, moment_weights, is_weighted)


def _copy_dense(
    X: Array, moment_weights: Array, is_weighted: bool, is_compiled: bool
) -> tuple[Array, Iterable[Array]]:
    """Return a column-major copy of X, and its moments as in `_compute_moments`."""
    if X.size <= MAX_UNTILED_ENTRIES:
        matrix = np.array(X, float, order="F")
        return matrix, (*moment_weights.dot(matrix), moment_weights[0].dot(matrix * matrix))
    matrix = make_aligned(X.size).reshape(X.shape, order="F")
    if not (is_compiled and X.dtype == float and X.flags.aligned and X.flags.forc):
        return matrix, _copy_with_moments(X, matrix, moment_weights, is_weighted)
    from l1forms.problem import design_kernels

    moments = np.zeros((3, X.shape[1]))
    source = make_readonly(X.view())  # writeable and read-only arrays would be compiled separately
    if source.flags.f_contiguous:
        design_kernels.copy_with_moments(source.T, matrix.T, moment_weights, moments)
    else:
        design_kernels.transpose_with_moments(source, matrix.T, moment_weights, moments)
    return matrix, moments


def _copy_with_moments(
    source: Array, destination: Array, moment_weights: Array, is_weighted: bool, shift: Array | None = None
) -> Array:
    """Write `source` - `shift` to `destination` in tiles, and sum each tile's moments while it is cached."""
    n, p = source.shape
    if source.flags.f_contiguous:
        tile_row_count = min(n, TILE_ENTRY_COUNT)
    else:
        tile_row_count = min(n, max(MIN_TILE_ROW_COUNT, TILE_ENTRY_COUNT // p))
    tile_column_count = TILE_ENTRY_COUNT // tile_row_count
    has_cache_aliasing = source.strides[0] % CACHE_ALIASING_STRIDE == 0
    moments = np.zeros((3, p))
    for first_row in range(0, n, tile_row_count):
        rows = slice(first_row, first_row + tile_row_count)
        for first_column in range(0, p, tile_column_count):
            columns = slice(first_column, first_column + tile_column_count)
            source_tile = source[rows, columns]
            tile = destination[rows, columns]
            if shift is not None:
                np.subtract(source_tile, shift[columns], out=tile)
            else:
                tile[:] = source_tile.copy() if has_cache_aliasing else source_tile
            moments[:, columns] += _compute_moments(tile, moment_weights[:, rows], is_weighted)
    return moments


def _compute_moments(matrix: Matrix, moment_weights: Array, is_weighted: bool) -> Array:
    """Return sum v x for each row v of `moment_weights`, whose first is w, and then sum w x², by column x."""
    weights = moment_weights[0]
    if sp.issparse(matrix):
        squares = sp.csc_array((matrix.data**2, matrix.indices, matrix.indptr), shape=matrix.shape)
        sums_of_squares = weights @ squares
    elif is_weighted:
        sums_of_squares = np.vecdot(matrix.T**2, weights)
    else:
        sums_of_squares = np.vecdot(matrix.T, matrix.T)
    return np.array([*(row @ matrix for row in moment_weights), sums_of_squares])


def _zero_entries(matrix: Matrix, row_mask: Array, column_mask: Array) -> None:
    if sp.issparse(matrix):
        matrix.data[row_mask[matrix.indices] & np.repeat(column_mask, np.diff(matrix.indptr))] = 0.0
    else:
        matrix[np.ix_(row_mask, column_mask)] = 0.0
