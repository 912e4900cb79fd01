"""The interface of a penalty or constraint matrix D, and the helpers that its implementations share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from l1forms.linalg.basis import Basis
from l1forms.linalg.factorization import factorize_square_sparse
from l1forms.utils.arrays import drop_repeats
from l1forms.utils.typing import Array, Matrix


class NullSpace(NamedTuple):
    """The null space of the active rows D_Z, with two solvers. Vectors over rows have D's full length."""

    basis: Basis
    has_independent_rows: bool  # if true, the duals of the rows Z are unique
    solve_duals: Callable[[Array], Array]  # a u, zero outside Z, with D'u = g, for g in the range of D_Z'
    solve_particular: Callable[[Array], Array]  # a b with D_Z b = v_Z


class Operator(ABC):
    """A matrix D with no zero row. Subclasses override the operations that can avoid building `matrix`."""

    shape: tuple[int, int]
    order = 0  # of a chain's or a trend's differences
    precedence: float  # of several stacked operators, the one with the lowest value is eliminated first

    @cached_property
    def matrix(self) -> Matrix:
        """D as a CSR array."""
        return sp.csr_array(self._build_matrix())

    @abstractmethod
    def _build_matrix(self) -> Matrix: ...

    @abstractmethod
    def compute_null_space(self, active_mask: Array) -> NullSpace:
        """Return the null space of the rows in `active_mask`."""

    @abstractmethod
    def scale_rows(self, weights: Array) -> Operator:
        """Return diag(weights) D, for positive `weights`."""

    @cached_property
    def _abs_matrix(self) -> Matrix:
        return abs(self.matrix)

    @cached_property
    def _transposed_matrix(self) -> Matrix:
        return self.matrix.T

    @cached_property
    def _abs_transposed_matrix(self) -> Matrix:
        return self._abs_matrix.T

    @cached_property
    def weight_ratio(self) -> float:
        """The ratio of the largest row sum of |D| to the smallest."""
        row_sums = drop_repeats(self.abs_matvec(np.broadcast_to(1.0, self.shape[1])))
        return float(row_sums.max() / row_sums.min())

    def matvec(self, b: Array) -> Array:
        """Return D b."""
        return self.matrix @ b

    def rmatvec(self, u: Array) -> Array:
        """Return D'u."""
        return self._transposed_matrix @ u

    def abs_matvec(self, b: Array) -> Array:
        """Return |D| b."""
        return self._abs_matrix @ b

    def abs_rmatvec(self, u: Array) -> Array:
        """Return |D|'u."""
        return self._abs_transposed_matrix @ u

    def select_violated_rows(self, violations: Array, active_mask: Array) -> Array:
        """Return the mask of the rows to deactivate in one step, of those with non-zero dual `violations`."""
        return violations != 0


def scatter_values(values: Array, index: Array, length: int) -> Array:
    """Return a vector of `length` entries that equals `values` at `index`, and zero elsewhere."""
    result = np.zeros(length, values.dtype)
    result[index] = values
    return result


def get_entries(A: Matrix) -> tuple[Array, Array, Array]:
    """Return the values, rows and columns of the non-zeros of a dense or sparse `A`, in row-major order."""
    if not sp.issparse(A):
        return A[A != 0], *A.nonzero()
    A = A.tocsr()
    return A.data, np.repeat(np.arange(A.shape[0]), np.diff(A.indptr)), A.indices


def build_csr(values: Array, rows: Array, columns: Array, shape: tuple[int, int]) -> Matrix:
    """Return a CSR array that keeps the order of the entries within each row. Duplicates are not summed."""
    order = rows.argsort(kind="stable")
    index_dtype = np.int32 if max(len(rows), *shape) < 2**31 else np.int64
    indptr = np.zeros(shape[0] + 1, index_dtype)
    np.cumsum(np.bincount(rows, minlength=shape[0]), out=indptr[1:])
    return sp.csr_array((values[order], columns[order].astype(index_dtype), indptr), shape=shape)


def combine_adjacent(u: Array, combine: np.ufunc) -> Array:
    """Return combine(u[i - 1], u[i]), with `u` padded by zeros. For `np.subtract` this is Δ'u."""
    result = np.empty(len(u) + 1)
    combine(u[:-1], u[1:], out=result[1:-1])
    if len(u):
        result[0] = combine(0.0, u[0])
        result[-1] = u[-1]
    else:
        result[0] = 0.0
    return result


def build_particular_solver(
    operator: Operator, select_pivots: Callable[[], tuple[Array, Array]]
) -> Callable[[Array], Array]:
    """Return a `NullSpace.solve_particular` that solves with a nonsingular submatrix of `operator`.

    `select_pivots` returns the rows and columns of the submatrix, which is factorized on first use.
    """

    @cache
    def factorize_submatrix() -> tuple[Array, Array, Callable[[Array], Array]]:
        rows, columns = select_pivots()
        return rows, columns, factorize_square_sparse(operator.matrix[rows][:, columns]).solve

    def solve_particular(v: Array) -> Array:
        rows, columns, solve = factorize_submatrix()
        return scatter_values(solve(v[rows]), columns, operator.shape[1])

    return solve_particular
