"""The sufficient statistics of a tall design: Xc = Xc_K T, for independent columns K and an integer T.

The indicators of factors, of their interactions, and repeated columns are dependent through small integers.
A pivoted Cholesky factorization of the Gram matrix finds K, and T up to rounding error. T is then rounded and
tested on X itself. With the Cholesky factor U of the Gram matrix of K, R = U T satisfies R'R = Xc' W Xc and
has exactly the null space of Xc, in at most p rows.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lapack

from l1forms.linalg.factorization import (
    RANK_TOLERANCE,
    Cholesky,
    Factorization,
    compute_upper_cholesky,
    factorize_with_null_space,
)
from l1forms.linalg.operator import scatter_values
from l1forms.problem.design import DesignMatrix
from l1forms.utils.typing import Array, Matrix

MIN_GRAM_RCOND = 1e-8  # reciprocal condition number of the Gram matrix of K, with unit columns
MAX_DEPENDENT_PIVOT = 1e-11  # squared distance of a unit column from the span of K
PROBE_COUNT = 2


@dataclass(frozen=True, eq=False)
class ColumnReduction:
    """K, the other nonzero columns and their columns of T, U, and the reciprocal condition number of U'U."""

    column_count: int
    kept_indices: Array
    dropped_indices: Array
    dropped_combinations: Array
    factor: Array
    rcond: float

    @cached_property
    def combinations(self) -> Matrix:
        """T, as a CSR array."""
        rows, positions = self.dropped_combinations.nonzero()
        values = np.append(np.ones(len(self.factor)), self.dropped_combinations[rows, positions])
        columns = np.append(self.kept_indices, self.dropped_indices[positions])
        rows = np.append(np.arange(len(self.factor)), rows)
        return sp.csr_array((values, (rows, columns)), (len(self.factor), self.column_count))

    def build_rows(self) -> Array:
        """Return R, which is triangular if every column is kept."""
        return self.factor if len(self.factor) == self.column_count else self.factor @ self.combinations

    def factorize_gram(self, scales: Array) -> Factorization:
        """Factorize the Gram matrix, whose columns have the positive norms `scales`."""
        kept = self.kept_indices
        others = np.delete(np.arange(self.column_count), kept)
        null_vectors = np.zeros((self.column_count, len(others)))
        null_vectors[others, np.arange(len(others))] = 1.0
        null_vectors[np.ix_(kept, others.searchsorted(self.dropped_indices))] = -self.dropped_combinations
        solve = Cholesky(np.asfortranarray(self.factor.T)).solve
        return factorize_with_null_space(
            lambda v: scatter_values(solve(v[kept]), kept, self.column_count), null_vectors, scales
        )

    def solve_transposed(self, correlations: Array) -> Array:
        """Return the r with R'r = `correlations`, which must be in the row space of Xc."""
        return lapack.dtrtrs(self.factor, correlations[self.kept_indices], trans=True)[0]


def reduce_columns(design: DesignMatrix, gram: Array) -> ColumnReduction | None:
    """Return the reduction of `design`, or None if K is ill conditioned or no integer T is exact."""
    nonzero_indices = design.column_norms.nonzero()[0]
    if not len(nonzero_indices):
        return None
    norms = design.column_norms[nonzero_indices]
    unit_gram = _select_submatrix(gram, nonzero_indices) / norms / norms[:, None]
    kept = np.arange(len(norms))
    factor, rcond = _factorize_with_rcond(unit_gram)
    if rcond < MIN_GRAM_RCOND:
        _, order, rank, _ = lapack.dpstrf(unit_gram, tol=MAX_DEPENDENT_PIVOT)
        kept = np.sort(order[:rank] - 1)
        factor, rcond = _factorize_with_rcond(_select_submatrix(unit_gram, kept))
    if factor is None or rcond < MIN_GRAM_RCOND:
        return None
    factor = factor * norms[kept]
    kept_indices = nonzero_indices[kept]
    dropped_indices = np.delete(nonzero_indices, kept) if len(kept) < len(norms) else kept[:0]
    entries = np.zeros((len(kept), 0))
    if len(dropped_indices):
        entries = lapack.dpotrs(factor, gram[np.ix_(kept_indices, dropped_indices)])[0].round()
        if not _are_exact_combinations(design, kept_indices, dropped_indices, entries):
            return None
    return ColumnReduction(design.p, kept_indices, dropped_indices, entries, factor, rcond)


def _select_submatrix(gram: Array, indices: Array) -> Array:
    return gram if len(indices) == len(gram) else gram[np.ix_(indices, indices)]


def _factorize_with_rcond(unit_gram: Array) -> tuple[Array | None, float]:
    factor = compute_upper_cholesky(unit_gram)
    if factor is None:
        return None, 0.0
    return factor, float(lapack.dpocon(factor, np.abs(unit_gram).sum(axis=0).max())[0])


def _are_exact_combinations(
    design: DesignMatrix, kept_indices: Array, dropped_indices: Array, entries: Array
) -> bool:
    """Test whether X is zero, to rounding error, in random combinations of the claimed null directions."""
    norms = design.column_norms
    scales = norms[dropped_indices] + norms[kept_indices] @ np.abs(entries)
    for coordinates in np.random.default_rng(0).standard_normal((PROBE_COUNT, len(scales))) / scales:
        direction = np.zeros(design.p)
        direction[dropped_indices] = coordinates
        direction[kept_indices] = -entries @ coordinates
        if not design.compute_product_norm(direction) <= RANK_TOLERANCE:
            return False
    return True
