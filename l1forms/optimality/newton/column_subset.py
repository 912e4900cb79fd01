"""Some columns of a design, in the layout of the compiled loops. Those of a dense X are read in place."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from l1forms.problem.design import DesignMatrix
from l1forms.problem.design_kernels import (
    copy_sparse_columns,
    scale_chunk,
    scale_dense_rows,
    scale_sparse_rows,
)
from l1forms.solvers.working_set.kernels import DENSE, SPARSE, LossData, compute_correlations, update_state
from l1forms.utils.arrays import make_aligned, make_filled
from l1forms.utils.typing import Array, Matrix

STREAM_COUNT = 4  # the columns that `compute_correlations` reads at once


@dataclass(frozen=True, eq=False, kw_only=True)
class ColumnSubset(DesignMatrix):
    """The design whose uncentered columns are `columns`.

    `matrix` is a copy, which is made only if it is read.
    """

    columns: LossData

    @classmethod
    def from_design(cls, design: DesignMatrix, column_indices: Array) -> ColumnSubset:
        """Return the columns `column_indices` of `design`."""
        columns = _describe_columns(design, column_indices)
        return cls(stored_matrix=None, columns=columns, **design.select_fields(column_indices))

    @cached_property
    def matrix(self) -> Matrix:
        columns = self.columns
        if self.is_sparse:
            return sp.csc_array((columns.data, columns.indices, columns.indptr), (self.n, self.p))
        return columns.matrix[columns.indices].T

    def matvec(self, b: Array) -> Array:
        columns = self.columns
        product = make_filled(self.n, -self.column_means.dot(b))
        if not self.is_sparse:  # the loop reads four columns at once only if none is skipped
            support = b.nonzero()[0]
            columns = LossData(DENSE, columns.matrix, columns.means, columns.indices[support])
            b = b[support]
        update_state(columns, product, -b)
        return product

    def multiply_transposed(self, values: Array) -> Array:
        product = np.empty(self.p)
        compute_correlations(self.columns, values, product)
        return product

    def scale_rows(self, scales: Array, previous: LossData | None = None) -> tuple[LossData, Array]:
        """Return the columns times `scales`, in the arrays of a `previous` result.

        Also return the rows sum w x and sum w x², for w = `scales`².
        """
        columns = self.columns
        moments = np.empty((2, self.p))
        if self.is_sparse:
            scaled = previous or columns._replace(data=np.empty(len(columns.data)))
            scale_sparse_rows(columns.indptr, columns.indices, columns.data, scales, moments, scaled.data)
        else:
            indices = np.arange(self.p, dtype=np.uintp)
            scaled = previous or LossData(
                DENSE, make_aligned(self.p * self.n).reshape(self.p, self.n), columns.means, indices
            )
            scale_dense_rows(columns.matrix, columns.indices, scales, moments, scaled.matrix)
        return scaled, moments

    def _scale_chunk(self, start: int, scales: Array, out: Array) -> None:
        assert not self.is_sparse
        scale_chunk(self.columns.matrix, self.columns.indices, start, scales, out)


def multiply_columns(design: DesignMatrix, column_indices: Array, values: Array) -> Array:
    """Return `design.matrix[:, column_indices]`' `values`, for a dense `design`.

    The columns that the loop reads at once come from distant parts of X, so that each is a long sequential
    stream for the processor's prefetcher.
    """
    stream_length = -(-len(column_indices) // STREAM_COUNT)
    padded = np.zeros(STREAM_COUNT * stream_length, np.uintp)
    padded[: len(column_indices)] = column_indices
    interleaved = padded.reshape(STREAM_COUNT, stream_length).T.ravel()
    products = np.empty(len(interleaved))
    compute_correlations(_describe_columns(design, interleaved), values, products)
    return products.reshape(stream_length, STREAM_COUNT).T.ravel()[: len(column_indices)]


def _describe_columns(design: DesignMatrix, column_indices: Array) -> LossData:
    X = design.matrix
    means = np.zeros(len(column_indices))
    if not design.is_sparse:
        return LossData(DENSE, X.T, means, column_indices.astype(np.uintp, copy=False))
    starts = X.indptr[column_indices]
    indptr = np.zeros(len(starts) + 1, np.uintp)
    indptr[1:] = (X.indptr[1:][column_indices] - starts).cumsum()
    indices = np.empty(indptr[-1], np.uintp)
    data = np.empty(indptr[-1])
    copy_sparse_columns(starts, X.indices, X.data, indptr, indices, data)
    return LossData(SPARSE, means=means, indices=indices, indptr=indptr, data=data)
