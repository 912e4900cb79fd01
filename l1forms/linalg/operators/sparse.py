"""Operators with no special structure, and their null spaces by rank-revealing QR."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import block_diag, lapack, qr
from scipy.sparse import csgraph
from scipy.sparse.linalg import lsqr

from l1forms.linalg.basis import Basis
from l1forms.linalg.operator import NullSpace, Operator, build_csr, get_entries, scatter_values
from l1forms.utils import limits
from l1forms.utils.arrays import EPS, to_dense
from l1forms.utils.typing import Array, Matrix

MAX_DENSE_COLUMNS = 300  # up to this count, one dense QR is faster than nested dissection
MAX_LEAF_COLUMNS = 128  # of a subdomain that is not bisected further
MAX_DISSECTION_DENSITY = 0.05  # a denser matrix gets one dense QR, unless it has few rows:
MIN_DENSE_ROWS = 16

# These tolerances apply after the rows are scaled to unit norm.
RANK_TOLERANCE_PER_DIMENSION = 8 * EPS  # for the pivots of QR
MIN_TOLERANCE_DIMENSION = 32
INTERFACE_RANK_TOLERANCE = 2 * EPS  # for the rows that couple a subdomain to the other columns
ELIMINATION_DROP_TOLERANCE = 2 * EPS  # for the entries of S in `_PivotedQR`
BASIS_DROP_TOLERANCE = 4 * EPS  # for the entries of a null vector
BASIS_RESIDUAL_TOLERANCE = 24 * EPS  # a null vector with a larger relative residual is refined

LARGE_COLUMN_SCALE_FACTOR = 1e-6  # in a large matrix, only columns with a smaller norm are scaled up
MIN_PIVOT_WEIGHT = 1e-4  # of a column in the pivot order; a smaller one could change the numerical rank
REFINEMENT_RESIDUAL_RATIO = 0.01
MAX_REFINEMENT_ITERATIONS = 100
MIN_REFINEMENT_CORRECTION = 0.25  # in units of EPS; smaller corrections are dropped, to preserve sparsity


class SparseOperator(Operator):
    """A general sparse matrix. With `has_common_units`, its columns are not equilibrated."""

    precedence = 3
    has_common_units = False

    def __init__(self, matrix: Matrix, has_common_units: bool = False) -> None:
        self.matrix = sp.csr_array(matrix)
        self.has_common_units = has_common_units
        self.shape = matrix.shape

    def _build_matrix(self) -> Matrix:
        return self.matrix

    def scale_rows(self, weights: Array) -> Operator:
        return SparseOperator(sp.diags_array(weights) @ self.matrix)

    def compute_null_space(self, active_mask: Array, column_norms: Array | None = None) -> NullSpace:
        """Equilibrate the active rows and their columns, and eliminate them by pivoted QR.

        With the `column_norms` of X, the pivots are coefficients that change X b little. A pivot enters every
        null vector, so one with a large column would make their images under X nearly parallel.
        """
        q, p = self.shape
        rows = np.flatnonzero(active_mask)
        A = self.matrix[rows]
        row_scales = np.add.reduceat(A.data**2, A.indptr[:-1]) ** -0.5
        A.data *= np.repeat(row_scales, np.diff(A.indptr))
        squared_norms = np.bincount(A.indices, A.data**2, p)
        column_scales = np.where(squared_norms > 0, squared_norms, 1.0) ** -0.5
        if self.has_common_units:
            column_scales = np.ones(p)
        elif p > MAX_DENSE_COLUMNS:  # on a long band, full column scaling makes the basis ill-conditioned
            column_scales = np.maximum(LARGE_COLUMN_SCALE_FACTOR * column_scales, 1.0)
        if column_norms is not None:
            ratios = (squared_norms > 0) / (column_norms * column_scales)
            column_scales = column_scales * np.maximum(np.sqrt(ratios / ratios.max()), MIN_PIVOT_WEIGHT)
        A.data *= column_scales[A.indices]
        elimination = _NestedDissection(A, squared_norms > 0)
        N = elimination.build_basis()
        has_independent_rows = len(rows) + N.shape[1] == p
        if not has_independent_rows and p > MAX_DENSE_COLUMNS:
            N = _refine_basis(A, N)
        N.data *= np.repeat(column_scales, np.diff(N.indptr))

        def solve_duals(g: Array) -> Array:
            return scatter_values(row_scales * elimination.solve_duals(g * column_scales), rows, q)

        def solve_particular(v: Array) -> Array:
            return column_scales * elimination.solve_particular(v[rows] * row_scales)

        return NullSpace(Basis(N), has_independent_rows, solve_duals, solve_particular)


def _refine_basis(A: Matrix, N: Matrix) -> Matrix:
    """Reduce the residual A N by least squares. Elimination concentrates it in the dependent rows."""
    residuals = sp.csc_array(A @ N)
    tolerances = BASIS_RESIDUAL_TOLERANCE * abs(N).max(axis=0).toarray()
    for column in np.flatnonzero(abs(residuals).max(axis=0).toarray() > tolerances):
        residual = residuals[:, [column]].toarray()[:, 0] / EPS
        correction = lsqr(
            A, residual, atol=0, btol=REFINEMENT_RESIDUAL_RATIO, iter_lim=MAX_REFINEMENT_ITERATIONS
        )[0]
        rows = np.flatnonzero(np.abs(correction) > MIN_REFINEMENT_CORRECTION)
        N = N - sp.csr_array((EPS * correction[rows], (rows, np.full(len(rows), column))), shape=N.shape)
    return N


class _PivotedQR(NamedTuple):
    """B[:, pivot_columns] = Q R, and B[:, free_columns] = -B[:, pivot_columns] S.

    In that column order, [S; I] is a basis of the null space of B.
    """

    Q: Array
    R: Array
    S: Array
    pivot_columns: Array
    free_columns: Array

    def multiply_null_basis(self, V: Array) -> Array:
        """Return `V` times the basis of the null space."""
        return V[:, self.free_columns] + V[:, self.pivot_columns] @ self.S


def _factorize_pivoted_qr(B: Array, rank_tolerance: float) -> _PivotedQR:
    Q, triangle, order = qr(B, mode="economic", pivoting=True, check_finite=False)
    rank = np.count_nonzero(np.abs(triangle.diagonal()) > rank_tolerance)
    R = np.asfortranarray(triangle[:rank, :rank])
    S = -_solve_triangular(R, triangle[:rank, rank:])
    S = S * (np.abs(S) > ELIMINATION_DROP_TOLERANCE)
    return _PivotedQR(Q[:, :rank], R, S, order[:rank], order[rank:])


def _solve_triangular(R: Array, rhs: Array, transpose: bool = False) -> Array:
    """Solve with the upper triangular `R`, which may be empty, or with its transpose."""
    return lapack.dtrtrs(R, rhs, trans=transpose)[0] if rhs.size else rhs


class _Front(NamedTuple):
    """The `rows` that are eliminated together. Restricted to `columns`, they are A, and A V = Q R."""

    rows: Array
    columns: Array
    A: Matrix
    V: Array
    Q: Array
    R: Array


class _NestedDissection:
    """The null space of A by nested dissection with dense pivoted QR, which keeps the basis sparse.

    Bisect the columns, compute the null space of the rows within each half, and then impose the separator
    rows. A null vector that no outer row involves is final, so only a few pass to the parent subdomain.
    """

    def __init__(self, A: Matrix, nonzero_column_mask: Array) -> None:
        self._shape = A.shape
        self._fronts: list[_Front] = []
        self._basis_entries: list[tuple[Array, Array, Array]] = []  # values, rows and columns
        self._nullity = 0
        rows = np.arange(A.shape[0])
        columns = np.flatnonzero(nonzero_column_mask)
        zero_columns = np.flatnonzero(~nonzero_column_mask)
        self._append_null_vectors(np.zeros((0, len(zero_columns))), zero_columns[:0], zero_columns)
        submatrix = A[:, columns] if A.shape[1] > MAX_DENSE_COLUMNS else A.toarray()[:, columns]
        if len(columns) > MAX_DENSE_COLUMNS and (
            submatrix.nnz < MAX_DISSECTION_DENSITY * len(rows) * len(columns) or len(rows) < MIN_DENSE_ROWS
        ):
            self._csc_matrix = A.tocsc()
            self._eliminate_subdomain(submatrix, rows, columns)
        elif len(columns):
            self._eliminate_dense(to_dense(submatrix), rows, columns)

    def _append_null_vectors(self, vectors: Array, indices: Array, unit_indices: Array) -> None:
        """Append null vectors that equal `vectors` at `indices`.

        Unless `unit_indices` is empty, vector j also has the entry 1 at `unit_indices[j]`.
        """
        values, rows, columns = get_entries(vectors)
        unit_columns = self._nullity + np.arange(len(unit_indices))
        self._basis_entries.append((np.ones(len(unit_indices)), unit_indices, unit_columns))
        self._basis_entries.append((values, indices[rows], self._nullity + columns))
        self._nullity += vectors.shape[1]

    def _eliminate_dense(self, A: Array, rows: Array, columns: Array) -> None:
        rank_tolerance = RANK_TOLERANCE_PER_DIMENSION * max(*A.shape, MIN_TOLERANCE_DIMENSION)
        Q, R, S, pivot_columns, free_columns = _factorize_pivoted_qr(A, rank_tolerance)
        self._fronts.append(_Front(rows, columns[pivot_columns], A[:, pivot_columns], np.eye(len(R)), Q, R))
        self._append_null_vectors(S, columns[pivot_columns], columns[free_columns])

    def _eliminate_subdomain(self, A: Matrix, rows: Array, columns: Array) -> Array:
        """Eliminate `rows`, which are zero outside `columns`. Return the null vectors that are not final."""
        separator_mask = np.ones(len(rows), bool)
        if len(columns) <= MAX_LEAF_COLUMNS:
            V = np.eye(len(columns))
        else:
            halves = _bisect_columns(A)
            child_bases = []
            for half, other_half in halves, halves[::-1]:
                is_interior = np.diff(A[:, other_half].indptr) == 0
                child_matrix = A[is_interior][:, half]
                child_bases.append(self._eliminate_subdomain(child_matrix, rows[is_interior], columns[half]))
                separator_mask &= ~is_interior
            entry_count = len(columns) * sum(basis.shape[1] for basis in child_bases)
            description = "The null space of the active rows of D"
            limits.check_size_limit(limits.DENSE_ENTRIES, entry_count, description, "Use a smaller D.")
            V = block_diag(*child_bases)[np.argsort(np.concatenate(halves))]
        separator = A[separator_mask]
        separator_qr = _factorize_pivoted_qr(separator @ V, RANK_TOLERANCE_PER_DIMENSION * MAX_DENSE_COLUMNS)
        pivot_vectors = V[:, separator_qr.pivot_columns]
        self._fronts.append(
            _Front(rows[separator_mask], columns, separator, pivot_vectors, separator_qr.Q, separator_qr.R)
        )
        V = separator_qr.multiply_null_basis(V)
        V /= np.abs(V).max(axis=0)
        column_block = self._csc_matrix[:, columns]
        outer_rows = np.setdiff1d(column_block.indices, rows)
        interface_qr = _factorize_pivoted_qr(column_block[outer_rows] @ V, INTERFACE_RANK_TOLERANCE)
        final_vectors = interface_qr.multiply_null_basis(V)
        final_vectors *= np.abs(final_vectors) > BASIS_DROP_TOLERANCE
        self._append_null_vectors(final_vectors, columns, columns[:0])
        return V[:, interface_qr.pivot_columns]

    def build_basis(self) -> Matrix:
        values, rows, columns = map(np.concatenate, zip(*self._basis_entries))
        return build_csr(values, rows, columns, (self._shape[1], self._nullity))

    def solve_duals(self, g: Array) -> Array:
        u = np.zeros(self._shape[0])
        residual = g.copy()
        for rows, columns, A, V, Q, R in reversed(self._fronts):
            u[rows] = Q @ _solve_triangular(R, residual[columns] @ V, transpose=True)
            residual[columns] -= u[rows] @ A
        return u

    def solve_particular(self, v: Array) -> Array:
        b = np.zeros(self._shape[1])
        for rows, columns, A, V, Q, R in self._fronts:
            b[columns] += V @ _solve_triangular(R, (v[rows] - A @ b[columns]) @ Q)
        return b


def _bisect_columns(A: Matrix) -> list[Array]:
    """Split the columns into two halves that few rows couple, in the order of a breadth-first search."""
    q, p = A.shape
    csc_matrix = A.tocsc()
    indices = np.append(csc_matrix.indices + p, A.indices)
    indptr = np.append(csc_matrix.indptr, A.indptr[1:] + A.nnz)
    bipartite_graph = sp.csr_array((np.ones(2 * A.nnz), indices, indptr), shape=(p + q, p + q))
    order = csgraph.reverse_cuthill_mckee(bipartite_graph, symmetric_mode=True)
    return np.array_split(order[order < p], 2)
