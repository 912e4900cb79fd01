"""Operators whose rows each select one coefficient."""

from functools import cached_property

import numpy as np
import scipy.sparse as sp

from l1forms.linalg.basis import SubsetBasis
from l1forms.linalg.operator import NullSpace, Operator
from l1forms.utils.arrays import make_filled
from l1forms.utils.typing import Array, Matrix


class SelectionOperator(Operator):
    """(D b)_i = weights_i b[columns_i]. A column may be selected any number of times."""

    precedence = 2

    def __init__(self, p: int, columns: Array, weights: Array) -> None:
        self.shape = (len(columns), p)
        self.columns = columns
        self.weights = weights

    def _build_matrix(self) -> Matrix:
        return sp.csr_array((self.weights, self.columns, np.arange(self.shape[0] + 1)), shape=self.shape)

    @cached_property
    def _abs_weights(self) -> Array:
        return np.abs(self.weights)

    @cached_property
    def _is_diagonal(self) -> bool:
        row_count, p = self.shape
        return row_count == p and not np.count_nonzero(self.columns != np.arange(p))

    def scale_rows(self, weights: Array) -> Operator:
        return SelectionOperator(self.shape[1], self.columns, self.weights * weights)

    def _sum_by_column(self, values: Array) -> Array:
        if self._is_diagonal:
            return values
        return np.bincount(self.columns, values, self.shape[1]).astype(float, copy=False)

    def _select_columns(self, b: Array) -> Array:
        return b if self._is_diagonal else b[self.columns]

    def matvec(self, b: Array) -> Array:
        return self.weights * self._select_columns(b)

    def rmatvec(self, u: Array) -> Array:
        return self._sum_by_column(self.weights * u)

    def abs_matvec(self, b: Array) -> Array:
        return self._abs_weights * self._select_columns(b)

    def abs_rmatvec(self, u: Array) -> Array:
        return self._sum_by_column(self._abs_weights * u)

    def compute_null_space(self, active_mask: Array) -> NullSpace:
        p = self.shape[1]
        weights = self.weights * active_mask
        squared_norms = self._sum_by_column(weights * weights)
        free_columns = (squared_norms == 0).nonzero()[0]
        squared_norms[free_columns] = 1.0
        return NullSpace(
            SubsetBasis(free_columns, p),
            has_independent_rows=bool(np.count_nonzero(active_mask) + len(free_columns) == p),
            solve_duals=lambda g: weights * self._select_columns(g / squared_norms),
            solve_particular=lambda v: self._sum_by_column(weights * v) / squared_norms,
        )


class IdentityOperator(SelectionOperator):
    """The identity matrix. Its products return their argument without a copy."""

    weight_ratio = 1.0

    def __init__(self, p: int) -> None:
        super().__init__(p, np.arange(p), make_filled(p, 1.0))

    def matvec(self, b: Array) -> Array:
        return b

    rmatvec = abs_matvec = abs_rmatvec = matvec  # type: ignore[assignment]

    def compute_null_space(self, active_mask: Array) -> NullSpace:
        basis = SubsetBasis((~active_mask).nonzero()[0], len(active_mask))
        return NullSpace(basis, True, solve_duals=active_mask.__mul__, solve_particular=active_mask.__mul__)
