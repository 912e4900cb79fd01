"""Bases N of null spaces, so that the coefficients on a face are b = N z."""

from functools import cached_property

import numpy as np
import scipy.sparse as sp

from l1forms.linalg.factorization import (
    MAX_SPARSE_PRODUCT_DENSITY,
    Factorization,
    factorize_dense,
    factorize_diagonal,
    factorize_sparse,
    replace_zeros,
)
from l1forms.utils.typing import Array, Matrix

MIN_CHUNK_SIZE = 4096  # of a vector that is summed by cluster

# Up to these operation counts, a dense product is faster than the overhead of sparse arrays.
MAX_DENSE_SPARSE_PRODUCT_FLOPS = 200_000  # if one factor is dense already
MAX_SPARSE_SPARSE_PRODUCT_FLOPS = 1_000_000

MIN_DENSE_PRODUCT_ENTRIES = 10_000  # non-zeros of a basis whose Gram matrix may be a dense product


class Basis:
    """A sparse matrix N with independent columns. The subclasses build `matrix` lazily."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix
        self.shape: tuple[int, int] = matrix.shape

    @cached_property
    def _transposed_matrix(self) -> Matrix:
        return self.matrix.T

    @cached_property
    def _abs_transposed_matrix(self) -> Matrix:
        return abs(self._transposed_matrix)

    @cached_property
    def _dense_matrix(self) -> Array:
        return self.matrix.toarray()

    def matvec(self, z: Array) -> Array:
        """Return N z."""
        return self.matrix @ z

    def rmatvec(self, v: Array) -> Array:
        """Return N'v."""
        return self._transposed_matrix @ v

    def abs_rmatvec(self, v: Array) -> Array:
        """Return |N|'v."""
        return self._abs_transposed_matrix @ v

    def restrict_columns(self, X: Matrix) -> Matrix:
        """Return X N."""
        if isinstance(X, np.ndarray) and X.size * self.shape[1] <= MAX_DENSE_SPARSE_PRODUCT_FLOPS:
            return X @ self._dense_matrix
        return X @ self.matrix

    def compose_with(self, inner: Basis) -> Basis:
        """Return N M, where M = `inner` is a basis in the coordinates of N."""
        return Basis(self.matrix @ inner.matrix)

    def compute_gram(self, weights: Array | None) -> Matrix:
        """Return N' diag(weights) N."""
        N = self.matrix
        if N.nnz > max(MAX_SPARSE_PRODUCT_DENSITY * np.prod(self.shape), MIN_DENSE_PRODUCT_ENTRIES):
            dense = N.toarray() if weights is None else np.sqrt(weights)[:, None] * N.toarray()
            return sp.csc_array(dense.T @ dense)
        return N.T @ (N if weights is None else sp.diags_array(weights) @ N)

    def _compute_gram_diagonal(self, weights: Array) -> Array:
        return self._abs_transposed_matrix.power(2) @ weights

    def factorize_gram(self, weights: Array | None = None) -> Factorization:
        """Factorize N' diag(weights) N. The unweighted factorization is cached."""
        return self._unweighted_factorization if weights is None else self._build_factorization(weights)

    @cached_property
    def _unweighted_factorization(self) -> Factorization:
        return self._build_factorization(None)

    def _build_factorization(self, weights: Array | None) -> Factorization:
        """Measure the column scales with zero weights replaced by positive ones.

        A column whose entries on the weighted rows are only rounding error then counts as a null vector.
        """
        row_count, column_count = self.shape
        if row_count * column_count**2 <= MAX_SPARSE_SPARSE_PRODUCT_FLOPS:
            N = self._dense_matrix
            row_weights = np.ones(row_count) if weights is None else weights
            F = np.sqrt(row_weights)[:, None] * N
            return factorize_dense(F.T @ F, np.sqrt(replace_zeros(row_weights) @ N**2), lambda: F)
        gram = self.compute_gram(weights)
        if weights is None or weights.all():
            squared_scales = gram.diagonal()
        else:
            squared_scales = self._compute_gram_diagonal(replace_zeros(weights))
        return factorize_sparse(gram, np.sqrt(squared_scales))

    def compute_coordinates(self, b: Array) -> Array:
        """Return the z that minimizes ||N z - b||."""
        return self.factorize_gram().solve(self.rmatvec(b))


class RayBasis(Basis):
    """Columns with disjoint supports. Column k is `values` at `rows`, over `starts[k]` to `starts[k + 1]`."""

    def __init__(self, values: Array, rows: Array, starts: Array, p: int) -> None:
        self.shape = (p, len(starts) - 1)
        self._transposed_matrix = sp.csr_array((values, rows, starts), shape=self.shape[::-1])

    @cached_property
    def matrix(self) -> Matrix:  # type: ignore[override]
        return self._transposed_matrix.T

    def abs_rmatvec(self, v: Array) -> Array:
        transposed = self._transposed_matrix
        return np.add.reduceat(np.abs(transposed.data) * v[transposed.indices], transposed.indptr[:-1])

    def restrict_columns(self, X: Matrix) -> Matrix:
        return (self._transposed_matrix @ X.T).T


class ClusterBasis(Basis):
    """Indicators of disjoint clusters. `labels` gives each coefficient's cluster, or `count` for none."""

    def __init__(self, labels: Array, count: int) -> None:
        self.labels = labels
        self.shape = (len(labels), count)

    @cached_property
    def matrix(self) -> Matrix:  # type: ignore[override]
        is_clustered = self.labels < self.shape[1]
        indptr = np.concatenate([[0], np.cumsum(is_clustered)])
        return sp.csr_array((np.ones(indptr[-1]), self.labels[is_clustered], indptr), shape=self.shape)

    @cached_property
    def _dense_matrix(self) -> Array:
        return (self.labels[:, None] == np.arange(self.shape[1])).astype(float)

    @cached_property
    def counts(self) -> Array:
        """The number of coefficients in each cluster."""
        return self.rmatvec(np.ones(self.shape[0]))

    def matvec(self, z: Array) -> Array:
        return np.append(z, 0.0)[self.labels]

    def rmatvec(self, v: Array) -> Array:
        """Sum a long vector in chunks, because the rounding error of one running sum grows quadratically."""
        label_count = self.shape[1] + 1
        chunk_size = max(MIN_CHUNK_SIZE, 4 * label_count)
        sums = np.bincount(self.labels[:chunk_size], v[:chunk_size], label_count)
        for start in range(chunk_size, len(v), chunk_size):
            chunk = slice(start, start + chunk_size)
            sums += np.bincount(self.labels[chunk], v[chunk], label_count)
        return sums[:-1]

    def abs_rmatvec(self, v: Array) -> Array:
        return self.rmatvec(v)

    def compose_with(self, inner: Basis) -> Basis:
        if not isinstance(inner, ClusterBasis):
            return super().compose_with(inner)
        cluster_count = inner.shape[1]
        return ClusterBasis(np.append(inner.labels, np.intp(cluster_count))[self.labels], cluster_count)

    def _build_factorization(self, weights: Array | None) -> Factorization:
        diagonal = self.counts if weights is None else self.rmatvec(weights)
        return factorize_diagonal(diagonal, np.sqrt(diagonal))

    def compute_coordinates(self, b: Array) -> Array:
        return self.rmatvec(b) / self.counts


class RunBasis(ClusterBasis):
    """Indicators of the runs of consecutive coefficients that begin at the indices `starts`."""

    def __init__(self, starts: Array, p: int) -> None:
        self.starts = starts
        self.counts = np.concatenate([starts, [p]])[1:] - starts
        self.shape = (p, len(starts))

    @cached_property
    def labels(self) -> Array:  # type: ignore[override]
        return self.matvec(np.arange(self.shape[1]))

    def matvec(self, z: Array) -> Array:
        return z.repeat(self.counts)

    def rmatvec(self, v: Array) -> Array:
        return np.add.reduceat(v, self.starts)


class SubsetBasis(ClusterBasis):
    """The columns `index` of the p-by-p identity matrix."""

    def __init__(self, index: Array, p: int) -> None:
        self.index = index
        self.shape = (p, len(index))

    @cached_property
    def labels(self) -> Array:  # type: ignore[override]
        labels = np.full(self.shape[0], self.shape[1])
        labels[self.index] = np.arange(self.shape[1])
        return labels

    def matvec(self, z: Array) -> Array:
        b = np.zeros(self.shape[0])
        b[self.index] = z
        return b

    def rmatvec(self, v: Array) -> Array:
        return v[self.index]

    def restrict_columns(self, X: Matrix) -> Matrix:
        return X[:, self.index]

    def compute_coordinates(self, b: Array) -> Array:
        return b[self.index]
