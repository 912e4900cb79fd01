"""A tall sparse X with about the same few entries in each row, such as the indicators of several factors.

Such a matrix is stored by rows, in the ELLPACK format. For a table of factors that is one byte or two for
each entry, and X'WX takes one pass over the rows.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from l1forms.problem.design import DesignMatrix, build_design
from l1forms.problem.least_squares import QuadraticModel
from l1forms.utils.arrays import make_readonly
from l1forms.utils.typing import Array, Matrix

CHUNK_ROW_COUNT = 2**14  # the temporary arrays of this many rows stay in the processor's cache
MAX_TABLE_COLUMNS = 1000  # the dense X'WX of more columns is slower than the sparse solvers
MIN_ROWS_PER_COLUMN = 8
MIN_TABLE_ENTRIES = 50_000  # a smaller table does not repay the time to load numba
MAX_PADDING_RATIO = 3  # of the slots to the entries
MAX_LEVEL_FRACTION = 1 - 1e-4  # of the weights; the indicator of a more common level needs a shift


def is_tall_table(row_count: int, column_count: int, entry_count: int) -> bool:
    """Return whether a sparse X of this size is best solved through its Gram matrix."""
    is_narrow = column_count <= min(MAX_TABLE_COLUMNS, row_count / MIN_ROWS_PER_COLUMN)
    return is_narrow and entry_count >= MIN_TABLE_ENTRIES


@dataclass(frozen=True, eq=False)
class RowTable:
    """Row i has an entry in the column `indices[s, i]`, for each slot s.

    `values` has the entries of the last slots, and the others are 1. The index `column_count` marks an empty
    slot. In the table of a frame, each slot with values is one numeric column.
    """

    indices: Array
    values: Array
    column_count: int

    __array_ufunc__ = None  # makes NumPy defer `v @ table` to `__rmatmul__`

    @classmethod
    def from_columns(
        cls, codes: Mapping[int, Array], numeric_columns: Mapping[int, Array], column_count: int
    ) -> RowTable:
        """Return the table of a frame. Each factor's level `codes` are keyed by its first column's index."""
        row_count = len(next(iter(codes.values())))
        indices = np.empty((len(codes) + len(numeric_columns), row_count), np.min_scalar_type(column_count))
        for slot, (start, level_codes) in zip(indices, codes.items()):
            slot[:] = level_codes
            slot += start
        indices[len(codes) :] = np.array(list(numeric_columns))[:, None]
        values = np.array(list(numeric_columns.values()), float).reshape(-1, row_count)
        return cls(indices, values, column_count)

    @classmethod
    def from_sparse(cls, matrix: Matrix) -> RowTable | None:
        """Return the table of a CSC `matrix`, or None if its longest row has far more entries than most."""
        from l1forms.problem.design_kernels import fill_slots

        row_count, column_count = matrix.shape
        counts = np.zeros(row_count, np.int32)
        np.add.at(counts, matrix.indices, np.int32(1))
        shape = (int(counts.max()), row_count)
        if shape[0] * row_count > MAX_PADDING_RATIO * matrix.nnz:
            return None
        indices = np.full(shape, column_count, np.min_scalar_type(column_count))
        values = np.zeros((0, row_count) if (matrix.data == 1).all() else shape)
        counts[:] = 0
        fill_slots(matrix.indptr, matrix.indices, matrix.data, counts, indices, values)
        return cls(indices, values, column_count)

    @property
    def shape(self) -> tuple[int, int]:
        return self.indices.shape[1], self.column_count

    @property
    def numeric_indices(self) -> Array:
        """The index of each numeric column of a frame's table, in the order of `values`."""
        return self.indices[len(self.indices) - len(self.values) :, 0].astype(np.intp)

    def append_factor(self, codes: Array, level_count: int) -> RowTable:
        """Return the table with further columns, the indicators of `codes`. No slot may be empty."""
        column_count = self.column_count + level_count
        slot = (self.column_count + codes).astype(np.min_scalar_type(column_count))
        return RowTable(np.vstack([slot, self.indices]), self.values, column_count)

    def __mul__(self, scales: Array) -> RowTable:
        """Multiply each column of a frame's table by its scale, which must be 1 for an indicator."""
        return replace(self, values=self.values * scales[self.numeric_indices, None])

    def select_columns(self, column_indices: Array) -> RowTable:
        """Return the table of the columns `column_indices`."""
        from l1forms.problem.design_kernels import replace_indices

        count = len(column_indices)
        if count == self.column_count:
            return self
        new_indices = np.full(self.column_count + 1, count, self.indices.dtype)
        new_indices[column_indices] = np.arange(count)
        indices = np.empty_like(self.indices)
        replace_indices(self.indices, new_indices, indices)
        return RowTable(indices, self.values, count)

    def select_rows(self, rows: Array | slice) -> RowTable:
        """Return the table of `rows`, as a copy."""
        indices, values = (
            array[:, rows].copy() if isinstance(rows, slice) else array.take(rows, axis=1)
            for array in (self.indices, self.values)
        )
        return RowTable(indices, values, self.column_count)

    def __matmul__(self, b: Array) -> Array:
        if b.ndim == 1:
            return self.multiply_vector(b, 0.0)
        return np.array([self.multiply_vector(column, 0.0) for column in b.T]).T

    def multiply_vector(self, b: Array, constant: float) -> Array:
        """Return X b + `constant`."""
        from l1forms.problem.design_kernels import multiply_vector

        product = np.empty(self.shape[0])
        multiply_vector(self.indices, self.values, np.append(b, 0.0), constant, product)
        return product

    def __rmatmul__(self, v: Array) -> Array:
        from l1forms.problem.design_kernels import add_transposed_product

        product = np.zeros(self.column_count + 1)
        add_transposed_product(self.indices, self.values, np.ascontiguousarray(v), product)
        return product[:-1]

    def compute_gram(self, weights: Array, stride: int = 1) -> Array:
        """Return the dense X' diag(`weights`) X, or its estimate from one row in every `stride`."""
        from l1forms.problem.design_kernels import add_pair_products

        products = np.zeros((self.column_count + 1, self.column_count + 1))
        weight_sum = add_pair_products(self.indices, self.values, weights, stride, products)
        if stride > 1 and weight_sum:
            products *= weights.sum() / weight_sum
        gram = products + products.T - np.diag(products.diagonal())
        indicator_count = len(self.indices) - len(self.values)
        if indicator_count > 1:  # each indicator is paired once with each other slot of indicators
            is_indicator = np.ones(len(gram), bool)
            is_indicator[self.numeric_indices] = False
            indices = np.flatnonzero(is_indicator[:-1])
            gram[indices, indices] = (gram @ is_indicator)[indices] / (indicator_count - 1)
        return gram[:-1, :-1].copy()

    def to_sparse(self) -> Matrix:
        """Return X in CSC format."""
        slot_count, row_count = self.indices.shape
        values = np.ones((row_count, slot_count))
        values[:, slot_count - len(self.values) :] = self.values.T
        index_dtype = np.int32 if self.indices.size < 2**31 else np.int64
        indptr = slot_count * np.arange(row_count + 1, dtype=index_dtype)
        indices = self.indices.T.astype(index_dtype, order="C").ravel()
        padded = sp.csr_array((values.ravel(), indices, indptr), shape=(row_count, self.column_count + 1))
        return padded.tocsc()[:, :-1]


@dataclass(frozen=True, eq=False, kw_only=True)
class TableDesign(DesignMatrix):
    """A design whose products use `table`. `matrix` is built only if it is read."""

    table: RowTable

    @classmethod
    def from_design(cls, design: DesignMatrix) -> DesignMatrix:
        """Return `design` with a table if it is sparse, tall and large, and otherwise unchanged."""
        if isinstance(design, cls) or not design.is_sparse or design.n < MIN_ROWS_PER_COLUMN * design.p:
            return design
        if not is_tall_table(design.n, design.p, design.matrix.nnz):
            return design
        table = RowTable.from_sparse(design.matrix)
        attributes = {field.name: getattr(design, field.name) for field in fields(DesignMatrix)}
        return design if table is None else cls(**attributes, table=table)

    @cached_property
    def matrix(self) -> Matrix:
        return self.table.to_sparse() if self.stored_matrix is None else self.stored_matrix

    def matvec(self, b: Array) -> Array:
        if b.ndim > 1:
            return super().matvec(b)
        return self.table.multiply_vector(b, -float(self.column_means @ b))

    def compute_product_norm(self, b: Array) -> float:
        """Sum over chunks of rows, because a vector of n floats is as large as the table."""
        constant = -float(self.column_means @ b)
        square_sum = 0.0
        for start in range(0, self.n, CHUNK_ROW_COUNT):
            rows = slice(start, start + CHUNK_ROW_COUNT)
            product = self.table.select_rows(rows).multiply_vector(b, constant)
            square_sum += product @ (product if self.weights is None else self.weights[rows] * product)
        return math.sqrt(square_sum)

    def multiply_transposed(self, values: Array) -> Array:
        return values @ self.table

    def compute_moments(self, weights: Array, dtype: type = float) -> tuple[Array, Array]:
        gram = self.table.compute_gram(weights)
        return weights @ self.table if len(self.table.values) else gram.diagonal().copy(), gram

    def compute_gram_rows(self, column_indices: Array, first_row: int = 0) -> Array:
        if not self._is_all_columns(column_indices):
            return super().compute_gram_rows(column_indices, first_row)
        scaled_means = np.sqrt(self.weight_sum) * self.column_means
        gram = self.table.compute_gram(np.ones(self.n) if self.weights is None else self.weights)
        return (gram - np.outer(scaled_means, scaled_means))[first_row:]


class TableModel(QuadraticModel):
    """The quadratic model of a `TableDesign`. It computes nothing of the size of y until that is read."""

    def __init__(self, design: TableDesign, response: Array) -> None:
        self.design = design
        self._response = response
        self.y_mean = float(np.average(response, weights=design.weights)) if design.has_intercept else 0.0
        self.y_norm = design.compute_norm(response - self.y_mean)

    @cached_property
    def y(self) -> Array:  # type: ignore[override]
        return self._response - self.y_mean

    @cached_property
    def _gradient_at_zero(self) -> Array:  # type: ignore[override]
        return make_readonly(-self.design.rmatvec(self.y))


def build_table_model(
    table: RowTable, y: Array, weights: Array | None, has_intercept: bool, factor_columns: tuple[Array, ...]
) -> QuadraticModel:
    """Return the model of a frame's table, which keeps the table unless a level is constant."""
    n, p = table.shape
    weight_sum = float(n if weights is None else weights.sum())
    numeric_indices = table.numeric_indices
    sums = (np.ones(n) if weights is None else weights) @ table
    sums[numeric_indices] = 0.0
    if has_intercept and sums.max() > MAX_LEVEL_FRACTION * weight_sum:
        return QuadraticModel(table.to_sparse(), y, weights, has_intercept, factor_columns=factor_columns)
    shift = np.zeros(p)
    means = sums * (has_intercept / weight_sum)
    norms = np.sqrt(sums * (1 - means))
    if len(numeric_indices):
        numeric, _ = build_design(table.values.T, np.broadcast_to(0.0, n), weights, has_intercept)
        table = replace(table, values=numeric.matrix.T)
        shift[numeric_indices] = numeric.shift
        means[numeric_indices] = numeric.column_means
        norms[numeric_indices] = numeric.column_norms
    design = TableDesign(
        n=n,
        p=p,
        stored_matrix=None,
        is_sparse=True,
        weights=weights,
        weight_sum=weight_sum,
        has_intercept=has_intercept,
        shift=shift,
        column_means=means,
        column_norms=norms,
        factor_columns=factor_columns,
        table=table,
    )
    return TableModel(design, y)
