"""The factorization of the regularized KKT matrix of a set of rows.

Most variables of a polyhedral program are epigraph variables with one active row, such as the loss of one
observation. In the graph of the matrix, such a variable is a leaf, and that row is its parent. With the
diagonal entries d and e, their coupling a, and the parent's other entries B, the pair is a 2 x 2 pivot:

    [d  a   0] [u]   [f]
    [a  e   B] [v] = [g],    (K - B'B d / q) w = h - B'(d g - a f) / q,    q = d e - a².
    [0  B'  K] [w]   [h]

All pairs are eliminated at once. For a tall X, the size of what remains does not depend on its rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lapack

from l1forms.errors import SolveError
from l1forms.linalg.factorization import factorize_bordered
from l1forms.optimality.conic.program import get_row_indices
from l1forms.utils.typing import Array, Matrix

MIN_ELIMINATION_DIMENSION = 150
MIN_PAIR_FRACTION = 0.1  # of the dimension; fewer pairs are left to the LU factorization
MAX_DENSE_DIMENSION = 350
MAX_DENSE_PADDING = 16  # the entries of a B that is stored dense, over its nonzeros
PIVOT_THRESHOLD = 0.01

type Solver = Callable[[Array], Array]


class _Triplets(NamedTuple):
    """The entries of a sparse matrix. Duplicates are summed."""

    values: Array
    rows: Array
    columns: Array

    def transpose(self) -> _Triplets:
        return _Triplets(self.values, self.columns, self.rows)

    def select_entries(self, mask: Array | slice, row_indices: Array, column_indices: Array) -> _Triplets:
        """Return the entries in `mask`, renumbered by the new index of each row and column."""
        return _Triplets(self.values[mask], row_indices[self.rows[mask]], column_indices[self.columns[mask]])

    def to_dense(self, shape: tuple[int, int]) -> Array:
        flat_indices = self.rows * shape[1] + self.columns
        return np.bincount(flat_indices, self.values, shape[0] * shape[1]).reshape(shape)


def factorize_kkt(
    hessian: Matrix | None, matrix: Matrix, row_mask: Array, regularization: Array | float
) -> Solver:
    """Return a solver of [H + r I, A_S'; A_S, -r I], for the rows S = `row_mask` of the CSR `matrix` A.

    `regularization` is r, or its value for each row of that matrix.
    """
    column_count = matrix.shape[1]
    dimension = column_count + int(np.count_nonzero(row_mask))
    row_lengths = np.diff(matrix.indptr)
    entry_mask = row_mask.repeat(row_lengths)
    rows = np.arange(column_count, dimension).repeat(row_lengths[row_mask])
    coupling = _Triplets(matrix.data[entry_mask], rows, matrix.indices[entry_mask].astype(np.intp))
    diagonal = np.where(np.arange(dimension) < column_count, regularization, -regularization)
    curvature = _Triplets(np.zeros(0), rows[:0], rows[:0])
    if hessian is not None:
        curvature = _Triplets(hessian.data, get_row_indices(hessian), hessian.indices)
    if dimension >= MIN_ELIMINATION_DIMENSION:
        for oriented in coupling, coupling.transpose():  # in a program over duals, the leaves are rows
            pivots = _find_pivots(oriented, curvature, dimension)
            if len(pivots) >= MIN_PAIR_FRACTION * dimension:
                return _eliminate_pairs(oriented, curvature, diagonal, pivots)
    return _factorize_sum([coupling, coupling.transpose(), curvature], diagonal)


def _find_pivots(coupling: _Triplets, curvature: _Triplets, dimension: int) -> Array:
    """Return the indices of the entries that are alone in their column, at most one for each row.

    Rows and columns of the Hessian are excluded, and so is a row whose B'B has more entries than `coupling`.
    """
    values, rows, columns = coupling
    is_eligible = np.bincount(rows, minlength=dimension) ** 2 <= len(values)
    is_eligible[curvature.rows] = False
    is_leaf = is_eligible & (np.bincount(columns, minlength=dimension) == 1)
    candidates = np.flatnonzero(is_leaf[columns])
    candidates = candidates[is_eligible[rows[candidates]] & (np.abs(values[candidates]) >= PIVOT_THRESHOLD)]
    row_pivots = np.full(dimension, -1)
    row_pivots[rows[candidates]] = candidates
    return row_pivots[row_pivots >= 0]


def _eliminate_pairs(coupling: _Triplets, curvature: _Triplets, diagonal: Array, pivots: Array) -> Solver:
    """Return a solver that eliminates the row and the column of each entry of `coupling` in `pivots`."""
    a, parents, leaves = (array[pivots] for array in coupling)
    d = diagonal[leaves]
    e = diagonal[parents]
    q = d * e - a * a
    is_kept = np.ones(len(diagonal), bool)
    is_kept[parents] = is_kept[leaves] = False
    kept = np.flatnonzero(is_kept)
    new_indices = np.cumsum(is_kept) - 1
    new_indices[parents] = np.arange(len(pivots))
    is_in_kept_row = is_kept[coupling.rows]
    remainder = coupling.select_entries(is_in_kept_row, new_indices, new_indices)
    blocks = [remainder, remainder.transpose()]
    blocks.append(curvature.select_entries(slice(None), new_indices, new_indices))

    border_mask = ~is_in_kept_row
    border_mask[pivots] = False
    is_linked = np.zeros(len(diagonal), bool)
    is_linked[coupling.columns[border_mask]] = True
    linked = new_indices[is_linked]  # the columns in which B is nonzero
    border = coupling.select_entries(border_mask, new_indices, np.cumsum(is_linked) - 1)
    shape = len(pivots), len(linked)
    if shape[0] * shape[1] <= MAX_DENSE_PADDING * len(border.values):
        B = border.to_dense(shape)
        update = (B.T * (-d / q)) @ B
        rows, columns = update.nonzero()
        blocks.append(_Triplets(update[rows, columns], linked[rows], linked[columns]))
    else:
        B = sp.csr_array((border.values, (border.rows, border.columns)), shape)
        update = (B.T @ sp.diags_array(-d / q) @ B).tocoo()
        blocks.append(_Triplets(update.data, linked[update.row], linked[update.col]))
    solve_kept = _factorize_sum(blocks, diagonal[kept])
    B_transposed = B.T

    def solve_system(right_side: Array) -> Array:
        f = right_side[leaves]
        g = right_side[parents]
        h = right_side[kept]
        h[linked] -= B_transposed @ ((d * g - a * f) / q)
        w = solve_kept(h)
        g -= B @ w[linked]
        solution = np.empty(len(right_side))
        solution[leaves] = (e * f - a * g) / q
        solution[parents] = (d * g - a * f) / q
        solution[kept] = w
        return solution

    return solve_system


def _factorize_sum(blocks: list[_Triplets], diagonal: Array) -> Solver:
    """Return a solver of the symmetric sum of `blocks` and a `diagonal`, by an LU factorization."""
    dimension = len(diagonal)
    if not dimension:
        return np.copy
    indices = np.arange(dimension)
    total = _Triplets(*map(np.concatenate, zip(*blocks, (diagonal, indices, indices))))
    if dimension <= MAX_DENSE_DIMENSION:
        factors, pivots, status = lapack.dgetrf(total.to_dense((dimension, dimension)).T, overwrite_a=True)
        if status:
            raise SolveError("the KKT matrix is singular")
        return lambda right_side: lapack.dgetrs(factors, pivots, right_side)[0]
    try:
        kkt = sp.csc_array((total.values, (total.rows, total.columns)), (dimension, dimension))
        return factorize_bordered(kkt, PIVOT_THRESHOLD)
    except RuntimeError as error:
        raise SolveError("the KKT matrix is singular") from error
